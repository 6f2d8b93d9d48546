"""How an image becomes placeholder tokens and pixels. Each family of models has its own."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from vlm.batch import Clip, Grid, ImageSource, Unsized
from vlm.data.boxes.geometry import Frame
from vlm.data.boxes.notation import PLAIN, Notation
from vlm.data.images import image_size
from vlm.data.processor.encoder import Encoder
from vlm.data.processor.tokenized import Tokenized
from vlm.data.processor.tokenizer import start_ids
from vlm.errors import RowError

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import BaseImageProcessor, ProcessorMixin


def planes_of(image: Image.Image) -> Tensor:
    """(3, height, width) uint8, with the channels last in memory."""
    import torch

    return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)


class MediaProcessor(ABC):
    """The image side of a processor of transformers."""

    notation: Notation = PLAIN
    """How the model writes boxes."""

    def __init__(self, stock: ProcessorMixin) -> None:
        self.image_token = str(stock.image_token)
        self.resizer: BaseImageProcessor = stock.image_processor
        self.clip_resizer: Any = getattr(stock, "video_processor", None)
        token = getattr(stock, "video_token", None)
        self.video_token = str(token) if token and self.clip_resizer is not None else None

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Changes when an image's tokens or pixels would."""

    @abstractmethod
    def tokenize(
        self, text: str, sources: Sequence[ImageSource], encoder: Encoder, starts: bool
    ) -> tuple[Tokenized, list[int]]:
        """A marked text with `image_token` for each image, and the positions of its cuts. It decodes no pixels.

        `starts` says whether the text still needs what the tokenizer puts before it.
        """

    @abstractmethod
    def preview(self, image: Image.Image) -> list[Image.Image]:
        """What the tower sees."""

    def frame(self, source: ImageSource, encoder: Encoder) -> Frame:
        """What the model's coordinates count in: the image as it gets it, which may be cropped."""
        assert self.notation.grid is not None
        side = self._square(size := image_size(source))
        margins = [(1 - side / each) / 2 for each in size] if side else []
        return Frame(self.notation.grid, self.notation.grid, *margins)

    def _square(self, size: tuple[int, int]) -> float | None:
        """The side of the one centred square that the model sees, unless that is the whole image."""
        resizer: Any = self.resizer
        if not getattr(resizer, "do_center_crop", False) or hasattr(resizer, "image_grid_pinpoints"):
            return None
        shortest = resizer.size.get("shortest_edge")
        return shortest and min(size) * resizer.crop_size["height"] / shortest

    def require_video(self) -> None:
        if self.video_token is None:
            raise RowError("there is a video, but the model takes none. Use Qwen or SmolVLM2, or frames as `images`.")

    def require_shown(self, text: str, sources: Sequence[ImageSource]) -> None:
        clips = sum([isinstance(source, Clip) for source in sources])
        if (shown := text.count(self.image_token)) != len(sources) - clips:
            raise RowError(
                f"the model's chat template shows {shown} of {len(sources) - clips} images. Put images in users' turns."
            )
        if clips and text.count(str(self.video_token)) != clips:
            raise RowError(f"the text spells {self.video_token} elsewhere than for a video. Remove that.")


class TileProcessor(MediaProcessor):
    """An image is one or more square tiles, of so many tokens each."""

    def __init__(self, stock: ProcessorMixin, tokens_per_tile: int) -> None:
        super().__init__(stock)
        self.tokens_per_tile = tokens_per_tile
        self._start_ids = start_ids(stock.tokenizer)

    @abstractmethod
    def pixels(self, image: Image.Image) -> Tensor:
        """(tiles, 3, size, size) uint8."""

    @abstractmethod
    def placeholder(self, source: ImageSource) -> str:
        """The text that stands for an image or a clip, with `tile_token` once for each tile. It decodes no pixels."""

    def require_video(self) -> None:
        super().require_video()
        keys = ("image_mean", "image_std")
        if not all(np.allclose(getattr(self.resizer, key), getattr(self.clip_resizer, key)) for key in keys):
            raise RowError("the model normalises video otherwise than images. Set model.implementation=transformers.")

    def for_gpu(self, image: Image.Image) -> Tensor | Unsized:
        """As `pixels`, or less where a GPU that computes in 16 bits can do the rest."""
        return self.pixels(image)

    def clip_pixels(self, frames: np.ndarray) -> Tensor:
        """As `pixels`, for a model with a `video_token`."""
        raise NotImplementedError

    def tile_token(self, source: ImageSource) -> str:
        return self.image_token

    def grid(self, source: ImageSource) -> Grid | None:
        """For a model that takes an image in its own shape."""
        return None

    @property
    def fingerprint(self) -> str:
        return f"{self.tokens_per_tile} {self.resizer.to_json_string()} {self.clip_resizer}"

    def tokenize(
        self, text: str, sources: Sequence[ImageSource], encoder: Encoder, starts: bool
    ) -> tuple[Tokenized, list[int]]:
        self.require_shown(text, sources)
        has_clips = any(isinstance(source, Clip) for source in sources)
        first, *rest = re.split(self._either_token, text) if has_clips else text.split(self.image_token)
        placed, marks = [self.placeholder(each) for each in sources], [self.tile_token(each) for each in sources]
        tokens, cuts = encoder.encode(first + "".join(image + after for image, after in zip(placed, rest, strict=True)))
        start, tiles = self._start_ids if starts else [], list(map(str.count, placed, marks))
        ids, grids = [encoder.control[mark] for mark in marks], list(map(self.grid, sources))
        row = Tokenized(start + tokens, sources, tiles, ids, self.tokens_per_tile, grids)
        return row, [row.position(len(start) + cut) for cut in cuts]

    def preview(self, image: Image.Image) -> list[Image.Image]:
        return [Image.fromarray(tile.permute(1, 2, 0).numpy()) for tile in self.pixels(image)]

    @property
    def _either_token(self) -> str:
        """A pattern for what the placeholders replace."""
        return f"{re.escape(self.image_token)}|{re.escape(str(self.video_token))}"

    def _resized_clip(self, frames: np.ndarray) -> Any:
        """The outputs of the video processor, with the pixels still in uint8."""
        options = {"do_rescale": False, "do_normalize": False, "do_sample_frames": False, "return_tensors": "pt"}
        return self.clip_resizer([frames], input_data_format="channels_last", **options)

    def _resized(self, image: Image.Image, **options: bool) -> Tensor:
        pixels = self.resizer([image], do_rescale=False, do_normalize=False, return_tensors="pt", **options)
        return pixels["pixel_values"].flatten(0, -4)
