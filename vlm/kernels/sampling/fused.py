# mypy: allow-untyped-defs
"""One read of the logits weighs their chunks. A draw then picks a chunk, and what is left of it a token there."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.kernels.allocator import upload
from vlm.kernels.sampling import COLDEST, UNITS

CHUNK = 2048


def draw_and_score(logits: Tensor, settings: Tensor) -> Tensor:
    """From each row's temperature and draw, (B, 2) on the host, to its token and log-probability, (B, 2) in fp64.

    A temperature of 0 takes the first of the largest. The log-probability is the one at a temperature of 1.
    """
    (count, width), logits = logits.shape, logits.contiguous()
    chunks, settings = triton.cdiv(width, CHUNK), upload(settings.double(), logits.device)
    sums, out = logits.new_empty(count, chunks, 3, dtype=torch.float32), torch.empty_like(settings)
    _weigh[count, chunks](logits, settings, sums, width, CHUNK, COLDEST)
    _draw[(count,)](logits, settings, sums, out, width, CHUNK, triton.next_power_of_2(chunks), COLDEST, UNITS)
    return out


@triton.jit
def _weigh(Logits, Settings, Sums, WIDTH: tl.constexpr, CHUNK: tl.constexpr, COLDEST: tl.constexpr):
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    temperature = tl.maximum(tl.load(Settings + 2 * row).to(tl.float32), COLDEST)
    largest, gaps = _gaps(Logits + row * WIDTH, chunk, WIDTH, CHUNK)
    Sums += 3 * (row * tl.num_programs(1) + chunk)
    tl.store(Sums, largest)
    tl.store(Sums + 1, tl.sum(tl.exp(gaps)))
    tl.store(Sums + 2, tl.sum(tl.exp(gaps / temperature)))


@triton.jit
def _draw(
    Logits, Settings, Sums, Out,
    WIDTH: tl.constexpr, CHUNK: tl.constexpr, SIDE: tl.constexpr, COLDEST: tl.constexpr, UNITS: tl.constexpr,
):  # fmt: skip
    CHUNKS: tl.constexpr = (WIDTH + CHUNK - 1) // CHUNK
    row, chunks = tl.program_id(0).to(tl.int64), tl.arange(0, SIDE)
    temperature = tl.load(Settings + 2 * row)
    draw = tl.where(temperature > 0, tl.load(Settings + 2 * row + 1), 0.0)
    temperature = tl.maximum(temperature.to(tl.float32), COLDEST)
    own, is_chunk = Sums + 3 * (row * CHUNKS + chunks), chunks < CHUNKS
    largest = tl.load(own, mask=is_chunk, other=float("-inf"))
    overall = tl.max(largest)
    total = tl.sum(tl.load(own + 1, mask=is_chunk, other=0.0) * tl.exp(largest - overall))
    weights = tl.load(own + 2, mask=is_chunk, other=0.0) * tl.exp((largest - overall) / temperature)

    chunk, draw = _pick(weights, draw, UNITS)
    _, gaps = _gaps(Logits + row * WIDTH, chunk, WIDTH, CHUNK)
    inside, _rest = _pick(tl.exp(gaps / temperature), draw, UNITS)
    token = tl.minimum(chunk * CHUNK + inside, WIDTH - 1)  # where the logits are not numbers
    tl.store(Out + 2 * row, token)
    tl.store(Out + 2 * row + 1, tl.load(Logits + row * WIDTH + token) - overall - tl.log(total))


@triton.jit
def _gaps(Row, chunk, WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    """A chunk's largest logit, which is finite even if none is allowed, and how far each is below it."""
    ids = chunk * CHUNK + tl.arange(0, CHUNK)
    x = tl.load(Row + ids, mask=ids < WIDTH, other=float("-inf")).to(tl.float32)
    largest = tl.maximum(tl.max(x), -1e30)
    return largest, x - largest


@triton.jit
def _pick(weights, draw, UNITS: tl.constexpr):
    """The entry that the draw falls into, and where within it."""
    units = (weights * UNITS).to(tl.int64)
    ends, total = tl.cumsum(units, 0), tl.sum(units)
    point = tl.minimum((draw * total.to(tl.float64)).to(tl.int64), total - 1)
    is_passed = ends <= point
    start, end = tl.max(tl.where(is_passed, ends, 0)), tl.min(tl.where(is_passed, total, ends))
    return tl.sum(is_passed.to(tl.int32)), (point - start).to(tl.float64) / (end - start).to(tl.float64)
