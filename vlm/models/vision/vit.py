"""The ViT that every tower builds on. It is whole on every tensor-parallel rank."""

from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vlm.batch import Grid
from vlm.kernels.gemm import EPILOGUES
from vlm.kernels.linear import linear
from vlm.models.vision.config import VisionConfig
from vlm.nn.frozen import activated, added_to
from vlm.nn.linear import Linear
from vlm.nn.norm import Norm
from vlm.nn.parameters import Layer, Spec, local, normal, zeros


class TowerBlock(Layer):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.heads, self.activation = config.heads, config.activation
        self.recompute = False

        def dense(inputs: int = config.width, outputs: int = config.width) -> Linear:
            return Linear(inputs, outputs, normal(inputs**-0.5), bias=True)

        self.attention_norm = Norm("layer", config.width, config.norm_eps)
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = dense(), dense(), dense(), dense()
        self.mlp_norm = Norm("layer", config.width, config.norm_eps)
        self.fc1, self.fc2 = dense(outputs=config.mlp_width), dense(inputs=config.mlp_width)

    @property
    def is_all_fused(self) -> bool:
        """Whether its activation and its sums are inside its products."""
        return self.activation in EPILOGUES and all(
            each.takes_epilogues for each in (self.out_proj, self.fc1, self.fc2)
        )

    def forward(self, x: Tensor, *layout: Tensor) -> Tensor:
        """(tiles, tokens, width) -> the same. `layout` is for a subclass's `attend`."""
        if self.recompute:
            return checkpoint(self._compute, x, *layout, use_reentrant=False, preserve_rng_state=False)
        return self._compute(x, *layout)

    def _compute(self, x: Tensor, *layout: Tensor) -> Tensor:
        x = self.join(x, self.out_proj, self.attend(self.attention_norm(x), *layout))
        return self.join(x, self.fc2, self.expand(self.mlp_norm(x)))

    def attend(self, x: Tensor, *layout: Tensor) -> Tensor:
        q, k, v = (
            project(x).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)

    def expand(self, x: Tensor) -> Tensor:
        """The MLP's inner activations."""
        return activated(self.activation, self.fc1, x)

    def join(self, stream: Tensor, layer: Linear, x: Tensor) -> Tensor:
        """Adds `layer(x)`, the end of a branch."""
        return added_to(stream, layer, x)


class Tower(Layer):
    """Only as much of the ViT as the projector reads. A family's subclass says what it has before the blocks."""

    has_class_token: ClassVar[bool] = False
    has_patch_bias: ClassVar[bool] = True
    has_first_norm: ClassVar[bool] = False
    block: ClassVar[type[TowerBlock]] = TowerBlock

    patch_weight: Tensor
    patch_bias: Tensor
    class_token: Tensor
    position_embedding: Tensor

    def __init__(self, config: VisionConfig, blocks: int, normed: bool, skipped_tokens: int = 0) -> None:
        super().__init__()
        self.config, self.skipped_tokens = config, skipped_tokens
        self._declare_embeddings()
        self.first_norm = Norm("layer", config.width, config.norm_eps) if self.has_first_norm else nn.Identity()
        self.blocks = nn.ModuleList(self.block(config) for _ in range(blocks))
        self.norm = Norm("layer", config.width, config.norm_eps) if normed else nn.Identity()

    def _declare_embeddings(self) -> None:
        config = self.config
        width, patch, tokens = config.width, config.patch_size, config.grid**2 + self.has_class_token
        self.declare("patch_weight", Spec((width, 3, patch, patch), normal((3 * patch * patch) ** -0.5), decays=True))
        self.declare("position_embedding", Spec((tokens, width), normal(width**-0.5)))
        if self.has_class_token:
            self.declare("class_token", Spec((width,), normal(width**-0.5)))
        if self.has_patch_bias:
            self.declare("patch_bias", Spec((width,), zeros))

    def forward(self, pixels: Tensor, grids: Sequence[Grid] = ()) -> Tensor:
        """(tiles, 3, size, size) uint8 -> (tiles, tokens, width). Each tile is seen alone, whatever the `grids`."""
        x = self._embed_patches(pixels)
        if self.has_class_token:
            x = torch.cat([local(self.class_token).expand(len(x), 1, -1), x], dim=1)
        x = self.first_norm(x + local(self.position_embedding))
        for block in self.blocks:
            x = block(x)
        return self.norm(x)[:, self.skipped_tokens :]

    def blank(self, like: Tensor) -> Tensor:
        """One black tile, on that tensor's device."""
        return like.new_zeros(1, 3, self.config.image_size, self.config.image_size, dtype=torch.uint8)

    def _embed_patches(self, pixels: Tensor) -> Tensor:
        """A matrix product, where a convolution would quietly run in TF32 on a GPU."""
        weight, bias = local(self.patch_weight), local(self.patch_bias) if self.has_patch_bias else None
        return linear(self._patches(pixels, weight.dtype), weight.flatten(1), bias)

    def _patches(self, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        """(tiles, patches, 3 × a patch's pixels), normalised."""
        config = self.config
        patches = pixels.unfold(2, config.patch_size, config.patch_size).unfold(3, config.patch_size, config.patch_size)
        channels = zip(patches.unbind(1), config.mean, config.std, strict=True)
        normalized = torch.stack([((each / 255 - mean) / std).to(dtype) for each, mean, std in channels], dim=3)
        return normalized.flatten(3).flatten(1, 2)
