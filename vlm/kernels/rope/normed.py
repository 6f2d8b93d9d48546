"""Each head's RMSNorm and its rotation in one pass, forward and backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.kernels.rope import turned
from vlm.kernels.support import use_triton


def normed_and_turned(x: Tensor, gain: Tensor, eps: float, rotation: Tensor) -> Tensor:
    """x (T, H, D) and its gain (D,). `rotation` is that of `rotate`."""
    if 2 * rotation.shape[2] == x.shape[2] and use_triton("RoPE", x.device, x.dtype):
        return _forward(x, gain, rotation, eps)
    return turned(F.rms_norm(x.to(gain.dtype), gain.shape, gain, eps).to(x.dtype), rotation)


@torch.library.custom_op("vlm::normed_and_turned", mutates_args=())
def _forward(x: Tensor, gain: Tensor, rotation: Tensor, eps: float) -> Tensor:
    from vlm.kernels.rope.fused import norm_and_rotate

    out = x.new_empty(x.shape)
    norm_and_rotate(out, x.contiguous(), gain, rotation.contiguous(), eps)
    return out


@torch.library.custom_op("vlm::normed_and_turned_backward", mutates_args=())
def _gradients(
    grad: Tensor, x: Tensor, gain: Tensor, rotation: Tensor, eps: float, trains: bool
) -> tuple[Tensor, Tensor]:
    from vlm.kernels.rope.fused import norm_and_rotate_backward

    for_x, for_gain = _blanks(grad, x, gain, rotation, eps, trains)
    norm_and_rotate_backward(for_x, for_gain, grad.contiguous(), x.contiguous(), gain, rotation.contiguous(), eps)
    return for_x, for_gain


@_gradients.register_fake
def _blanks(grad: Tensor, x: Tensor, gain: Tensor, rotation: Tensor, eps: float, trains: bool) -> tuple[Tensor, Tensor]:
    """If the gain trains, its gradient comes in parts, one from each token."""
    parts = grad.shape[0] if trains else 0
    return grad.new_empty(grad.shape), grad.new_empty(parts, grad.shape[2], dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.eps = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, gain, rotation = ctx.saved_tensors
    for_x, parts = _gradients(grad, x, gain, rotation, ctx.eps, ctx.needs_input_grad[1])
    return for_x, parts.sum(0).to(gain.dtype) if ctx.needs_input_grad[1] else None, None, None


_forward.register_fake(lambda x, *_: x.new_empty(x.shape))
_forward.register_autograd(_backward, setup_context=_save)
