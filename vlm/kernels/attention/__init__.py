"""Causal attention over a packed stream, with grouped queries and shared prefixes.

On a GPU it is one custom operator. A compiled block so has a single graph for every micro-batch, and the kernel
is chosen behind it, each time, from the boundaries.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from vlm.batch import Boundaries
from vlm.kernels.attention.backends import choose
from vlm.kernels.attention.reference import reference_attention, reference_span_attention
from vlm.kernels.support import use_triton

LARGEST_HEAD = 256
# If a compiled block made these on the host, the compiler would build C++ for them, which takes a minute or more.
NO_GROUPS, NOT_SHARED = torch.zeros(0, device="cpu"), torch.tensor(False, device="cpu")


def attention(q: Tensor, k: Tensor, v: Tensor, boundaries: Boundaries, scale: float) -> Tensor:
    """q (T, H, D), k and v (T, Hkv, D) -> (T, H, D). `Boundaries` says who sees whom."""
    obstacle = "heads larger than 256" if q.shape[2] > LARGEST_HEAD else None
    if q.numel() == 0 or not use_triton("attention", q.device, q.dtype, obstacle):
        return reference_attention(q, k, v, boundaries.visible_until, boundaries.groups, scale)
    return fused_attention(q, k, v, boundaries, scale)


class Spans(NamedTuple):
    """Query i sees the keys from `keys[0, i]` to `keys[1, i]`, which may lie after it. Neither end ever moves back."""

    keys: Tensor  # (2, T) int32
    queries: Tensor  # (2, T) int32, for each key the query after the last that sees it, and the first that does

    @classmethod
    def of(cls, first: Tensor, last: Tensor) -> "Spans":
        tokens = torch.arange(len(first), dtype=first.dtype, device=first.device)
        queries = torch.searchsorted(first, tokens, right=True), torch.searchsorted(last, tokens)
        return cls(torch.stack([first, last]).int(), torch.stack(queries).int())

    @classmethod
    def within(cls, offsets: Tensor, length: int) -> "Spans":
        """Each stretch between two of the (N + 1,) offsets sees all of itself."""
        after = torch.searchsorted(
            offsets, torch.arange(length, dtype=offsets.dtype, device=offsets.device), right=True
        )
        start, end = offsets[after - 1], offsets[after]
        return cls(torch.stack([start, end - 1]).int(), torch.stack([end, start]).int())

    @classmethod
    def from_table(cls, table: Tensor) -> "Spans":
        return cls(*table.T.contiguous().chunk(2))

    def table(self) -> Tensor:
        """(T, 4), for where a block takes only tensors that have the tokens first."""
        return torch.cat(self).T


def span_attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float) -> Tensor:
    """As `attention`, under any mask that `Spans` can describe. v may have another head size."""
    is_odd = q.shape[2] > LARGEST_HEAD or v.shape[2] != q.shape[2]
    if is_odd or not use_triton("attention", q.device, q.dtype):
        return reference_span_attention(q, k, v, spans.keys, scale)
    layout = spans.queries, spans.keys, NO_GROUPS, NOT_SHARED
    return _forward(q.contiguous(), k.contiguous(), v.contiguous(), *layout, scale, 0.0)[0]


def fused_attention(q: Tensor, k: Tensor, v: Tensor, boundaries: Boundaries, scale: float, cap: float = 0.0) -> Tensor:
    """The GPU's path. With a `cap`, each scaled score s becomes cap * tanh(s / cap)."""
    layout = boundaries.visible_until, boundaries.group_start, boundaries.groups, boundaries.shared
    return _forward(q.contiguous(), k.contiguous(), v.contiguous(), *layout, scale, cap)[0]


@torch.library.custom_op("vlm::attention", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    until: Tensor,
    start: Tensor,
    groups: Tensor,
    shared: Tensor,
    scale: float,
    cap: float,
) -> tuple[Tensor, Tensor]:
    return choose(q, until, start, groups, shared, scale, cap).forward(q, k, v)


@torch.library.custom_op("vlm::attention_backward", mutates_args=())
def _backward(grad: Tensor, saved: list[Tensor], scale: float, cap: float) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, until, start, groups, shared, out, lse = saved
    return choose(q, until, start, groups, shared, scale, cap).backward(grad, q, k, v, out, lse)


@_forward.register_fake
def _(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(q), q.new_empty(q.shape[0] * q.shape[1], dtype=torch.float32)


@_backward.register_fake
def _(grad: Tensor, saved: list[Tensor], *_: float) -> tuple[Tensor, ...]:
    return tuple(torch.empty_like(x) for x in saved[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale, ctx.cap = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(grad.contiguous(), list(ctx.saved_tensors), ctx.scale, ctx.cap), *[None] * 6


_forward.register_autograd(_differentiate, setup_context=_save)
