# mypy: allow-untyped-defs
"""The loss's passes in Triton: one read of the logits for the statistics, one read and write for the gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096


def statistics(logits: Tensor, targets: Tensor, columns: int) -> Tensor:
    """As `reference.statistics`."""
    rows, width = logits.shape
    out = logits.new_empty(3, rows, dtype=torch.float32)
    _statistics[(rows,)](logits, targets, out, width, columns, BLOCK, num_warps=8)
    return out


def to_gradient(logits: Tensor, targets: Tensor, columns: int, lse: Tensor, on_target: float, spread: float) -> None:
    """As `reference.to_gradient`."""
    rows, width = logits.shape
    grid = (rows * triton.cdiv(width, BLOCK),)
    _to_gradient[grid](logits, targets, lse, width, columns, float(on_target), float(spread), BLOCK, num_warps=8)


def multiply(gradient: Tensor, scale: Tensor) -> None:
    """PyTorch would round the scale to the gradient's type, and take three times as long."""
    _multiply[(triton.cdiv(gradient.numel(), BLOCK),)](gradient, scale, gradient.numel(), BLOCK)


@triton.jit
def _statistics(Logits, Targets, Out, width, columns, BLOCK: tl.constexpr):
    row, rows = tl.program_id(0), tl.num_programs(0)
    Logits += row.to(tl.int64) * width
    # Each lane keeps statistics of its own, so that the loop has no reduction across threads.
    largest = tl.full([BLOCK // 8], -1e30, tl.float32)
    total, summed = tl.zeros([BLOCK // 8], tl.float32), tl.zeros([BLOCK // 8], tl.float32)
    for start in range(0, columns, BLOCK):
        ids = start + 8 * tl.arange(0, BLOCK // 8)[:, None] + tl.arange(0, 8)[None, :]
        x = tl.load(Logits + ids, mask=ids < width).to(tl.float32)
        summed += tl.sum(tl.where(ids < columns, x, 0.0), 1)
        x = tl.where(ids < columns, x, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(x, 1))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(x - new_largest[:, None]), 1)
        largest = new_largest
    overall = tl.max(largest)
    target = tl.load(Targets + row)
    tl.store(Out + row, overall + tl.log(tl.sum(total * tl.exp(largest - overall))))
    tl.store(Out + rows + row, tl.load(Logits + target, mask=(target >= 0) & (target < columns), other=0.0))
    tl.store(Out + 2 * rows + row, tl.sum(summed))


@triton.jit
def _to_gradient(Logits, Targets, Lse, width, columns, on_target, spread, BLOCK: tl.constexpr):
    blocks = tl.cdiv(width, BLOCK)
    row = tl.program_id(0) // blocks
    ids = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    Logits += row.to(tl.int64) * width
    lse, target = tl.load(Lse + row), tl.load(Targets + row).to(tl.int32)
    x = tl.load(Logits + ids, mask=ids < width).to(tl.float32)
    gradient = tl.exp(x - lse) - tl.where(lse == float("inf"), 0.0, spread) - tl.where(ids == target, on_target, 0.0)
    tl.store(Logits + ids, tl.where(ids < columns, gradient, 0.0), mask=ids < width)


@triton.jit
def _multiply(X, Scale, size, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(X + at, tl.load(X + at, mask=at < size).to(tl.float32) * tl.load(Scale), mask=at < size)
