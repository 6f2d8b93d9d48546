"""Causal attention over a packed stream, with grouped queries and shared prefixes.

On a GPU it is one custom operator. A compiled block so has a single graph for every micro-batch, and the kernel
is chosen behind it, each time, from the boundaries.
"""

from typing import Any

import torch
from torch import Tensor

from vlm.batch import Boundaries
from vlm.kernels.attention.backends import choose
from vlm.kernels.attention.reference import reference_attention
from vlm.kernels.support import use_triton

LARGEST_HEAD = 256


def attention(q: Tensor, k: Tensor, v: Tensor, boundaries: Boundaries, scale: float) -> Tensor:
    """q (T, H, D), k and v (T, Hkv, D) -> (T, H, D). `Boundaries` says who sees whom."""
    obstacle = "heads larger than 256" if q.shape[2] > LARGEST_HEAD else None
    if q.numel() == 0 or not use_triton("attention", q.device, q.dtype, obstacle):
        return reference_attention(q, k, v, boundaries.visible_until, boundaries.groups, scale)
    return fused_attention(q, k, v, boundaries, scale)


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
