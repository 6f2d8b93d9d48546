"""The selective scan in plain PyTorch, forward and backward.

Only the recurrence itself goes token by token. The rest is done for a chunk at once, in buffers that stay in the cache,
and the backward pass recomputes each chunk from the state that entered it. Decays are multiplied but never divided by,
so nothing overflows however fast a state forgets.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 32


def _softplus(x: Tensor) -> Tensor:
    return torch.logaddexp(x, x.new_zeros(()))  # F.softplus takes ten times as long on a CPU


class _Recurrence:
    """Computes the decays and the states of one chunk after another, each (tokens, N, E)."""

    def __init__(self, step: Tensor, drive: Tensor, A: Tensor, B: Tensor, positions: Tensor) -> None:
        self.step, self.drive, self.A, self.B = step, drive, A.T.contiguous(), B
        self.rates = self.A / math.log(2)  # for exp2, which is up to five times as fast as exp
        self.starts: dict[int, list[int]] = {}
        for token in (positions == 0).nonzero()[:, 0].tolist():
            self.starts.setdefault(token // CHUNK, []).append(token % CHUNK)
        self.decays = step.new_empty(CHUNK, *self.A.shape)
        self.states = step.new_empty(CHUNK + 1, *self.A.shape)
        # Making a view costs as much as the arithmetic on it, so the rows are cut once.
        self.decay_rows, self.state_rows = self.decays.unbind(), self.states.unbind()

    def run(self, chunk: int, entering: Tensor) -> tuple[slice, Tensor, Tensor]:
        """The chunk's tokens, their decays, and the states from `entering` on, which are one more."""
        count = min(CHUNK, len(self.step) - chunk * CHUNK)
        tokens = slice(chunk * CHUNK, chunk * CHUNK + count)
        decays, states = self.decays[:count], self.states[: count + 1]
        torch.mul(self.step[tokens, None], self.rates, out=decays).exp2_()
        for start in self.starts.get(chunk, ()):
            self.decay_rows[start].zero_()
        self.state_rows[0].copy_(entering)
        torch.mul(self.B[tokens, :, None], self.drive[tokens, None], out=states[1:])
        for t in range(count):
            self.state_rows[t + 1].addcmul_(self.decay_rows[t], self.state_rows[t])
        return tokens, decays, states


def forward(
    x: Tensor, delta: Tensor, delta_bias: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, gate: Tensor,
    positions: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output (T, E), and the state that enters each chunk (chunks, N, E)."""
    dtype = x.dtype
    x, delta, B, C, gate = (tensor.to(A.dtype) for tensor in (x, delta, B, C, gate))
    step = _softplus(delta + delta_bias)
    recurrence = _Recurrence(step, step * x, A, B, positions)
    checkpoints = A.new_zeros(-(-len(x) // CHUNK), *A.T.shape)
    y = x.new_empty(x.shape)
    for chunk in range(len(checkpoints)):
        tokens, _, states = recurrence.run(chunk, checkpoints[chunk])
        torch.bmm(C[tokens, None], states[1:], out=y[tokens, None])
        checkpoints[chunk + 1 : chunk + 2] = states[-1]
    return y.addcmul_(x, D).mul_(F.silu(gate)).to(dtype), checkpoints


def backward(
    d_out: Tensor, checkpoints: Tensor, x: Tensor, delta: Tensor, delta_bias: Tensor, A: Tensor, B: Tensor, C: Tensor,
    D: Tensor, gate: Tensor, positions: Tensor,
) -> list[Tensor]:  # fmt: skip
    """The gradients of the inputs from `x` to `gate`."""
    d_out, x, delta, B, C, gate = (tensor.to(A.dtype) for tensor in (d_out, x, delta, B, C, gate))
    delta = delta + delta_bias
    step = _softplus(delta)
    drive, d_y = step * x, d_out * F.silu(gate)
    recurrence = _Recurrence(step, drive, A, B, positions)
    y, d_drive, d_step, d_B, d_C = (tensor.new_empty(tensor.shape) for tensor in (x, x, x, B, C))
    buffer, d_A = torch.empty_like(recurrence.decays), torch.zeros_like(recurrence.decays)
    rows, d_entering = buffer.unbind(), torch.zeros_like(recurrence.A)

    for chunk in reversed(range(len(checkpoints))):
        tokens, decays, states = recurrence.run(chunk, checkpoints[chunk])
        count = len(decays)
        d_states = torch.mul(C[tokens, :, None], d_y[tokens, None], out=buffer[:count])
        rows[count - 1].add_(d_entering)
        for t in range(count - 1, 0, -1):
            rows[t - 1].addcmul_(recurrence.decay_rows[t], rows[t])
        torch.bmm(C[tokens, None], states[1:], out=y[tokens, None])
        torch.bmm(d_y[tokens, None], states[1:].mT, out=d_C[tokens, None])
        torch.bmm(drive[tokens, None], d_states.mT, out=d_B[tokens, None])
        torch.bmm(B[tokens, None], d_states, out=d_drive[tokens, None])
        d_entering.copy_(d_states.mul_(decays)[0])
        d_log_decays = d_states.mul_(states[:-1])
        d_A[:count].addcmul_(d_log_decays, step[tokens, None])
        torch.sum(d_log_decays.mul_(recurrence.A), dim=1, out=d_step[tokens])

    d_delta = d_step.addcmul_(d_drive, x).mul_(delta.sigmoid_())
    d_x = d_drive.mul_(step).addcmul_(d_y, D)
    d_gate = torch.ops.aten.silu_backward(y.addcmul_(x, D).mul_(d_out), gate)
    return [d_x, d_delta, d_delta.sum(0), d_A.sum(0).T, d_B, d_C, (d_y * x).sum(0), d_gate]
