"""Frozen weights with LoRA adapters, whose low-rank terms join the weights' own sums.

Apart, an adapter's term costs a pass over the layer's output, and in backward one over its input's gradient. Here only
the thin products remain, which read a wide tensor and write next to nothing.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from vlm.kernels.float8.casts import GRADIENTS, VALUES, Scaled, quantize, scaling, with_epilogue
from vlm.kernels.four_bit import Kind, dequantize_for
from vlm.kernels.gemm import fused_gemm
from vlm.kernels.low_rank import narrowed, widening_gradients

Form = Literal["plain", "float8"] | Kind  # in which the frozen weights take part


class Adapted(NamedTuple):
    """weight + scale · b a. The weight is (out, in), or packed in 4 bits. The factors may be wider than the input."""

    weight: Tensor
    a: Tensor
    b: Tensor
    scale: float


class Operand(NamedTuple):
    """The left side of a product with an adapted layer, forwards or backwards."""

    wide: Tensor | Scaled  # for the frozen weight
    low: Tensor  # for the adapter's other factor


def adapted_project(form: Form, x: Tensor, layers: Sequence[Adapted], onto: Tensor | None = None) -> tuple[Tensor, ...]:
    """x (T, in) -> a (T, out) for each layer, added `onto` a stream if there is one."""
    if not torch.is_grad_enabled():  # torch 2.11 cannot compile `apply` with *args and no gradient
        return tuple(_project(form, x, _for_products(layers, x), onto)[0])
    return _Project.apply(form, tuple(layer.scale for layer in layers), x, onto, *_tensors(layers))


def adapted_swiglu_onto(form: Form, stream: Tensor, x: Tensor, layers: Sequence[Adapted]) -> Tensor:
    """stream + the SwiGLU MLP of x, whose layers are gate, up and down."""
    if not torch.is_grad_enabled():
        return _swiglu(form, stream, x, _for_products(layers, x))[0]
    return _SwiGLU.apply(form, tuple(layer.scale for layer in layers), stream, x, *_tensors(layers))


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, form: Form, scales: Sequence[float], x: Tensor, onto: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        layers = _for_products(_layers(tensors, scales), x)
        outputs, low = _project(form, x, layers, onto)
        ctx.save_for_backward(x, low, *_tensors(layers))
        ctx.form, ctx.scales = form, scales
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, low, *tensors = ctx.saved_tensors
        wants_x, wants_stream = ctx.needs_input_grad[2:4]
        layers = _layers(tensors, ctx.scales)
        own, for_layers = _adapter_gradients(ctx.form if wants_x else "plain", x, low, layers, grads)
        for_x = _input_gradient(ctx.form, layers, own) if wants_x else None
        return None, None, for_x, grads[0] if wants_stream else None, *for_layers


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: Form, scales: Sequence[float], stream: Tensor, x: Tensor, *tensors: Tensor) -> Tensor:
        layers = _for_products(_layers(tensors, scales), x)
        output, *kept = _swiglu(form, stream, x, layers)
        ctx.save_for_backward(x, *kept, *_tensors(layers))
        ctx.form, ctx.scales = form, scales
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, low, gates, ups, hidden, hidden_low, *tensors = ctx.saved_tensors
        *inner, down = _layers(tensors, ctx.scales)
        (own,), for_down = _adapter_gradients(ctx.form, hidden, hidden_low, [down], [grad])
        grads, largest = _backwards("swiglu_gradient", ctx.form, down, own, [gates, ups])
        inner_own, for_inner = _adapter_gradients(ctx.form, x, low, inner, grads, largest)
        return None, None, grad, _input_gradient(ctx.form, inner, inner_own), *for_inner, *for_down


def _for_products(layers: Sequence[Adapted], x: Tensor) -> list[Adapted]:
    """From here on b includes the scale, which is still needed for b's gradient, and has x's type."""
    return [layer._replace(b=(layer.b * layer.scale).to(x.dtype)) for layer in layers]


def _project(
    form: Form, x: Tensor, layers: Sequence[Adapted], onto: Tensor | None, largest: Tensor | None = None
) -> tuple[list[Tensor], Tensor]:
    """The outputs, and x times all the adapters' a."""
    wide, low = _operand(form, x, layers, largest)
    epilogue, reads = ("keep", []) if onto is None else ("add", [onto])
    outputs = [
        _product(epilogue, Operand(wide, own), [_matrix(form, layer, x)], [layer.b], reads)[0][0]
        for layer, own in zip(layers, _by_layer(low, layers), strict=True)
    ]
    return outputs, low


def _swiglu(form: Form, stream: Tensor, x: Tensor, layers: Sequence[Adapted]) -> tuple[Tensor, ...]:
    """The output, and what its gradients need."""
    gate, up, down = layers
    operand, weights = _operand(form, x, [gate, up]), [_matrix(form, each, x) for each in (gate, up)]
    # The two products share one left operand, so each b is zero where the other's a stands.
    factors = [torch.cat([gate.b, torch.zeros_like(up.b)], 1), torch.cat([torch.zeros_like(gate.b), up.b], 1)]
    (hidden, gates, ups), largest = _product("swiglu", operand, weights, factors, [])
    (output,), hidden_low = _project(form, hidden, [down], stream, largest[0])
    return output, operand.low, gates, ups, hidden, hidden_low


def _operand(form: Form, x: Tensor, layers: Sequence[Adapted], largest: Tensor | None = None) -> Operand:
    gain, scale = scaling([x], VALUES, largest) if form == "float8" else (None, None)
    low, cast = narrowed(x, _joined([layer.a for layer in layers], 0).to(x.dtype), gain)
    return Operand(x if scale is None else Scaled(cast, scale), low)


def _adapter_gradients(
    form: Form,
    x: Tensor,
    low: Tensor,
    layers: Sequence[Adapted],
    grads: Sequence[Tensor],
    largest: Sequence[Tensor | None] | None = None,
) -> tuple[list[Operand], list[Tensor | None]]:
    """Each layer's operand for the way back, and the gradients of its three tensors. x is read once for all."""
    operands, for_b = [], []
    for layer, grad, own, most in zip(
        layers, grads, _by_layer(low, layers), largest or [None] * len(grads), strict=True
    ):
        gain, scale = scaling([grad], GRADIENTS, most) if form == "float8" else (None, None)
        for_low, for_own_b, cast = widening_gradients(grad, own, layer.b, layer.scale, gain)
        operands.append(Operand(grad if scale is None else Scaled(cast, scale), for_low))
        for_b.append(for_own_b)
    for_a = (_joined([each.low for each in operands], 1).T @ x).float().split([layer.a.shape[0] for layer in layers])
    return operands, [each for factors in zip(for_a, for_b, strict=True) for each in (None, *factors)]


def _input_gradient(form: Form, layers: Sequence[Adapted], grads: Sequence[Operand]) -> Tensor:
    total: list[Tensor] = []
    for layer, grad in zip(layers, grads, strict=True):
        total, _ = _backwards("add" if total else "keep", form, layer, grad, total)
    return total[0]


def _backwards(
    epilogue: str, form: Form, layer: Adapted, grad: Operand, reads: list[Tensor]
) -> tuple[list[Tensor], list[Tensor | None]]:
    weight = _matrix(form, layer, grad.low, transposed=True)
    return _product(
        epilogue,
        grad,
        [weight],
        [layer.a.T.to(grad.low.dtype, copy=True, memory_format=torch.contiguous_format)],
        reads,
    )


def _product(
    epilogue: str, a: Operand, b: list[Any], factors: list[Tensor], reads: list[Tensor]
) -> tuple[list[Tensor], list[Tensor | None]]:
    """The epilogue's results, and in float8 the largest magnitude of each."""
    if not isinstance(a.wide, Scaled):
        results = fused_gemm(epilogue, a.wide, b, reads, None, [a.low, *factors])
        return results, [None] * len(results)
    *results, largest = with_epilogue(epilogue, a.wide, b, reads, [a.low, *factors])
    return results, list(largest.unbind())


def _matrix(form: Form, layer: Adapted, x: Tensor, transposed: bool = False) -> Tensor | Scaled:
    """The frozen weight, for the product that needs x."""
    if form == "float8":
        forwards, backwards = quantize(layer.weight, VALUES, True)  # the compiler casts once for both
        return backwards if transposed else forwards
    shape = [layer.b.shape[0], layer.a.shape[1]]
    weight = layer.weight if form == "plain" else dequantize_for(x, layer.weight, shape, form)
    return weight.T if transposed else weight


def _by_layer(low: Tensor, layers: Sequence[Adapted]) -> tuple[Tensor, ...]:
    return low.split([layer.a.shape[0] for layer in layers], dim=1)


def _joined(parts: list[Tensor], dimension: int) -> Tensor:
    return torch.cat(parts, dimension) if len(parts) > 1 else parts[0]


def _tensors(layers: Sequence[Adapted]) -> list[Tensor]:
    return [tensor for layer in layers for tensor in (layer.weight, layer.a, layer.b)]


def _layers(tensors: Sequence[Tensor], scales: Sequence[float]) -> list[Adapted]:
    return [
        Adapted(tensors[3 * at], tensors[3 * at + 1], tensors[3 * at + 2], scale) for at, scale in enumerate(scales)
    ]
