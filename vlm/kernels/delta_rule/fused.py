# mypy: allow-untyped-defs
"""The delta rule in Triton, in chunks that start where their samples do.

With g the log-decay summed within a chunk, D[i, j] = exp(g[i] - g[j]), and S the state that the chunk receives:

    residuals R = β (V - exp(g) K S)                     inverse T = (I + β K Kᵀ D, below the diagonal)⁻¹
    writes    U = T R                                    scores  P = Q Kᵀ D, up to the diagonal
    out         = exp(g) Q S + P U                       next S    = exp(g[last]) S + Kᵀ exp(g[last] - g) U

T and P need no state, so all chunks make them at once. The scans hold the state transposed, which makes all that they
compute a left operand. No kernel transposes a computed tile: Triton 3.4 to 3.7 miscompile that on Hopper.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.kernels.allocator import upload
from vlm.kernels.tiles import product, side_for

CHUNK = tl.constexpr(64)
BLOCK = tl.constexpr(64)  # of a head's channels


class Plan(NamedTuple):
    chunks: Tensor  # (N, 2), each one's first token and its sample's end
    samples: Tensor  # (G + 1,) offsets among the chunks
    shape: tuple[tl.constexpr, ...]  # heads, the widths of keys and values, and the first as a tile's
    stages: int

    @classmethod
    def of(cls, k: Tensor, v: Tensor, groups: Tensor) -> "Plan":
        offsets = groups.numpy()
        counts = -(-np.diff(offsets) // CHUNK.value)
        samples = np.concatenate([[0], counts.cumsum()])
        starts = np.repeat(offsets[:-1] - CHUNK.value * samples[:-1], counts) + CHUNK.value * np.arange(samples[-1])
        table = torch.from_numpy(
            np.concatenate([np.stack([starts, np.repeat(offsets[1:], counts)], 1).ravel(), samples])
        )
        table = upload(table, k.device)
        shape = *k.shape[1:], v.shape[2], side_for(k.shape[2])
        has_room = k.is_cuda and torch.cuda.get_device_capability(k.device)[0] == 9 and shape[3] <= 128
        return cls(table[: 2 * len(starts)], table[2 * len(starts) :], tuple(map(tl.constexpr, shape)), 1 + has_room)

    @property
    def by_chunk(self) -> tuple[int, int]:
        return len(self.chunks) // 2, self.shape[0].value

    @property
    def by_sample(self) -> tuple[int, int, int]:
        return triton.cdiv(self.shape[2].value, BLOCK.value), self.shape[0].value, len(self.samples) - 1


def forward(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, groups: Tensor) -> Tensor:
    plan, out = Plan.of(k, v, groups), torch.empty_like(v)
    inputs = q, k, v, beta, *_prepared(q, k, log_decay, beta, plan)
    _scan[plan.by_sample](*inputs, out, out, *plan[:3], False, num_stages=plan.stages)
    return out


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, groups: Tensor
) -> list[Tensor]:
    """The five inputs' gradients. The states are computed again, since they are four times the size of v."""
    plan = Plan.of(k, v, groups)
    elapsed, inverses, scores = prepared = _prepared(q, k, log_decay, beta, plan)
    states, for_states = (v.new_empty(*plan.by_chunk, v.shape[2], k.shape[2]) for _ in range(2))
    writes, for_residuals = torch.empty_like(v), torch.empty_like(v)
    results = for_q, for_k, for_v, for_decay, for_beta = list(map(torch.empty_like, (q, k, v, log_decay, beta)))
    scanned = {"num_stages": plan.stages}
    _scan[plan.by_sample](q, k, v, beta, *prepared, writes, states, *plan[:3], True, **scanned)
    _scan_back[plan.by_sample](q, k, grad, beta, *prepared, for_residuals, for_states, *plan[:3], **scanned)
    # The pairs' gradients take the places of the inverses and the scores.
    shared = q, k, beta, elapsed, grad, writes, for_residuals, inverses, scores, for_decay, for_beta
    _pair_gradients[plan.by_chunk](*shared, v, for_v, plan.chunks, plan.shape, num_stages=1)
    _gradients[plan.by_chunk](*shared, states, for_states, for_q, for_k, plan.chunks, plan.shape, num_stages=1)
    return results


def _prepared(q: Tensor, k: Tensor, log_decay: Tensor, beta: Tensor, plan: Plan) -> tuple[Tensor, Tensor, Tensor]:
    """g (N, H, C), and T and P (N, H, C, C)."""
    elapsed = log_decay.new_empty(*plan.by_chunk, CHUNK.value)
    inverses, scores = (k.new_empty(*elapsed.shape, CHUNK.value) for _ in range(2))
    _prepare[plan.by_chunk](q, k, log_decay, beta, elapsed, inverses, scores, plan.chunks, plan.shape)
    return elapsed, inverses, scores


@triton.jit
def _prepare(Q, K, LogDecay, Beta, Elapsed, Inverses, Scores, Chunks, SHAPE: tl.constexpr):
    index, rows, valid = _locate(Chunks, tl.program_id(0), SHAPE)
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    elapsed = tl.cumsum(tl.load(LogDecay + rows, mask=valid, other=0.0))
    tl.store(Elapsed + index * CHUNK + tl.arange(0, CHUNK), elapsed)
    decay, columns = _decay(elapsed), tl.arange(0, SHAPE[3])
    q, k = _load(Q, rows, valid, columns, SHAPE[1]), _load(K, rows, valid, columns, SHAPE[1])
    tl.store(Scores + _square(index), product(q, tl.trans(k)) * decay)

    # Blocks along the diagonal double in size. Entries stay near 1 or below, so fp16 gives three more bits than bf16.
    narrow: tl.constexpr = tl.float32 if k.dtype == tl.float32 else tl.float16
    system = product(k, tl.trans(k)) * decay * tl.load(Beta + rows, mask=valid, other=0.0)[:, None]
    inverse = tl.where(i == j, 1.0, tl.where((i > j) & (i // 2 == j // 2), -system, 0.0))
    for level in tl.static_range(1, 6):
        joining = tl.where((i > j) & ((i ^ j) >> level == 1), -system, 0.0).to(narrow)
        inverse = product(product(inverse.to(narrow), joining).to(narrow), inverse.to(narrow), inverse)
    tl.store(Inverses + _square(index), inverse)


@triton.jit
def _scan(
    Q, K, V, Beta, Elapsed, Inverses, Scores, Out, States, Chunks, Samples,
    SHAPE: tl.constexpr, FOR_BACKWARD: tl.constexpr,
):  # fmt: skip
    """Writes the output, or else the writes and each chunk's incoming state."""
    values, keys = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, SHAPE[3])
    dtype: tl.constexpr = K.dtype.element_ty
    state = tl.zeros([BLOCK, SHAPE[3]], tl.float32)
    for chunk in range(tl.load(Samples + tl.program_id(2)), tl.load(Samples + tl.program_id(2) + 1)):
        index, rows, valid = _locate(Chunks, chunk, SHAPE)
        carried, remaining, kept = _decays(Elapsed, index)
        k, beta = _load(K, rows, valid, keys, SHAPE[1]), tl.load(Beta + rows, mask=valid, other=0.0)
        across, inside = _transposed(rows, valid, values, SHAPE[2])
        incoming = state.to(dtype)
        errors = tl.load(V + across, mask=inside, other=0.0) - product(incoming, tl.trans(k)) * carried[None, :]
        writes = product((errors * beta[None, :]).to(dtype), tl.trans(tl.load(Inverses + _square(index))))
        if FOR_BACKWARD:
            _store(States, index * SHAPE[2] + values, values < SHAPE[2], keys, SHAPE[1], incoming)
            tl.store(Out + across, writes, mask=inside)
        else:
            out = product(incoming, tl.trans(_load(Q, rows, valid, keys, SHAPE[1]))) * carried[None, :]
            out = product(writes.to(dtype), tl.trans(tl.load(Scores + _square(index))), out)
            tl.store(Out + across, out, mask=inside)
        state = product((writes * remaining[None, :]).to(dtype), k, state * kept)


@triton.jit
def _scan_back(
    Q, K, Grad, Beta, Elapsed, Inverses, Scores, ForResiduals, ForStates, Chunks, Samples, SHAPE: tl.constexpr
):
    """Writes the gradients of the residuals, and of each chunk's outgoing state."""
    values, keys = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, SHAPE[3])
    dtype: tl.constexpr = K.dtype.element_ty
    for_state = tl.zeros([BLOCK, SHAPE[3]], tl.float32)
    first, end = tl.load(Samples + tl.program_id(2)), tl.load(Samples + tl.program_id(2) + 1)
    for done in range(0, end - first):
        index, rows, valid = _locate(Chunks, end - 1 - done, SHAPE)
        carried, remaining, kept = _decays(Elapsed, index)
        q, k = _load(Q, rows, valid, keys, SHAPE[1]), _load(K, rows, valid, keys, SHAPE[1])
        across, inside = _transposed(rows, valid, values, SHAPE[2])
        grad, outgoing = tl.load(Grad + across, mask=inside, other=0.0), for_state.to(dtype)
        _store(ForStates, index * SHAPE[2] + values, values < SHAPE[2], keys, SHAPE[1], outgoing)
        for_writes = product(
            grad, tl.load(Scores + _square(index)), product(outgoing, tl.trans(k)) * remaining[None, :]
        )
        for_residuals = product(for_writes.to(dtype), tl.load(Inverses + _square(index)))
        tl.store(ForResiduals + across, for_residuals, mask=inside)
        erasing = -carried * tl.load(Beta + rows, mask=valid, other=0.0)
        for_state = product((grad * carried[None, :]).to(dtype), q, for_state * kept)
        for_state = product((for_residuals * erasing[None, :]).to(dtype), k, for_state)


@triton.jit
def _pair_gradients(
    Q, K, Beta, Elapsed, Grad, Writes, ForResiduals, ForKK, ForQK, ForElapsed, ForBeta, V, ForV, Chunks,
    SHAPE: tl.constexpr,
):  # fmt: skip
    """Those of K Kᵀ, Q Kᵀ and V, and what follows from them for g and β."""
    index, rows, valid = _locate(Chunks, tl.program_id(0), SHAPE)
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    beta, for_beta = tl.load(Beta + rows, mask=valid, other=0.0), tl.zeros([CHUNK], tl.float32)
    for_qk, for_kk = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    for start in range(0, SHAPE[2], BLOCK):
        values = start + tl.arange(0, BLOCK)
        writes = tl.trans(_load(Writes, rows, valid, values, SHAPE[2]))
        for_residuals = _load(ForResiduals, rows, valid, values, SHAPE[2])
        for_qk = product(_load(Grad, rows, valid, values, SHAPE[2]), writes, for_qk)
        for_kk = product(for_residuals, writes, for_kk)
        for_beta += tl.sum(for_residuals.to(tl.float32) * _load(V, rows, valid, values, SHAPE[2]), 1)
        _store(ForV, rows, valid, values, SHAPE[2], for_residuals * beta[:, None])

    decay, keys = _decay(tl.load(Elapsed + index * CHUNK + tl.arange(0, CHUNK))), tl.arange(0, SHAPE[3])
    q, k = _load(Q, rows, valid, keys, SHAPE[1]), _load(K, rows, valid, keys, SHAPE[1])
    for_qk, for_kk = for_qk * decay, tl.where(i > j, -for_kk * decay, 0.0)
    tl.store(ForQK + _square(index), for_qk)
    tl.store(ForKK + _square(index), for_kk * beta[:, None])
    through_keys = for_kk * product(k, tl.trans(k))
    for_decay = through_keys * beta[:, None] + tl.where(i > j, for_qk * product(q, tl.trans(k)), 0.0)
    tl.store(ForElapsed + rows, tl.sum(for_decay, 1) - tl.sum(for_decay, 0), mask=valid)
    tl.store(ForBeta + rows, for_beta + tl.sum(through_keys, 1), mask=valid)


@triton.jit
def _gradients(
    Q, K, Beta, Elapsed, Grad, Writes, ForResiduals, ForKK, ForQK, ForDecay, ForBeta, States, ForStates, ForQ, ForK,
    Chunks, SHAPE: tl.constexpr,
):  # fmt: skip
    """Those of Q and K, and the rest of β's and g's, which becomes the log-decay's."""
    index, rows, valid = _locate(Chunks, tl.program_id(0), SHAPE)
    carried, remaining, kept = _decays(Elapsed, index)
    beta = tl.load(Beta + rows, mask=valid, other=0.0)
    # Each token's three ways through the states, summed over the channels, and the way from state to state.
    read, erased, written = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32)
    passed = tl.zeros([BLOCK], tl.float32)
    for first_key in range(0, SHAPE[1], BLOCK):
        keys, zeros = first_key + tl.arange(0, BLOCK), tl.zeros([CHUNK, BLOCK], tl.float32)
        for_q, for_erasing, for_writing = zeros, zeros, zeros
        for first_value in range(0, SHAPE[2], BLOCK):
            values = first_value + tl.arange(0, BLOCK)
            state = _load(States, index * SHAPE[2] + values, values < SHAPE[2], keys, SHAPE[1])
            for_state = _load(ForStates, index * SHAPE[2] + values, values < SHAPE[2], keys, SHAPE[1])
            passed += tl.sum(state.to(tl.float32) * for_state, 1)
            for_q = product(_load(Grad, rows, valid, values, SHAPE[2]), state, for_q)
            for_erasing = product(_load(ForResiduals, rows, valid, values, SHAPE[2]), state, for_erasing)
            for_writing = product(_load(Writes, rows, valid, values, SHAPE[2]), for_state, for_writing)
        q, k = _load(Q, rows, valid, keys, SHAPE[1]), _load(K, rows, valid, keys, SHAPE[1])
        for_q, for_erasing = for_q * carried[:, None], -for_erasing * carried[:, None]
        for_writing *= remaining[:, None]
        read += tl.sum(for_q * q, 1)
        erased += tl.sum(for_erasing * k, 1)
        written += tl.sum(for_writing * k, 1)
        for_qk, for_kk = tl.load(ForQK + _square(index)), tl.load(ForKK + _square(index))
        _store(ForQ, rows, valid, keys, SHAPE[1], product(for_qk, k, for_q))
        for_k = product(tl.trans(for_qk), q, for_writing + for_erasing * beta[:, None])
        _store(ForK, rows, valid, keys, SHAPE[1], product(tl.trans(for_kk), k, product(for_kk, k, for_k)))

    for_elapsed = tl.load(ForDecay + rows, mask=valid, other=0.0) + read + erased * beta
    for_beta = tl.load(ForBeta + rows, mask=valid, other=0.0) + erased
    # A token's decay acts on what is read from it on, and on what was written before it.
    for_decay = tl.cumsum(for_elapsed, reverse=True) + (tl.cumsum(written) - written) + kept * tl.sum(passed)
    tl.debug_barrier()  # several threads read each entry that one now replaces
    tl.store(ForDecay + rows, for_decay, mask=valid)
    tl.store(ForBeta + rows, for_beta, mask=valid)


@triton.jit
def _locate(Chunks, chunk, SHAPE: tl.constexpr):
    """This head's chunk among all (N, H), its tokens among all (T, H), and which of them are its sample's."""
    tokens = tl.load(Chunks + 2 * chunk) + tl.arange(0, CHUNK)
    index = tl.cast(chunk, tl.int64) * SHAPE[0] + tl.program_id(1)
    return index, tokens * SHAPE[0] + tl.program_id(1), tokens < tl.load(Chunks + 2 * chunk + 1)


@triton.jit
def _decay(elapsed):
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    return tl.exp(tl.where(i >= j, elapsed[:, None] - elapsed[None, :], float("-inf")))


@triton.jit
def _decays(Elapsed, index):
    """What is left of the incoming state at each token, of each token's write at the end, and of the state then."""
    elapsed, whole = (
        tl.load(Elapsed + index * CHUNK + tl.arange(0, CHUNK)),
        tl.load(Elapsed + index * CHUNK + CHUNK - 1),
    )
    return tl.exp(elapsed), tl.exp(whole - elapsed), tl.exp(whole)


@triton.jit
def _square(index):
    return (index * CHUNK + tl.arange(0, CHUNK)[:, None]) * CHUNK + tl.arange(0, CHUNK)[None, :]


@triton.jit
def _transposed(rows, valid, columns, WIDTH: tl.constexpr):
    return rows[None, :] * WIDTH + columns[:, None], valid[None, :] & (columns[:, None] < WIDTH)


@triton.jit
def _load(X, rows, valid, columns, WIDTH: tl.constexpr):
    inside = valid[:, None] & (columns[None, :] < WIDTH)
    return tl.load(X + rows[:, None] * WIDTH + columns[None, :], mask=inside, other=0.0)


@triton.jit
def _store(X, rows, valid, columns, WIDTH: tl.constexpr, tile):
    tl.store(X + rows[:, None] * WIDTH + columns[None, :], tile, mask=valid[:, None] & (columns[None, :] < WIDTH))
