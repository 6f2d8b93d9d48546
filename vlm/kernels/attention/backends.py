"""The GPU's ways to do packed attention, and the choice between them for one micro-batch.

Each takes contiguous q (T, H, D), k and v (T, Hkv, D). `forward` gives the output and H * T log-sum-exps, in a
layout that only the same backend's `backward` reads.
"""

from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from vlm.console import warn_once
from vlm.kernels.allocator import upload

Gradients = tuple[Tensor, Tensor, Tensor]

# cuDNN builds a plan for each new shape, so it gets only the long, round lengths that come again and again.
CUDNN_ROW_MULTIPLE = 512
CUDNN_HEAD_SIZES = {9: range(65, 129), 10: range(129)}  # by generation; on Hopper ours is faster for small heads


@dataclass(frozen=True)
class Triton:
    """Our own kernels. They alone take shared prefixes, spans, capped scores and fp32."""

    visible_until: Tensor
    group_start: Tensor
    shared: bool
    scale: float
    cap: float = 0.0

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        from vlm.kernels.attention import fused, tiles

        tile = tiles.tiling(q.device, q.dtype, q.shape[2]).forward
        return fused.forward(q, k, v, tiles.Task(**vars(self)), tile)

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> Gradients:
        from vlm.kernels.attention import fused, tiles

        _, queries, keys = tiles.tiling(q.device, q.dtype, q.shape[2])
        saved, task = (q, k, v, grad, lse), tiles.Task(**vars(self))
        dq, delta = fused.query_gradient(saved, out, task, queries)
        return dq, *fused.key_gradient(saved, delta, task, keys)


@dataclass(frozen=True)
class Cudnn:
    """For a stream of samples that all have the same length."""

    length: int
    scale: float

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            *map(self._rows, (q, k, v)), attn_bias=None, compute_log_sumexp=True, is_causal=True, scale=self.scale
        )
        return self._stream(out), lse.flatten()

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> Gradients:
        no_seed = q.new_empty((), dtype=torch.int64)
        dq, dk, dv = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            *map(self._rows, (grad, q, k, v, out)),
            logsumexp=lse.view(-1, q.shape[1], self.length, 1),
            philox_seed=no_seed,
            philox_offset=no_seed,
            attn_bias=None,
            cum_seq_q=None,
            cum_seq_k=None,
            max_q=self.length,
            max_k=self.length,
            dropout_p=0.0,
            is_causal=True,
            scale=self.scale,
        )
        return self._stream(dq), self._stream(dk), self._stream(dv)

    def _rows(self, x: Tensor) -> Tensor:
        return x.unflatten(0, (-1, self.length)).transpose(1, 2)

    def _stream(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2).flatten(0, 1).contiguous()


@dataclass(frozen=True)
class Flash:
    """Variable-length FlashAttention-2: the flash-attn package's if it is installed, else PyTorch's copy."""

    groups: Tensor
    scale: float

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        layout = self._layout(q.device)
        if package := _flash_attn():
            out, lse, *_ = package._flash_attn_varlen_forward(q, k, v, *layout, 0.0, self.scale, causal=True)
        else:
            out, lse, *_ = torch.ops.aten._flash_attention_forward(
                q, k, v, *layout, dropout_p=0.0, is_causal=True, return_debug_mask=False, scale=self.scale
            )
        return out, lse.flatten()

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> Gradients:
        layout, saved = self._layout(q.device), (grad, q, k, v, out, lse.view(q.shape[1], -1))
        no_seed = q.new_empty(2, dtype=torch.uint64)  # the kernel reads one even without dropout
        if package := _flash_attn():
            grads = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
            plain = {"window_size_left": -1, "window_size_right": -1, "softcap": 0.0, "alibi_slopes": None}
            package._flash_attn_varlen_backward(
                *saved, *grads, *layout, 0.0, self.scale, causal=True, deterministic=False, rng_state=no_seed, **plain
            )
            return grads
        return torch.ops.aten._flash_attention_backward(
            *saved, *layout, dropout_p=0.0, is_causal=True, rng_state=no_seed, unused=no_seed, scale=self.scale
        )

    def _layout(self, device: torch.device) -> tuple[Tensor, Tensor, int, int]:
        offsets, longest = upload(self.groups, device), int(self.groups.diff().max())
        return offsets, offsets, longest, longest


def choose(
    q: Tensor, visible_until: Tensor, group_start: Tensor, groups: Tensor, shared: Tensor, scale: float, cap: float
) -> Triton | Cudnn | Flash:
    """Reads only host tensors, so it never waits for the device."""
    is_plain = not shared and not cap and group_start.dim() == 1
    if q.is_cuda and q.dtype.itemsize == 2 and q.shape[2] % 8 == 0 and is_plain:
        generation = torch.cuda.get_device_capability(q.device)[0]
        length, *others = set(groups.diff().tolist()) - {0}
        if not others and length % CUDNN_ROW_MULTIPLE == 0 and q.shape[2] in CUDNN_HEAD_SIZES.get(generation, ()):
            return Cudnn(length, scale)
        if generation != 9:  # FlashAttention-2 leaves Hopper's matrix instructions unused; elsewhere it is well tuned
            return Flash(groups, scale)
    return Triton(visible_until, group_start, bool(shared), scale, cap)


@cache
def _flash_attn() -> ModuleType | None:
    if find_spec("flash_attn") is None:
        return None
    try:
        return import_module("flash_attn.flash_attn_interface")
    except ImportError as error:
        warn_once(f"flash-attn does not load, so PyTorch's kernel is used. Build it again for this torch: {error}")
        return None
