"""Prepares this rank's micro-batches in the background, a few steps ahead.

On a CPU, threads are enough. A GPU is fed by thousands of short calls that each need Python's lock, and threads that
took it in between cost a third of the speed, so there the steps are prepared in a process of their own.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from vlm.batch import (
    IGNORE_INDEX,
    Arrangement,
    Batch,
    Dataset,
    Example,
    ImageSource,
    Loss,
    Outlined,
    Unsized,
    evenly_spaced,
)
from vlm.data.forked import Forked
from vlm.data.packing import (
    Group,
    Pair,
    Sample,
    group_examples,
    group_outlines,
    joined,
    on_one_prompt,
    pack,
    spread,
    spread_padded,
)
from vlm.errors import InputError, RowError

STEPS_AHEAD = 2

S = TypeVar("S", bound=Sample)


@dataclass(frozen=True)
class Packing:
    """How a step is cut into micro-batches. None of it changes the step's result."""

    token_budget: int
    share_prefix: bool = False
    ranks: int = 1
    rank: int = 0
    fewest_batches: int = 1
    multiple: int = 1  # of tokens and of supervised rows
    pad_to_budget: bool = False
    for_gpu: bool = False
    arrangement: Arrangement = "packed"
    tower_cost: float = 0.0  # for a token of an image, in tokens of text
    pairs: bool = False  # whether each example has a rejected one


@dataclass(frozen=True)
class Step:
    """This rank's micro-batches, and counts over all ranks. A shared prefix counts once for each sample."""

    batches: list[Batch]
    tokens: int
    targets: int
    loss: Loss | None = None  # by default the mean cross-entropy


# Makes micro-batches of examples. It decodes their images in the pool.
Collator = Callable[[Sequence[Sequence[Group[Example]]], Packing, Executor], list[Batch]]


@dataclass(frozen=True)
class TileCollator:
    """For our own models. It decodes each of a step's images once."""

    pixels: Callable[[ImageSource], Tensor | Unsized]

    def __call__(self, batches: Sequence[Sequence[Group[Example]]], packing: Packing, pool: Executor) -> list[Batch]:
        decoded: dict[str, Future[Tensor | Unsized]] = {}
        for example in (example for batch in batches for group in batch for example in group.examples):
            for slot in example.images:
                if slot.source.key not in decoded:
                    decoded[slot.source.key] = pool.submit(self._decode, slot.source, example.origin)
        length = packing.token_budget if packing.pad_to_budget else 1
        return [pack(batch, lambda image: decoded[image.key].result(), packing.multiple, length) for batch in batches]

    def _decode(self, source: ImageSource, origin: str) -> Tensor | Unsized:
        with naming_row(origin):
            return self.pixels(source)


@contextmanager
def naming_row(origin: str) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        if not origin:
            raise
        raise InputError(f"{origin}: {error}") from None


class Loader:
    def __init__(
        self, dataset: Dataset, collator: Collator, packing: Packing, workers: int, last_step: int, lanes: int = 1
    ) -> None:
        """So many `lanes` take the steps in turn, and share the workers. Only for a GPU are there several."""
        self._dataset, self._collator, self._last_step = dataset, collator, last_step
        self.packing = packing
        forks = packing.for_gpu and workers and sys.platform == "linux"
        lanes = min(lanes, workers) if forks else 1
        self._steps_ahead = max(STEPS_AHEAD, lanes) if workers else 0
        self._planners = [ThreadPoolExecutor(1, "planner") for _ in range(lanes)]
        self._decoders = ThreadPoolExecutor(max(math.ceil(workers / lanes), 1), "decoder")
        self._pending: dict[int, Future[Step]] = {}
        # The forks come before the pools' first task, so each copy starts threads of its own.
        self._forked = [Forked(self._prepare, pins=torch.cuda.is_initialized()) for _ in range(lanes if forks else 0)]

    def step(self, number: int) -> Step:
        """Raises InputError, naming the row, if one of this rank's images cannot be read."""
        self.prefetch(number)
        return self._pending.pop(number).result()

    def prefetch(self, number: int) -> Future[Step]:
        for ahead in range(number, max(number, min(number + self._steps_ahead, self._last_step)) + 1):
            if ahead not in self._pending:
                self._pending[ahead] = self._planners[ahead % len(self._planners)].submit(
                    self._fetch, ahead, self.packing
                )
        return self._pending[number]

    def change_packing(self, **changes: Any) -> None:
        """Packs anew the steps that were prepared ahead."""
        self.packing = replace(self.packing, **changes)
        while self._pending:
            self._pending.popitem()[1].cancel()

    def validation(self, batch_size: int, limit: int | None) -> Iterator[Step]:
        """All validation samples, or `limit` of them at even intervals."""
        samples = self._dataset.validation
        chosen = evenly_spaced(len(samples), limit)
        for start in range(0, len(chosen), batch_size):
            some = chosen[start : start + batch_size]
            yield self.pack(samples.take(some) if isinstance(samples, Outlined) else [samples[at] for at in some])

    def pack(self, examples: Sequence[Example]) -> Step:
        return self._pinned(self._pack(examples, self.packing))

    def pack_answers(self, answers: Sequence[Sequence[Example]]) -> Step:
        """Each sequence has those to one prompt."""
        packing, examples = self.packing, [each for own in answers for each in own]
        own = _own_share([group for own in answers for group in on_one_prompt(own, packing.share_prefix)], packing)
        return self._pinned(Step(self._collator(own, packing, self._decoders), *_counts(examples)))

    def close(self) -> None:
        for pool in (*self._planners, self._decoders):
            pool.shutdown(cancel_futures=True)
        for forked in self._forked:
            forked.close()

    def _fetch(self, number: int, packing: Packing) -> Step:
        prepare = self._forked[number % len(self._forked)] if self._forked else self._prepare
        return self._pinned(prepare(number, packing))

    def _prepare(self, number: int, packing: Packing) -> Step:
        return self._pack(self._dataset.step(number), packing)

    def _pinned(self, step: Step) -> Step:
        """Only a copy from pinned memory lets the host run ahead of a GPU."""
        if not self.packing.for_gpu:
            return step
        return replace(step, batches=[batch.map(Tensor.pin_memory) for batch in step.batches])

    def _pack(self, examples: Sequence[Example], packing: Packing) -> Step:
        own, tokens, targets = _plan(examples, packing)
        return Step(self._collator(own, packing, self._decoders), tokens, targets)


def _plan(examples: Sequence[Example], packing: Packing) -> tuple[list[list[Group[Example]]], int, int]:
    """This rank's micro-batches, and the step's tokens and targets. Every rank plans the whole step alike."""
    if packing.pairs:
        return plan_pairs(examples, packing)
    if packing.ranks > 1 and isinstance(examples, Outlined):
        outlines = examples.outlines()
        planned = _own_share(group_outlines(outlines, packing.share_prefix), packing)
        own = [[joined([examples[each.index] for each in group.examples]) for group in batch] for batch in planned]
        return own, sum(each.length for each in outlines), sum(each.targets for each in outlines)
    is_packed = packing.arrangement == "packed"
    examples = list(examples) if is_packed else [each for example in examples for each in example.documents()]
    return _own_share(group_examples(examples, packing.share_prefix), packing), *_counts(examples)


def plan_pairs(examples: Sequence[Example], packing: Packing) -> tuple[list[list[Group[Example]]], int, int]:
    is_padded, pairs, answers = packing.arrangement != "packed", [], []
    for at, chosen in enumerate(examples):
        assert chosen.rejected is not None
        answers += (both := [replace(chosen, index=2 * at), replace(chosen.rejected, index=2 * at + 1)])
        pairs.append(Group((Pair(on_one_prompt(both, packing.share_prefix), is_padded),)))
    own = _own_share(pairs, replace(packing, token_budget=packing.token_budget // (1 + is_padded)))
    return [[group for each in batch for group in each.examples[0].groups] for batch in own], *_counts(answers)


def _own_share(groups: Sequence[Group[S]], packing: Packing) -> list[list[Group[S]]]:
    if packing.arrangement == "packed":
        shares = spread(groups, packing.token_budget, packing.ranks, packing.fewest_batches, packing.tower_cost)
        return shares[packing.rank]
    budget = packing.token_budget if packing.arrangement == "padded" else 1
    return spread_padded(groups, budget, packing.ranks)[packing.rank]


def _counts(examples: Sequence[Example]) -> tuple[int, int]:
    return sum(map(len, examples)), sum(int((each.targets != IGNORE_INDEX).sum()) for each in examples)
