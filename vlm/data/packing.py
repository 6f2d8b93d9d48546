"""From a step's examples to micro-batches: share prefixes, spread the work, lay out flat streams."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Generic, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from vlm.batch import IGNORE_INDEX, Batch, Boundaries, Example, Images, ImageSource, Outline, Unsized
from vlm.data.images import file_stamp

SHORTEST_LEAD = 16  # tokens; sharing fewer is not worth giving up the plain attention kernels
MOST_PADDING = 0.05  # of the budget; a further micro-batch costs about as much


class Sample(Protocol):
    """An example, or what stands in for one."""

    def __len__(self) -> int: ...

    @property
    def image_span(self) -> tuple[int, int]: ...


T = TypeVar("T", bound=Sample)


@dataclass(frozen=True)
class Group(Generic[T]):
    """Examples whose first `prefix` tokens are computed once."""

    examples: tuple[T, ...]
    prefix: int = 0

    @cached_property
    def size(self) -> int:
        return self.prefix + sum(len(example) - self.prefix for example in self.examples)

    def work(self, tower_cost: float) -> float:
        """In tokens of text. The tower does `tower_cost` of them for each token of an image."""
        spans = [example.image_span for example in self.examples] if tower_cost else [(0, 0)]
        shared = max(0, min(spans[0][1], self.prefix) - spans[0][0])
        return self.size + tower_cost * (shared + sum(max(0, end - max(start, self.prefix)) for start, end in spans))

    def split(self, limit: int) -> Iterator["Group[T]"]:
        """Groups of at most `limit` tokens, or of one example."""
        members: list[T] = []
        size = self.prefix
        for example in self.examples:
            if members and size + len(example) - self.prefix > limit:
                yield _group(members, self.prefix)
                members, size = [], self.prefix
            members.append(example)
            size += len(example) - self.prefix
        yield _group(members, self.prefix)


def group_examples(examples: Sequence[Example], share_prefix: bool) -> list[Group[Example]]:
    """If `share_prefix`, joins the examples that are alike up to the end of their first image.

    Those that are alone with their image may still share what comes before it, such as a system prompt.
    """
    if not share_prefix:
        return [Group((example,)) for example in examples]
    company = Counter(map(_through_first_image, examples))
    alike: dict[object, list[Example]] = {}
    for example in examples:
        key = _through_first_image(example)
        if company[key] == 1 and example.images and (lead := example.images[0].positions[0]) >= SHORTEST_LEAD:
            key = example.ids[:lead].tobytes()
        alike.setdefault(key, []).append(example)
    return list(map(joined, alike.values()))


def on_one_prompt(answers: Sequence[Example], share_prefix: bool) -> list[Group[Example]]:
    group = joined(list(answers))
    return [group] if share_prefix and group.prefix else [Group((each,)) for each in answers]


def joined(examples: list[Example]) -> Group[Example]:
    return _group(examples, _common_prefix(examples))


def spread(
    groups: Sequence[Group[T]], budget: int, ranks: int = 1, at_least: int = 1, tower_cost: float = 0.0
) -> list[list[list[Group[T]]]]:
    """For each rank the same number of micro-batches of even work, some perhaps empty, each within the budget."""
    fair_share = math.ceil(sum(group.size for group in groups) / ranks)
    parts = [part for group in groups for part in group.split(min(budget, fair_share))]
    weighed = sorted(((part.work(tower_cost), part) for part in parts), key=lambda each: -each[0])
    budget = max([budget, *(part.size for part in parts)])
    count = max(at_least, math.ceil(sum(part.size for part in parts) / (budget * ranks)))
    while (bins := _fill_evenly(weighed, count * ranks, budget)) is None:
        count += 1
    return [bins[rank::ranks] for rank in range(ranks)]


def spread_padded(groups: Sequence[Group[T]], budget: int, ranks: int = 1) -> list[list[list[Group[T]]]]:
    """As `spread`, for micro-batches that are padded to their longest. Each takes samples of about one length."""
    longest_first = sorted(groups, key=lambda group: -group.size)
    batches: list[list[Group[T]]] = []
    for start in range(0, len(longest_first), ranks):  # a round has a sample for each rank, so they keep in step
        one_round = longest_first[start : start + ranks]
        if batches and _has_room(batches[-1][::ranks], one_round[0].size, budget):
            batches[-1] += one_round
        else:
            batches.append(one_round)
    return [[batch[rank::ranks] for batch in batches or [[]]] for rank in range(ranks)]


def place(groups: Sequence[Group[Example]]) -> list[tuple[Example, np.ndarray]]:
    """Each example, with the row of the stream that each of its tokens has."""
    placed = []
    end = 0
    for group in groups:
        shared = np.arange(end, end + group.prefix)
        end += group.prefix
        for example in group.examples:
            own = np.arange(end, end + len(example) - group.prefix)
            placed.append((example, np.concatenate([shared, own])))
            end += len(own)
    return placed


def pack(
    groups: Sequence[Group[Example]],
    pixels: Callable[[ImageSource], Tensor | Unsized] | None = None,
    multiple: int = 1,
    length: int = 1,
) -> Batch:
    """One stream of at least `length` tokens. Tokens and supervised rows are each rounded up to a `multiple`."""
    ends = list(accumulate(group.size for group in groups))
    used = ends[-1] if ends else 0
    length = _round_up(max(used, length), multiple)
    placed = place(groups)

    ids, targets = np.zeros(length, np.int64), np.full(length, IGNORE_INDEX, np.int64)
    positions, visible_until = np.zeros(length, np.int32), np.full(length, length, np.int32)
    owners = np.zeros(length, np.int64)
    offsets, shared = [0], any(group.prefix for group in groups)
    for example, rows in placed:
        ids[rows], targets[rows], owners[rows] = example.ids, example.targets, example.index
        # A prefix is written once for each example, so it ends up visible until the last one ends.
        for start, stop in pairwise((0, *example.restarts, len(example))):
            positions[rows[start:stop]] = np.arange(stop - start)
            visible_until[rows[start:stop]] = rows[stop - 1] + 1
    for group, end in zip(groups, ends, strict=True):
        restarts = group.examples[0].restarts
        offsets += [*(end - group.size + restart for restart in restarts), end]
    if used < length:
        offsets.append(length)

    group_start = np.repeat(offsets[:-1], np.diff(offsets)).astype(np.int32)
    arrays = (positions, visible_until, group_start, np.array(offsets, np.int32), np.array(shared))
    supervised = np.flatnonzero(targets != IGNORE_INDEX)
    padding = (0, _round_up(max(len(supervised), 1), multiple) - len(supervised))
    return Batch(
        ids=torch.from_numpy(ids),
        boundaries=Boundaries(*map(torch.from_numpy, arrays)),
        rows=torch.from_numpy(np.pad(supervised, padding)),
        targets=torch.from_numpy(np.pad(targets[supervised], padding, constant_values=IGNORE_INDEX)),
        images=pixels and _gather_images(placed, length, pixels),
        owners=torch.from_numpy(np.pad(owners[supervised], padding)),
    )


def _has_room(batch: list[Group[T]], size: int, budget: int) -> bool:
    padded = batch[0].size * (len(batch) + 1)
    padding = padded - size - sum(group.size for group in batch)
    return padded <= budget and padding <= MOST_PADDING * budget


def _through_first_image(example: Example) -> object:
    if not example.images:
        return object()  # like no other
    first = example.images[0]
    return first.source.key, example.ids[: first.positions[-1] + 1].tobytes()


def _group(members: list[T], prefix: int) -> Group[T]:
    return Group(tuple(members), prefix if len(members) > 1 else 0)


def _common_prefix(examples: list[Example]) -> int:
    """The tokens that all have alike, before any target, any image that differs and each one's last token."""
    first = examples[0]
    prefix = min(len(example) for example in examples) - 1
    for example in examples:
        stops = (example.ids[:prefix] != first.ids[:prefix]) | (example.targets[:prefix] != IGNORE_INDEX)
        prefix = int(stops.argmax()) if stops.any() else prefix
        for own, firsts in zip(example.images, first.images, strict=False):
            if own.source.key != firsts.source.key:
                prefix = min(prefix, int(own.positions[0]))
    return prefix


def _fill_evenly(most_work_first: list[tuple[float, Group[T]]], count: int, budget: int) -> list[list[Group[T]]] | None:
    """Each goes to the bin with the least work, of those that have room for its tokens."""
    bins: list[list[Group[T]]] = [[] for _ in range(count)]
    loads = [(0.0, index, 0) for index in range(count)]  # work, which bin, tokens
    for work, group in most_work_first:
        full = []
        while loads and loads[0][2] + group.size > budget:
            full.append(heapq.heappop(loads))
        if not loads:
            return None
        load, index, tokens = loads[0]
        bins[index].append(group)
        heapq.heapreplace(loads, (load + work, index, tokens + group.size))
        for each in full:
            heapq.heappush(loads, each)
    return bins


def _gather_images(
    placed: list[tuple[Example, np.ndarray]], length: int, pixels: Callable[[ImageSource], Tensor | Unsized]
) -> Images | None:
    """Each distinct image once, however many slots show it."""
    tiles: dict[str, Tensor | Unsized] = {}
    first_feature: dict[str, int] = {}
    stamps, grids = [], []
    feature_at = np.full(length, -1, np.int64)
    total = 0
    for example, rows in placed:
        for slot in example.images:
            key, count = slot.source.key, len(slot.positions)
            if key not in tiles:
                tiles[key], first_feature[key] = pixels(slot.source), total
                stamps.append((key, file_stamp(slot.source.content)))
                grids += [slot.grid] if slot.grid else []
                total += count
            feature_at[rows[slot.positions]] = first_feature[key] + np.arange(count)
    if not tiles:
        return None
    slots = np.flatnonzero(feature_at >= 0)
    ready = [each for each in tiles.values() if isinstance(each, Tensor)]
    each_image = tuple(Unsized(each) if isinstance(each, Tensor) else each for each in tiles.values())
    is_ready = len(ready) == len(tiles)
    return Images(
        keys=tuple(stamps),
        tiles=tuple(each.tiles for each in each_image),
        pixels=_joined_tiles(ready) if is_ready else torch.empty(0),
        rows=torch.from_numpy(slots),
        features=torch.from_numpy(feature_at[slots]),
        grids=tuple(grids),
        places=_places(placed, length) if grids else None,
        unsized=() if is_ready else each_image,
    )


def _joined_tiles(images: list[Tensor]) -> Tensor:
    """Beside a clip, an image that has one frame for all gets them all."""
    shape = np.broadcast_shapes(*{each.shape[1:] for each in images})
    return torch.cat([each.expand(-1, *shape) for each in images])


def _places(placed: list[tuple[Example, np.ndarray]], length: int) -> Tensor:
    places = np.zeros((length, 3), np.int32)
    for example, rows in placed:
        places[rows] = example.places()
    return torch.from_numpy(places)


def _round_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple


@dataclass(frozen=True)
class Stub:
    """For the example with this index in its step."""

    index: int
    outline: Outline

    def __len__(self) -> int:
        return self.outline.length

    @property
    def image_span(self) -> tuple[int, int]:
        return self.outline.ends[0], self.outline.ends[2]


def group_outlines(outlines: Sequence[Outline], share_prefix: bool) -> list[Group[Stub]]:
    """The groups of `group_examples` from a few numbers about each, so that a rank tokenizes only what it trains.

    Their prefixes end with an image, and the real ones are at least as long.
    """
    company = Counter(each.keys[1] for each in outlines)
    alike: dict[object, list[Stub]] = {}
    for index, each in enumerate(outlines):
        key: object = index
        if share_prefix and each.ends[1] and company[each.keys[1]] > 1:
            key = "image", each.keys[1]
        elif share_prefix and each.ends[0] >= SHORTEST_LEAD:
            key = "lead", each.keys[0]
        alike.setdefault(key, []).append(Stub(index, each))
    return [Group(tuple(members), _prefix([each.outline for each in members])) for members in alike.values()]


def _prefix(outlines: list[Outline]) -> int:
    shared = (at for at in range(3) if len({each.keys[at] for each in outlines}) == 1)
    return max(min(each.ends[at] for each in outlines) for at in shared) if len(outlines) > 1 else 0


@dataclass(frozen=True)
class Pair:
    """Two answers that must be in one micro-batch. It is spread as if it were one example."""

    groups: list[Group[Example]]
    is_padded: bool  # then its length is that of each of its two rows

    def __len__(self) -> int:
        return (max if self.is_padded else sum)(group.size for group in self.groups)

    @property
    def image_span(self) -> tuple[int, int]:
        return self.groups[0].examples[0].image_span
