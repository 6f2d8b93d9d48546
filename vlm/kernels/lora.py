"""Frozen weights with LoRA adapters, whose low-rank terms join the weights' own sums.

Apart, an adapter's term costs a pass over the layer's output, and in backward one over its input's gradient. Here only
the thin products remain, which read a wide tensor and write next to nothing.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from vlm.kernels.float8.casts import GRADIENTS, VALUES, Scaled, quantize, with_epilogue
from vlm.kernels.four_bit import Kind, dequantize_for
from vlm.kernels.gemm import fused_gemm
from vlm.kernels.low_rank import low_rank_gradients

Form = Literal["plain", "float8"] | Kind  # in which the frozen weights take part


class Adapted(NamedTuple):
    """weight + b a. The weight is (out, in), or packed in 4 bits."""

    weight: Tensor
    a: Tensor
    b: Tensor  # times the adapter's scale


def adapted_project(form: Form, x: Tensor, layers: Sequence[Adapted], onto: Tensor | None = None) -> tuple[Tensor, ...]:
    """x (T, in) -> a (T, out) for each layer, added `onto` a stream if there is one."""
    if not torch.is_grad_enabled():  # torch 2.11 cannot compile `apply` with *args and no gradient
        return tuple(_project(form, x, layers, onto)[0])
    return _Project.apply(form, x, onto, *(tensor for layer in layers for tensor in layer))


def adapted_swiglu_onto(form: Form, stream: Tensor, x: Tensor, layers: Sequence[Adapted]) -> Tensor:
    """stream + the SwiGLU MLP of x, whose layers are gate, up and down."""
    if not torch.is_grad_enabled():
        return _swiglu(form, stream, x, layers)[0]
    return _SwiGLU.apply(form, stream, x, *(tensor for layer in layers for tensor in layer))


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: Form, x: Tensor, onto: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, low = _project(form, x, _layers(tensors), onto)
        ctx.save_for_backward(x, low, *tensors)
        ctx.form = form
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, low, *tensors = ctx.saved_tensors
        _, wants_x, wants_stream = ctx.needs_input_grad[:3]
        layers = _layers(tensors)
        for_lows, for_layers = _adapter_gradients(x, low, layers, grads)
        for_x = _input_gradient(ctx.form, layers, grads, for_lows) if wants_x else None
        return None, for_x, grads[0] if wants_stream else None, *for_layers


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: Form, stream: Tensor, x: Tensor, *tensors: Tensor) -> Tensor:
        output, *kept = _swiglu(form, stream, x, _layers(tensors))
        ctx.save_for_backward(x, *kept, *tensors)
        ctx.form = form
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, low, gates, ups, hidden, hidden_low, *tensors = ctx.saved_tensors
        *inner, down = _layers(tensors)
        (for_low,), for_down = _adapter_gradients(hidden, hidden_low, [down], [grad])
        grads, largest = _backwards("swiglu_gradient", ctx.form, down, grad, for_low, [gates, ups])
        for_lows, for_inner = _adapter_gradients(x, low, inner, grads)
        return None, grad, _input_gradient(ctx.form, inner, grads, for_lows, largest), *for_inner, *for_down


def _project(
    form: Form, x: Tensor, layers: Sequence[Adapted], onto: Tensor | None, largest: Tensor | None = None
) -> tuple[list[Tensor], Tensor]:
    """The outputs, and x times all the adapters' a."""
    low, operand = _low(x, layers), _operand(form, x, VALUES, largest)
    epilogue, reads = ("keep", []) if onto is None else ("add", [onto])
    outputs = [
        _product(epilogue, operand, [_matrix(form, layer, x)], own, [layer.b], reads)[0][0]
        for layer, own in zip(layers, _by_layer(low, layers), strict=True)
    ]
    return outputs, low


def _swiglu(form: Form, stream: Tensor, x: Tensor, layers: Sequence[Adapted]) -> tuple[Tensor, ...]:
    """The output, and what its gradients need."""
    gate, up, down = layers
    low, weights = _low(x, [gate, up]), [_matrix(form, each, x) for each in (gate, up)]
    # The two products share one left operand, so each b is zero where the other's a stands.
    factors = [torch.cat([gate.b, torch.zeros_like(up.b)], 1), torch.cat([torch.zeros_like(gate.b), up.b], 1)]
    (hidden, gates, ups), largest = _product("swiglu", _operand(form, x, VALUES), weights, low, factors, [])
    (output,), hidden_low = _project(form, hidden, [down], stream, largest[0])
    return output, low, gates, ups, hidden, hidden_low


def _adapter_gradients(
    x: Tensor, low: Tensor, layers: Sequence[Adapted], grads: Sequence[Tensor]
) -> tuple[Sequence[Tensor], list[Tensor | None]]:
    """Of each layer's part of `low`, and of its three tensors. x is read once for all."""
    each = zip(grads, _by_layer(low, layers), (layer.b for layer in layers), strict=True)
    for_lows, for_b = zip(*[low_rank_gradients(*own) for own in each], strict=True)
    for_a = (torch.cat(for_lows, 1).T @ x).split([layer.a.shape[0] for layer in layers])
    return for_lows, [each for factors in zip(for_a, for_b, strict=True) for each in (None, *factors)]


def _input_gradient(
    form: Form,
    layers: Sequence[Adapted],
    grads: Sequence[Tensor],
    for_lows: Sequence[Tensor],
    largest: Sequence[Tensor | None] | None = None,
) -> Tensor:
    total: list[Tensor] = []
    for layer, grad, for_low, most in zip(layers, grads, for_lows, largest or [None] * len(grads), strict=True):
        total, _ = _backwards("add" if total else "keep", form, layer, grad, for_low, total, most)
    return total[0]


def _backwards(
    epilogue: str,
    form: Form,
    layer: Adapted,
    grad: Tensor,
    for_low: Tensor,
    reads: list[Tensor],
    largest: Tensor | None = None,
) -> tuple[list[Tensor], list[Tensor | None]]:
    operand, weight = _operand(form, grad, GRADIENTS, largest), _matrix(form, layer, grad, transposed=True)
    return _product(epilogue, operand, [weight], for_low, [layer.a.T.contiguous()], reads)


def _product(
    epilogue: str, a: Any, b: list[Any], low: Tensor, factors: list[Tensor], reads: list[Tensor]
) -> tuple[list[Tensor], list[Tensor | None]]:
    """The epilogue's results, and in float8 the largest magnitude of each."""
    if not isinstance(a, Scaled):
        results = fused_gemm(epilogue, a, b, reads, None, [low, *factors])
        return results, [None] * len(results)
    *results, largest = with_epilogue(epilogue, a, b, reads, [low, *factors])
    return results, list(largest.unbind())


def _operand(form: Form, x: Tensor, dtype: torch.dtype, largest: Tensor | None = None) -> Tensor | Scaled:
    return quantize(x, dtype, False, largest)[0] if form == "float8" else x


def _matrix(form: Form, layer: Adapted, x: Tensor, transposed: bool = False) -> Tensor | Scaled:
    """The frozen weight, for its product with x."""
    if form == "float8":
        forwards, backwards = quantize(layer.weight, VALUES, True)  # the compiler casts once for both
        return backwards if transposed else forwards
    shape = [layer.b.shape[0], layer.a.shape[1]]
    weight = layer.weight if form == "plain" else dequantize_for(x, layer.weight, shape, form)
    return weight.T if transposed else weight


def _low(x: Tensor, layers: Sequence[Adapted]) -> Tensor:
    return x @ torch.cat([layer.a for layer in layers]).T


def _by_layer(low: Tensor, layers: Sequence[Adapted]) -> tuple[Tensor, ...]:
    return low.split([layer.a.shape[0] for layer in layers], dim=1)


def _layers(tensors: Sequence[Tensor]) -> list[Adapted]:
    return [Adapted(*tensors[start : start + 3]) for start in range(0, len(tensors), 3)]
