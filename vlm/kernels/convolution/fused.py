# mypy: allow-untyped-defs
"""`convolved_heads` in Triton. A program has one head of a few tokens, and reads the earlier ones from the cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TOKENS = tl.constexpr(16)  # in a tile
TILES = tl.constexpr(8)  # over which a program sums the weight's gradient


def forward(x: Tensor, weight: Tensor, positions: Tensor, width: int, length: float) -> Tensor:
    out, shape = torch.empty_like(x), _shape(weight, width, length)
    _forward[_grid(x, width, 1)](out, x, weight, positions, len(x), length, shape)
    return out


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, positions: Tensor, width: int, length: float
) -> tuple[Tensor, Tensor]:
    for_sums, for_x, shape = torch.empty_like(x), torch.empty_like(x), _shape(weight, width, length)
    grid = _grid(x, width, TILES.value)
    parts = x.new_empty(grid[0], *weight.shape[::-1], dtype=torch.float32)
    _backward[grid](for_sums, parts, grad, x, weight, positions, len(x), length, shape)
    _spread[_grid(x, width, 1)](for_x, for_sums, weight, positions, len(x), shape)
    return for_x, parts.sum(0).T.to(weight.dtype).contiguous()


def _shape(weight: Tensor, width: int, length: float) -> tuple[tl.constexpr, ...]:
    """The kernels' SHAPE: channels, taps, a head's width, that as a tile's, and whether heads are scaled."""
    return tuple(map(tl.constexpr, (*weight.shape, width, triton.next_power_of_2(width), bool(length))))


def _grid(x: Tensor, width: int, tiles: int) -> tuple[int, int]:
    return triton.cdiv(len(x), TOKENS.value * tiles), x.shape[1] // width


@triton.jit
def _forward(Out, X, Weight, Positions, count, length, SHAPE: tl.constexpr):
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    sums = _convolved(X, Weight, Positions, tokens, count, SHAPE)
    out = sums * tl.sigmoid(sums)
    if SHAPE[4]:
        out *= length * _inverse_length(out)
    at, inside = _tile(tokens, tokens < count, SHAPE)
    tl.store(Out + at, out, mask=inside)


@triton.jit
def _backward(ForSums, Parts, Grad, X, Weight, Positions, count, length, SHAPE: tl.constexpr):
    """The gradient of the sums before the SiLU, and these tokens' share in the weight's."""
    first = tl.program_id(0) * TILES * TOKENS
    for start in range(first, first + TILES * TOKENS, TOKENS):
        tokens = start + tl.arange(0, TOKENS)
        at, inside = _tile(tokens, tokens < count, SHAPE)
        sums = _convolved(X, Weight, Positions, tokens, count, SHAPE)
        grad, opening = tl.load(Grad + at, mask=inside, other=0.0).to(tl.float32), tl.sigmoid(sums)
        if SHAPE[4]:
            inverse = _inverse_length(sums * opening)
            unit = sums * opening * inverse
            grad = length * inverse * (grad - unit * tl.sum(grad * unit, 1)[:, None])
        tl.store(ForSums + at, grad * opening * (1 + sums * (1 - opening)), mask=inside)

    tl.debug_barrier()
    channels, is_real = _channels(SHAPE)
    for back in tl.static_range(SHAPE[1]):
        total = tl.zeros([TOKENS, SHAPE[3]], tl.float32)
        for start in range(first, first + TILES * TOKENS, TOKENS):
            tokens = start + tl.arange(0, TOKENS)
            at, inside = _tile(tokens, tokens < count, SHAPE)
            total += tl.load(ForSums + at, mask=inside, other=0.0) * _earlier(X, Positions, tokens, back, count, SHAPE)
        part = tl.program_id(0) * SHAPE[1] + SHAPE[1] - 1 - back
        tl.store(Parts + tl.cast(part, tl.int64) * SHAPE[0] + channels, tl.sum(total, 0), mask=is_real)


@triton.jit
def _spread(ForX, ForSums, Weight, Positions, count, SHAPE: tl.constexpr):
    """Each token collects from the later ones that saw it."""
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    total = tl.zeros([TOKENS, SHAPE[3]], tl.float32)
    for back in tl.static_range(SHAPE[1]):
        sees = tl.load(Positions + tokens + back, mask=tokens + back < count, other=-1) >= back
        at, inside = _tile(tokens + back, sees, SHAPE)
        total += tl.load(ForSums + at, mask=inside, other=0.0) * _tap(Weight, back, SHAPE)
    at, inside = _tile(tokens, tokens < count, SHAPE)
    tl.store(ForX + at, total, mask=inside)


@triton.jit
def _convolved(X, Weight, Positions, tokens, count, SHAPE: tl.constexpr):
    sums = tl.zeros([TOKENS, SHAPE[3]], tl.float32)
    for back in tl.static_range(SHAPE[1]):
        sums += _earlier(X, Positions, tokens, back, count, SHAPE) * _tap(Weight, back, SHAPE)
    return sums


@triton.jit
def _earlier(X, Positions, tokens, back, count, SHAPE: tl.constexpr):
    """The inputs so many tokens back, or zeros before a sample's start."""
    sees = (tl.load(Positions + tokens, mask=tokens < count, other=-1) >= back) & (tokens >= back)
    at, inside = _tile(tokens - back, sees, SHAPE)
    return tl.load(X + at, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _tap(Weight, back, SHAPE: tl.constexpr):
    channels, is_real = _channels(SHAPE)
    return tl.load(Weight + channels * SHAPE[1] + SHAPE[1] - 1 - back, mask=is_real, other=0.0).to(tl.float32)[None, :]


@triton.jit
def _inverse_length(x):
    return tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None]


@triton.jit
def _tile(tokens, valid, SHAPE: tl.constexpr):
    channels, is_real = _channels(SHAPE)
    return tokens.to(tl.int64)[:, None] * SHAPE[0] + channels[None, :], valid[:, None] & is_real[None, :]


@triton.jit
def _channels(SHAPE: tl.constexpr):
    return tl.program_id(1) * SHAPE[2] + tl.arange(0, SHAPE[3]), tl.arange(0, SHAPE[3]) < SHAPE[2]
