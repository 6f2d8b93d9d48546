# mypy: allow-untyped-defs
"""All that lies between a token's projections and its attention, in one kernel: norms, RoPE and the cache's writes."""

import triton
import triton.language as tl
from torch import Tensor

from vlm.kernels.paged_attention import Turn


def turn_and_store(q: Tensor, k: Tensor, v: Tensor, turn: Turn, keys: Tensor, values: Tensor, pages: Tensor) -> Tensor:
    """Returns the queries, and writes each token's keys and values to its page."""
    new_q, inputs = q.new_empty(q.shape), (each.contiguous() for each in (q, k, v, turn.rotation))
    _turn_and_store[(len(q),)](
        new_q, keys, values, pages, *inputs, turn.q_gain, turn.k_gain, turn.eps, q.shape[1], k.shape[1], q.shape[2] // 2
    )
    return new_q


@triton.jit(do_not_specialize_on_alignment=["Pages"])
def _turn_and_store(
    NewQ, Keys, Values, Pages, Q, K, V, Rotation, QGain, KGain, eps,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    page, Rotation = tl.load(Pages + token), Rotation + token * 2 * HALF
    QUERY: tl.constexpr = HEADS * 2 * HALF
    KEY: tl.constexpr = KEY_HEADS * 2 * HALF
    _turn(NewQ + token * QUERY, Q + token * QUERY, Rotation, QGain, eps, HEADS, HALF)
    _turn(Keys + page * KEY, K + token * KEY, Rotation, KGain, eps, KEY_HEADS, HALF)
    channels = tl.arange(0, triton.next_power_of_2(KEY))
    v = tl.load(V + token * KEY + channels, mask=channels < KEY)
    tl.store(Values + page * KEY + channels, v, mask=channels < KEY)


@triton.jit
def _turn(New, X, Rotation, Gain, eps, HEADS: tl.constexpr, HALF: tl.constexpr):
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    pairs = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    at, inside = heads * 2 * HALF + pairs, (heads < HEADS) & (pairs < HALF)
    first = tl.load(X + at, mask=inside, other=0.0).to(tl.float32)
    second = tl.load(X + at + HALF, mask=inside, other=0.0).to(tl.float32)
    cos, sin = tl.load(Rotation + pairs, mask=pairs < HALF), tl.load(Rotation + HALF + pairs, mask=pairs < HALF)
    if Gain is not None:
        inverse_size = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + eps)[:, None]
        first *= inverse_size * tl.load(Gain + pairs, mask=pairs < HALF)
        second *= inverse_size * tl.load(Gain + HALF + pairs, mask=pairs < HALF)
    tl.store(New + at, first * cos - second * sin, mask=inside)
    tl.store(New + at + HALF, second * cos + first * sin, mask=inside)
