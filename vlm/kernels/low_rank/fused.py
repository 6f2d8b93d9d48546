# mypy: allow-untyped-defs
"""The thin products in Triton. Nothing is added atomically, so the sums are the same on every run."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.kernels.tiles import product, side_for


class Tile(NamedTuple):
    ROWS: int
    COLUMNS: int
    num_warps: int
    num_stages: int


# By timing on an H100. Only Hopper has fused adapters, and so its shared memory is the limit.
NARROWING, GRADIENTS = Tile(64, 128, 4, 3), Tile(64, 512, 8, 3)
WITH_HIGHER_RANK = Tile(64, 256, 4, 4)  # for the gradients, above 16
PROGRAMS = 132  # for the gradients: one for each multiprocessor
SUMMED_AT_ONCE = 512


def narrow(x: Tensor, a: Tensor, gain: Tensor, low: Tensor, cast: Tensor) -> None:
    grid, (rank, width) = (triton.cdiv(len(x), NARROWING.ROWS),), a.shape
    _narrow[grid](x, a, gain, low, cast, len(x), width, rank, side_for(rank), **NARROWING._asdict())


def gradients(grad: Tensor, low: Tensor, b: Tensor, scale: float, gain: Tensor | None, *results: Tensor) -> None:
    """A program takes a share of the rows in a strip of columns, and so gives a part of each gradient."""
    (width, rank), (*totals, cast) = b.shape, results
    tile = GRADIENTS._replace(num_warps=4 if gain is None else 8) if rank <= 16 else WITH_HIGHER_RANK
    strips = triton.cdiv(width, tile.COLUMNS)
    grid = strips, max(PROGRAMS // strips, 1)
    parts = [each.new_empty(count, each.numel(), dtype=torch.float32) for count, each in zip(grid, totals, strict=True)]
    _thin_gradients[grid](
        grad, low, b, gain, *parts, cast, len(grad), *low.stride(), width, rank, side_for(rank), **tile._asdict()
    )
    for own, total, factor in zip(parts, totals, (1.0, scale), strict=True):
        count, size = own.shape
        _sum_parts[(triton.cdiv(size, SUMMED_AT_ONCE),)](own, total, factor, size, count, SUMMED_AT_ONCE)


@triton.jit
def _narrow(
    X, A, Gain, Low, Cast, tokens,
    WIDTH: tl.constexpr, RANK: tl.constexpr, SIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, ranks = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None], tl.arange(0, SIDE)
    low, gain = tl.zeros([ROWS, SIDE], tl.float32), tl.load(Gain)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        at, inside = rows * WIDTH + columns, (rows < tokens) & (columns < WIDTH)
        x = tl.load(X + at, mask=inside, other=0.0)
        a = tl.load(A + ranks[:, None] * WIDTH + columns, mask=(ranks < RANK)[:, None] & (columns < WIDTH), other=0.0)
        low = product(x, tl.trans(a), low)
        tl.store(Cast + at, (x.to(tl.float32) * gain).to(Cast.dtype.element_ty), mask=inside)
    tl.store(Low + rows * RANK + ranks[None, :], low, mask=(rows < tokens) & (ranks < RANK)[None, :])


@triton.jit
def _thin_gradients(
    Grad, Low, B, Gain, ForLow, ForB, Cast, tokens, low_down, low_across,
    WIDTH: tl.constexpr, RANK: tl.constexpr, SIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    strip, share = tl.program_id(0), tl.program_id(1)
    columns, ranks = strip * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, SIDE)[None, :]
    in_b = (columns < WIDTH)[:, None] & (ranks < RANK)
    b = tl.load(B + columns[:, None] * RANK + ranks, mask=in_b, other=0.0)
    for_b = tl.zeros([COLUMNS, SIDE], tl.float32)
    if Gain is not None:
        gain = tl.load(Gain)
    for start in range(share * ROWS, tokens, tl.num_programs(1) * ROWS):
        rows = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        in_low, inside = (rows < tokens) & (ranks < RANK), (rows < tokens) & (columns < WIDTH)[None, :]
        at = rows * WIDTH + columns[None, :]
        grad = tl.load(Grad + at, mask=inside, other=0.0)
        low = tl.load(Low + rows * low_down + ranks * low_across, mask=in_low, other=0.0)
        for_b = product(tl.trans(grad), low, for_b)  # first, or the compiler waits after every instruction
        tl.store(ForLow + (strip * tokens + rows) * RANK + ranks, product(grad, b), mask=in_low)
        if Gain is not None:
            tl.store(Cast + at, (grad.to(tl.float32) * gain).to(Cast.dtype.element_ty), mask=inside)
    tl.store(ForB + (share * WIDTH + columns[:, None]) * RANK + ranks, for_b, mask=in_b)


@triton.jit
def _sum_parts(Parts, Total, factor, size, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for _ in tl.static_range(COUNT):
        total += tl.load(Parts + at, mask=at < size)
        Parts += size
    tl.store(Total + at, total * factor, mask=at < size)
