"""Matrix products in which each run of rows has a matrix of its own, as the tokens of each expert do.

Run g is the rows from `ends[g - 1]` up to `ends[g]`, and may be empty. `ends` is int32, and covers all rows.
On a GPU the host never reads it. PyTorch's own product does, except in bf16 on Hopper, so elsewhere Triton runs.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.kernels.grouped import reference
from vlm.kernels.support import use_triton

MOST_GROUPS = 1023  # of PyTorch's product
ANY_STRIDES = [torch.Tag.flexible_layout]  # or the compiler writes an operand anew for each product that reads it


@torch.library.custom_op("vlm::grouped_linear", mutates_args=(), tags=ANY_STRIDES)
def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """(rows, in) × (groups, out, in) -> (rows, out)."""
    if not len(x):
        return x.new_empty(0, weight.shape[1])
    x = x.contiguous()
    if _suits_pytorch(x, weight, ends):
        return F.grouped_mm(x, weight.mT, offs=ends)
    if not use_triton("experts", x.device, x.dtype):
        return reference.product(x, weight, ends)
    from vlm.kernels.grouped import fused

    return fused.product(x, weight, ends)


@torch.library.custom_op("vlm::grouped_weight_gradient", mutates_args=(), tags=ANY_STRIDES)
def _weight_gradient(grad: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    if not len(x):
        return x.new_zeros(len(ends), grad.shape[1], x.shape[1])
    grad, x = grad.contiguous(), x.contiguous()
    if _suits_pytorch(grad, x, ends):
        return F.grouped_mm(grad.T, x, offs=ends)
    if not use_triton("experts", x.device, x.dtype):
        return reference.weight_gradient(grad, x, ends)
    from vlm.kernels.grouped import fused

    return fused.weight_gradient(grad, x, ends)


def _suits_pytorch(a: Tensor, b: Tensor, ends: Tensor) -> bool:
    if not a.is_cuda or a.dtype != torch.bfloat16 or torch.version.hip or len(ends) > MOST_GROUPS:
        return False
    sides = a.shape[1], *b.shape[1:]
    is_aligned = not any(side % 8 for side in sides) and not any(each.data_ptr() % 16 for each in (a, b))
    return is_aligned and torch.cuda.get_device_capability(a.device)[0] == 9


@grouped_linear.register_fake
def _(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[1])


@_weight_gradient.register_fake
def _(grad: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    return x.new_empty(ends.shape[0], grad.shape[1], x.shape[1])


def _keep(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor) -> None:
    x, weight, ends = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight, ends)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, ends = ctx.saved_tensors
    for_x, for_weight, _ = ctx.needs_input_grad
    return (
        grouped_linear(grad, weight.mT, ends) if for_x else None,
        _weight_gradient(grad, x, ends) if for_weight else None,
        None,
    )


grouped_linear.register_autograd(_backward, setup_context=_keep)
