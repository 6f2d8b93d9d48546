"""Draws a token for each row of logits, by inverting its distribution at a number that the row brings along."""

import torch
from torch import Tensor

from vlm.kernels.support import use_triton

COLDEST = 1e-30  # a temperature that leaves only the largest logits a chance
UNITS = 2.0**32  # Chances are counted in integers, which add up exactly in any order. So one of 0 is never drawn.


def is_fused(logits: Tensor) -> bool:
    return use_triton("sampling", logits.device, logits.dtype)


def draw(logits: Tensor, temperature: float, draws: Tensor) -> Tensor:
    """(B, vocabulary) and (B,) from [0, 1) on the host -> (B,)."""
    temperature = max(temperature, COLDEST)
    if is_fused(logits):
        from vlm.kernels.sampling.fused import draw_and_score

        return draw_and_score(logits, torch.stack([torch.full_like(draws, temperature), draws], dim=1))[:, 0].long()
    chances = ((logits - logits.amax(dim=-1, keepdim=True)) / temperature).exp()
    ends = (chances * UNITS).long().cumsum(dim=-1)
    points = (draws.to(logits.device)[:, None] * ends[:, -1:]).long()
    return torch.searchsorted(ends, points, right=True)[:, 0].clamp_max(logits.shape[1] - 1)
