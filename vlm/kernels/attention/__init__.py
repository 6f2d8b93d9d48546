"""Causal attention over a packed stream, with grouped queries and shared prefixes."""

from torch import Tensor

from vlm.batch import Boundaries
from vlm.kernels.attention.reference import reference_attention


def attention(q: Tensor, k: Tensor, v: Tensor, boundaries: Boundaries, scale: float) -> Tensor:
    """q (T, H, D), k and v (T, Hkv, D) -> (T, H, D). `Boundaries` says who sees whom."""
    return reference_attention(q, k, v, boundaries.visible_until, boundaries.groups, scale)
