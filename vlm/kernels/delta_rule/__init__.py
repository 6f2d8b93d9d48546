"""The gated delta rule over a flat stream of T tokens. Each of H heads has a state S of K × V numbers.

    S ← exp(log_decay[t]) · S                 or zero, where a sample starts
    S ← S + β[t] · k[t] (v[t] - k[t] S)ᵀ
    out[t] = q[t] S

q and k are (T, H, K), v is (T, H, V), and log_decay and β are (T, H). Keys have at most unit length, and queries are
already scaled. States are fp32, or fp64 for inputs of that type.
"""

from functools import cache
from importlib import import_module

import torch
from torch import Tensor

from vlm.batch import Boundaries
from vlm.console import warn_once
from vlm.kernels.delta_rule.chunked import solve_chunks
from vlm.kernels.support import use_triton

LARGEST_FUSED_KEY = 256


def delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, boundaries: Boundaries) -> Tensor:
    """The output (T, H, V), in the type of `v`."""
    if _use_fused(v.device, v.dtype, k.shape[2]):
        return _fused(q, k, v, log_decay, beta, boundaries.groups)
    return solve_chunks(k, v, log_decay, beta, boundaries.positions).read(q).to(v.dtype)


def delta_prefill(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, positions: Tensor, last: Tensor
) -> tuple[Tensor, Tensor]:
    """The output, and the states (B, H, K, V) after each of the B tokens `last`."""
    chunks = solve_chunks(k, v, log_decay, beta, positions)
    return chunks.read(q).to(v.dtype), chunks.states_after(last)


def delta_step(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor
) -> tuple[Tensor, Tensor]:
    """One more token for each of B samples with `states` (B, H, K, V): its output (B, H, V), and the new states."""
    query, key, value = (x.to(states.dtype)[:, :, None] for x in (q, k, v))
    states = states * log_decay.exp()[..., None, None]
    states = states + key.mT * (beta[..., None, None] * (value - key @ states))
    return (query @ states)[:, :, 0].to(v.dtype), states


@torch.compiler.assume_constant_result
def _use_fused(device: torch.device, dtype: torch.dtype, key_width: int) -> bool:
    """fp32 never does: flash-linear-attention would round its products to TF32."""
    if device.type != "cuda" or dtype.itemsize > 2:
        return False
    obstacle = f"keys wider than {LARGEST_FUSED_KEY}" if key_width > LARGEST_FUSED_KEY else None
    return use_triton("delta rule", device, dtype, obstacle) and _has_fla()


@cache
def _has_fla() -> bool:
    try:
        import_module("fla.ops.gated_delta_rule")
    except ImportError as error:
        warn_once(f"The delta rule runs in plain PyTorch, which is slower ({error}). Install fla-core for its kernel.")
        return False
    return True


@torch.compiler.disable
def _fused(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, groups: Tensor) -> Tensor:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    offsets = groups.long()
    on_device = offsets.pin_memory().to(v.device, non_blocking=True)
    row = (x[None] for x in (q, k, v, log_decay, beta))
    return chunk_gated_delta_rule(*row, scale=1.0, cu_seqlens=on_device, cu_seqlens_cpu=offsets)[0][0]
