"""The Triton kernels of the selective scan. `fused` launches them, and tells how they fit together.

A program walks through one chunk of tokens for 32 channels. It takes the tokens in unrolled runs, while the inputs of
the runs after are on their way.
"""

import triton
import triton.language as tl

from vlm.kernels.scan.tiles import load_row, load_rows, load_tile, place, store_channel_sums, store_row, store_tile

LOG2_E = tl.constexpr(1.4426950408889634)
FOREVER = tl.constexpr(1e30)  # a step after which no state is left: this is how a sample starts
STAGES = tl.constexpr(2)  # of Triton's pipeline for the loads; a deeper one costs registers


@triton.jit
def _softplus(x):
    # log(1 + u) = 2 atanh(u / (2 + u)), whose series is exact to fp32 here, also for the usual tiny steps.
    u = tl.exp2(tl.abs(x) * -LOG2_E)
    s = u / (2 + u)
    q = s * s
    return tl.maximum(x, 0) + s * (2 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9 + q * (2 / 11))))))


@triton.jit
def _fade(step, position):
    """The step by which the state decays before a token."""
    return tl.where(position == 0, FOREVER, step)


@triton.jit(do_not_specialize=["T"])
def summarize(
    X, Delta, Bias, A, B, Positions, Leaving, Elapsed, T,
    E: tl.constexpr, N: tl.constexpr, BLOCK_N: tl.constexpr, CHUNK: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """The state that would leave each chunk if none entered it, and the sum of the chunk's steps."""
    chunk, n, e = place(BLOCK_N)
    rates, bias = load_tile(A, 0, n, e, N, E) * LOG2_E, load_row(Bias, e, E)
    state, elapsed = tl.zeros_like(rates), tl.zeros_like(bias)
    for run in tl.range(CHUNK // RUN, num_stages=STAGES):
        t = chunk * CHUNK + run * RUN + tl.arange(0, RUN)[:, None]
        x, delta = load_rows(X, t, T, e, E), load_rows(Delta, t, T, e, E)
        b, position = load_rows(B, t, T, n.T, N), load_rows(Positions, t, T, 0, 1)
        for i in tl.static_range(RUN):
            step = _softplus(delta[i] + bias)
            fade = _fade(step, position[i])
            state = tl.exp2(fade * rates) * state + step * x[i] * b[i].T
            elapsed += fade
    store_tile(Leaving, chunk, n, e, N, E, state)
    store_tile(Elapsed, chunk, 0, e, 1, E, elapsed)


@triton.jit(do_not_specialize=["chunks"])
def carry(
    Leaving, Elapsed, A, chunks,
    E: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr, RUN: tl.constexpr, DIRECTION: tl.constexpr,
):  # fmt: skip
    """Replaces what each chunk alone passes on with what all the chunks before it, or after it, pass to it."""
    cells = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    rates = load_row(A, cells, N * E) * LOG2_E
    carried = tl.zeros_like(rates)
    runs = tl.cdiv(chunks, RUN).to(tl.int64)
    for run in range(runs):
        first = run * RUN if DIRECTION == 1 else (runs - run) * RUN - 1
        rows = first + DIRECTION * tl.arange(0, RUN)[:, None]
        own, elapsed = load_rows(Leaving, rows, chunks, cells, N * E), load_rows(Elapsed, rows, chunks, cells % E, E)
        for i in tl.static_range(RUN):
            store_row(Leaving, first + DIRECTION * i, chunks, cells, N * E, carried)
            carried = tl.exp2(elapsed[i] * rates) * carried + own[i]


@triton.jit(do_not_specialize=["T"])
def output(
    X, Delta, Bias, A, B, Positions, C, D, Gate, Entering, Out, T,
    E: tl.constexpr, N: tl.constexpr, BLOCK_N: tl.constexpr, CHUNK: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    chunk, n, e = place(BLOCK_N)
    rates, bias, skip = load_tile(A, 0, n, e, N, E) * LOG2_E, load_row(Bias, e, E), load_row(D, e, E)
    state = load_tile(Entering, chunk, n, e, N, E)
    for run in tl.range(CHUNK // RUN, num_stages=STAGES):
        first = chunk * CHUNK + run * RUN
        t = first + tl.arange(0, RUN)[:, None]
        x, delta, gate = load_rows(X, t, T, e, E), load_rows(Delta, t, T, e, E), load_rows(Gate, t, T, e, E)
        b, c, position = load_rows(B, t, T, n.T, N), load_rows(C, t, T, n.T, N), load_rows(Positions, t, T, 0, 1)
        for i in tl.static_range(RUN):
            step = _softplus(delta[i] + bias)
            state = tl.exp2(_fade(step, position[i]) * rates) * state + step * x[i] * b[i].T
            y = tl.sum(state * c[i].T, 0, keep_dims=True) + skip * x[i]
            store_row(Out, first + i, T, e, E, y * gate[i] * tl.sigmoid(gate[i]))


@triton.jit(do_not_specialize=["T"])
def replay(
    X, Delta, Bias, A, B, Positions, C, D, Gate, DOut, Entering, Checkpoints, DEntering, Elapsed, DC, DD, DGate, T,
    E: tl.constexpr, N: tl.constexpr, BLOCK_N: tl.constexpr, CHUNK: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """The gradients that need no state's gradient, the state that enters each run, and the gradient that a chunk's
    own outputs give to the state that enters it."""
    chunk, n, e = place(BLOCK_N)
    rates, bias, skip = load_tile(A, 0, n, e, N, E) * LOG2_E, load_row(Bias, e, E), load_row(D, e, E)
    state = load_tile(Entering, chunk, n, e, N, E)
    kept, d_entering = tl.zeros_like(rates) + 1, tl.zeros_like(rates)
    elapsed, d_skip = tl.zeros_like(bias), tl.zeros_like(bias)
    for run in tl.range(CHUNK // RUN, num_stages=STAGES):
        first = chunk * CHUNK + run * RUN
        store_tile(Checkpoints, first // RUN, n, e, N, E, state)
        t = first + tl.arange(0, RUN)[:, None]
        x, delta, gate = load_rows(X, t, T, e, E), load_rows(Delta, t, T, e, E), load_rows(Gate, t, T, e, E)
        b, c, position = load_rows(B, t, T, n.T, N), load_rows(C, t, T, n.T, N), load_rows(Positions, t, T, 0, 1)
        d_out = load_rows(DOut, t, T, e, E)
        for i in tl.static_range(RUN):
            step, opening = _softplus(delta[i] + bias), tl.sigmoid(gate[i])
            fade = _fade(step, position[i])
            decay = tl.exp2(fade * rates)
            state = decay * state + step * x[i] * b[i].T
            y = tl.sum(state * c[i].T, 0, keep_dims=True) + skip * x[i]
            d_y = d_out[i] * gate[i] * opening
            kept *= decay
            d_entering += kept * (c[i].T * d_y)
            elapsed += fade
            d_skip += d_y * x[i]
            store_row(DGate, first + i, T, e, E, d_out[i] * y * opening * (1 + gate[i] * (1 - opening)))
            store_channel_sums(DC, first + i, T, N, state * d_y)
    store_tile(DEntering, chunk, n, e, N, E, d_entering)
    store_tile(Elapsed, chunk, 0, e, 1, E, elapsed)
    store_tile(DD, chunk, 0, e, 1, E, d_skip)


@triton.jit(do_not_specialize=["T"])
def rewind(
    X, Delta, Bias, A, B, Positions, C, D, Gate, DOut, Checkpoints, DLeaving, DX, DDelta, DBias, DA, DB, T,
    E: tl.constexpr, N: tl.constexpr, BLOCK_N: tl.constexpr, CHUNK: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """The other gradients. Takes the runs from the last, each forward to recall its states and then backward."""
    chunk, n, e = place(BLOCK_N)
    rates, bias, skip = load_tile(A, 0, n, e, N, E) * LOG2_E, load_row(Bias, e, E), load_row(D, e, E)
    d_state = load_tile(DLeaving, chunk, n, e, N, E)
    d_a, d_bias = tl.zeros_like(rates), tl.zeros_like(bias)
    for run in tl.range(CHUNK // RUN, num_stages=STAGES):
        last = (chunk + 1) * CHUNK - run * RUN - 1
        t = last + 1 - RUN + tl.arange(0, RUN)[:, None]
        x, delta = load_rows(X, t, T, e, E), load_rows(Delta, t, T, e, E)
        b, position = load_rows(B, t, T, n.T, N), load_rows(Positions, t, T, 0, 1)
        state = load_tile(Checkpoints, last // RUN, n, e, N, E)
        history = ()
        for i in tl.static_range(RUN):
            step = _softplus(delta[i] + bias)
            history += ((state, step),)
            state = tl.exp2(_fade(step, position[i]) * rates) * state + step * x[i] * b[i].T

        # Reading the inputs again, latest first, spares the registers that keeping them and the decays would take.
        t = last - tl.arange(0, RUN)[:, None]
        x, delta, gate = load_rows(X, t, T, e, E), load_rows(Delta, t, T, e, E), load_rows(Gate, t, T, e, E)
        b, c, position = load_rows(B, t, T, n.T, N), load_rows(C, t, T, n.T, N), load_rows(Positions, t, T, 0, 1)
        d_out = load_rows(DOut, t, T, e, E)
        for i in tl.static_range(RUN):
            before, step = history[RUN - 1 - i]
            d_y = d_out[i] * gate[i] * tl.sigmoid(gate[i])
            d_state += d_y * c[i].T
            d_drive = tl.sum(d_state * b[i].T, 0, keep_dims=True)
            store_channel_sums(DB, last - i, T, N, d_state * (step * x[i]))
            d_state *= tl.exp2(_fade(step, position[i]) * rates)
            d_log_decay = d_state * before
            d_a += d_log_decay * step
            d_step = tl.sum(d_log_decay * rates, 0, keep_dims=True) * (1 / LOG2_E) + d_drive * x[i]
            d_delta = d_step * tl.sigmoid(delta[i] + bias)
            d_bias += d_delta
            store_row(DX, last - i, T, e, E, d_drive * step + d_y * skip)
            store_row(DDelta, last - i, T, e, E, d_delta)
    store_tile(DA, chunk, n, e, N, E, d_a)
    store_tile(DBias, chunk, 0, e, 1, E, d_bias)
