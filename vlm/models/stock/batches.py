"""From samples to the arguments of a model of transformers, packed into one row or padded to several."""

import inspect
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.batch import IGNORE_INDEX, Arrangement, Batch, Clip, Example
from vlm.data.images import model_image
from vlm.data.loader import Packing, naming_row
from vlm.data.packing import Group, pack
from vlm.data.processor import Processor
from vlm.models.stock.config import StockConfig
from vlm.models.stock.media import Inputs, StockMedia
from vlm.models.stock.skeleton import skeleton_of

PADDED_MULTIPLE = 16  # of a row's length on a GPU, whose attention would otherwise copy its mask


@dataclass(frozen=True)
class Sample:
    example: Example
    of_tokens: Inputs  # (T, ...) each
    others: Inputs  # with a first dimension along which samples are joined


class StockCollator:
    def __init__(self, config: StockConfig, processor: Processor, dtype: torch.dtype) -> None:
        self._processor, self._dtype = processor, dtype
        # Positions in several dimensions follow from the config, so a model without weights can give them.
        self._rope_index = getattr(skeleton_of(config).stock.base_model, "get_rope_index", None)

    def __call__(self, batches: Sequence[Sequence[Group[Example]]], packing: Packing, pool: Executor) -> list[Batch]:
        waiting = [[pool.submit(self.sample, each) for group in batch for each in group.examples] for batch in batches]
        # A rank that has no pair must still call the model as often as the others.
        idle = [self.filler(1)] * (1 + packing.pairs)
        samples = ([each.result() for each in batch] or idle for batch in waiting)
        return [self.batch(each, packing.arrangement, packing.multiple) for each in samples]

    def sample(self, example: Example) -> Sample:
        """Decodes its images."""
        processor = self._processor
        if not (example.text and isinstance(processor.media, StockMedia)):
            return Sample(example, {}, {})
        with naming_row(example.origin):
            stills = [slot.source for slot in example.images if not isinstance(slot.source, Clip)]
            images = [model_image(source, processor.learned.bit_depth) for source in stills]
            of_tokens, others = processor.media.inputs(example, images, processor.encoder)
        pixels = {key: each.to(self._dtype) for key, each in others.items() if _is_float(each) and each.dim() > 1}
        return Sample(example, of_tokens, others | pixels)

    def batch(self, samples: Sequence[Sample], arrangement: Arrangement, multiple: int = 1) -> Batch:
        if arrangement != "packed":
            return self._padded([samples] if arrangement == "padded" else [[each] for each in samples], multiple)
        if missing := -sum(len(sample.example) for sample in samples) % multiple:
            samples = [*samples, self.filler(missing)]
        batch = pack([Group((sample.example,)) for sample in samples], multiple=multiple)
        inputs = {"input_ids": batch.ids[None], "position_ids": self._positions(samples, batch)}
        # Our attention keeps the samples apart. Without a mask transformers would too, and misplace Gemma's images.
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        for key, like in _likes(samples).items():
            inputs[key] = _joined([_row(sample, key, like, len(sample.example)) for sample in samples])[None]
        return replace(batch, calls=[inputs | _others(samples)])

    def rows(self, samples: Sequence[Sample], length: int, side: Literal["left", "right"]) -> Inputs:
        """The arguments for one row of this length for each sample."""
        ids = torch.full((len(samples), length), self._processor.eos_id)
        mask = torch.zeros_like(ids)
        for row, sample in enumerate(samples):
            own = slice(len(sample.example)) if side == "right" else slice(length - len(sample.example), None)
            ids[row, own], mask[row, own] = torch.from_numpy(sample.example.ids), 1
        inputs = {"input_ids": ids, "attention_mask": mask}
        for key, like in _likes(samples).items():
            rows = [_row(sample, key, like, length) for sample in samples]
            shifts = [length - len(sample.example) if side == "left" else 0 for sample in samples]
            inputs[key] = _joined([row.roll(shift, 0)[None] for row, shift in zip(rows, shifts, strict=True)])
        return inputs | _others(samples)

    def _padded(self, together: Sequence[Sequence[Sample]], multiple: int) -> Batch:
        """Each sequence of samples is one call of the model. The stream has the rows of all."""
        calls, rows = [], []
        for samples in together:
            length = max(len(sample.example) for sample in samples)
            length += -length % min(multiple, PADDED_MULTIPLE)
            calls.append(inputs := self.rows(samples, length, "right"))
            for ids, example in zip(inputs["input_ids"].numpy(), (each.example for each in samples), strict=True):
                targets = np.pad(example.targets, (0, length - len(example)), constant_values=IGNORE_INDEX)
                rows.append(Group((Example(ids, targets, index=example.index),)))
        return replace(pack(rows, multiple=multiple), calls=calls)

    def filler(self, length: int) -> Sample:
        return Sample(Example(np.full(length, self._processor.eos_id), np.full(length, IGNORE_INDEX)), {}, {})

    def _positions(self, samples: Sequence[Sample], batch: Batch) -> Tensor:
        """(1, T), or for a model that places an image's tokens on a grid (1 + its dimensions, 1, T)."""
        plain = batch.boundaries.positions.long()[None]
        if self._rope_index is None or not any(sample.others for sample in samples):
            return plain
        wanted, lengths = inspect.signature(self._rope_index).parameters, [len(each.example) for each in samples]
        placed = []
        for sample, own in zip(samples, plain.split(lengths, dim=1), strict=True):
            inputs = {key: value for key, value in self.rows([sample], len(own[0]), "right").items() if key in wanted}
            placed.append(self._rope_index(**inputs)[0].long() if sample.others else own[None])
        dimensions = max(map(len, placed))
        return torch.cat([plain[None], torch.cat([each.expand(dimensions, 1, -1) for each in placed], dim=2)])


def _likes(samples: Sequence[Sample]) -> dict[str, Tensor]:
    return {key: value for sample in samples for key, value in sample.of_tokens.items()}


def _row(sample: Sample, key: str, like: Tensor, length: int) -> Tensor:
    """Where the sample has nothing to say, it is zero."""
    own = sample.of_tokens.get(key, like[:0])
    return torch.cat([own, own.new_zeros(length - len(own), *own.shape[1:])])


def _others(samples: Sequence[Sample]) -> Inputs:
    values: dict[str, list[Any]] = {}
    for sample in samples:
        for key, value in sample.others.items():
            values.setdefault(key, []).append(value)
    return {key: _joined(each) for key, each in values.items()}


def _joined(values: list[Any]) -> Any:
    """Along the first dimension, with zeros where the others differ, as the processors pad a batch."""
    if not torch.is_tensor(values[0]):
        return [each for own in values for each in own] if isinstance(values[0], list) else values[0]
    if len(values) == 1:
        return values[0]
    tensors = [torch.atleast_1d(each) for each in values]
    shape = np.max([each.shape for each in tensors], axis=0)[1:]
    gaps = ([size for gap in (shape - each.shape[1:])[::-1] for size in (0, int(gap))] for each in tensors)
    return torch.cat([F.pad(each, gap) if any(gap) else each for each, gap in zip(tensors, gaps, strict=True)])


def _is_float(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point()
