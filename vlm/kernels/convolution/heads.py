"""The convolution, its SiLU and each head's scaling to one length, in one pass on a GPU.

The compiler's own backward pass for them took longer than the delta rule that follows.
"""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("vlm::convolved_heads", mutates_args=())
def convolved_heads(x: Tensor, weight: Tensor, positions: Tensor, width: int, length: float) -> Tensor:
    """x (T, channels) and weight (channels, K). Heads are so many channels wide, and a `length` of 0 leaves theirs."""
    from vlm.kernels.convolution import fused

    return fused.forward(x.contiguous(), weight.contiguous(), positions, width, length)


@torch.library.custom_op("vlm::convolved_heads_backward", mutates_args=())
def _gradients(
    grad: Tensor, x: Tensor, weight: Tensor, positions: Tensor, width: int, length: float
) -> tuple[Tensor, Tensor]:
    from vlm.kernels.convolution import fused

    return fused.backward(grad.contiguous(), x.contiguous(), weight.contiguous(), positions, width, length)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.settings = inputs[3:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(grad, *ctx.saved_tensors, *ctx.settings), None, None, None


convolved_heads.register_autograd(_backward, setup_context=_save)
convolved_heads.register_fake(lambda x, *_: x.new_empty(x.shape))
_gradients.register_fake(lambda grad, x, weight, *_: (x.new_empty(x.shape), weight.new_empty(weight.shape)))
