# mypy: allow-untyped-defs
"""Flash attention over a packed stream, in Triton.

In the backward pass, one kernel owns tiles of queries and one tiles of keys. Both recompute the weights, but neither
needs atomic additions, so the gradients are the same on every run.
"""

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
    last_key,
    load_tile,
    row_offsets,
    store_tile,
    visible,
)
from vlm.kernels.tiles import product


def forward(q: Tensor, k: Tensor, v: Tensor, task: Task, tile: Tile) -> tuple[Tensor, Tensor]:
    """Gives the output (T, H, D), and each row's log-sum-exp in base 2, key head after key head (H * T,)."""
    heads = tiles.head_constants(q, k, task)
    plan = tiles.plan_keys(q, k, task, tile)
    out, lse = torch.empty_like(q), q.new_empty(q.shape[0] * q.shape[1], dtype=torch.float32)
    constants = heads, *tiles.head_parts(heads)
    _forward[len(plan), k.shape[1]](
        q, k, v, out, lse, task.limits, plan, len(q), task.scale * LOG2_E, *constants, **tile._asdict()
    )
    return out, lse


@triton.jit
def _forward(
    Q, K, V, Out, Lse, Limits, Plan, length, scale,
    HEADS: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS[1]
    index, head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)  # a sample's longest tiles first
    rows = index * ROWS + tl.arange(0, ROWS)
    valid, offsets = rows < length * GROUP, row_offsets(rows, head, HEADS)
    start, masked, gap = tl.load(Plan + 3 * index), tl.load(Plan + 3 * index + 1), tl.load(Plan + 3 * index + 2)
    end = tl.minimum(last_key((index * ROWS + ROWS - 1) // GROUP, Limits, length, HEADS) + 1, length)

    queries = load_tile(Q, offsets, valid, MAIN), load_tile(Q + MAIN[2], offsets, valid, REST), rows // GROUP
    # The largest score starts finite, since a row may see nothing in the first tiles.
    largest, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    state = tl.zeros([ROWS, MAIN[3]], tl.float32), tl.zeros([ROWS, REST[3]], tl.float32), largest, total
    for key in range(start, masked, KEYS):
        keys = key + tl.arange(0, KEYS)
        state = _visit(state, queries, K, V, Limits, keys, head, length, scale, HEADS, MAIN, REST, MASKED=False)
    for key in range(masked, end - gap, KEYS):
        keys = key + tl.where(key > masked, gap, 0) + tl.arange(0, KEYS)
        state = _visit(state, queries, K, V, Limits, keys, head, length, scale, HEADS, MAIN, REST, MASKED=True)

    out, rest, largest, total = state
    store_tile(Out, offsets, valid, out * (1 / total)[:, None], MAIN)
    if REST[2]:
        store_tile(Out + MAIN[2], offsets, valid, rest * (1 / total)[:, None], REST)
    tl.store(Lse + head * length * GROUP + rows, largest + tl.log2(total), mask=valid)


@triton.jit
def _visit(
    state, queries, K, V, Limits, keys, head, length, scale,
    HEADS: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Folds one tile of keys into the running softmax."""
    out, rest, largest, total = state
    q, q_rest, tokens = queries
    offsets, valid = key_offsets(keys, head, HEADS), keys < length
    scores = product(q, tl.trans(load_tile(K, offsets, valid, MAIN, MASKED)))
    if REST[2]:
        scores = product(q_rest, tl.trans(load_tile(K + MAIN[2], offsets, valid, REST, MASKED)), scores)
    scores, _ = capped(scores, HEADS[4])
    if MASKED:
        scores = tl.where(visible(tokens, keys, Limits, length, HEADS), scores, float("-inf"))
    new_largest = tl.maximum(largest, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_largest[:, None])
    shrink, narrow = tl.exp2(largest - new_largest), weights.to(q.dtype)
    out = product(narrow, load_tile(V, offsets, valid, MAIN, MASKED), out * shrink[:, None])
    if REST[2]:
        rest = product(narrow, load_tile(V + MAIN[2], offsets, valid, REST, MASKED), rest * shrink[:, None])
    return out, rest, new_largest, total * shrink + tl.sum(weights, 1)


def query_gradient(saved: tuple[Tensor, ...], out: Tensor, task: Task, tile: Tile) -> tuple[Tensor, Tensor]:
    """From `saved`, which is (q, k, v, out's gradient, lse), gives q's gradient and each row's out . gradient."""
    q, k, _, _, lse = saved
    heads = tiles.head_constants(q, k, task)
    plan = tiles.plan_keys(q, k, task, tile)
    dq, delta = torch.empty_like(q), torch.empty_like(lse)
    _query_gradient[len(plan), k.shape[1]](
        *saved,
        out,
        delta,
        dq,
        task.limits,
        plan,
        len(q),
        task.scale,
        task.scale * LOG2_E,
        heads,
        **tile._asdict(),
    )
    return dq, delta


def key_gradient(saved: tuple[Tensor, ...], delta: Tensor, task: Task, tile: Tile) -> tuple[Tensor, Tensor]:
    """Gives the gradients of k and v."""
    q, k, v, _, _ = saved
    heads = tiles.head_constants(q, k, task)
    dk, dv = torch.empty_like(k), torch.empty_like(v)
    _key_gradient[triton.cdiv(len(k), tile.KEYS), k.shape[1]](
        *saved, delta, dk, dv, task.visible_until, len(q), task.scale, task.scale * LOG2_E, heads, **tile._asdict()
    )
    return dk, dv


@triton.jit
def _query_gradient(
    Q, K, V, DOut, Lse, Out, Delta, DQ, Limits, Plan, length, scale, log2_scale,
    HEADS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS[1]
    index, head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)
    rows = index * ROWS + tl.arange(0, ROWS)
    valid = rows < length * GROUP
    start, masked, gap = tl.load(Plan + 3 * index), tl.load(Plan + 3 * index + 1), tl.load(Plan + 3 * index + 2)
    end = tl.minimum(last_key((index * ROWS + ROWS - 1) // GROUP, Limits, length, HEADS) + 1, length)

    offsets = row_offsets(rows, head, HEADS)
    q, dout = load_tile(Q, offsets, valid, HEADS), load_tile(DOut, offsets, valid, HEADS)
    delta = tl.sum(dout.to(tl.float32) * load_tile(Out, offsets, valid, HEADS).to(tl.float32), 1)
    tl.store(Delta + head * length * GROUP + rows, delta, mask=valid)
    lse = tl.load(Lse + head * length * GROUP + rows, mask=valid, other=0.0)

    queries = q, dout, lse, delta, rows // GROUP
    dq = tl.zeros([ROWS, HEADS[3]], tl.float32)
    for key in range(start, masked, KEYS):
        keys = key + tl.arange(0, KEYS)
        dq = _visit_keys(dq, queries, K, V, Limits, keys, head, length, log2_scale, HEADS, MASKED=False)
    for key in range(masked, end - gap, KEYS):
        keys = key + tl.where(key > masked, gap, 0) + tl.arange(0, KEYS)
        dq = _visit_keys(dq, queries, K, V, Limits, keys, head, length, log2_scale, HEADS, MASKED=True)
    store_tile(DQ, row_offsets(rows, head, HEADS), valid, dq * scale, HEADS)


@triton.jit
def _visit_keys(dq, queries, K, V, Limits, keys, head, length, log2_scale, HEADS: tl.constexpr, MASKED: tl.constexpr):
    q, dout, lse, delta, tokens = queries
    offsets = key_offsets(keys, head, HEADS)
    k, v = load_tile(K, offsets, keys < length, HEADS, MASKED), load_tile(V, offsets, keys < length, HEADS, MASKED)
    scores, dweights = product(q, tl.trans(k)), product(dout, tl.trans(v))
    scores, slope = capped(scores, HEADS[4])
    weights = tl.exp2(scores * log2_scale - lse[:, None])
    if MASKED:
        weights = tl.where(visible(tokens, keys, Limits, length, HEADS), weights, 0.0)
    return product((slope * weights * (dweights - delta[:, None])).to(k.dtype), k, dq)


@triton.jit
def _key_gradient(
    Q, K, V, DOut, Lse, Delta, DK, DV, Until, length, scale, log2_scale,
    HEADS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS[1]
    first, head = tl.program_id(0) * KEYS, tl.program_id(1)
    keys = first + tl.arange(0, KEYS)
    valid = keys < length
    until = tl.load(Until + keys, mask=valid, other=0)
    k = load_tile(K, key_offsets(keys, head, HEADS), valid, HEADS)
    v = load_tile(V, key_offsets(keys, head, HEADS), valid, HEADS)

    since, start, latest = keys, first, first + KEYS
    if HEADS[6]:
        since = tl.load(Until + length + keys, mask=valid, other=length)
        start, latest = tl.min(since), tl.max(since)
    # The rows from `clear` on, `gap` of them, see every key of the tile. Those before and after need the mask.
    clear = start * GROUP + ((latest - start) * GROUP + ROWS - 1) // ROWS * ROWS
    gap = tl.maximum(tl.min(until) * GROUP - clear, 0) // ROWS * ROWS
    queries = Q, DOut, Lse + head * length * GROUP, Delta + head * length * GROUP
    tile = k, v, since * GROUP, until * GROUP
    grads = tl.zeros([KEYS, HEADS[3]], tl.float32), tl.zeros([KEYS, HEADS[3]], tl.float32)
    for row in range(start * GROUP, tl.max(until) * GROUP - gap, ROWS):
        rows = row + tl.where(row >= clear, gap, 0) + tl.arange(0, ROWS)
        grads = _visit_rows(grads, tile, queries, rows, head, length, log2_scale, HEADS, MASKED=True)
    for row in range(clear, clear + gap, ROWS):
        rows = row + tl.arange(0, ROWS)
        grads = _visit_rows(grads, tile, queries, rows, head, length, log2_scale, HEADS, MASKED=False)
    store_tile(DK, key_offsets(keys, head, HEADS), valid, grads[0] * scale, HEADS)
    store_tile(DV, key_offsets(keys, head, HEADS), valid, grads[1], HEADS)


@triton.jit
def _visit_rows(grads, tile, queries, rows, head, length, log2_scale, HEADS: tl.constexpr, MASKED: tl.constexpr):
    """Works on transposed (KEYS, ROWS) tiles, which are the left operands of the two gradients' products."""
    dk, dv = grads
    k, v, first_row, end_row = tile
    Q, DOut, Lse, Delta = queries
    offsets, valid = row_offsets(rows, head, HEADS), rows < length * HEADS[1]
    q, dout = load_tile(Q, offsets, valid, HEADS, MASKED), load_tile(DOut, offsets, valid, HEADS, MASKED)
    if MASKED:
        lse, delta = tl.load(Lse + rows, mask=valid, other=0.0), tl.load(Delta + rows, mask=valid, other=0.0)
    else:
        lse, delta = tl.load(Lse + rows), tl.load(Delta + rows)
    scores, dweights = product(k, tl.trans(q)), product(v, tl.trans(dout))
    scores, slope = capped(scores, HEADS[4])
    weights = tl.exp2(scores * log2_scale - lse[None, :])
    if MASKED:
        weights = tl.where((first_row[:, None] <= rows[None, :]) & (rows[None, :] < end_row[:, None]), weights, 0.0)
    dv = product(weights.to(q.dtype), dout, dv)
    return product((slope * weights * (dweights - delta[None, :])).to(q.dtype), q, dk), dv
