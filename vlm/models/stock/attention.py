"""Attention for packed samples, as an implementation that transformers can be told to use.

A model states its mask as a function of two positions. Causal masks, windows and images that see themselves all give
each query one span of keys, and our kernel takes those spans, so no mask is ever as large as the stream squared.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from vlm.batch import Boundaries
from vlm.errors import RunError
from vlm.kernels.attention import Spans, span_attention

FOR_DECODERS = "vlm_spans"
FOR_TOWERS = "vlm_flash"  # a tower hands over its images' boundaries only if the name has "flash" in it
PAIRS_AT_ONCE = 2**25

_boundaries: ContextVar[Boundaries | None] = ContextVar("boundaries", default=None)


@contextmanager
def packed_as(boundaries: Boundaries) -> Iterator[None]:
    """Masks that are made inside keep these samples apart."""
    token = _boundaries.set(boundaries)
    try:
        yield
    finally:
        _boundaries.reset(token)


def _mask(mask_function: Callable[..., Tensor], **kwargs: Any) -> Tensor | None:
    """Spans travel as (1, 1, T, 4) int32, since models pass on whatever has the four dimensions of a finished mask."""
    if (boundaries := _boundaries.get()) is None:
        return sdpa_mask(mask_function=mask_function, **kwargs)
    starts, ends = boundaries.group_start, boundaries.visible_until
    offsets = torch.arange(int(boundaries.groups.diff().max()), dtype=torch.int32, device=starts.device)
    zero, found = offsets.new_zeros(1, 1), []
    for queries in torch.arange(len(starts), device=starts.device).split(max(1, PAIRS_AT_ONCE // len(offsets))):
        keys, end = starts[queries, None] + offsets, ends[queries, None]
        sees = mask_function(zero, zero, queries[:, None], keys.clamp_max(len(starts) - 1)) & (keys < end)
        found.append(torch.stack([keys.where(sees, end).amin(1), keys.where(sees, 0).amax(1), sees.sum(1).int()]))
    first, last, count = torch.cat(found, dim=1)
    if ((last - first + 1 != count).any() | (first.diff() < 0).any() | (last.diff() < 0).any()).item():
        raise RunError("This model's attention has gaps, so its samples cannot be packed. Set train.pack=false.")
    return Spans.of(first, last).table().contiguous()[None, None]


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """(1, heads, T, D) each -> (1, T, heads, D)."""
    if (offsets := kwargs.get("cu_seq_lens_q")) is not None:
        spans = Spans.within(offsets, query.shape[2])
    elif attention_mask is not None and attention_mask.dtype == torch.int32:
        spans = Spans.from_table(attention_mask[0, 0])
    else:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    if any(kwargs.get(name) is not None for name in ("s_aux", "position_bias", "softcap")):
        raise NotImplementedError("scores that are more than products")
    scale = kwargs.get("scaling") or query.shape[3] ** -0.5
    q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
    return span_attention(q, k, v, spans, scale)[None], None


AttentionInterface.register(FOR_DECODERS, _attention)
AttentionInterface.register(FOR_TOWERS, _attention)
AttentionMaskInterface.register(FOR_DECODERS, _mask)
AttentionMaskInterface.register(FOR_TOWERS, sdpa_mask)
