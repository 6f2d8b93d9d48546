# mypy: allow-untyped-defs
"""A program makes a few columns of the result. It applies the adapter's first factor itself, to the x that it reads."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from vlm.kernels.thin import Map
from vlm.kernels.tiles import SMALLEST_SIDE, product, side_for

SHARED_BYTES = 96 << 10


class Tile(NamedTuple):
    ROWS: int
    COLUMNS: int
    DEPTH: int
    num_warps: int
    num_stages: int


def side_by_side(x: Tensor, *maps: Map) -> tuple[Tensor, ...]:
    outs = tuple(x.new_empty(len(x), len(each.weight)) for each in maps)
    _launch(x, maps, outs, None)
    return outs


def onto(stream: Tensor, x: Tensor, last: Map) -> Tensor:
    """stream + last(x)."""
    out = stream.new_empty(stream.shape)
    _launch(x, (last,), (out,), stream.contiguous())
    return out


def swiglu(x: Tensor, gate: Map, up: Map) -> Tensor:
    """silu(gate(x)) · up(x)."""
    out = x.new_empty(len(x), len(gate.weight))
    _launch(x, (gate, up), (out,), None)
    return out


def tile_for(x: Tensor, width: int, rank: int, factors: int) -> Tile:
    """For a result of that `width`, each of whose columns comes from so many maps. Chosen by timing on an H200."""
    is_least = len(x) <= SMALLEST_SIDE
    rows = SMALLEST_SIDE if is_least else 64
    strips = width * triton.cdiv(len(x), rows)
    columns = 64 if strips >= 6144 else 32 if strips >= 4096 and not is_least else 16
    depth, line = 512, (rows + factors * (columns + rank)) * x.element_size()
    while 3 * depth * line > SHARED_BYTES:
        depth //= 2
    if depth == 512:  # a tile this small takes a buffer less than it has stages
        return Tile(rows, columns, depth, 2, 4)
    return Tile(rows, columns, depth, 4, min(6, SHARED_BYTES // (depth * line)))


def _launch(x: Tensor, maps: tuple[Map, ...], outs: tuple[Tensor, ...], stream: Tensor | None) -> None:
    (lacks_bias, rank, scale), widths = maps[0].form, tuple(out.shape[1] for out in outs)
    rank_side = rank and side_for(rank)
    tile = tile_for(x, sum(widths), rank_side, len(maps) // len(outs))
    # The weight stands in for what a map lacks, and is not read.
    tensors = tuple(tuple(each.weight if part is None else part for part in each[:4]) for each in maps)
    grid = triton.cdiv(len(x), tile.ROWS), sum(triton.cdiv(width, tile.COLUMNS) for width in widths)
    _products[grid](
        x.contiguous(), tensors, outs, stream, widths, len(x), float(scale),
        INPUTS=x.shape[1], HAS_BIAS=not lacks_bias, RANK=rank, RANK_SIDE=rank_side or SMALLEST_SIDE,
        GATED=len(maps) > len(outs), **tile._asdict(),
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _products(
    X, Maps, Outs, Stream, widths, count, scale,
    INPUTS: tl.constexpr, HAS_BIAS: tl.constexpr, RANK: tl.constexpr, RANK_SIDE: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    Weight, Bias, A, B = Maps[0]
    Out, width, block = Outs[0], tl.cast(widths[0], tl.int32), tl.program_id(1)
    for at in tl.static_range(1, len(Outs)):
        if block >= tl.cdiv(width, COLUMNS):
            block -= tl.cdiv(width, COLUMNS)
            Weight, Bias, A, B = Maps[at]
            Out, width = Outs[at], tl.cast(widths[at], tl.int32)
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), block * COLUMNS + tl.arange(0, COLUMNS)
    ranks = tl.arange(0, RANK_SIDE)

    y, low = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, RANK_SIDE], tl.float32)
    up, up_low = tl.zeros_like(y), tl.zeros_like(low)
    for start in range(0, INPUTS, DEPTH):
        inputs = start + tl.arange(0, DEPTH)
        x = _tile(X, rows, count, inputs, INPUTS)
        y = product(x, tl.trans(_tile(Weight, columns, width, inputs, INPUTS)), y)
        if RANK > 0:
            low = product(x, tl.trans(_tile(A, ranks, RANK, inputs, INPUTS)), low)
        if GATED:
            up = product(x, tl.trans(_tile(Maps[1][0], columns, width, inputs, INPUTS)), up)
            if RANK > 0:
                up_low = product(x, tl.trans(_tile(Maps[1][2], ranks, RANK, inputs, INPUTS)), up_low)

    y = _finish(y, low * scale, Bias, B, columns, width, ranks, HAS_BIAS, RANK)
    if GATED:
        y *= tl.sigmoid(y) * _finish(up, up_low * scale, Maps[1][1], Maps[1][3], columns, width, ranks, HAS_BIAS, RANK)
    if Stream is not None:
        y += _tile(Stream, rows, count, columns, width)
    inside = (rows < count)[:, None] & (columns < width)[None, :]
    tl.store(Out + rows[:, None] * width + columns[None, :], y, mask=inside)


@triton.jit
def _finish(y, low, Bias, B, columns, width, ranks, HAS_BIAS: tl.constexpr, RANK: tl.constexpr):
    if RANK > 0:
        y = product(low.to(B.dtype.element_ty), tl.trans(_tile(B, columns, width, ranks, RANK)), y)
    if HAS_BIAS:
        y += tl.load(Bias + columns, mask=columns < width, other=0.0)[None, :]
    return y


@triton.jit
def _tile(Matrix, rows, height, columns, width):
    inside = (rows < height)[:, None] & (columns < width)[None, :]
    return tl.load(Matrix + rows[:, None] * width + columns[None, :], mask=inside, other=0.0)
