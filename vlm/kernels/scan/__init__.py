"""Mamba-1's selective scan over a flat stream of T tokens and E channels, each with a state of N numbers.

    Δ = softplus(delta + delta_bias)
    h[t] = exp(Δ[t]·A) · h[t-1] + Δ[t] · x[t] · B[t]      with no h[t-1] where positions[t] is 0
    out[t] = (h[t] @ C[t] + D · x[t]) · silu(gate[t])

x, delta and gate are (T, E); B and C are (T, N); A is (E, N) and negative; delta_bias and D are (E,).
All arithmetic is in fp32, or in fp64 for inputs of that type.
"""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.kernels.scan import reference
from vlm.kernels.support import use_triton


def selective_scan(
    x: Tensor, delta: Tensor, delta_bias: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, gate: Tensor,
    positions: Tensor,
) -> Tensor:  # fmt: skip
    """The output (T, E), in the type of `x`."""
    wide = torch.promote_types(x.dtype, torch.float32)
    delta_bias, A, B, C, D = (small.to(wide) for small in (delta_bias, A, B, C, D))
    return _forward([x, delta, delta_bias, A, B, C, D, gate], positions)[0]


def last_states(
    x: Tensor, delta: Tensor, delta_bias: Tensor, A: Tensor, B: Tensor, positions: Tensor, last: Tensor
) -> Tensor:
    """The states (S, E, N) after each of the S tokens `last`, which belong to different samples."""
    wide = torch.promote_types(x.dtype, torch.float32)
    step = F.softplus(delta.to(wide) + delta_bias)
    back = last[:, None] - torch.arange(len(x), device=x.device)
    member = ((back >= 0) & (back <= positions[last, None])).to(wide)
    # A token's part of the state decays by the steps that follow it. Their sum is a difference of long sums: fp64.
    elapsed = step.cumsum(0, dtype=torch.float64)
    remaining = (elapsed[last[member.argmax(0)]] - elapsed).clamp(min=0).to(wide)
    drive = step * x
    return torch.stack([(member * b) @ ((remaining * a).exp() * drive) for a, b in zip(A.T, B.T, strict=True)], dim=-1)


def scan_step(
    x: Tensor, delta: Tensor, delta_bias: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, gate: Tensor,
    states: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """One more token for each of S samples with `states` (S, E, N): its output (S, E), and the new states."""
    step = F.softplus(delta.to(states.dtype) + delta_bias)
    states = (step[..., None] * A).exp() * states + (step * x)[..., None] * B[:, None]
    y = (states * C[:, None]).sum(-1) + x.to(states.dtype) * D
    return (y * F.silu(gate.to(states.dtype))).to(x.dtype), states


def _passes(x: Tensor) -> ModuleType:
    """The module that scans `x`. Either one has `forward`, `backward` and `CHUNK`."""
    if not use_triton("scan", x.device, x.dtype):
        return reference
    from vlm.kernels.scan import fused

    return fused


# As operators, the passes are opaque to torch.compile, which would otherwise unroll the loops over T.
@torch.library.custom_op("vlm::scan_forward", mutates_args=())
def _forward(inputs: list[Tensor], positions: Tensor) -> tuple[Tensor, Tensor]:
    return _passes(inputs[0]).forward(*inputs, positions)


@torch.library.custom_op("vlm::scan_backward", mutates_args=())
def _backward(d_out: Tensor, checkpoints: Tensor, inputs: list[Tensor], positions: Tensor) -> list[Tensor]:
    gradients = _passes(inputs[0]).backward(d_out, checkpoints, *inputs, positions)
    return [gradient.to(tensor.dtype).contiguous() for gradient, tensor in zip(gradients, inputs, strict=True)]


@_forward.register_fake
def _forward_shapes(inputs: list[Tensor], positions: Tensor) -> tuple[Tensor, Tensor]:
    x, A = inputs[0], inputs[3]
    chunk = _passes(x).CHUNK
    return x.new_empty(x.shape), A.new_empty((x.shape[0] + chunk - 1) // chunk, *A.T.shape)


@_backward.register_fake
def _backward_shapes(d_out: Tensor, checkpoints: Tensor, inputs: list[Tensor], positions: Tensor) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs]


def _remember(ctx: Any, inputs: tuple[list[Tensor], Tensor], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1], *inputs[0], inputs[1])


def _differentiate(ctx: Any, d_out: Tensor, _: None) -> tuple[list[Tensor], None]:
    checkpoints, *inputs, positions = ctx.saved_tensors
    return _backward(d_out, checkpoints, inputs, positions), None


_forward.register_autograd(_differentiate, setup_context=_remember)
