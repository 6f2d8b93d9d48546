"""Causal attention over a packed stream, with the scores softly capped: cap · tanh(scale · q·k / cap).

A GPU has the Triton kernel. PyTorch's fused attention has no cap, so elsewhere a tile of queries at a time meets the
keys from its first sample's start on. The backward pass computes the weights again, so memory is linear in the stream.
"""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.batch import Boundaries
from vlm.kernels.attention import LARGEST_HEAD, fused_attention
from vlm.kernels.support import use_triton

QUERIES_IN_A_TILE = {"cpu": 64, "cuda": 512}


def capped_attention(q: Tensor, k: Tensor, v: Tensor, boundaries: Boundaries, scale: float, cap: float) -> Tensor:
    """q and k (T, H, K), and v (T, H, V) -> (T, H, V), with K at most V."""
    obstacle = f"heads larger than {LARGEST_HEAD}" if v.shape[2] > LARGEST_HEAD else None
    if use_triton("attention", q.device, q.dtype, obstacle):
        if missing := v.shape[2] - k.shape[2]:
            q, k = F.pad(q, (0, missing)), F.pad(k, (0, missing))
        return fused_attention(q, k, v, boundaries, scale, cap)
    wide = torch.promote_types(v.dtype, torch.float32)
    by_head = (x.transpose(0, 1).to(wide).contiguous() for x in (q.to(wide) * (scale / cap), k, v))
    return _forward(*by_head, boundaries.visible_until, boundaries.groups, cap).transpose(0, 1).to(v.dtype)


def _tiles(
    q: Tensor, k: Tensor, until: Tensor, groups: Tensor, cap: float
) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """Each tile's queries and keys, and its (H, queries, keys) tanh and weights."""
    starts, size = groups.tolist(), QUERIES_IN_A_TILE["cuda" if q.is_cuda else "cpu"]
    index = torch.arange(q.shape[1], device=q.device)
    for first in range(0, q.shape[1], size):
        rows, keys = slice(first, first + size), slice(starts[bisect_right(starts, first) - 1], first + size)
        hidden = (index[keys] > index[rows, None]) | (index[rows, None] >= until[keys])
        squashed = (q[:, rows] @ k[:, keys].mT).tanh_()
        mask = q.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        yield rows, keys, squashed, mask.add(squashed, alpha=cap).softmax(dim=2)


# As operators, the loops are opaque to torch.compile. Their tensors are (H, T, width).
@torch.library.custom_op("vlm::capped_attention", mutates_args=())
def _forward(q: Tensor, k: Tensor, v: Tensor, until: Tensor, groups: Tensor, cap: float) -> Tensor:
    out = torch.empty_like(v)
    for rows, keys, _, weights in _tiles(q, k, until, groups, cap):
        out[:, rows] = weights @ v[:, keys]
    return out


@torch.library.custom_op("vlm::capped_attention_backward", mutates_args=())
def _backward(grad: Tensor, saved: list[Tensor], cap: float) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, until, groups, out = saved
    dq, dk, dv = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
    baseline = (grad * out).sum(2, keepdim=True)
    for rows, keys, squashed, weights in _tiles(q, k, until, groups, cap):
        dv[:, keys] += weights.mT @ grad[:, rows]
        for_scores = (grad[:, rows] @ v[:, keys].mT).sub_(baseline[:, rows]).mul_(weights)
        for_products = torch.ops.aten.tanh_backward(for_scores, squashed)
        dq[:, rows] = for_products @ k[:, keys]
        dk[:, keys] += for_products.mT @ q[:, rows]
    return dq.mul_(cap), dk.mul_(cap), dv


@_forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(v)


@_backward.register_fake
def _(grad: Tensor, saved: list[Tensor], cap: float) -> tuple[Tensor, ...]:
    return tuple(torch.empty_like(x) for x in saved[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.cap = inputs
    ctx.save_for_backward(*tensors, output)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(grad.contiguous(), list(ctx.saved_tensors), ctx.cap), None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
