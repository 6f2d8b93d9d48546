"""A causal depthwise convolution over a flat stream, which stops at the start of each sample.

Weights are (channels, K) with the newest token's tap last, as `nn.Conv1d` keeps them. Sums are taken in fp32 or better.
The taps are few, so shifted products are all it takes: `torch.compile` fuses them with the activation that follows.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def causal_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor) -> Tensor:
    """(T, channels) → (T, channels). A token at position p sees itself and at most p tokens before it."""
    wide = torch.promote_types(x.dtype, torch.float32)
    *older, newest = weight.to(wide).T.contiguous()
    out = x.to(wide) * newest if bias is None else torch.addcmul(bias.to(wide), x.to(wide), newest)
    padded = F.pad(x, (0, 0, len(older), 0))  # backward keeps it, so it stays narrow
    for start, tap in enumerate(older):
        visible = positions[:, None] >= len(older) - start
        out = torch.addcmul(out, padded[start : start + x.shape[0]].to(wide) * visible, tap)
    return out.to(x.dtype)


def last_window(x: Tensor, positions: Tensor, last: Tensor, taps: int) -> Tensor:
    """The (S, taps, channels) inputs that end at each of the S tokens `last`, with zeros before a sample's start."""
    back = torch.arange(taps - 1, -1, -1, device=x.device)
    window = x[(last[:, None] - back).clamp(min=0)]
    return window.masked_fill((back > positions[last, None])[..., None], 0)


def convolution_step(x: Tensor, weight: Tensor, bias: Tensor | None, window: Tensor) -> tuple[Tensor, Tensor]:
    """One more token (S, channels) for each of S samples: its output, and the `window` moved on by one."""
    wide = torch.promote_types(x.dtype, torch.float32)
    window = torch.cat([window[:, 1:], x[:, None]], dim=1)
    out = (window.to(wide) * weight.to(wide).T).sum(1)
    return (out if bias is None else out + bias).to(x.dtype), window
