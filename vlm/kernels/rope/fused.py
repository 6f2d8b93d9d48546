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
    cos, sin = _load_halves(Rotation, tl.program_id(0), 1, HALF)
    sin *= -1 if BACKWARDS else 1
    _rotate_heads(NewQ, Q, cos, sin, HEADS, HALF)
    _rotate_heads(NewK, K, cos, sin, KV_HEADS, HALF)


@triton.jit
def _rotate_heads(New, X, cos, sin, HEADS: tl.constexpr, HALF: tl.constexpr):
    first, second = _load_halves(X, tl.program_id(0), HEADS, HALF)
    _store_halves(New, first * cos - second * sin, second * cos + first * sin, HEADS, HALF)


def norm_and_rotate(out: Tensor, x: Tensor, gain: Tensor, rotation: Tensor, eps: float) -> None:
    _normed[(len(x),)](out, x, gain, rotation, eps, x.shape[1], rotation.shape[2], num_warps=_warps(x))


def norm_and_rotate_backward(
    for_x: Tensor, for_gain: Tensor, grad: Tensor, x: Tensor, gain: Tensor, rotation: Tensor, eps: float
) -> None:
    tensors = for_x, for_gain if len(for_gain) else None, grad, x, gain, rotation
    _normed_backward[(len(x),)](*tensors, eps, x.shape[1], rotation.shape[2], num_warps=_warps(x))


def _warps(x: Tensor) -> int:
    return 2 if x.shape[1] * x.shape[2] <= 2048 else 4


@triton.jit
def _normed(Out, X, Gain, Rotation, eps, HEADS: tl.constexpr, HALF: tl.constexpr):
    first, second, _ = _unit_heads(X, eps, HEADS, HALF)
    first_gain, second_gain = _load_halves(Gain, 0, 1, HALF)
    cos, sin = _load_halves(Rotation, tl.program_id(0), 1, HALF)
    first, second = first * first_gain, second * second_gain
    _store_halves(Out, first * cos - second * sin, second * cos + first * sin, HEADS, HALF)


@triton.jit
def _normed_backward(ForX, ForGain, Grad, X, Gain, Rotation, eps, HEADS: tl.constexpr, HALF: tl.constexpr):
    first, second, inverse_size = _unit_heads(X, eps, HEADS, HALF)
    one, other = _load_halves(Grad, tl.program_id(0), HEADS, HALF)
    cos, sin = _load_halves(Rotation, tl.program_id(0), 1, HALF)
    one, other = one * cos + other * sin, other * cos - one * sin
    if ForGain is not None:
        _store_halves(ForGain, tl.sum(one * first, 0)[None, :], tl.sum(other * second, 0)[None, :], 1, HALF)
    first_gain, second_gain = _load_halves(Gain, 0, 1, HALF)
    one, other = one * first_gain, other * second_gain
    along = tl.sum(one * first + other * second, 1)[:, None] / (2 * HALF)
    _store_halves(ForX, inverse_size * (one - first * along), inverse_size * (other - second * along), HEADS, HALF)


@triton.jit
def _unit_heads(X, eps, HEADS: tl.constexpr, HALF: tl.constexpr):
    """The halves of this token's heads at a root mean square of 1, and the factor that gave them that."""
    first, second = _load_halves(X, tl.program_id(0), HEADS, HALF)
    inverse_size = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / (2 * HALF) + eps)
    return first * inverse_size, second * inverse_size, inverse_size


@triton.jit
def _load_halves(X, token, HEADS: tl.constexpr, HALF: tl.constexpr):
    at, inside = _first_halves(token, HEADS, HALF)
    first, second = tl.load(X + at, mask=inside, other=0.0), tl.load(X + at + HALF, mask=inside, other=0.0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def _store_halves(X, first, second, HEADS: tl.constexpr, HALF: tl.constexpr):
    at, inside = _first_halves(tl.program_id(0), HEADS, HALF)
    tl.store(X + at, first, mask=inside)
    tl.store(X + at + HALF, second, mask=inside)


@triton.jit
def _first_halves(token, HEADS: tl.constexpr, HALF: tl.constexpr):
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    columns = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    return (tl.cast(token, tl.int64) * HEADS + heads) * 2 * HALF + columns, (heads < HEADS) & (columns < HALF)
