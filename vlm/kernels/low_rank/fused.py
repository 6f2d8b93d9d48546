# mypy: allow-untyped-defs
"""Both thin products in Triton. A program goes down a strip of columns, and adds nothing atomically."""

import triton
import triton.language as tl
from torch import Tensor

from vlm.kernels.attention.tiles import product

ROWS, WARPS, STAGES = 64, 4, 2


def gradients(grad: Tensor, low: Tensor, b: Tensor, for_low: Tensor, for_b: Tensor, columns: int) -> None:
    width, rank = b.shape
    _both_gradients[len(for_low), len(for_b)](
        grad, low, b, for_low, for_b, len(grad), *low.stride(), WIDTH=width, RANK=rank,
        SIDE=max(16, triton.next_power_of_2(rank)), ROWS=ROWS, COLUMNS=columns, num_warps=WARPS, num_stages=STAGES,
    )  # fmt: skip


@triton.jit
def _both_gradients(
    Grad, Low, B, ForLow, ForB, tokens, low_down, low_across,
    WIDTH: tl.constexpr, RANK: tl.constexpr, SIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    strip, share = tl.program_id(0), tl.program_id(1)
    columns, ranks = strip * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, SIDE)[None, :]
    in_b = (columns < WIDTH)[:, None] & (ranks < RANK)
    b = tl.load(B + columns[:, None] * RANK + ranks, mask=in_b, other=0.0)
    for_b = tl.zeros([COLUMNS, SIDE], tl.float32)
    for start in range(share * ROWS, tokens, tl.num_programs(1) * ROWS):
        rows = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        in_low, in_grad = (rows < tokens) & (ranks < RANK), (rows < tokens) & (columns < WIDTH)[None, :]
        grad = tl.load(Grad + rows * WIDTH + columns[None, :], mask=in_grad, other=0.0)
        low = tl.load(Low + rows * low_down + ranks * low_across, mask=in_low, other=0.0)
        for_b = product(tl.trans(grad), low, for_b)
        tl.store(ForLow + (strip * tokens + rows) * RANK + ranks, product(grad, b), mask=in_low)
    tl.store(ForB + (share * WIDTH + columns[:, None]) * RANK + ranks, for_b, mask=in_b)
