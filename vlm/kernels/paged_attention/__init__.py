"""Attention of one new token for each of B sequences, to keys and values that lie anywhere in a pool of pages.

q is (B, H, K), the keys are (pages, key heads, K) and the values (pages, value heads, V). Each count of heads divides
the one before. With a `cap`, each scaled score s becomes cap · tanh(s / cap).
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.kernels.attention import LARGEST_HEAD
from vlm.kernels.support import use_triton

# On a CPU, a copy this small is still in the core's cache when it is read.
BYTES_GATHERED = {"cpu": 1 << 20, "cuda": 1 << 28}


class PageTable(NamedTuple):
    pages: Tensor  # (seats, at least the longest length) int32
    seats: Tensor  # (B,) each sequence's row of it
    lengths: Tensor  # (B,)


class Turn(NamedTuple):
    """What `store.turn_and_store` does to queries and keys: an RMSNorm if there are gains, and RoPE on all channels."""

    rotation: Tensor
    q_gain: Tensor | None = None
    k_gain: Tensor | None = None
    eps: float = 0.0


def paged_attention(
    q: Tensor, keys: Tensor, values: Tensor, table: PageTable, scale: float, cap: float = 0.0
) -> Tensor:
    """(B, H, V)."""
    if not is_fused(q.device, q.dtype, max(q.shape[2], values.shape[2])):
        return reference_paged_attention(q, keys, values, table, scale, cap)
    from vlm.kernels.paged_attention.fused import attend

    return attend(q.contiguous(), keys, values, *table, scale, cap)


def is_fused(device: torch.device, dtype: torch.dtype, head_width: int) -> bool:
    """The fused kernel never waits for the host, so a CUDA graph can hold it."""
    obstacle = f"heads larger than {LARGEST_HEAD}" if head_width > LARGEST_HEAD else None
    return use_triton("attention", device, dtype, obstacle)


def reference_paged_attention(
    q: Tensor, keys: Tensor, values: Tensor, table: PageTable, scale: float, cap: float = 0.0
) -> Tensor:
    """Copies the pages of a few sequences at a time."""
    lengths = table.lengths.tolist()
    pages = table.pages[:, : max(lengths)].index_select(0, table.seats)
    visible = torch.arange(max(lengths), device=q.device) < table.lengths[:, None]
    pages = pages.where(visible, pages[:, :1])  # a weight of zero would not hide another sequence's infinity
    size = max(1, BYTES_GATHERED["cpu" if q.is_cpu else "cuda"] // (max(lengths) * (keys[0].nbytes + values[0].nbytes)))
    # The query heads of a group stand where several queries would, so that no key is repeated.
    grouped, outputs = q.unflatten(1, (keys.shape[1], -1)), []
    for start in range(0, len(q), size):
        rows = slice(start, start + size)
        shortest, longest = min(lengths[rows]), max(lengths[rows])
        own = pages[rows, :longest].flatten()
        k, v = (pool.index_select(0, own).view(-1, longest, *pool.shape[1:]).transpose(1, 2) for pool in (keys, values))
        mask = None if shortest == longest else visible[rows, None, None, :longest]
        outputs.append(_attend(grouped[rows], k, v, mask, scale, cap))
    return torch.cat(outputs).flatten(1, 2)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, cap: float) -> Tensor:
    if v.shape[1] < k.shape[1]:
        v = v.repeat_interleave(k.shape[1] // v.shape[1], dim=1)
    if not cap:
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = cap * (q.to(wide) @ k.to(wide).mT * (scale / cap)).tanh()
    return (scores if mask is None else scores.where(mask, -torch.inf)).softmax(dim=3).to(v.dtype) @ v
