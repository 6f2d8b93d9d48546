"""Runs a decoding step's linear layers on `kernels/thin`. Any other kind of layer, a subclass too, runs as ever."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from vlm.kernels.support import use_triton
from vlm.kernels.thin import MOST_PLAIN_ROWS, MOST_RANK, MOST_ROWS, Map
from vlm.nn.block import Block, Residual
from vlm.nn.linear import Linear, side_by_side
from vlm.nn.mlp import SwiGLU


def thin_side_by_side(x: Tensor, *layers: Linear) -> tuple[Tensor, ...]:
    """As `side_by_side`, with no gradient."""
    if not (maps := _maps(x, *layers)):
        return side_by_side(x, *layers)
    from vlm.kernels.thin import fused

    return fused.side_by_side(x, *maps)


class ThinResidual(Residual):
    def join(self, stream: Tensor, layer: Any, x: Tensor) -> Tensor:
        is_swiglu = type(layer) is SwiGLU
        last = _maps(x, layer.down_proj if is_swiglu else layer)
        if not last or (last[0].a is None and len(x) > MOST_PLAIN_ROWS):
            return super().join(stream, layer, x)
        from vlm.kernels.thin import fused

        if is_swiglu:
            maps = _maps(x, layer.gate_proj, layer.up_proj)
            x = fused.swiglu(x, *maps) if maps else layer.inner(x)
        return fused.onto(stream, x, *last)


@contextmanager
def thin_residuals(blocks: Iterable[nn.Module]) -> Iterator[None]:
    plain = [each for each in blocks if isinstance(each, Block) and each.around_mixer == each.around_mlp == Residual()]
    for block in plain:
        block.around_mixer = block.around_mlp = ThinResidual()
    try:
        yield
    finally:
        for block in plain:
            block.around_mixer = block.around_mlp = Residual()


def _maps(x: Tensor, *layers: Any) -> list[Map]:
    """Empty unless one kernel can run them all."""
    if len(x) > MOST_ROWS or not use_triton("decoding", x.device, x.dtype):
        return []
    maps = [found for each in layers if (found := _map(each))]
    return maps if len(maps) == len(layers) and len({each.form for each in maps}) == 1 else []


def _map(layer: Any) -> Map | None:
    if type(layer) is not Linear or layer.four_bit or layer.float8 or layer.multiplier != 1 or layer.tp.size > 1:
        return None
    if layer.lora_scale is None:
        return Map(layer.weight, layer.bias)
    adapted = Map(layer.weight, layer.bias, layer.lora_a, layer.lora_b, layer.lora_scale)
    return adapted if len(layer.lora_a) <= MOST_RANK else None
