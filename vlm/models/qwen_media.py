"""Qwen's images and clips as tiles. A tile is the pixels of one token, in both of its frames."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vlm.batch import Clip, Grid, ImageSource
from vlm.data.boxes.geometry import Frame
from vlm.data.images import image_size
from vlm.data.processor.encoder import Encoder
from vlm.data.processor.media import TileProcessor, planes_of
from vlm.data.video import footage_of
from vlm.errors import RowError

if TYPE_CHECKING:
    from transformers import ProcessorMixin

TOO_THIN = "an image is over 200 times as long as it is wide, which is too thin. Crop it."


class AnySizeMedia(TileProcessor):
    positions_per_second: float | None = None
    """How fast a clip's time runs for RoPE. By default each pair of frames is one position."""

    def __init__(self, stock: ProcessorMixin, tokens_per_tile: int) -> None:
        super().__init__(stock, tokens_per_tile)
        # Where there are these, each pair of frames stands between them, after its time.
        self._fences = (stock.vision_start_token, stock.vision_end_token) if hasattr(stock, "vision_end_token") else ()

    def grid(self, source: ImageSource) -> Grid:
        if not isinstance(source, Clip):
            return self._grid(image_size(source))
        footage, together = footage_of(source), self.clip_resizer.temporal_patch_size
        times, seconds = -(-len(footage.chosen) // together), together / footage.metadata().sampled_fps
        step = np.float32(seconds) * np.float32(self.positions_per_second) if self.positions_per_second else 1
        return Grid(*_clip_grid(self, footage.size, times * together), times, float(step))

    def count(self, size: tuple[int, int]) -> int:
        grid = self._grid(size)
        return grid.rows * grid.columns

    def tile_token(self, source: ImageSource) -> str:
        return str(self.video_token) if isinstance(source, Clip) else self.image_token

    def placeholder(self, source: ImageSource) -> str:
        grid = self.grid(source)
        tiles = self.tile_token(source) * (grid.rows * grid.columns)
        if not (isinstance(source, Clip) and self._fences):
            return tiles * grid.times
        footage = footage_of(source)
        pairs = self._whole_pairs(np.array(footage.chosen) / footage.fps).reshape(grid.times, -1)
        return "".join(f"<{(pair[0] + pair[-1]) / 2:.1f} seconds>{tiles.join(self._fences)}" for pair in pairs)

    def pixels(self, image: Image.Image) -> Tensor:
        return self.for_gpu(image).expand(-1, -1, self.resizer.temporal_patch_size, -1, -1).contiguous()

    def for_gpu(self, image: Image.Image) -> Tensor:
        """With one frame for all, which halves the bytes."""
        from transformers.image_processing_backends import TorchvisionBackend

        resizer, side = self.resizer, self._side
        if not isinstance(resizer, TorchvisionBackend):
            patches = resizer([image], do_rescale=False, do_normalize=False, return_tensors="pt")["pixel_values"]
            return self._tiles(patches)[:, :, :1]
        # Its own resizing, without the cut into patches and back, which takes twice as long as decoding.
        rows, columns, *_ = self._grid(image.size)
        size = type(resizer.size)(height=rows * side, width=columns * side)
        planes = TorchvisionBackend.resize(resizer, planes_of(image), size, resizer.resample)
        tiles = planes.unflatten(2, (columns, side)).unflatten(1, (rows, side)).permute(1, 3, 0, 2, 4).flatten(0, 1)
        return tiles.contiguous()[:, :, None]

    def clip_pixels(self, frames: np.ndarray) -> Tensor:
        return self._tiles(self._resized_clip(self._whole_pairs(frames))["pixel_values_videos"])

    def frame(self, source: ImageSource, encoder: Encoder) -> Frame:
        rows, columns, *_ = self.grid(source)
        return super().frame(source, encoder) if self.notation.grid else Frame(columns * self._side, rows * self._side)

    def preview(self, image: Image.Image) -> list[Image.Image]:
        tiles = self.pixels(image)[:, :, 0].unflatten(0, self._grid(image.size)[:2])
        return [Image.fromarray(tiles.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1).numpy())]

    @property
    def _side(self) -> int:
        return self.resizer.patch_size * self.resizer.merge_size

    @property
    def _either_token(self) -> str:
        fenced = str(self.video_token).join(self._fences)
        return f"{re.escape(fenced)}|{super()._either_token}" if fenced else super()._either_token

    def _tiles(self, patches: Tensor) -> Tensor:
        """(tiles, 3, frames, side, side)."""
        merge, patch, frames = self.resizer.merge_size, self.resizer.patch_size, self.resizer.temporal_patch_size
        by_tile = patches.view(-1, merge, merge, 3, frames, patch, patch).permute(0, 3, 4, 1, 5, 2, 6)
        return by_tile.reshape(-1, 3, frames, self._side, self._side)

    def _whole_pairs(self, frames: np.ndarray) -> np.ndarray:
        missing = -len(frames) % self.clip_resizer.temporal_patch_size
        return np.concatenate([frames, *[frames[-1:]] * missing]) if missing else frames

    def _grid(self, size: tuple[int, int]) -> Grid:
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        areas, side = self.resizer.size, self._side
        try:
            height, width = smart_resize(size[1], size[0], side, areas["shortest_edge"], areas["longest_edge"])
        except ValueError:
            raise RowError(TOO_THIN) from None
        return Grid(height // side, width // side)


@lru_cache(maxsize=1024)
def _clip_grid(media: AnySizeMedia, size: tuple[int, int], frames: int) -> tuple[int, int]:
    """Each generation has a budget of its own, so its processor is asked, with frames that have only a shape."""
    shape: Any = torch.empty(frames, size[1], size[0], 3, dtype=torch.uint8, device="meta")
    try:
        _, rows, columns = media._resized_clip(shape)["video_grid_thw"][0] // media.resizer.merge_size
    except ValueError:
        raise RowError(TOO_THIN) from None
    return int(rows), int(columns)
