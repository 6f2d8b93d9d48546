"""The gated delta rule over a flat stream of T tokens. Each of H heads has a state S of K × V numbers.

    S ← exp(log_decay[t]) · S                 or zero, where a sample starts
    S ← S + β[t] · k[t] (v[t] - k[t] S)ᵀ
    out[t] = q[t] S

q and k are (T, H, K), v is (T, H, V), and log_decay and β are (T, H). Keys have at most unit length, and queries are
already scaled. States are fp32, or fp64 for inputs of that type.
"""

from typing import Any

import torch
from torch import Tensor

from vlm.batch import Boundaries
from vlm.kernels.delta_rule.chunked import solve_chunks
from vlm.kernels.support import use_triton

LARGEST_FUSED_KEY = 256


def delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, boundaries: Boundaries) -> Tensor:
    """The output (T, H, V), in the type of `v`."""
    obstacle = f"keys wider than {LARGEST_FUSED_KEY}" if k.shape[2] > LARGEST_FUSED_KEY else None
    if v.dtype.itemsize == 2 and use_triton("the delta rule", v.device, v.dtype, obstacle):
        return fused_delta_rule(q, k, v, log_decay.float(), beta.float(), boundaries.groups)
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


@torch.library.custom_op("vlm::delta_rule", mutates_args=())
def fused_delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, groups: Tensor) -> Tensor:
    """The GPU's path. The gates are fp32, and `groups` are the samples' offsets, on the host."""
    from vlm.kernels.delta_rule import fused

    return fused.forward(*(each.contiguous() for each in (q, k, v, log_decay, beta, groups)))


@torch.library.custom_op("vlm::delta_rule_backward", mutates_args=())
def _gradients(grad: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    from vlm.kernels.delta_rule import fused

    return fused.backward(*(each.contiguous() for each in (grad, *inputs)))


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(grad, list(ctx.saved_tensors)), None


fused_delta_rule.register_autograd(_backward, setup_context=_save)
fused_delta_rule.register_fake(lambda q, k, v, *_: v.new_empty(v.shape))
_gradients.register_fake(lambda grad, inputs: [each.new_empty(each.shape) for each in inputs[:5]])
