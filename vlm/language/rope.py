"""Rotary position embeddings, with each head's two halves as the pairs."""

import math
from functools import cache

import torch
from torch import Tensor

from vlm.config.architecture import RopeScaling


def rotation(positions: Tensor, head_width: int, theta: float, scaling: RopeScaling | None) -> Tensor:
    """(T,) -> (T, 2, 1, head_width): each channel's share of itself and of its partner, in fp32."""
    angles = positions[:, None, None].float() * _frequencies(head_width, theta, scaling, positions.device)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)], dim=1)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """x: (T, heads, head_width)."""
    cos, sin = rotation.unbind(1)
    exact = x.to(torch.promote_types(x.dtype, cos.dtype))
    partners = exact.unflatten(-1, (2, -1)).flip(-2).flatten(-2)  # compiles to plain loads, which a cat does not
    return (exact * cos + partners * sin).to(x.dtype)


@cache
def _frequencies(head_width: int, theta: float, scaling: RopeScaling | None, device: torch.device) -> Tensor:
    frequencies = 1.0 / theta ** (torch.arange(0, head_width, 2).float() / head_width)
    if scaling is not None:
        # Waves that turn often within the original context stay, slow ones are stretched, and those between blend.
        turns = frequencies * scaling.original_max_positions / (2 * math.pi)
        kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
        frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept)
    return frequencies.to(device)
