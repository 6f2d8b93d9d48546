"""The selective scan in Triton, forward and backward.

The channels alone cannot fill a GPU, so all chunks of the stream run at once, and twice. The recurrence is linear: a
first pass finds what each chunk adds to the state, a short sequential one carries that from chunk to chunk, and the
last pass starts from the true states. The state's gradient is found in the same way, from the other end.

Sums across programs are written in parts and added here, without atomics, so the results are the same on every run.
"""

import torch
import triton
from torch import Tensor

from vlm.kernels.scan import kernels
from vlm.kernels.scan.tiles import BLOCK_E

CHUNK = 128  # tokens of one program
RUN = 8  # tokens whose states fit in registers at once
STATES_OF_A_THREAD = 16  # a larger state is spread over several warps


def forward(
    x: Tensor, delta: Tensor, delta_bias: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, gate: Tensor,
    positions: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output (T, E), and the state that enters each chunk (chunks, N, E)."""
    T, chunks, (E, N) = len(x), triton.cdiv(len(x), CHUNK), A.shape
    A = A.T.contiguous()
    inputs = [tensor.contiguous() for tensor in (x, delta, delta_bias, A, B, positions, C, D, gate)]
    out, states, elapsed = x.new_empty(T, E), A.new_empty(chunks, N, E), A.new_empty(chunks, E)
    with torch.cuda.device_of(x):
        _launch(kernels.summarize, states.shape, *inputs[:6], states, elapsed, T)
        _carry(states, elapsed, A, direction=1)
        _launch(kernels.output, states.shape, *inputs, states, out, T)
    return out, states


def backward(
    d_out: Tensor, states: Tensor, x: Tensor, delta: Tensor, delta_bias: Tensor, A: Tensor, B: Tensor, C: Tensor,
    D: Tensor, gate: Tensor, positions: Tensor,
) -> list[Tensor]:  # fmt: skip
    """The gradients of the inputs from `x` to `gate`."""
    T, (chunks, N, E) = len(x), states.shape
    A = A.T.contiguous()
    inputs = [tensor.contiguous() for tensor in (x, delta, delta_bias, A, B, positions, C, D, gate, d_out)]
    checkpoints = A.new_empty(chunks * CHUNK // RUN, N, E)
    d_x, d_delta, d_gate = (tensor.new_empty(T, E) for tensor in (x, delta, gate))
    d_states, d_A = torch.empty_like(states), torch.empty_like(states)
    elapsed, d_bias, d_D = (A.new_empty(chunks, E) for _ in range(3))
    d_B, d_C = (A.new_empty(triton.cdiv(E, BLOCK_E.value), T, N) for _ in range(2))
    with torch.cuda.device_of(x):
        _launch(kernels.replay, states.shape, *inputs, states, checkpoints, d_states, elapsed, d_C, d_D, d_gate, T)
        _carry(d_states, elapsed, A, direction=-1)
        _launch(kernels.rewind, states.shape, *inputs, checkpoints, d_states, d_x, d_delta, d_bias, d_A, d_B, T)
    return [d_x, d_delta, d_bias.sum(0), d_A.sum(0).T, d_B.sum(0), d_C.sum(0), d_D.sum(0), d_gate]


def _launch(kernel: triton.JITFunction, shape: torch.Size, *arguments: Tensor | int) -> None:
    chunks, N, E = shape
    block_n = triton.next_power_of_2(N)
    warps = min(triton.cdiv(block_n, STATES_OF_A_THREAD), 8)
    kernel[triton.cdiv(E, BLOCK_E.value), chunks](*arguments, E, N, block_n, CHUNK, RUN, num_warps=warps)


def _carry(states: Tensor, elapsed: Tensor, A: Tensor, direction: int) -> None:
    chunks, N, E = states.shape
    grid = (triton.cdiv(N * E, 128),)
    kernels.carry[grid](states, elapsed, A, chunks, E, N, BLOCK=128, RUN=16, DIRECTION=direction)
