# mypy: allow-untyped-defs
"""Flash attention's forward pass over a packed stream, in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.kernels.attention import tiles
from vlm.kernels.attention.tiles import (
    LOG2_E,
    Task,
    Tile,
    capped,
    key_offsets,
    load_tile,
    product,
    row_offsets,
    store_tile,
    visible,
)


def forward(q: Tensor, k: Tensor, v: Tensor, task: Task, tile: Tile) -> tuple[Tensor, Tensor]:
    """Gives the output (T, H, D), and each row's log-sum-exp in base 2, key head after key head (H * T,)."""
    heads = tiles.head_constants(q, k, task)
    plan = tiles.plan_keys(q, k, task, tile)
    out, lse = torch.empty_like(q), q.new_empty(q.shape[0] * q.shape[1], dtype=torch.float32)
    _forward[len(plan), k.shape[1]](
        q, k, v, out, lse, task.limits, plan, len(q), task.scale * LOG2_E, heads, **tile._asdict()
    )
    return out, lse


@triton.jit
def _forward(
    Q, K, V, Out, Lse, Limits, Plan, length, scale, HEADS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr
):
    GROUP: tl.constexpr = HEADS[1]
    index, head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)  # a sample's longest tiles first
    rows = index * ROWS + tl.arange(0, ROWS)
    valid = rows < length * GROUP
    start, masked, gap = tl.load(Plan + 3 * index), tl.load(Plan + 3 * index + 1), tl.load(Plan + 3 * index + 2)
    end = tl.minimum((index * ROWS + ROWS - 1) // GROUP + 1, length)

    q = load_tile(Q, row_offsets(rows, head, HEADS), valid, HEADS)
    # The largest score starts finite, since a row may see nothing in the first tiles.
    state = tl.zeros([ROWS, HEADS[3]], tl.float32), tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    for key in range(start, masked, KEYS):
        keys = key + tl.arange(0, KEYS)
        state = _visit(state, q, K, V, Limits, rows // GROUP, keys, head, length, scale, HEADS, MASKED=False)
    for key in range(masked, end - gap, KEYS):
        keys = key + tl.where(key > masked, gap, 0) + tl.arange(0, KEYS)
        state = _visit(state, q, K, V, Limits, rows // GROUP, keys, head, length, scale, HEADS, MASKED=True)

    out, largest, total = state
    store_tile(Out, row_offsets(rows, head, HEADS), valid, out * (1 / total)[:, None], HEADS)
    tl.store(Lse + head * length * GROUP + rows, largest + tl.log2(total), mask=valid)


@triton.jit
def _visit(state, q, K, V, Limits, tokens, keys, head, length, scale, HEADS: tl.constexpr, MASKED: tl.constexpr):
    """Folds one tile of keys into the running softmax."""
    out, largest, total = state
    offsets = key_offsets(keys, head, HEADS)
    scores, _ = capped(product(q, tl.trans(load_tile(K, offsets, keys < length, HEADS, MASKED))), HEADS[4])
    if MASKED:
        scores = tl.where(visible(tokens, keys, Limits, length, HEADS), scores, float("-inf"))
    new_largest = tl.maximum(largest, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_largest[:, None])
    shrink = tl.exp2(largest - new_largest)
    v = load_tile(V, offsets, keys < length, HEADS, MASKED)
    return product(weights.to(v.dtype), v, out * shrink[:, None]), new_largest, total * shrink + tl.sum(weights, 1)
