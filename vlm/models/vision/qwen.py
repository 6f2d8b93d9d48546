"""Qwen's towers, which take each image at its own size. A tile here is the square of patches that becomes one token."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.batch import Grid
from vlm.kernels.allocator import upload
from vlm.kernels.attention import Spans, span_attention
from vlm.kernels.linear import linear
from vlm.kernels.rope import rotate
from vlm.models.conversion import Conversion, Place
from vlm.models.vision.clip import CLIP
from vlm.models.vision.config import PackedConfig, VisionConfig
from vlm.models.vision.family import TowerFamily
from vlm.models.vision.vit import Tower, TowerBlock
from vlm.nn.linear import Linear
from vlm.nn.norm import Norm
from vlm.nn.parameters import Spec, local, normal, zeros


class PackedBlock(TowerBlock):
    """It takes the patches of all images as one stream (P, width)."""

    def attend(self, x: Tensor, *layout: Tensor) -> Tensor:
        """`layout` is the rotation (P, 2, head width / 2), and a table of `Spans`."""
        rotation, spans = layout
        q, k, v = (project(x).unflatten(1, (self.heads, -1)) for project in (self.q_proj, self.k_proj, self.v_proj))
        return span_attention(*rotate(q, k, rotation), v, Spans.from_table(spans), q.shape[2] ** -0.5).flatten(1)


class GatedBlock(PackedBlock):
    """Qwen2.5's, with RMSNorm and SwiGLU."""

    def __init__(self, config: VisionConfig) -> None:
        super().__init__(config)
        self.attention_norm, self.mlp_norm = (Norm("rms", config.width, config.norm_eps) for _ in "am")
        self.gate_proj = Linear(config.width, config.mlp_width, normal(config.width**-0.5), bias=True)

    def expand(self, x: Tensor) -> Tensor:
        return F.silu(self.gate_proj(x)) * self.fc1(x)


class PackedTower(Tower):
    config: PackedConfig
    has_patch_bias, block = False, PackedBlock

    def __init__(self, config: VisionConfig, blocks: int, normed: bool, skipped_tokens: int = 0) -> None:
        super().__init__(config, blocks, normed=False)  # the projector has the norms

    def _declare_embeddings(self) -> None:
        config, width = self.config, self.config.width
        shape = (width, 3, config.frames, config.patch_size, config.patch_size)
        self.declare("patch_weight", Spec(shape, normal(0.02), decays=True))
        if self.has_patch_bias:
            self.declare("patch_bias", Spec((width,), zeros))
        if config.table_side:
            self.declare("position_embedding", Spec((config.table_side**2, width), normal(0.02)))

    def forward(self, pixels: Tensor, grids: Sequence[Grid] = ()) -> Tensor:
        """(tiles, 3, frames or 1, side, side) uint8 -> (tiles, a tile's patches, readouts × width), the last first."""
        config, weight, device = self.config, local(self.patch_weight), pixels.device
        bias = local(self.patch_bias) if self.has_patch_bias else None
        if pixels.shape[2] < config.frames:  # they are all alike
            weight = weight.sum(2)
        x = linear(self._patches(pixels, weight.dtype), weight.flatten(1), bias)
        grids = [Grid(*grid[:2]) for grid in grids for _ in range(grid.times)]  # each time of a clip is seen alone
        places, order, windows = (upload(each, device) for each in _layout(grids, config))
        images = upload(_offsets([each.rows * each.columns * config.grid**2 for each in grids]), device)
        if config.table_side:
            x = x + self._learned_positions(places, grids).to(x.dtype)
        if config.window:
            x, places = x[order], places[order]
        x, rotation, read = x.flatten(0, 1), _rotation(places.flatten(0, 1), config), {}
        whole = Spans.within(images, len(x)).table()
        near = Spans.within(windows, len(x)).table() if config.window else whole
        for index, block in enumerate(self.blocks):
            x = block(x, rotation, whole if index in config.whole_blocks else near)
            if index in config.deepstack:
                read[index] = x
        features = torch.cat([x, *(read[index] for index in config.deepstack)], dim=1).unflatten(0, (len(pixels), -1))
        return features[order.argsort()] if config.window else features

    def blank(self, like: Tensor) -> Tensor:
        return super().blank(like)[:, :, None].expand(-1, -1, self.config.frames, -1, -1)

    def _patches(self, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        """(tiles, a tile's patches, 3 × frames × a patch's pixels), normalised."""
        config, side = self.config, self.config.patch_size
        mean, std = upload(torch.tensor([config.mean, config.std], device="cpu"), pixels.device)[..., None, None, None]
        normalized = torch.addcmul(-mean / std, pixels, 1 / (255 * std))
        patches = normalized.unflatten(4, (-1, side)).unflatten(3, (-1, side)).permute(0, 3, 5, 1, 2, 4, 6)
        return patches.to(dtype, memory_format=torch.contiguous_format).flatten(3).flatten(1, 2)

    def _learned_positions(self, places: Tensor, grids: Sequence[Grid]) -> Tensor:
        """The table, stretched bilinearly from corner to corner of each image. `F.interpolate` crawls on a GPU."""
        side, shapes = self.config.table_side, torch.tensor([grid[:2] for grid in grids], device="cpu")
        last = (shapes * self.config.grid - 1).clamp(min=1).repeat_interleave(shapes.prod(1), dim=0)
        exact = (places * ((side - 1) / upload(last, places.device)[:, None])).flatten(0, 1)
        before = exact.floor()
        rows, columns = torch.stack([before, (before + 1).clamp(max=side - 1)], 2).long().unbind(1)
        down, across = torch.stack([1 - (exact - before), exact - before], 2).unbind(1)
        corners, shares = rows[:, :, None] * side + columns[:, None], down[:, :, None] * across[:, None]
        table = local(self.position_embedding).float()
        mixed = F.embedding_bag(corners.flatten(1), table, mode="sum", per_sample_weights=shares.flatten(1))
        return mixed.unflatten(0, places.shape[:2])


class WindowedTower(PackedTower):
    block = GatedBlock


class BiasedTower(PackedTower):
    has_patch_bias = True


def _by_tile(planes: Tensor, side: int) -> Tensor:
    """(C, rows, columns) of patches -> (tiles, a tile's patches, C)."""
    tiled = planes.unflatten(2, (-1, side)).unflatten(1, (-1, side))
    return tiled.permute(1, 3, 2, 4, 0).reshape(-1, side**2, len(planes))


def _layout(grids: Sequence[Grid], config: PackedConfig) -> tuple[Tensor, Tensor, Tensor]:
    """Each patch's row and column, the tiles in the order of their windows, and the windows' offsets in patches."""
    places, orders, sizes, start = [], [], [], 0
    for grid in grids:
        own_places, order, own_sizes = _image_layout(grid, config.grid, config.window or max(grid.rows, grid.columns))
        places.append(own_places)
        orders.append(start + order)
        sizes += own_sizes
        start += len(order)
    return torch.cat(places), torch.cat(orders), _offsets(sizes)


@lru_cache(maxsize=1024)
@torch.inference_mode(False)
def _image_layout(grid: Grid, side: int, window: int) -> tuple[Tensor, Tensor, list[int]]:
    rows, columns = (torch.arange(each * side, device="cpu") for each in (grid.rows, grid.columns))
    places = _by_tile(torch.stack(torch.meshgrid(rows, columns, indexing="ij")), side)
    row, column = (places[:, 0] // (side * window)).unbind(1)
    windows, order = (row * grid.columns + column).sort(stable=True)
    return places, order, (windows.unique_consecutive(return_counts=True)[1] * side**2).tolist()


def _offsets(sizes: list[int]) -> Tensor:
    return torch.tensor([0, *sizes], device="cpu").cumsum(0).int()


def _rotation(places: Tensor, config: PackedConfig) -> Tensor:
    """(P, 2) -> (P, 2, head width / 2). Half of the pairs turn with the row, and half with the column."""
    half = config.width // config.heads // 2
    frequencies = 1.0 / config.rope_theta ** (torch.arange(0, half, 2, device=places.device).float() / half)
    angles = (places[..., None].float() * frequencies).flatten(1)
    return torch.stack([angles.cos(), angles.sin()], dim=1)


class QwenTowerFamily(TowerFamily):
    def read_settings(self, theirs: Any, where: str) -> dict[str, Any]:
        settings, side = self.conversion.read_settings(theirs, where), theirs.patch_size * theirs.spatial_merge_size
        rope = getattr(theirs, "rope_parameters", None) or {}
        return {
            "image_size": side,
            "mlp_width": int(settings["width"] * getattr(theirs, "mlp_ratio", 1)),
            "rope_theta": rope.get("rope_theta", 10_000.0),
            "window": getattr(theirs, "window_size", 0) // side,
            "table_side": int(getattr(theirs, "num_position_embeddings", 0) ** 0.5),
        } | {key: value for key, value in settings.items() if value is not None}


def _family(module: type[Tower], keys: dict[str, str], names: dict[str, str], **fixed: Any) -> TowerFamily:
    keys = keys | {"patch_size": "patch_size", "layers": "depth", "heads": "num_heads", "frames": "temporal_patch_size"}
    places: dict[str, str | Place] = {
        "patch_weight": "patch_embed.proj.weight",
        "patch_bias": "patch_embed.proj.bias",
        "position_embedding": "pos_embed.weight",
        "blocks.#.attention_norm": "blocks.#.norm1",
        **{f"blocks.#.{each}_proj": Place("blocks.#.attn.qkv", slot, 3) for slot, each in enumerate("qkv")},
        "blocks.#.out_proj": "blocks.#.attn.proj",
        "blocks.#.mlp_norm": "blocks.#.norm2",
        **{f"blocks.#.{ours}": f"blocks.#.mlp.{theirs}" for ours, theirs in names.items()},
    }
    conversion = Conversion("", keys, places, {"in_channels": 3, **fixed})
    return QwenTowerFamily(module, (), conversion, CLIP.mean, CLIP.std, config=PackedConfig)


_WIDTHS = {"width": "hidden_size", "mlp_width": "intermediate_size"}
QWEN2 = _family(PackedTower, {"width": "embed_dim", "activation": "hidden_act"}, {"fc1": "fc1", "fc2": "fc2"})
QWEN2_5 = _family(
    WindowedTower,
    _WIDTHS | {"whole_blocks": "fullatt_block_indexes"},
    {"gate_proj": "gate_proj", "fc1": "up_proj", "fc2": "down_proj"},
    hidden_act="silu",
)
QWEN3 = _family(
    BiasedTower,
    _WIDTHS | {"activation": "hidden_act", "deepstack": "deepstack_visual_indexes"},
    {"fc1": "linear_fc1", "fc2": "linear_fc2"},
)
