# mypy: allow-untyped-defs
"""Norms, and RMSNorm's backward pass, in Triton and at the speed of a copy. PyTorch's give a row too few threads."""

import triton
import triton.language as tl
from torch import Tensor

FEW_ROWS = 1024


def normalize(x: Tensor, gain: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """LayerNorm if there is a bias, and else RMSNorm."""
    out, rows, side = x.new_empty(x.shape), x.shape[:-1].numel(), triton.next_power_of_2(x.shape[-1])
    warps = min(max(side // (256 if rows < FEW_ROWS else 1024), 1), 16)
    _normalize[(rows,)](x.contiguous(), gain, bias, out, eps, x.shape[-1], side, num_warps=warps)
    return out


@triton.jit
def _normalize(X, Gain, Bias, Out, eps, WIDTH: tl.constexpr, SIDE: tl.constexpr):
    columns = tl.arange(0, SIDE)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    x = tl.load(X + at, mask=inside, other=0.0).to(tl.float32)
    if Bias is not None:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    y = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * tl.load(Gain + columns, mask=inside)
    if Bias is not None:
        y += tl.load(Bias + columns, mask=inside)
    tl.store(Out + at, y, mask=inside)


def gradients(
    x: Tensor, gain: Tensor, stream_grad: Tensor, norm_grad: Tensor, eps: float, total: Tensor, gain_parts: Tensor
) -> None:
    """Writes x's gradient to `total`. Each row of `gain_parts` gets the gain's gradient over a share of the tokens."""
    tensors, block = (x, gain, stream_grad, norm_grad, total, gain_parts), triton.next_power_of_2(x.shape[1])
    _gradients[(len(gain_parts),)](*tensors, len(x), eps, x.shape[1], block, num_warps=8)


@triton.jit
def _gradients(X, Gain, StreamGrad, NormGrad, Total, GainParts, rows, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gain = tl.load(Gain + columns, mask=inside, other=0.0).to(tl.float32)
    gain_grad = tl.zeros([BLOCK], tl.float32)
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=3 if BLOCK <= 8192 else 1):
        at = tl.cast(row, tl.int64) * WIDTH + columns
        x = tl.load(X + at, mask=inside, other=0.0).to(tl.float32)
        grad = tl.load(NormGrad + at, mask=inside, other=0.0).to(tl.float32)
        stream_grad = tl.load(StreamGrad + at, mask=inside, other=0.0).to(tl.float32)
        inverse_size = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        unit = x * inverse_size
        gain_grad += grad * unit
        grad *= gain
        tl.store(Total + at, stream_grad + inverse_size * (grad - unit * (tl.sum(grad * unit) / WIDTH)), mask=inside)
    tl.store(GainParts + tl.program_id(0) * WIDTH + columns, gain_grad, mask=inside)
