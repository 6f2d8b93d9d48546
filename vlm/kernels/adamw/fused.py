# mypy: allow-untyped-defs
"""AdamW on bf16 state with stochastic rounding, in one pass over memory."""

import triton
import triton.language as tl
from torch import Tensor

from vlm.kernels.adamw.reference import Update

BLOCK = 2048


def rounded_update(
    param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, grad_scale: Tensor, update: Update
) -> None:
    size = param.numel()
    _update[(triton.cdiv(size, BLOCK),)](param, grad, exp_avg, exp_avg_sq, grad_scale, size, *update, BLOCK)


@triton.jit(do_not_specialize=["seed"])
def _update(P, G, M, V, GradScale, size, beta1, beta2, decay, step_size, eps, seed, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * BLOCK
    at = start + tl.arange(0, BLOCK)
    inside = at < size
    g = tl.load(G + at, mask=inside).to(tl.float32) * tl.load(GradScale)
    m = beta1 * tl.load(M + at, mask=inside).to(tl.float32) + (1 - beta1) * g
    v = beta2 * tl.load(V + at, mask=inside).to(tl.float32) + (1 - beta2) * g * g
    p = decay * tl.load(P + at, mask=inside).to(tl.float32) - step_size * m / (tl.sqrt(v) + eps)

    # One draw of four words serves four elements: 16 bits for the weight, and 16 for the two moments.
    a, b, c, d = tl.randint4x(seed, (start // 4).to(tl.int32) + tl.arange(0, BLOCK // 4))
    noise = tl.interleave(tl.interleave(a, b), tl.interleave(c, d)).to(tl.uint32, bitcast=True)
    tl.store(P + at, _round(p, noise >> 16), mask=inside)
    tl.store(M + at, _round(m, noise & 0xFFFF), mask=inside)
    tl.store(V + at, _round(v, noise & 0xFFFF), mask=inside)


@triton.jit
def _round(x, noise):
    rounded = ((x.to(tl.uint32, bitcast=True) + noise) >> 16 << 16).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, x).to(tl.bfloat16)  # noise would carry a NaN's bits over into a zero
