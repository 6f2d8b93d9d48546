"""A linear layer and an MLP whose matrix products, forward and backward, run in float8."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.kernels.float8.casts import GRADIENTS, VALUES, Scaled, add_product, product, quantize, with_epilogue

ALIGNMENT = 16  # of every dimension of a float8 product


def float8_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x (..., in) and weight (out, in) -> (..., out). A CPU rounds alike, but multiplies in x's type."""
    rows = x.flatten(0, -2)
    if all(size % ALIGNMENT == 0 for size in (*rows.shape, weight.shape[0])):
        out = _Float8Linear.apply(rows, weight)
    else:
        out = _Float8Linear.apply(_aligned(rows), _aligned(weight))[: rows.shape[0], : weight.shape[0]]
    return out.unflatten(0, x.shape[:-1])


def float8_swiglu_onto(stream: Tensor, x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """As `swiglu_onto`. For gradients, the tokens too must be aligned."""
    return _Float8SwiGLU.apply(stream, x, gate, up, down)


class _Float8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        x8, x8_t = quantize(x, VALUES, transposed=weight.requires_grad)
        weight8, weight8_t = quantize(weight, VALUES, transposed=x.requires_grad)
        ctx.save_for_backward(*x8_t, *weight8_t)
        return product(x8, weight8, x.dtype, short_sums=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x8_t, weight8_t = _paired(ctx.saved_tensors)
        wants_x, wants_weight = ctx.needs_input_grad
        grad8, grad8_t = quantize(grad, GRADIENTS, transposed=wants_weight)
        return (
            product(grad8, weight8_t, grad.dtype, short_sums=True) if wants_x else None,
            product(grad8_t, x8_t, grad.dtype, short_sums=False) if wants_weight else None,
        )


class _Float8SwiGLU(torch.autograd.Function):
    """The epilogues also find the largest magnitudes, so that a wide tensor is read only once more, to be cast."""

    @staticmethod
    def forward(ctx: Any, stream: Tensor, x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        trains = down.requires_grad
        x8, x8_t = quantize(x, VALUES, trains)
        (gate8, gate8_t), (up8, up8_t), (down8, down8_t) = (quantize(each, VALUES, True) for each in (gate, up, down))
        hidden, gates, ups, largest = with_epilogue("swiglu", x8, [gate8, up8], [])
        hidden8, hidden8_t = quantize(hidden, VALUES, trains, largest[0])
        ctx.save_for_backward(gates, ups, *x8_t, *hidden8_t, *gate8_t, *up8_t, *down8_t)
        return add_product(stream, hidden8, down8)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gates, ups, *casts = ctx.saved_tensors
        x8_t, hidden8_t, gate8_t, up8_t, down8_t = _paired(casts)
        trains = ctx.needs_input_grad[-1]
        grad8, grad8_t = quantize(grad, GRADIENTS, trains)
        for_gates, for_ups, largest = with_epilogue("swiglu_gradient", grad8, [down8_t], [gates, ups])
        gates8, gates8_t = quantize(for_gates, GRADIENTS, trains, largest[0])
        ups8, ups8_t = quantize(for_ups, GRADIENTS, trains, largest[1])
        for_x = add_product(product(gates8, gate8_t, grad.dtype, short_sums=True), ups8, up8_t)
        operands = (gates8_t, x8_t), (ups8_t, x8_t), (grad8_t, hidden8_t)
        return grad, for_x, *(product(a, b, grad.dtype, short_sums=False) if trains else None for a, b in operands)


def _paired(saved: list[Tensor]) -> list[Scaled]:
    return [Scaled(saved[index], saved[index + 1]) for index in range(0, len(saved), 2)]


def _aligned(x: Tensor) -> Tensor:
    return F.pad(x, (0, -x.shape[1] % ALIGNMENT, 0, -x.shape[0] % ALIGNMENT))
