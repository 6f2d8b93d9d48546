"""Runs a native model over its cache: a pass over new prompts, or one decoding step."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlm.batch import Batch, Boundaries, Example, ImageSource
from vlm.data.packing import Group, group_examples, pack, place
from vlm.kernels.allocator import upload
from vlm.kernels.graphs import Recorder, recorder_for
from vlm.kernels.paged_attention import is_fused
from vlm.models.feature_cache import FeatureCache
from vlm.models.model import Model
from vlm.nn.cache import Cache, Prefill, Step
from vlm.nn.decoding import thin_residuals

FEATURE_BYTES = 1 << 28
GRAPH_SIZES = 1, 16, 64  # and then each power of two. Up to there, idle rows cost next to nothing


class Prompt(NamedTuple):
    example: Example
    start: int  # the tokens before it are in the cache, or another prompt of this pass puts them there
    pages: list[int]  # of all its tokens
    seat: int


Token = tuple[int, int, int, int, int]  # its id, RoPE's position, its page, its seat, and its sequence's length with it
IDLE: Token = 0, 0, 0, 0, 1  # a row that only fills a step up


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    logits: Tensor
    tokens: Tensor


class Runner:
    """Seats count from 1."""

    def __init__(self, model: Model, seats: int) -> None:
        weight = model.language.output.weight
        self._model, self.device = model, weight.device
        self.cache = Cache(0, seats + 1, self.device)
        # A prefix has its image's features in its pages. These serve recurrent mixers, and images after a question.
        self._features = FeatureCache(FEATURE_BYTES)
        self._graphs: dict[int, _Graph] = {}
        # A model in training has its engine's hooks, and weights that move.
        is_still = not any(each.requires_grad for each in model.parameters())
        self.uses_graphs = is_still and is_fused(self.device, weight.dtype, model.config.language.head_width)

    @cached_property
    def _recorder(self) -> Recorder:
        return recorder_for(self, self.device)

    def reserve(self, pages: int, longest: int) -> None:
        if self.cache.reserve(pages, longest):
            self._graphs.clear()

    def prefill(self, prompts: Sequence[Prompt], pixels: Callable[[ImageSource], Tensor]) -> Tensor:
        """(B, vocabulary), for the token after each prompt."""
        groups = group_examples([each.example for each in prompts], self._model.config.language.is_all_attention)
        boundaries, rows_of = pack(groups).boundaries, dict(place(groups))
        stream, queries = np.zeros((2, len(boundaries.positions)), np.int64)
        for example, _, pages, seat in prompts:
            stream[rows_of[example]] = own_pages = np.array(pages, np.int32)
            self.cache.table[seat, : len(pages)].copy_(torch.from_numpy(own_pages), non_blocking=True)
        rows = np.concatenate([rows_of[each.example][each.start :] for each in prompts])
        queries[rows] = np.arange(len(rows))
        batch = _new_tokens(prompts, lambda source: pixels(source).to(self.device, non_blocking=True)).to(self.device)
        prefill = Prefill(
            self.cache,
            pages=self._tensor(stream[rows]),
            seats=self._tensor(np.array([each.seat for each in prompts])),
            last=batch.rows,
            rows=self._tensor(rows),
            stream=self._tensor(stream),
            queries=self._tensor(queries),
            boundaries=boundaries.to(self.device),
        )
        self._features.clear_if_full()
        own = self._model.feature_cache
        self._model.feature_cache = own or self._features
        try:
            return self._model.logits(batch, prefill)
        finally:
            self._model.feature_cache = own

    def step(self, tokens: Sequence[Token], ids: Tensor | None = None) -> Tensor:
        """(B, vocabulary), which the next step may overwrite. `ids` on the device replace those of the tokens."""
        graph = self._graph_for(len(tokens)) if self.uses_graphs else None
        idle = [IDLE] * (graph.tokens.shape[1] - len(tokens)) if graph else []
        columns = upload(_columns([*tokens, *idle]), self.device)
        if ids is not None:
            columns[0, : len(tokens)] = ids
        if graph is None:
            return self._step(columns)
        graph.tokens.copy_(columns)
        graph.graph.replay()
        return graph.logits[: len(tokens)]

    def _graph_for(self, rows: int) -> _Graph:
        size = next((each for each in GRAPH_SIZES if each >= rows), 1 << (rows - 1).bit_length())
        size = min(size, len(self.cache.table) - 1)
        if size not in self._graphs:
            self._graphs[size] = self._capture(size)
        return self._graphs[size]

    def _step(self, columns: Tensor) -> Tensor:
        ids, positions, pages, seats, lengths = columns
        self.cache.table.view(-1).index_copy_(0, seats * self.cache.table.shape[1] + lengths - 1, pages.int())
        rows = torch.arange(len(ids), device=self.device)
        groups, shared = torch.arange(len(ids) + 1, dtype=torch.int32), torch.tensor(False)
        boundaries = Boundaries(positions.int(), rows.int() + 1, rows.int(), groups, shared)
        with thin_residuals(self._model.decoder_blocks()):
            return self._model.logits(Batch(ids, boundaries, rows, ids, None), Step(self.cache, pages, seats, lengths))

    def _capture(self, size: int) -> _Graph:
        tokens = _columns([IDLE] * size).to(self.device)  # which touch only page 0 and seat 0
        return _Graph(*self._recorder.record(lambda: self._step(tokens), rehearses=True), tokens)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, torch.long, non_blocking=True)


def _columns(tokens: Sequence[Token]) -> Tensor:
    return torch.from_numpy(np.fromiter(chain.from_iterable(tokens), np.int64).reshape(len(tokens), -1).T.copy())


def _new_tokens(prompts: Sequence[Prompt], pixels: Callable[[ImageSource], Tensor]) -> Batch:
    """Each prompt from its start on, at the positions that it has in the whole."""
    tails = [_tail(each.example, each.start) for each in prompts]
    batch = pack([Group((tail,)) for tail in tails], pixels)
    places = torch.from_numpy(np.concatenate([each.example.places()[each.start :] for each in prompts])).int()
    batch = replace(batch, rows=torch.tensor([len(tail) for tail in tails]).cumsum(0) - 1)
    if batch.images is not None and batch.images.places is not None:
        return replace(batch, images=replace(batch.images, places=places))
    return replace(batch, boundaries=batch.boundaries._replace(positions=places[:, 0].contiguous()))


def _tail(example: Example, start: int) -> Example:
    images = (replace(slot, positions=slot.positions - start) for slot in example.images if slot.positions[0] >= start)
    return Example(example.ids[start:], example.targets[start:], tuple(images))
