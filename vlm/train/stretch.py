"""A context-parallel rank's part of a micro-batch. Each rank of the group has all of it on the host, and cuts alike."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.batch import IGNORE_INDEX, Batch, Grid, Head, Images
from vlm.models.config import ModelConfig
from vlm.models.trainable import BatchLoss
from vlm.parallel.context import ContextParallel

GPU_ROW_MULTIPLE = 128


def own_stretch(
    batch: Batch, loss: BatchLoss, cp: ContextParallel, config: ModelConfig, device: torch.device
) -> tuple[Batch, BatchLoss]:
    """On the device. The boundaries stay whole. The loss still sees the whole batch, and is the same on every rank."""
    length, rows = len(batch.ids) // cp.size, batch.rows[batch.targets != IGNORE_INDEX]
    start, stop = (int((rows < length * rank).sum()) for rank in (cp.rank, cp.rank + 1))
    multiple = GPU_ROW_MULTIPLE if device.type == "cuda" else 1
    own = _OwnRows(start, stop, padding=-max(stop - start, 1) % multiple + (start == stop))
    images = batch.images and _own_images(batch.images, cp, length, config.tokens_per_tile)
    whole = replace(batch, images=None).to(device)
    stretch = Batch(
        ids=cp.stretch(whole.ids),
        boundaries=whole.boundaries,
        rows=own.of(whole.rows - length * cp.rank, 0),
        targets=own.of(whole.targets, IGNORE_INDEX),
        images=images and images.map(lambda tensor: tensor.to(device, non_blocking=True)),
    )
    return stretch, lambda head, hidden, _: loss(_JointHead(head, cp, own), hidden, whole)


class _OwnRows(NamedTuple):
    """Among the micro-batch's supervised ones."""

    start: int
    stop: int
    padding: int

    def of(self, values: Tensor, blank: int) -> Tensor:
        return F.pad(values[self.start : self.stop], (0, self.padding), value=blank)


@dataclass(frozen=True)
class _JointHead:
    """Takes this rank's hidden states and all ranks' targets, and gives the result for all."""

    head: Head
    cp: ContextParallel
    own: _OwnRows

    def loss(self, hidden: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
        return self.cp.sum(self.head.loss(hidden, self.own.of(targets, IGNORE_INDEX), label_smoothing))

    def log_probabilities(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        start, stop, _ = self.own
        values = self.head.log_probabilities(hidden, self.own.of(targets, IGNORE_INDEX), temperature)
        return self.cp.sum(F.pad(values[: stop - start], (start, len(targets) - stop)))


class _Picture(NamedTuple):
    """What a tower sees apart from all else: a tile, an image that keeps its shape, or one time of a clip."""

    key: tuple[str, bytes]
    tiles: int
    grid: Grid | None


def _pictures(images: Images) -> Iterator[_Picture]:
    for index, ((name, stamp), tiles) in enumerate(zip(images.keys, images.tiles, strict=True)):
        grid = images.grids[index] if images.grids else None
        count = grid.times if grid else tiles
        yield from (_Picture((f"{name} {at}", stamp), tiles // count, grid and Grid(*grid[:2])) for at in range(count))


def _own_images(images: Images, cp: ContextParallel, length: int, tokens_per_tile: int) -> Images:
    """An even share of the pictures, wherever their slots are, and which features then go to which rank."""
    pictures = list(_pictures(images))
    tiles = torch.tensor([each.tiles for each in pictures])
    encoders = (2 * tiles.cumsum(0) - tiles) * cp.size // (2 * tiles.sum())  # the rank in whose share its middle is
    own = [each for each, rank in zip(pictures, encoders.tolist(), strict=True) if rank == cp.rank]
    first = int(tiles[encoders < cp.rank].sum())

    sources = encoders.repeat_interleave(tiles)[images.features // tokens_per_tile]
    readers = images.rows // length
    goes, comes = sources == cp.rank, readers == cp.rank
    return Images(
        keys=tuple(each.key for each in own),
        tiles=tuple(each.tiles for each in own),
        pixels=images.pixels[first : first + sum(each.tiles for each in own)],
        rows=images.rows[comes][sources[comes].argsort(stable=True)] - length * cp.rank,
        features=images.features[goes] - first * tokens_per_tile,
        grids=tuple(each.grid for each in own if each.grid),
        places=None if images.places is None else cp.stretch(images.places),
        traffic=(
            readers[goes].bincount(minlength=cp.size).tolist(),
            sources[comes].bincount(minlength=cp.size).tolist(),
        ),
    )
