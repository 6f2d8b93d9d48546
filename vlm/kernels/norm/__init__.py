"""RMSNorm and LayerNorm over the last dimension."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.kernels.support import use_triton


def normalize(x: Tensor, gain: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """LayerNorm if there is a bias, and else RMSNorm. Our kernel has no backward pass but `fork`'s."""
    is_traced = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (x, gain, bias))
    if not is_traced and use_triton("the norm", x.device, x.dtype):
        return torch.ops.vlm.normalize(x, gain, bias, eps)
    return F.rms_norm(x, gain.shape, gain, eps) if bias is None else F.layer_norm(x, gain.shape, gain, bias, eps)


def _normalize(x: Tensor, gain: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    from vlm.kernels.norm import fused

    return fused.normalize(x, gain, bias, eps)


torch.library.define("vlm::normalize", "(Tensor x, Tensor gain, Tensor? bias, float eps) -> Tensor")
torch.library.impl("vlm::normalize", "default", _normalize)
torch.library.register_fake("vlm::normalize", lambda x, *_: x.new_empty(x.shape))


def fork(stream: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """(T, width) -> the stream, to be used from here on, and its RMSNorm. One sweep adds their two gradients."""
    if not use_triton("the norm", stream.device, stream.dtype):
        return stream, F.rms_norm(stream, gain.shape, gain, eps)
    return _Fork.apply(stream, gain, eps)


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stream: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(stream, gain)
        ctx.eps = eps
        return stream.view_as(stream), normalize(stream, gain, None, eps)

    @staticmethod
    def backward(ctx: Any, stream_grad: Tensor, norm_grad: Tensor) -> tuple[Tensor | None, ...]:
        stream, gain = ctx.saved_tensors
        total, gain_parts = _gradients(stream, gain, stream_grad, norm_grad, ctx.eps)
        return total, gain_parts.sum(0).to(gain.dtype) if ctx.needs_input_grad[1] else None, None


@torch.library.custom_op("vlm::fork_backward", mutates_args=())
def _gradients(x: Tensor, gain: Tensor, stream_grad: Tensor, norm_grad: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    from vlm.kernels.norm.fused import gradients

    results = _blanks(x)
    gradients(x.contiguous(), gain, stream_grad.contiguous(), norm_grad.contiguous(), eps, *results)
    return results


@_gradients.register_fake
def _blanks(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """The gain's gradient comes in parts, one from each program."""
    programs = 2 * torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2
    return x.new_empty(x.shape), x.new_empty(programs, x.shape[1], dtype=torch.float32)
