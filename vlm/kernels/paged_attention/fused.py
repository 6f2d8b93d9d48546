# mypy: allow-untyped-defs
"""Flash decoding in Triton. A sequence is split over several programs, since a few alone would leave the GPU idle."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.kernels.tiles import product, side_for

PROGRAMS, MOST_SPLITS = 512, 32
TILE_BYTES, WARPS, STAGES = 16384, 2, 2


def attend(
    q: Tensor, keys: Tensor, values: Tensor, pages: Tensor, seats: Tensor, lengths: Tensor, scale: float, cap: float
) -> Tensor:
    (count, heads, key_width), key_heads, (_, value_heads, value_width) = q.shape, keys.shape[1], values.shape
    splits = min(MOST_SPLITS, triton.next_power_of_2(triton.cdiv(PROGRAMS, count * key_heads)))
    rows, key_side, value_side = map(side_for, (heads // key_heads, key_width, value_width))
    out = q.new_empty(count, heads, value_width)
    sums = out if splits == 1 else q.new_empty(count, heads, splits, value_width, dtype=torch.float32)
    largest, totals = (q.new_empty(count, heads, splits, dtype=torch.float32) for _ in "lt")
    _attend_split[key_heads, count, splits](
        q, keys, values, pages, seats, lengths, sums, largest, totals, pages.stride(0), scale,
        CAP=cap, HEADS=heads, KEY_HEADS=key_heads, VALUE_HEADS=value_heads, KEY_WIDTH=key_width,
        VALUE_WIDTH=value_width, SPLITS=splits, ROWS=rows, KEY_SIDE=key_side, VALUE_SIDE=value_side,
        TOKENS=min(64, TILE_BYTES // (value_side * q.element_size())), num_warps=WARPS, num_stages=STAGES,
    )  # fmt: skip
    if splits > 1:
        _join_splits[(count * heads,)](sums, largest, totals, out, SPLITS=splits, WIDTH=value_width, SIDE=value_side)
    return out


@triton.jit(do_not_specialize_on_alignment=["Seats", "Lengths"])
def _attend_split(
    Q, K, V, Pages, Seats, Lengths, Sums, Largest, Totals, table_width, scale,
    CAP: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, SPLITS: tl.constexpr,
    ROWS: tl.constexpr, KEY_SIDE: tl.constexpr, VALUE_SIDE: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    key_head, sequence, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    value_head = key_head // (KEY_HEADS // VALUE_HEADS)
    length, table = tl.load(Lengths + sequence).to(tl.int32), Pages + tl.load(Seats + sequence) * table_width
    share = tl.cdiv(length, SPLITS * TOKENS) * TOKENS
    end = tl.minimum(length, (split + 1) * share)

    rows, key_channels, value_channels = tl.arange(0, ROWS), tl.arange(0, KEY_SIDE), tl.arange(0, VALUE_SIDE)
    heads, is_head = sequence * HEADS + key_head * GROUP + rows, rows < GROUP
    in_key, in_value = (key_channels < KEY_WIDTH)[None, :], (value_channels < VALUE_WIDTH)[None, :]
    q = tl.load(Q + heads[:, None] * KEY_WIDTH + key_channels[None, :], mask=is_head[:, None] & in_key, other=0.0)

    # The largest score starts finite, since a split may be empty.
    out, largest = tl.zeros([ROWS, VALUE_SIDE], tl.float32), tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    for start in range(split * share, end, TOKENS):
        tokens = start + tl.arange(0, TOKENS)
        is_token = tokens < end
        pages = tl.load(table + tokens, mask=is_token, other=0).to(tl.int64)[:, None]
        k_at = K + (pages * KEY_HEADS + key_head) * KEY_WIDTH + key_channels[None, :]
        scores = product(q, tl.trans(tl.load(k_at, mask=is_token[:, None] & in_key, other=0.0))) * scale
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
        scores = tl.where(is_token[None, :], scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        v_at = V + (pages * VALUE_HEADS + value_head) * VALUE_WIDTH + value_channels[None, :]
        v = tl.load(v_at, mask=is_token[:, None] & in_value, other=0.0)
        out = product(weights.to(v.dtype), v, out * shrink[:, None])
        largest, total = new_largest, total * shrink + tl.sum(weights, 1)

    parts = heads * SPLITS + split
    if SPLITS == 1:  # then the sums are the result
        out /= total[:, None]
    tl.store(Sums + parts[:, None] * VALUE_WIDTH + value_channels[None, :], out, mask=is_head[:, None] & in_value)
    tl.store(Largest + parts, largest, mask=is_head)
    tl.store(Totals + parts, total, mask=is_head)


@triton.jit
def _join_splits(Sums, Largest, Totals, Out, SPLITS: tl.constexpr, WIDTH: tl.constexpr, SIDE: tl.constexpr):
    head, channels = tl.program_id(0), tl.arange(0, SIDE)
    parts = head * SPLITS + tl.arange(0, SPLITS)
    largest = tl.load(Largest + parts)
    shrink = tl.exp(largest - tl.max(largest, 0))
    sums = tl.load(Sums + parts[:, None] * WIDTH + channels[None, :], mask=(channels < WIDTH)[None, :], other=0.0)
    out = tl.sum(sums * shrink[:, None], 0) / tl.sum(tl.load(Totals + parts) * shrink, 0)
    tl.store(Out + head * WIDTH + channels, out.to(Out.dtype.element_ty), mask=channels < WIDTH)
