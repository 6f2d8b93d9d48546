"""A linear layer whose three matrix products run in float8, with one scale for each tensor."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.kernels.linear import matmul
from vlm.kernels.support import use_triton

VALUES = torch.float8_e4m3fn
GRADIENTS = torch.float8_e5m2  # they need range more than digits
ALIGNMENT = 16  # of every dimension of a float8 product


def float8_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x (..., in) and weight (out, in) -> (..., out). A CPU rounds alike, but multiplies in x's type."""
    rows = x.flatten(0, -2)
    if all(size % ALIGNMENT == 0 for size in (*rows.shape, weight.shape[0])):
        out = _Float8Linear.apply(rows, weight)
    else:
        out = _Float8Linear.apply(_aligned(rows), _aligned(weight))[: rows.shape[0], : weight.shape[0]]
    return out.unflatten(0, x.shape[:-1])


class _Float8Linear(torch.autograd.Function):
    """The hardware wants the summed dimension contiguous in both operands, so backward needs transposed copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        x8, x8_t, x_scale = _quantize(x, VALUES, transposed=weight.requires_grad)
        weight8, weight8_t, weight_scale = _quantize(weight, VALUES, transposed=x.requires_grad)
        ctx.save_for_backward(x8_t, x_scale, weight8_t, weight_scale)
        return _product(x8, x_scale, weight8, weight_scale, x.dtype, short_sums=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x8_t, x_scale, weight8_t, weight_scale = ctx.saved_tensors
        wants_x, wants_weight = ctx.needs_input_grad
        grad8, grad8_t, grad_scale = _quantize(grad, GRADIENTS, transposed=wants_weight)
        return (
            _product(grad8, grad_scale, weight8_t, weight_scale, grad.dtype, short_sums=True) if wants_x else None,
            _product(grad8_t, grad_scale, x8_t, x_scale, grad.dtype, short_sums=False) if wants_weight else None,
        )


def _aligned(x: Tensor) -> Tensor:
    return F.pad(x, (0, -x.shape[1] % ALIGNMENT, 0, -x.shape[0] % ALIGNMENT))


def _quantize(x: Tensor, dtype: torch.dtype, transposed: bool) -> tuple[Tensor, Tensor, Tensor]:
    """x / scale in float8, the same transposed (or nothing), and the scale."""
    # Row by row first, which the compiler fuses into whatever produces x.
    largest = x.abs().amax(1).float().amax().clamp(min=1e-20)
    scale = (largest / torch.finfo(dtype).max).log2().ceil().exp2()  # a power of two adds no rounding of its own
    x8, x8_t = torch.ops.vlm.float8_cast(x.contiguous(), scale, dtype, transposed)
    return x8, x8_t, scale


# A block casts eighteen times, and `custom_op`'s checks would leave the GPU waiting for the host.
torch.library.define(
    "vlm::float8_cast", "(Tensor x, Tensor scale, ScalarType dtype, bool transposed) -> (Tensor, Tensor)"
)


def _cast(x: Tensor, scale: Tensor, dtype: torch.dtype, transposed: bool) -> tuple[Tensor, Tensor]:
    x8, x8_t = _empty_casts(x, scale, dtype, transposed)
    if use_triton("float8", x.device, x.dtype):
        from vlm.kernels.float8.fused import cast

        cast(x, scale, x8, x8_t)
    else:
        x8.copy_((x.float() * scale.reciprocal()).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max))
        x8_t.copy_(x8.T[: len(x8_t)])
    return x8, x8_t


torch.library.impl("vlm::float8_cast", "default", _cast)


@torch.library.register_fake("vlm::float8_cast")
def _empty_casts(x: Tensor, scale: Tensor, dtype: torch.dtype, transposed: bool) -> tuple[Tensor, Tensor]:
    rows, columns = x.shape
    return x.new_empty(rows, columns, dtype=dtype), x.new_empty(columns if transposed else 0, rows, dtype=dtype)


def _product(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype, short_sums: bool) -> Tensor:
    """a (m, k) and b (n, k) -> (m, n). Sums over channels are short enough for the fast, narrower accumulator."""
    if not a.is_cuda:
        return matmul(a.to(dtype), b.to(dtype).T) * (a_scale * b_scale)  # bf16 holds float8 and the scales exactly
    return torch._scaled_mm(a, b.T, a_scale, b_scale, out_dtype=dtype, use_fast_accum=short_sums)
