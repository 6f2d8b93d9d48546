"""Linear layers and an MLP whose matrix products, forward and backward, run in float8."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.kernels.float8.casts import GRADIENTS, VALUES, Scaled, add_product, product, quantize, with_epilogue

ALIGNMENT = 16  # of every dimension of a float8 product


def float8_project(x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    """x (T, in) and weights (out, in) -> a (T, out) for each. A CPU rounds alike, but multiplies in x's type."""
    sizes = [weight.shape[0] for weight in weights]
    if all(size % ALIGNMENT == 0 for size in (*x.shape, *sizes)):
        return _Float8Project.apply(x, torch.cat(weights) if len(weights) > 1 else weights[0], sizes)
    outputs = float8_project(_aligned(x), *(_aligned(weight) for weight in weights))
    return tuple(out[: x.shape[0], :size] for out, size in zip(outputs, sizes, strict=True))


def float8_swiglu_onto(stream: Tensor, x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """As `swiglu_onto`. For gradients, the tokens too must be aligned."""
    return _Float8SwiGLU.apply(stream, x, gate, up, down)


class _Float8Project(torch.autograd.Function):
    """The outputs' gradients are cast side by side, so that backward needs two products however many there are."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
        x8, x8_t = quantize(x, VALUES, transposed=weight.requires_grad)
        (values, scale), weight8_t = quantize(weight, VALUES, transposed=x.requires_grad)
        ctx.save_for_backward(*x8_t, *weight8_t)
        return tuple(product(x8, Scaled(rows, scale), x.dtype, short_sums=True) for rows in values.split(sizes))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x8_t, weight8_t = _paired(ctx.saved_tensors)
        wants_x, wants_weight, _ = ctx.needs_input_grad
        grad8, grad8_t = quantize(grads, GRADIENTS, transposed=wants_weight)
        return (
            product(grad8, weight8_t, grads[0].dtype, short_sums=True) if wants_x else None,
            product(grad8_t, x8_t, grads[0].dtype, short_sums=False) if wants_weight else None,
            None,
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
