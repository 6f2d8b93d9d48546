"""Idefics3 and SmolVLM: pixel shuffle and one linear map, on an overview of each image and a grid of tiles."""

from __future__ import annotations

import math
from datetime import timedelta
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vlm.batch import Clip, ImageSource, Unsized
from vlm.console import log
from vlm.data.images import image_size
from vlm.data.processor.media import TileProcessor, planes_of
from vlm.data.video import Footage, footage_of
from vlm.errors import InputError
from vlm.models.config import ModelConfig, ProjectorConfig
from vlm.models.conversion import Conversion
from vlm.models.family import ComposableFamily, Settings, colour_settings
from vlm.models.language.config import DecoderConfig
from vlm.models.projector import Projector
from vlm.models.vision import TOWERS, read_tower
from vlm.models.vision.config import VisionConfig
from vlm.nn.linear import Linear
from vlm.nn.parameters import normal
from vlm.recipe.schema import ImageFit, ModelSection

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, ProcessorMixin, TokenizersBackend


DEFAULT_SHUFFLE = 2


class ShuffleProjector(Projector):
    def __init__(self, config: ProjectorConfig, tower_width: int, width: int) -> None:
        super().__init__(config, tower_width, width)
        inputs = tower_width * config.shuffle**2
        self.fc1 = Linear(inputs, width, normal(inputs**-0.5))

    def project(self, features: Tensor) -> Tensor:
        return self.fc1(_pixel_shuffle(features, self.config.shuffle))


class TiledMedia(TileProcessor):
    def __init__(self, stock: ProcessorMixin, tokens_per_tile: int) -> None:
        super().__init__(stock, tokens_per_tile)
        self._fence = fence = stock.fake_image_token
        tag = getattr(stock, "global_image_tag", None) or stock.global_image_token
        self._overview = f"{fence}{tag}{self.image_token}{fence}"

    def pixels(self, image: Image.Image) -> Tensor:
        resizer: Any = self.resizer
        if resizer.do_image_splitting or resizer.backend != "torchvision":
            return self._resized(image, do_pad=False)  # its padding evens out a batch, and makes floats
        # Its own two passes, in half the time since the channels stay last. One pass would miss how the first clips.
        pixels, side = planes_of(image), resizer.max_image_size["longest_edge"]
        for size in (*[resizer.size] * resizer.do_resize, type(resizer.size)(height=side, width=side)):
            pixels = resizer.resize(pixels, size, resample=resizer.resample)
        return pixels[None].contiguous()

    def for_gpu(self, image: Image.Image) -> Tensor | Unsized:
        """The processor first enlarges an image, to 2,048 pixels as a rule, which takes a core up to 0.1 s."""
        from transformers.models.idefics3.image_processing_idefics3 import get_resize_output_image_size
        from transformers.utils import is_torchvision_greater_or_equal

        resizer: Any = self.resizer
        longest, side = resizer.size.get("longest_edge") or 0, resizer.max_image_size["longest_edge"]
        if not resizer.do_resize or resizer.resample != Image.Resampling.LANCZOS or max(image.size) > longest:
            return self.pixels(image)
        has_lanczos = resizer.backend != "torchvision" or is_torchvision_greater_or_equal("0.27")
        enlarged = get_resize_output_image_size(np.empty((0, image.height, image.width)), longest)
        rows, columns = (max(each, 1) * side for each in self._grid(image.size))
        # Pillow 13 shrinks a tall image's columns first, and its passes then clip otherwise than ours.
        steps = np.diff([enlarged, (rows, columns), (side, side)], axis=0)
        if resizer.backend != "torchvision" and any(down < min(0, 2 * across) for down, across in steps):
            return self.pixels(image)
        planes = planes_of(image)[None].contiguous()
        return Unsized(planes, (tuple(enlarged), (rows, columns)), "lanczos" if has_lanczos else "bicubic", side)

    def clip_pixels(self, frames: np.ndarray) -> Tensor:
        one_by_one = [self._resized_clip(frame[None])["pixel_values"][0] for frame in frames]  # it enlarges them first
        return torch.cat(one_by_one)

    def placeholder(self, source: ImageSource) -> str:
        if isinstance(source, Clip):
            return self._of_clip(footage_of(source))
        rows, columns = self._grid(image_size(source)) if self.resizer.do_image_splitting else (0, 0)
        fence = self._fence
        grid = "".join(
            "".join(f"{fence}<row_{row + 1}_col_{column + 1}>{self.image_token}" for column in range(columns)) + "\n"
            for row in range(rows)
        )
        return f"{grid}\n{self._overview}" if grid else self._overview

    def _of_clip(self, footage: Footage) -> str:
        from num2words import num2words
        from transformers.models.smolvlm import processing_smolvlm as words

        duration, tile = timedelta(seconds=int(footage.total / footage.fps)), self._overview
        times = ("{:02}:{:02}".format(*divmod(int(index / footage.fps), 60)) for index in footage.chosen)
        intro = words.DEFAULT_VIDEO_INTRO.format(frame_count=num2words(len(footage.chosen)), video_duration=duration)
        frames = "".join(words.FRAME_TIMESTAMP_MESSAGE.format(timestamp=time) + tile for time in times)
        return intro + frames + words.DEFAULT_MEDIA_OUTTRO

    def _grid(self, size: tuple[int, int]) -> tuple[int, int]:
        """Rows and columns of tiles beside the overview."""
        resizer = self.resizer
        if not resizer.do_image_splitting:
            return 0, 0
        from transformers.models.idefics3.image_processing_idefics3 import get_resize_output_image_size

        # The resizer's get_number_of_image_patches is wrong where the longest edge is no multiple of a tile.
        width, height = size
        if resizer.do_resize:
            height, width = get_resize_output_image_size(np.empty((0, height, width)), resizer.size["longest_edge"])
        side, aspect = resizer.max_image_size["longest_edge"], width / height
        along = math.ceil(max(width, height) / side)
        if along == 1:
            return 0, 0
        if width >= height:
            return math.ceil(int(along * side / aspect) / side), along
        return along, math.ceil(int(along * side * aspect) / side)


class Idefics3(ComposableFamily):
    form, projector, media, reads_norm = "idefics3", ShuffleProjector, TiledMedia, True
    prefixes = {
        "vision": ("model.vision_model.",),
        "projector": ("model.connector.",),
        "language": ("model.text_model.",),
        "head": ("lm_head.",),
    }
    own_tokens = ("<fake_token_around_image>", "<global-img>")
    avoided_decoders = ("qwen2", "qwen3")  # vLLM takes any Idefics3's decoder for a Llama

    def __init__(self, name: str) -> None:
        """transformers has the same model under two names."""
        names = {"fc1": "modality_projection.proj"}
        self.conversion = Conversion(f"{name}ForConditionalGeneration", {"shuffle": "scale_factor"}, names)
        self.processor_class, self._tower_type = f"{name}Processor", f"{name.lower()}_vision"

    def read_vision(self, theirs: Any, images: Settings, where: str) -> tuple[VisionConfig, ProjectorConfig]:
        vision = read_tower(theirs.vision_config, images, where, "siglip")
        if obstacle := _obstacle(vision, theirs.scale_factor):
            raise InputError(f"{where} cannot be loaded: {obstacle}. Use another model.")
        settings = self.conversion.read_settings(theirs, where) | {"form": self.form, "tower_blocks": vision.layers}
        return vision, ProjectorConfig.parse(settings, where)

    def write_vision(
        self, vision: VisionConfig, projector: ProjectorConfig, image_id: int | None, tokens: int
    ) -> Settings:
        tower = TOWERS[vision.family].write_settings(vision) | {"model_type": self._tower_type}
        return self.conversion.write_settings(projector.model_dump()) | {
            "image_token_id": image_id,
            "vision_config": tower,
        }

    def is_default(self, section: ModelSection, vision: VisionConfig, decoder: DecoderConfig) -> bool:
        suits = decoder.family not in self.avoided_decoders and not _obstacle(
            vision, DEFAULT_SHUFFLE, section.image_fit
        )
        return suits or section.pixel_shuffle is not None

    def new_projector(self, section: ModelSection, vision: VisionConfig, blocks: int) -> ProjectorConfig:
        shuffle = section.pixel_shuffle or DEFAULT_SHUFFLE
        if obstacle := _obstacle(vision, shuffle, section.image_fit):
            raise InputError(f"model: {obstacle}. Change that, or set model.projector to llava, with no pixel_shuffle.")
        return ProjectorConfig(form=self.form, tower_blocks=blocks, shuffle=shuffle, standardize=True)

    def new_processor(
        self, tokenizer: TokenizersBackend, config: ModelConfig, images: Settings, fit: ImageFit | None
    ) -> ProcessorMixin:
        from transformers import Idefics3Processor

        assert config.vision is not None
        _require_stretch(fit)
        return Idefics3Processor(
            _resizer(config.vision, images), tokenizer, config.tokens_per_tile, tokenizer.chat_template
        )

    def fit_processor(self, stock: ProcessorMixin, config: ModelConfig, fit: ImageFit | None) -> tuple[int, int]:
        _require_stretch(fit)
        stock.image_seq_len = config.tokens_per_tile
        return (stock.image_processor.max_image_size["longest_edge"],) * 2

    def cap_tiles(self, stock: ProcessorMixin, max_tiles: int) -> None:
        """Says the cap in the resizer's own settings, so that it holds for stock transformers too."""
        resizer = stock.image_processor
        if not resizer.do_image_splitting:
            super().cap_tiles(stock, max_tiles)
            return
        along = math.isqrt(max_tiles - 1)  # a square image needs along² tiles and the overview
        if along < 2:
            resizer.do_image_splitting = False
            if max_tiles > 1:
                log.warning(f"model.max_tiles={max_tiles} gives one tile: the smallest grid and its overview take 5.")
        else:
            longest = min(resizer.size["longest_edge"], along * resizer.max_image_size["longest_edge"])
            resizer.size = type(resizer.size)(longest_edge=longest)

    def finish_export(self, processor: Settings, images: Settings) -> None:
        """llama.cpp ignores do_image_splitting, and tiles whatever exceeds a tile at `size`.

        A smaller `size` would change transformers' pixels, so that goes under a key which only its converter reads.
        """
        used = processor.get("image_processor", images)
        tile, longest = (used.get(key, {}) for key in ("max_image_size", "size"))
        if used.get("do_image_splitting") is False and tile and longest.get("longest_edge", 0) > tile["longest_edge"]:
            images |= processor.pop("image_processor", {}) | {"media_proc_cfg": {"size": tile}}


def _pixel_shuffle(x: Tensor, side: int) -> Tensor:
    """Joins each side × side square of patches, row by row, into one token."""
    if side == 1:
        return x
    squares = math.isqrt(x.shape[1]) // side
    return x.unflatten(1, (squares, side, squares, side)).transpose(2, 3).reshape(len(x), squares * squares, -1)


def _obstacle(vision: VisionConfig, shuffle: int, fit: ImageFit | None = None) -> str | None:
    """Why transformers' Idefics3 would not compute what we do with this tower, if it would not."""
    grid = vision.grid
    if vision.family != "siglip":
        return "the idefics3 projector needs a SigLIP tower"
    if grid % shuffle:
        return f"a grid of {grid} × {grid} patches does not divide into squares of {shuffle} × {shuffle}"
    # It finds a patch's position by bucketing fractions, and for some grids rounding picks the neighbour's.
    fractions = torch.arange(grid, dtype=torch.float32) * (1.0 / torch.tensor(grid))
    if grid > 1 and torch.bucketize(fractions, torch.arange(1 / grid, 1.0, 1 / grid), right=True).diff().ne(1).any():
        return f"transformers' Idefics3 misplaces the patches of a {grid} × {grid} grid"
    return f"transformers' Idefics3 cannot {fit} images" if fit in ("crop", "pad") else None


def _resizer(vision: VisionConfig, images: Settings) -> BaseImageProcessor:
    from transformers import AutoImageProcessor, Idefics3ImageProcessor

    resizer = Idefics3ImageProcessor(
        size={"height": vision.image_size, "width": vision.image_size},
        max_image_size={"longest_edge": vision.image_size},
        do_image_splitting=False,
        **colour_settings(vision, images),
    )
    # On loading, transformers picks Pillow's form of this class or torchvision's, and their pixels differ.
    with TemporaryDirectory() as folder:
        resizer.save_pretrained(folder)
        return AutoImageProcessor.from_pretrained(folder)


def _require_stretch(fit: ImageFit | None) -> None:
    if fit not in (None, "stretch"):
        raise InputError(
            f"model.image_fit={fit} needs the llava projector: transformers' processor for Idefics3 and SmolVLM can "
            "only stretch. Remove model.image_fit, or build the model with model.projector=llava."
        )
