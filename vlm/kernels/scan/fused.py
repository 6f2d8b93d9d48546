"""The selective scan in Triton, forward and backward.

The channels alone cannot fill a GPU, so all chunks of the stream run at once, and twice. The recurrence is linear: a
first pass finds what each chunk adds to the state, a short sequential one carries that from chunk to chunk, and the
last pass starts from the true states. The state's gradient is found in the same way, from the other end.

Sums across programs are written in parts and added here, without atomics, so the results are the same on every run.
"""

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from vlm.kernels.scan import kernels

CHUNK = 128  # tokens of one program
RUN = 8  # tokens whose states fit in registers at once
BLOCK_E = 32  # a channel for each thread of a warp
STATES_OF_A_THREAD = 16
CARRY_BLOCK = 128


def forward(
    x: Tensor, delta: Tensor, delta_bias: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, gate: Tensor,
    positions: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output (T, E), and the state that enters each chunk (chunks, N, E)."""
    x, delta, delta_bias, A, D, gate = (tensor.contiguous() for tensor in (x, delta, delta_bias, A.T, D, gate))
    B, C, positions = map(_whole_chunks, (B, C, positions))
    (N, E), chunks = A.shape, len(positions) // CHUNK
    out, states, elapsed = torch.empty_like(x), A.new_empty(chunks, N, E), A.new_empty(chunks, E)
    _launch(kernels.summarize, states, x, delta, delta_bias, A, B, positions, states, elapsed, len(x))
    _carry(states, elapsed, A, reverse=False)
    _launch(kernels.output, states, x, delta, delta_bias, A, B, C, D, gate, positions, states, out, len(x))
    return out, states


def backward(
    d_out: Tensor, states: Tensor, x: Tensor, delta: Tensor, delta_bias: Tensor, A: Tensor, B: Tensor, C: Tensor,
    D: Tensor, gate: Tensor, positions: Tensor,
) -> list[Tensor]:  # fmt: skip
    """The gradients of the inputs from `x` to `gate`."""
    B, C, positions = map(_whole_chunks, (B, C, positions))
    inputs = [tensor.contiguous() for tensor in (d_out, x, delta, delta_bias, A.T, B, C, D, gate, positions)]
    T, (chunks, N, E) = len(x), states.shape
    checkpoints = A.new_empty(chunks * CHUNK // RUN, N, E)
    d_x, d_delta, d_gate = (tensor.new_empty(T, E) for tensor in (x, delta, gate))
    d_states, d_A = torch.empty_like(states), torch.empty_like(states)
    elapsed, d_bias, d_D = (A.new_empty(chunks, E) for _ in range(3))
    d_B, d_C = (A.new_empty(triton.cdiv(E, BLOCK_E), T, N) for _ in range(2))
    _launch(kernels.replay, states, *inputs, states, checkpoints, d_states, elapsed, d_C, d_D, d_gate, T)
    _carry(d_states, elapsed, inputs[4], reverse=True)
    _launch(kernels.rewind, states, *inputs, checkpoints, d_states, d_x, d_delta, d_bias, d_A, d_B, T)
    return [d_x, d_delta, d_bias.sum(0), d_A.sum(0).T, d_B.sum(0), d_C.sum(0), d_D.sum(0), d_gate]


def _whole_chunks(tensor: Tensor) -> Tensor:
    return F.pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, -len(tensor) % CHUNK)).contiguous()


def _launch(kernel: triton.JITFunction, states: Tensor, *arguments: Tensor | int) -> None:
    chunks, N, E = states.shape
    block_n = triton.next_power_of_2(N)
    warps = min(triton.cdiv(block_n, STATES_OF_A_THREAD), 8)
    with torch.cuda.device_of(states):
        kernel[triton.cdiv(E, BLOCK_E), chunks](*arguments, E, N, BLOCK_E, block_n, CHUNK, RUN, num_warps=warps)


def _carry(states: Tensor, elapsed: Tensor, A: Tensor, reverse: bool) -> None:
    chunks, N, E = states.shape
    with torch.cuda.device_of(states):
        kernels.carry[triton.cdiv(N * E, CARRY_BLOCK),](states, elapsed, A, chunks, E, N, CARRY_BLOCK, reverse)
