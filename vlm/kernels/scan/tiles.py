"""How the scan's kernels read, write and add up their data.

Each thread owns one channel and keeps its states in registers. Tensors are two-dimensional throughout: values by
channel are rows (1, BLOCK_E), values by state index are columns (BLOCK_N, 1), and states are tiles of both.
"""

import triton
import triton.language as tl

BLOCK_E = tl.constexpr(32)  # the threads of a warp


@triton.jit
def place(BLOCK_N: tl.constexpr):
    """This program's chunk, state indices and channels."""
    e = tl.program_id(0) * BLOCK_E + tl.arange(0, BLOCK_E)
    return tl.program_id(1).to(tl.int64), tl.arange(0, BLOCK_N)[:, None], e[None, :]


@triton.jit
def load_rows(pointer, rows, count, columns, WIDTH: tl.constexpr):
    """A tuple with some columns of each of the `rows` (R, 1) of a (count, WIDTH) tensor: fp32, and zero outside it.

    They are read as one block, because Triton copies only wide loads to shared memory ahead of a loop. Row by row,
    every token would wait for the GPU's main memory.
    """
    return _unstack(tl.load(pointer + rows * WIDTH + columns, (rows < count) & (columns < WIDTH), 0))


@triton.jit
def _unstack(block):
    if block.shape[0] == 1:
        rows = (block.to(tl.float32),)
    else:
        upper, lower = block.reshape(2, block.shape[0] // 2, block.shape[1]).permute(1, 2, 0).split()
        rows = _unstack(upper) + _unstack(lower)
    return rows


@triton.jit
def load_row(pointer, columns, WIDTH: tl.constexpr):
    return tl.load(pointer + columns, columns < WIDTH, 0)


@triton.jit
def store_row(pointer, row, count, columns, WIDTH: tl.constexpr, values):
    tl.store(pointer + row * WIDTH + columns, values, (row < count) & (columns < WIDTH))


@triton.jit
def load_tile(pointer, index, n, e, N: tl.constexpr, E: tl.constexpr):
    """This program's part of entry `index` of a (..., N, E) tensor."""
    return tl.load(_cells(pointer, index, n, e, N, E), (n < N) & (e < E), 0)


@triton.jit
def store_tile(pointer, index, n, e, N: tl.constexpr, E: tl.constexpr, values):
    tl.store(_cells(pointer, index, n, e, N, E), values, (n < N) & (e < E))


@triton.jit
def _cells(pointer, index, n, e, N: tl.constexpr, E: tl.constexpr):
    # Admitting to no more alignment than one fp32 has stops Triton from giving each thread four channels.
    return tl.multiple_of(pointer + (index * N + n) * E + e, [4, 4])


@triton.jit
def store_channel_sums(pointer, t, T, N: tl.constexpr, tile):
    """Adds up a tile over its channels, into row t of this program's part of a (programs, T, N) tensor.

    In each round a thread hands half of its rows to a partner and takes over the partner's other half. That makes one
    exchange for each row, where tl.sum makes five.
    """
    thread = tl.arange(0, BLOCK_E)[None, :]
    for bit in tl.static_range(5):
        given = tile
        if tile.shape[0] > 1:
            even, odd = tile.reshape(tile.shape[0] // 2, 2, BLOCK_E).permute(0, 2, 1).split()
            keeps_odd = (thread >> bit) % 2 == 1
            tile, given = tl.where(keeps_odd, odd, even), tl.where(keeps_odd, even, odd)
        tile += tl.gather(given, (thread ^ (1 << bit)).broadcast_to(given.shape), 1)
    n = tl.arange(0, tile.shape[0])[:, None] * BLOCK_E + thread
    store_row(pointer + tl.program_id(0).to(tl.int64) * T * N, t, T, n, N, tile)
