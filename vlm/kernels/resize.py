"""Pillow's resizing as matrix products, for a GPU. Like Pillow, it rounds to bytes after each direction."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from vlm.batch import Unsized

GREY = 128  # is taken off, since fp16 is finer near zero
AT_ONCE = 8  # images of one shape; each takes 20 MB at 2,048 pixels


def tiles_of(images: Sequence[Unsized]) -> Tensor:
    """(tiles, 3, side, side) uint8, image after image."""
    tiles, alike = [each.pixels for each in images], defaultdict(list)
    for index, image in enumerate(images):
        if image.sizes:
            alike[image.pixels.shape, image[1:]].append(index)
    for indices in alike.values():
        for some in (indices[start : start + AT_ONCE] for start in range(0, len(indices), AT_ONCE)):
            together = images[some[0]]._replace(pixels=torch.cat([tiles[index] for index in some]))
            for index, own in zip(some, _tiled(together).unbind(), strict=True):
                tiles[index] = own
    return torch.cat(tiles)


def _tiled(images: Unsized) -> Tensor:
    """(images, tiles, 3, side, side)."""
    x, side = images.pixels.to(torch.float32 if images.pixels.is_cpu else torch.float16) - GREY, images.side
    for size in images.sizes:
        x = _resized(x, size, images.filter)
    grid = (x + GREY).byte().unflatten(3, (-1, side)).unflatten(2, (-1, side)).permute(0, 2, 4, 1, 3, 5).flatten(1, 2)
    if grid.shape[1] == 1:
        return grid
    return torch.cat([grid, (_resized(x, (side, side), images.filter) + GREY).byte()[:, None]], dim=1)


def _resized(x: Tensor, size: tuple[int, int], filter: str) -> Tensor:
    if x.shape[3] != size[1]:
        x = (x @ _weights(x.shape[3], size[1], filter, x.dtype, x.device).T).round_().clamp_(-GREY, 255 - GREY)
    if x.shape[2] != size[0]:
        weights = _weights(x.shape[2], size[0], filter, x.dtype, x.device)
        planes = weights.expand(3 * len(x), -1, -1).bmm(x.flatten(0, 1))
        x = planes.unflatten(0, (-1, 3)).round_().clamp_(-GREY, 255 - GREY)
    return x


@lru_cache(maxsize=32)
def _weights(before: int, after: int, filter: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    """(after, before). The filter widens where the image shrinks."""
    old, new = (torch.arange(count, device=device) + 0.5 for count in (before, after))
    x = (old - new[:, None] * (before / after)).abs_() / max(before / after, 1)
    if filter == "lanczos":
        weights = x.sinc() * (x / 3).sinc() * (x < 3)
    else:
        weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((5 - x) * x - 8) * x + 4) / 2 * (x < 2))
    return (weights / weights.sum(1, keepdim=True)).to(dtype)
