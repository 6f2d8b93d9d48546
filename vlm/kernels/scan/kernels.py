# mypy: disable-error-code="no-untyped-def, assignment"
"""The Triton kernels of the selective scan. `fused` launches them, and tells how they fit together.

A program is one warp that walks through one chunk of tokens for BLOCK_E channels, with their states (N, BLOCK_E) in
registers. It takes the tokens in unrolled runs, and loads a run's inputs at once so that their latencies overlap.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
FOREVER = tl.constexpr(1e30)  # a step after which no state is left: this is how a sample starts


@triton.jit
def _softplus(x):
    # log(1 + u) = 2 atanh(u / (2 + u)), whose series is exact to fp32 here, also for the usual tiny steps.
    u = tl.exp(-tl.abs(x))
    s = u / (2 + u)
    q = s * s
    return tl.maximum(x, 0) + s * (2 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9 + q * (2 / 11))))))


@triton.jit
def _row(pointer, t, T, columns, WIDTH: tl.constexpr):
    """Some columns of row t of a (T, WIDTH) tensor in fp32, with zeros outside it."""
    return tl.load(pointer + t * WIDTH + columns, (t < T) & (columns < WIDTH), 0).to(tl.float32)


@triton.jit
def _put_row(pointer, t, T, columns, WIDTH: tl.constexpr, values):
    tl.store(pointer + t * WIDTH + columns, values, (t < T) & (columns < WIDTH))


@triton.jit
def _tile(pointer, index, n, e, N: tl.constexpr, E: tl.constexpr):
    """This program's part of entry `index` of a (..., N, E) tensor."""
    return tl.load(pointer + (index * N + n) * E + e, (n < N) & (e < E), 0)


@triton.jit
def _put_tile(pointer, index, n, e, N: tl.constexpr, E: tl.constexpr, values):
    tl.store(pointer + (index * N + n) * E + e, values, (n < N) & (e < E))


@triton.jit
def _place(BLOCK_N: tl.constexpr, BLOCK_E: tl.constexpr):
    """This program's chunk, state indices (BLOCK_N, 1) and channels (1, BLOCK_E)."""
    e = tl.program_id(0) * BLOCK_E + tl.arange(0, BLOCK_E)
    return tl.program_id(1).to(tl.int64), tl.arange(0, BLOCK_N)[:, None], e[None, :]


@triton.jit
def _selection(pointer, t, n, N: tl.constexpr):
    """Row t of B or C. They are padded to whole chunks, since a mask would cost more than the load."""
    return tl.load(pointer + t * N + n, n < N, 0)


@triton.jit
def _fade(Positions, t, step):
    """The step by which the state decays before token t."""
    return tl.where(tl.load(Positions + t) == 0, FOREVER, step)


@triton.jit(do_not_specialize=["T"])
def summarize(
    X, Delta, Bias, A, B, Positions, Leaving, Elapsed, T,
    E: tl.constexpr, N: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_N: tl.constexpr, CHUNK: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """The state that would leave each chunk if none entered it, and the sum of the chunk's steps."""
    chunk, n, e = _place(BLOCK_N, BLOCK_E)
    rates, bias = _tile(A, 0, n, e, N, E) * LOG2_E, _row(Bias, 0, 1, e, E)
    state, elapsed = tl.zeros_like(rates), tl.zeros_like(bias)
    for run in range(CHUNK // RUN):
        for i in tl.static_range(RUN):
            t = chunk * CHUNK + run * RUN + i
            x, step = _row(X, t, T, e, E), _softplus(_row(Delta, t, T, e, E) + bias)
            fade = _fade(Positions, t, step)
            state = tl.exp2(fade * rates) * state + step * x * _selection(B, t, n, N)
            elapsed += fade
    _put_tile(Leaving, chunk, n, e, N, E, state)
    _put_row(Elapsed, chunk, chunk + 1, e, E, elapsed)


@triton.jit(do_not_specialize=["chunks"])
def carry(Leaving, Elapsed, A, chunks, E: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr, REVERSE: tl.constexpr):
    """Replaces what each chunk alone passes on with what all the chunks before it, or after it, pass to it."""
    cells = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    rates = _row(A, 0, 1, cells, N * E) * LOG2_E
    carried = tl.zeros_like(rates)
    done = tl.zeros((), tl.int64)
    while done < chunks:
        chunk = chunks - 1 - done if REVERSE else done
        own, elapsed = _row(Leaving, chunk, chunks, cells, N * E), _row(Elapsed, chunk, chunks, cells % E, E)
        _put_row(Leaving, chunk, chunks, cells, N * E, carried)
        carried = tl.exp2(elapsed * rates) * carried + own
        done += 1


@triton.jit(do_not_specialize=["T"])
def output(
    X, Delta, Bias, A, B, C, D, Gate, Positions, Entering, Out, T,
    E: tl.constexpr, N: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_N: tl.constexpr, CHUNK: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    chunk, n, e = _place(BLOCK_N, BLOCK_E)
    rates, bias, skip = _tile(A, 0, n, e, N, E) * LOG2_E, _row(Bias, 0, 1, e, E), _row(D, 0, 1, e, E)
    state = _tile(Entering, chunk, n, e, N, E)
    for run in range(CHUNK // RUN):
        first = chunk * CHUNK + run * RUN
        outs = ()
        for i in tl.static_range(RUN):
            t = first + i
            x, step = _row(X, t, T, e, E), _softplus(_row(Delta, t, T, e, E) + bias)
            fade = _fade(Positions, t, step)
            state = tl.exp2(fade * rates) * state + step * x * _selection(B, t, n, N)
            y = tl.sum(state * _selection(C, t, n, N), 0, keep_dims=True) + skip * x
            gate = _row(Gate, t, T, e, E)
            outs += (y * gate * tl.sigmoid(gate),)
        for i in tl.static_range(RUN):
            _put_row(Out, first + i, T, e, E, outs[i])


@triton.jit(do_not_specialize=["T"])
def replay(
    DOut, X, Delta, Bias, A, B, C, D, Gate, Positions, Entering, Checkpoints, DEntering, Elapsed, DC, DD, DGate, T,
    E: tl.constexpr, N: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_N: tl.constexpr, CHUNK: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """The gradients that need the states alone, the state that enters each run, and the gradient that a chunk's own
    outputs give to the state that enters it."""
    chunk, n, e = _place(BLOCK_N, BLOCK_E)
    rates, bias, skip = _tile(A, 0, n, e, N, E) * LOG2_E, _row(Bias, 0, 1, e, E), _row(D, 0, 1, e, E)
    state = _tile(Entering, chunk, n, e, N, E)
    kept, d_entering = tl.zeros_like(rates) + 1, tl.zeros_like(rates)
    elapsed, d_skip = tl.zeros_like(bias), tl.zeros_like(bias)
    DC += tl.program_id(0).to(tl.int64) * T * N
    for run in range(CHUNK // RUN):
        first = chunk * CHUNK + run * RUN
        _put_tile(Checkpoints, first // RUN, n, e, N, E, state)
        tokens = ()
        for i in tl.static_range(RUN):
            t = first + i
            tokens += ((_row(X, t, T, e, E), _row(Delta, t, T, e, E), _row(Gate, t, T, e, E), _row(DOut, t, T, e, E)),)
        for i in tl.static_range(RUN):
            t = first + i
            x, delta, gate, d_out = tokens[i]
            step = _softplus(delta + bias)
            fade = _fade(Positions, t, step)
            decay, c, opening = tl.exp2(fade * rates), _selection(C, t, n, N), tl.sigmoid(gate)
            state = decay * state + step * x * _selection(B, t, n, N)
            y = tl.sum(state * c, 0, keep_dims=True) + skip * x
            d_y = d_out * gate * opening
            kept *= decay
            d_entering += kept * (c * d_y)
            elapsed += fade
            d_skip += d_y * x
            _put_row(DGate, t, T, e, E, d_out * y * opening * (1 + gate * (1 - opening)))
            _put_sum(DC, t, T, N, state * d_y)
    _put_tile(DEntering, chunk, n, e, N, E, d_entering)
    _put_row(Elapsed, chunk, chunk + 1, e, E, elapsed)
    _put_row(DD, chunk, chunk + 1, e, E, d_skip)


@triton.jit(do_not_specialize=["T"])
def rewind(
    DOut, X, Delta, Bias, A, B, C, D, Gate, Positions, Checkpoints, DLeaving, DX, DDelta, DBias, DA, DB, T,
    E: tl.constexpr, N: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_N: tl.constexpr, CHUNK: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """The other gradients. Goes through the runs from the last: forward to recall their states, then backward."""
    chunk, n, e = _place(BLOCK_N, BLOCK_E)
    rates, bias, skip = _tile(A, 0, n, e, N, E) * LOG2_E, _row(Bias, 0, 1, e, E), _row(D, 0, 1, e, E)
    d_state = _tile(DLeaving, chunk, n, e, N, E)
    d_a, d_bias = tl.zeros_like(rates), tl.zeros_like(bias)
    DB += tl.program_id(0).to(tl.int64) * T * N
    for run in range(CHUNK // RUN):
        first = (chunk + 1) * CHUNK - (run + 1) * RUN
        state = _tile(Checkpoints, first // RUN, n, e, N, E)
        tokens = ()
        for i in tl.static_range(RUN):
            t = first + i
            x, step = _row(X, t, T, e, E), _softplus(_row(Delta, t, T, e, E) + bias)
            gate = _row(Gate, t, T, e, E)
            d_y = _row(DOut, t, T, e, E) * gate * tl.sigmoid(gate)
            tokens += ((x, step, d_y, state),)
            state = tl.exp2(_fade(Positions, t, step) * rates) * state + step * x * _selection(B, t, n, N)
        for i in tl.static_range(RUN - 1, -1, -1):
            t = first + i
            x, step, d_y, before = tokens[i]
            d_state += d_y * _selection(C, t, n, N)
            d_drive = tl.sum(d_state * _selection(B, t, n, N), 0, keep_dims=True)
            _put_sum(DB, t, T, N, d_state * (step * x))
            d_state *= tl.exp2(_fade(Positions, t, step) * rates)  # again, since no registers are left to keep it
            d_log_decay = d_state * before
            d_a += d_log_decay * step
            d_step = tl.sum(d_log_decay * rates, 0, keep_dims=True) * (1 / LOG2_E) + d_drive * x
            d_delta = d_step * tl.sigmoid(_row(Delta, t, T, e, E) + bias)
            d_bias += d_delta
            _put_row(DX, t, T, e, E, d_drive * step + d_y * skip)
            _put_row(DDelta, t, T, e, E, d_delta)
    _put_tile(DA, chunk, n, e, N, E, d_a)
    _put_row(DBias, chunk, chunk + 1, e, E, d_bias)

@triton.jit
def _put_sum(pointer, t, T, N: tl.constexpr, tile):
    lane = tl.arange(0, 32)[None, :]
    for bit in tl.static_range(5):
        if tile.shape[0] > 1:
            even, odd = tile.reshape(tile.shape[0] // 2, 2, 32).permute(0, 2, 1).split()
            upper = (lane >> bit) % 2 == 1
            tile, given = tl.where(upper, odd, even), tl.where(upper, even, odd)
        else:
            given = tile
        tile += tl.gather(given, (lane ^ (1 << bit)).broadcast_to(given.shape), 1)
    _put_row(pointer, t, T, tl.arange(0, tile.shape[0])[:, None] * 32 + lane, N, tile)
