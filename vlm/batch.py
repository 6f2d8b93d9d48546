"""What travels from the data path to the model. Importing this does not import torch."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, cast, runtime_checkable

import numpy as np

from vlm.errors import Problem

if TYPE_CHECKING:
    import torch
    from torch import Tensor

IGNORE_INDEX = -100

# The samples of a micro-batch lie one after another in one row, or in a row each, or there is only one.
Arrangement = Literal["packed", "padded", "single"]


def short_hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)


@dataclass(frozen=True)
class ImageSource:
    """An image that has not been decoded yet: a file, or bytes that came inside a row."""

    content: Path | bytes = field(repr=False)
    bit_depth: int | None = None  # that of its data set, for a model that has none of its own

    @property
    def key(self) -> str:
        """Equal for sources that are the same image."""
        return str(self.content) if isinstance(self.content, Path) else self._digest

    @cached_property
    def _digest(self) -> str:
        return hashlib.blake2b(cast(bytes, self.content), digest_size=16).hexdigest()


@dataclass(frozen=True)
class Clip(ImageSource):
    """A video, which goes wherever an image does. For a list of frames, `content` is that of the first."""

    frames: tuple[ImageSource, ...] = ()
    fps: float = 2.0  # at which frames are taken from it
    max_frames: int = 64

    @property
    def key(self) -> str:
        keys = "\n".join(each.key for each in self.frames).encode(errors="replace")
        return super().key + (f"#{short_hash(keys) & 0xFFFFFFFF:08x}" if self.frames else "")


class Grid(NamedTuple):
    """The tokens of an image that keeps its shape, or of a clip, which has that many for each of its `times`."""

    rows: int
    columns: int
    times: int = 1
    step: float = 1.0  # in positions, from one time to the next


@dataclass(frozen=True, eq=False)
class ImageSlot:
    """The positions in an example that receive one image's features, tile after tile."""

    source: ImageSource
    positions: np.ndarray
    grid: Grid | None = None


@dataclass(frozen=True, eq=False)
class Example:
    """One tokenized sample. `targets[i]` is what position i must predict, or IGNORE_INDEX."""

    ids: np.ndarray
    targets: np.ndarray
    images: tuple[ImageSlot, ...] = ()
    restarts: tuple[int, ...] = ()  # positions after 0 at which a document begins that sees nothing before it
    origin: str = ""  # "file, row n", for messages
    text: str = ""  # for a processor of transformers, which makes the other inputs from it
    rejected: Example | None = None  # in a pair, the same with the worse answer
    index: int = 0  # among its step's answers, for a loss that tells them apart

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def image_span(self) -> tuple[int, int]:
        """From the first image's first token to after the last one's last."""
        return (int(self.images[0].positions[0]), int(self.images[-1].positions[-1]) + 1) if self.images else (0, 0)

    def documents(self) -> list[Example]:
        """Those of a window of text, each by itself."""
        spans = pairwise((0, *self.restarts, len(self)))
        return [Example(self.ids[a:b], self.targets[a:b]) for a, b in spans] if self.restarts else [self]

    def places(self) -> np.ndarray:
        """(T, 3) each token's time, row and column. Text advances all three, and goes on after an image's largest."""
        places = np.repeat(np.arange(len(self.ids))[:, None], 3, axis=1)
        for slot in self.images:
            if (grid := slot.grid) is None:
                continue
            # Text may stand between a clip's times, and then each is placed as an image.
            for run in np.split(slot.positions, np.flatnonzero(np.diff(slot.positions) > 1) + 1):
                time, row, column = np.unravel_index(np.arange(len(run)), (grid.times, grid.rows, grid.columns))
                offsets = np.stack([(time.astype(np.float32) * np.float32(grid.step)).astype(int), row, column], axis=1)
                places[run] = places[run[0], 0] + offsets
                places[run[-1] + 1 :] -= len(run) - offsets.max() - 1
        return places


class Outline(NamedTuple):
    """What it takes to plan a step without tokenizing its examples."""

    length: int
    targets: int
    # The starts that others may share, by length and hash: before the first image, through it, and through the last.
    ends: Sequence[int] = (0, 0, 0)
    keys: Sequence[int] = (0, 0, 0)


@runtime_checkable
class Outlined(Protocol):
    """Examples that are tokenized when they are asked for."""

    def outlines(self) -> list[Outline]: ...

    def take(self, indexes: Sequence[int]) -> Sequence[Example]: ...


@dataclass(frozen=True)
class Provenance:
    """What a run records of its data besides the fingerprint, to notice when it would go on with other data."""

    text: str = ""  # a digest of the ids and targets, where the fingerprint is not one
    images: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # a hash for each use; 0 if broken
    # The overrides under which nothing would be inferred: about what rows say, and about which rows there are.
    of_text: frozenset[str] = frozenset()
    of_rows: frozenset[str] = frozenset()
    bit_depth: int | None = None


class Dataset(Protocol):
    """The samples of every optimizer step, as a pure function of the recipe: no layout and no state."""

    @property
    def steps_per_epoch(self) -> int: ...

    @property
    def longest(self) -> int:
        """The most tokens in one example."""

    @property
    def fingerprint(self) -> str:
        """Changes when the data's content does, but not when its files move."""

    @property
    def validation(self) -> Sequence[Example]: ...

    @property
    def problems(self) -> Sequence[Problem]:
        """The rows that are left out."""

    @property
    def provenance(self) -> Provenance: ...

    def step(self, step: int) -> Sequence[Example]:
        """The examples of a step. Steps count from 1 and never run out."""


def evenly_spaced(total: int, limit: int | None) -> list[int]:
    """The validation samples that are used: all, or `limit` of them."""
    count = min(total, limit or total)
    return [index * total // count for index in range(count)]


class Boundaries(NamedTuple):
    """Who sees whom in a flat stream of T tokens: query i sees key j when j <= i < visible_until[j].

    A group is a stretch that sees nothing outside itself: one sample, one document, the masked tail, or a shared
    prefix followed by the samples that continue it. The prefix is visible until its group ends, and each
    continuation until its own end. Recurrent mixers never get a shared prefix, and reset where `positions` is 0.
    """

    positions: Tensor  # (T,) int32, each token's position in its own sample
    visible_until: Tensor  # (T,) int32
    group_start: Tensor  # (T,) int32, the first token of each token's group
    groups: Tensor  # (G + 1,) int32 offsets; stays on the host, so that reading it never waits for the device
    shared: Tensor  # () bool, whether any group has a shared prefix; stays on the host

    def to(self, device: torch.device) -> Boundaries:
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))

    def map(self, move: Callable[[Tensor], Tensor]) -> Boundaries:
        return Boundaries(move(self.positions), move(self.visible_until), move(self.group_start), *self[3:])


class Unsized(NamedTuple):
    """An image for the device to resize. Beyond one tile it is cut into tiles, and the whole follows as the last."""

    pixels: Tensor  # (1, 3, height, width) uint8, or with no `sizes` its finished tiles
    sizes: tuple[tuple[int, int], ...] = ()  # the heights and widths that it passes through
    filter: Literal["lanczos", "bicubic"] = "lanczos"
    side: int = 0  # of a tile

    @property
    def tiles(self) -> int:
        if not self.sizes:
            return len(self.pixels)
        count = self.sizes[-1][0] * self.sizes[-1][1] // self.side**2
        return count + (count > 1)


@dataclass(frozen=True, eq=False)
class Images:
    """The distinct images of a micro-batch, and where their features go."""

    keys: tuple[tuple[str, bytes], ...]  # each image's key, and the state of its file
    tiles: tuple[int, ...]  # how many of the rows of `pixels` each image has
    pixels: Tensor  # (tiles, 3, size, size) uint8
    rows: Tensor  # (S,) the image slots in the stream
    features: Tensor  # (S,) for each slot, its index among all tiles' tokens
    grids: tuple[Grid, ...] = ()  # each image's, if they keep their shapes
    places: Tensor | None = None  # and then (T, 3), as `Example.places`
    # If ranks share the images, how many of `features` go to each rank, and how many of `rows` each one fills.
    traffic: tuple[list[int], list[int]] | None = None
    unsized: tuple[Unsized, ...] = ()  # each image, if `pixels` are still to be made of them

    def map(self, move: Callable[[Tensor], Tensor]) -> Images:
        places = None if self.places is None else move(self.places)
        unsized = tuple(each._replace(pixels=move(each.pixels)) for each in self.unsized)
        pixels, rows, features = map(move, (self.pixels, self.rows, self.features))
        return replace(self, pixels=pixels, rows=rows, features=features, places=places, unsized=unsized)


@dataclass(frozen=True, eq=False)
class Batch:
    """A micro-batch: examples packed into one flat stream of T tokens, with at most a masked tail."""

    ids: Tensor  # (T,)
    boundaries: Boundaries
    rows: Tensor  # (R,) the supervised positions
    targets: Tensor  # (R,) their targets; IGNORE_INDEX where R was rounded up
    images: Images | None
    calls: Sequence[Mapping[str, Any]] = ()  # in place of `images`, the arguments for a model of transformers
    owners: Tensor | None = None  # (R,) the `index` of each target's example

    def to(self, device: torch.device) -> Batch:
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))

    def map(self, move: Callable[[Tensor], Tensor]) -> Batch:
        """Applies `move` to every tensor that the device needs."""
        images = self.images and self.images.map(move)
        tensor = type(self.ids)
        calls = [{key: move(x) if isinstance(x, tensor) else x for key, x in call.items()} for call in self.calls]
        moved = move(self.ids), self.boundaries.map(move), move(self.rows), move(self.targets)
        return Batch(*moved, images, calls, None if self.owners is None else move(self.owners))


class Head(Protocol):
    """From hidden states (R, width) and their targets (R,), with never more than a chunk of logits."""

    def loss(self, hidden: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
        """The cross-entropy's sum."""

    def log_probabilities(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """(R,) in fp32, with 0 where a target is IGNORE_INDEX."""


class Loss(Protocol):
    def __call__(self, head: Head, hidden: Tensor, batch: Batch, index: int) -> Tensor:
        """The share in a step's loss of the micro-batch with this index."""
