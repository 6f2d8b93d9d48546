"""A linear layer whose three matrix products run in float8, with one scale for each tensor.

The casts are plain PyTorch, so that the compiler fuses them into whatever produces their inputs.
"""

from typing import Any

import torch
from torch import Tensor

from vlm.kernels.linear import matmul

VALUES = torch.float8_e4m3fn
GRADIENTS = torch.float8_e5m2  # they need range more than digits


def float8_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x (..., in) and weight (out, in) -> (..., out). A CPU rounds alike, but multiplies in fp32."""
    return _Float8Linear.apply(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])


class _Float8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        (x8, x_scale), (weight8, weight_scale) = _quantize(x, VALUES), _quantize(weight, VALUES)
        ctx.save_for_backward(x8, x_scale, weight8, weight_scale)
        return _product(x8, x_scale, weight8.T, weight_scale, x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x8, x_scale, weight8, weight_scale = ctx.saved_tensors
        grad8, grad_scale = _quantize(grad, GRADIENTS)
        wants_x, wants_weight = ctx.needs_input_grad
        return (
            _product(grad8, grad_scale, weight8, weight_scale, grad.dtype) if wants_x else None,
            _product(grad8.T, grad_scale, x8, x_scale, grad.dtype) if wants_weight else None,
        )


def _quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Gives x / scale in float8, and the scale."""
    largest = torch.finfo(dtype).max
    scale = x.abs().amax().float().clamp(min=1e-12) / largest
    return (x.float() / scale).clamp(-largest, largest).to(dtype), scale


def _product(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
    if not a.is_cuda:
        return (matmul(a.float(), b.float()) * (a_scale * b_scale)).to(dtype)
    return torch._scaled_mm(a.contiguous(), b.T.contiguous().T, a_scale, b_scale, out_dtype=dtype)
