# mypy: allow-untyped-defs
"""RoPE in Triton. A program reads one token's angles once for all heads, which the compiler's own kernel does not."""

import triton
import triton.language as tl
from torch import Tensor


def rotate_into(new_q: Tensor, new_k: Tensor, q: Tensor, k: Tensor, rotation: Tensor, backwards: bool) -> None:
    heads, half = (q.shape[1], k.shape[1]), rotation.shape[2]
    warps = 2 if heads[0] * half <= 2048 else 4
    _rotate[(len(q),)](new_q, new_k, q, k, rotation, backwards, *heads, half, num_warps=warps)


@triton.jit
def _rotate(
    NewQ, NewK, Q, K, Rotation, BACKWARDS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr
):
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    cos = tl.load(Rotation + token * 2 * HALF + columns, mask=columns < HALF)
    sin = tl.load(Rotation + token * 2 * HALF + HALF + columns, mask=columns < HALF) * (-1 if BACKWARDS else 1)
    _rotate_heads(NewQ, Q, token, columns, cos, sin, HEADS, HALF)
    _rotate_heads(NewK, K, token, columns, cos, sin, KV_HEADS, HALF)


@triton.jit
def _rotate_heads(New, X, token, columns, cos, sin, HEADS: tl.constexpr, HALF: tl.constexpr):
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    at, inside = (token * HEADS + heads) * 2 * HALF + columns, (heads < HEADS) & (columns < HALF)
    first, second = tl.load(X + at, mask=inside), tl.load(X + at + HALF, mask=inside)
    tl.store(New + at, first * cos - second * sin, mask=inside)
    tl.store(New + at + HALF, second * cos + first * sin, mask=inside)
