# mypy: allow-untyped-defs
"""What the Triton attention kernels have in common: tile sizes, addressing, and the keys that a tile must visit.

The queries of one key head form a list of T * GROUP rows, token after token, with a token's GROUP heads side by
side. A tile of rows so covers few tokens, which keeps the waste small at the diagonal and where samples meet.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.kernels.tiles import side_for

LOG2_E = 1.4426950408889634
SPLIT_HEADS = range(65, 97)


class Task(NamedTuple):
    """All that a kernel needs besides the tensors that have gradients.

    Under `Spans`, the first two have a second row: the first query that sees each key, and each query's last key.
    """

    visible_until: Tensor
    group_start: Tensor
    shared: bool
    scale: float
    cap: float

    @property
    def limits(self) -> Tensor:
        """What `visible` reads."""
        return self.visible_until if self.shared else self.group_start


class Tile(NamedTuple):
    ROWS: int
    KEYS: int
    num_warps: int
    num_stages: int


class Tiling(NamedTuple):
    forward: Tile
    query_gradient: Tile
    key_gradient: Tile


HOPPER = {  # by head size; the fastest that benchmarks/attention.py found on an H100
    64: Tiling(Tile(64, 64, 4, 3), Tile(64, 32, 4, 3), Tile(64, 64, 4, 3)),
    128: Tiling(Tile(64, 32, 4, 3), Tile(64, 32, 4, 3), Tile(32, 64, 4, 3)),
    256: Tiling(Tile(128, 32, 8, 3), Tile(128, 32, 8, 2), Tile(32, 64, 8, 2)),  # chosen by their registers alone
}
MEDIUM = Tiling(Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(32, 64, 4, 2))
SMALL = Tiling(Tile(32, 32, 4, 1), Tile(32, 16, 4, 1), Tile(16, 32, 4, 1))


@cache
def tiling(device: torch.device, dtype: torch.dtype, head_size: int) -> Tiling:
    if dtype.itemsize > 2:
        return SMALL
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9:
        padded = HOPPER[max(64, triton.next_power_of_2(head_size))]
        return padded._replace(forward=HOPPER[64].forward) if head_size in SPLIT_HEADS else padded
    return MEDIUM if head_size <= 128 else SMALL


def head_constants(q: Tensor, k: Tensor, task: Task) -> tuple[tl.constexpr, ...]:
    """The kernels' HEADS: key heads, query heads for each, the head size, that size as a tile's width, the cap
    on scores before they are scaled, whether any prefix is shared, and whether a query may see later keys."""
    sizes = k.shape[1], q.shape[1] // k.shape[1], q.shape[2], side_for(q.shape[2])
    return tuple(map(tl.constexpr, (*sizes, task.cap / task.scale, task.shared, task.group_start.dim() == 2)))


def head_parts(heads: tuple[tl.constexpr, ...]) -> list[tuple[tl.constexpr, ...]]:
    """HEADS for a head's first channels, and for the rest. A tower's 72 or 80 so take tiles of 64 and 16, not 128."""
    size = heads[2].value
    main = 64 if size in SPLIT_HEADS else size
    widths = [(each, side_for(each)) for each in (main, size - main)]
    return [(*heads[:2], *map(tl.constexpr, each), *heads[4:]) for each in widths]


def plan_keys(q: Tensor, k: Tensor, task: Task, tile: Tile) -> Tensor:
    """For each tile of rows, (start, masked, gap): keys from `start` to `masked` need no mask, and after the
    first masked tile come `gap` keys that no row sees, which are other continuations of a shared prefix."""
    length, group = len(q), q.shape[1] // k.shape[1]
    plan = task.visible_until.new_empty(triton.cdiv(length * group, tile.ROWS), 3)
    planner = _plan_spans if task.group_start.dim() == 2 else _plan_keys
    planner[(len(plan),)](task.visible_until, task.group_start, plan, length, group, tile.ROWS, tile.KEYS)
    return plan


@triton.jit
def _plan_spans(_, Keys, Plan, length, GROUP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr):
    first = tl.program_id(0) * ROWS // GROUP
    last = tl.minimum((tl.program_id(0) * ROWS + ROWS - 1) // GROUP, length - 1)
    start = tl.load(Keys + first)
    seen_by_all = tl.where(tl.load(Keys + last) == start, tl.load(Keys + length + first) + 1 - start, 0)
    Plan += 3 * tl.program_id(0)
    tl.store(Plan, start)
    tl.store(Plan + 1, start + seen_by_all // KEYS * KEYS)
    tl.store(Plan + 2, 0)


@triton.jit
def _plan_keys(Until, GroupStart, Plan, length, GROUP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr):
    first = tl.program_id(0) * ROWS // GROUP
    last = tl.minimum((tl.program_id(0) * ROWS + ROWS - 1) // GROUP, length - 1)
    start = tl.load(GroupStart + first)
    hidden = first + 1  # the first key that some row does not see
    resumed = first + 1  # the first key from there on that some row sees
    for key in range(start, first + 1, 1024):
        keys = key + tl.arange(0, 1024)
        until = tl.load(Until + keys, mask=keys <= first, other=length)
        hidden = tl.minimum(hidden, tl.min(tl.where(until <= last, keys, length)))
        resumed = tl.minimum(resumed, tl.min(tl.where((keys >= hidden) & (until > first), keys, length)))
    masked = start + (hidden - start) // KEYS * KEYS
    Plan += 3 * tl.program_id(0)
    tl.store(Plan, start)
    tl.store(Plan + 1, masked)
    tl.store(Plan + 2, tl.maximum(resumed - masked - KEYS, 0))


@triton.jit
def row_offsets(rows, head, HEADS: tl.constexpr):
    """Where rows of a key head lie in a contiguous (T, H, D) tensor."""
    KV_HEADS: tl.constexpr = HEADS[0]
    GROUP: tl.constexpr = HEADS[1]
    rows = rows.to(tl.uint32)
    return (((rows // GROUP) * KV_HEADS + head) * GROUP + rows % GROUP).to(tl.int64) * HEADS[2]


@triton.jit
def key_offsets(keys, head, HEADS: tl.constexpr):
    """Where keys lie in a contiguous (T, Hkv, D) tensor."""
    return (keys * HEADS[0] + head).to(tl.int64) * HEADS[2]


@triton.jit
def load_tile(Base, offsets, valid, HEADS: tl.constexpr, CHECKED: tl.constexpr = True):
    columns = tl.arange(0, HEADS[3])[None, :]
    if CHECKED or HEADS[2] != HEADS[3]:
        tile = tl.load(Base + offsets[:, None] + columns, mask=valid[:, None] & (columns < HEADS[2]), other=0.0)
    else:
        tile = tl.load(Base + offsets[:, None] + columns)
    return tile


@triton.jit
def store_tile(Base, offsets, valid, tile, HEADS: tl.constexpr):
    columns = tl.arange(0, HEADS[3])[None, :]
    tl.store(Base + offsets[:, None] + columns, tile, mask=valid[:, None] & (columns < HEADS[2]))


@triton.jit
def visible(tokens, keys, Limits, length, HEADS: tl.constexpr):
    """Which keys each token sees. A thread has two rows but many keys, so a limit for each row is the cheaper test."""
    if HEADS[5]:
        within = tokens[:, None] < tl.load(Limits + keys, mask=keys < length, other=0)[None, :]
    else:
        within = tl.load(Limits + tokens, mask=tokens < length, other=0)[:, None] <= keys[None, :]
    return within & (keys[None, :] <= last_key(tokens, Limits, length, HEADS)[:, None])


@triton.jit
def last_key(tokens, Limits, length, HEADS: tl.constexpr):
    last = tokens
    if HEADS[6]:
        last = tl.load(Limits + length + tl.minimum(tokens, length - 1))
    return last


@triton.jit
def capped(scores, CAP: tl.constexpr):
    """CAP * tanh(scores / CAP) and its slope. A CAP of 0 compiles to nothing."""
    slope = 1.0
    if CAP != 0:
        tanh = 2 * tl.sigmoid(scores * (2 / CAP)) - 1
        scores, slope = tanh * CAP, 1 - tanh * tanh
    return scores, slope
