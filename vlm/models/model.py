"""Tower, projector and decoder as one model, or one pipeline stage of it."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import cast

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from vlm.batch import Batch, Grid, Images
from vlm.kernels.resize import tiles_of
from vlm.models.config import AnyConfig, ModelConfig, Parts
from vlm.models.families import FAMILIES
from vlm.models.feature_cache import FeatureCache
from vlm.models.language.decoder import Decoder
from vlm.models.stock.config import StockConfig
from vlm.models.stock.model import StockModel, stock_specs
from vlm.models.trainable import BatchLoss, Forward, Stack, Trainable, adapt, summed_cross_entropy
from vlm.models.vision import TOWERS
from vlm.models.vision.vit import Tower, TowerBlock
from vlm.nn.balance import Balance
from vlm.nn.block import Block
from vlm.nn.cache import Prefill, Step
from vlm.nn.experts import Experts, Routing, SparseBlock
from vlm.nn.fusion import is_all_fused
from vlm.nn.parameters import Spec, declared
from vlm.parallel.context import ContextParallel
from vlm.parallel.group import Group
from vlm.parallel.stage import Stage
from vlm.parallel.tensor import ALONE, TensorParallel
from vlm.recipe.schema import Lora


class Model(Trainable):
    def __init__(
        self, config: ModelConfig, tp: TensorParallel = ALONE, stage: Stage | None = None, lora: Lora | None = None
    ) -> None:
        super().__init__()
        self.config, self.lora = config, lora
        self.stage = stage or Stage(range(config.language.layers))
        self.vision: Tower | None = None
        if config.vision and config.projector and self.stage.first:
            tower, projector = TOWERS[config.vision.family].module, config.projector
            family = FAMILIES[projector.form]
            skipped = tower.has_class_token - projector.keep_class_token + projector.skip_first_patch
            self.vision = tower(config.vision, projector.tower_blocks, family.reads_norm, skipped)
            self.projector = family.projector(projector, config.vision.width, config.language.width)
        self.language = Decoder(config.language, tp, self.stage)
        self.feature_cache: FeatureCache | None = None
        self.balance: Balance | None = None  # in training, if there are experts
        self.trains_tower = self.vision is not None
        if lora is not None:
            adapt(self.adaptable().items(), lora, self.vision is not None, is_whole=stage is None)

    def forward(
        self,
        batch: Batch,
        stream: Tensor | None = None,
        loss: BatchLoss = summed_cross_entropy,
        routings: dict[int, Routing] | None = None,
    ) -> Tensor:
        x = self.embed(batch) if stream is None else stream
        x = self.language(x, batch.boundaries, batch.rows, None, self._positions(batch), routings)
        return loss(self.language.output, x, batch) if self.stage.last else x

    def logits(self, batch: Batch, cache: Prefill | Step | None = None) -> Tensor:
        """(R, vocabulary) at `batch.rows`, for a model that is whole on this device."""
        x = self.language(self.embed(batch), batch.boundaries, batch.rows, cache, self._positions(batch))
        return self.language.output.logits(x)

    def embed(self, batch: Batch) -> Tensor:
        """(T, stream width): the tokens' embeddings, with image features written into the slots."""
        x, images = self.language.embed(batch.ids), batch.images
        if self.vision is None:
            return x
        if further := self.config.stream_width(0) - x.shape[1]:
            x = F.pad(x, (0, further))
        if images is not None:
            seen = self._tower_features(self.vision, images) if images.keys else self._blank_features(self.vision, x)
            features = self.projector(seen).flatten(0, 1).index_select(0, images.features)
            if images.traffic is not None:
                features = self.language.cp.exchange(features, *images.traffic)
            return x.index_copy(0, images.rows, features)
        if self.training:
            # Every rank must visit every sharded weight, and every layout must give the optimizer the same gradients.
            return x + 0 * self.projector(self._blank_features(self.vision, x)).mean()
        return x

    def blocks(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, TowerBlock | Block)]

    def divide(self, ep: Group, cp: ContextParallel) -> None:
        """Leaves this rank its experts, and has it take its stretch of tokens. Before anything is frozen."""
        self.language.cp = cp
        for experts in [module for module in self.modules() if isinstance(module, Experts)]:
            experts.divide(ep)

    def decoder_blocks(self) -> list[nn.Module]:
        return list(self.language.blocks.values())

    def set_recomputation(self, recompute: bool) -> None:
        for block in self.blocks():
            block.recompute = recompute and (self.trains_tower or isinstance(block, Block))  # type: ignore[assignment]

    @property
    def is_all_fused(self) -> bool:
        return all(
            each.is_all_fused if isinstance(each, TowerBlock) else is_all_fused(cast(Block, each))
            for each in self.blocks()
        )

    def compile_blocks(self, compiler: Callable[..., Forward]) -> None:
        for block in self.blocks():
            if not (isinstance(block, SparseBlock) and (experts := block.mlp.experts).ep.size > 1):
                block.forward = _for_any_length(compiler(block.forward, dynamic=False), block)
                continue
            # The host reads the experts' counts between these two, so recomputation stays outside them.
            for module, method in ((block, "mix"), (experts, "transform")):
                setattr(module, method, _for_any_length(compiler(getattr(module, method), dynamic=False)))

    def stacks(self, keeps_inputs: bool) -> list[Stack]:
        decoder, tp = self.config.language, self.language.tp.size
        mixer = 16 * decoder.width
        if decoder.is_all_attention:
            rows = (2 + decoder.qk_norm) * (decoder.heads + decoder.key_heads)  # q, k, v, the result; q and k unnormed
            mixer = rows * decoder.head_width
        elif "q" in decoder.mixers:  # q, k and v before and after their convolution; the gate, and the result twice
            delta = decoder.delta_net
            mixer = 2 * delta.key_heads * delta.key_dim + delta.value_heads * (2 * delta.key_dim + 5 * delta.value_dim)
        # Only a weight's gradient needs a product's input.
        inputs = keeps_inputs or any(weight.requires_grad for weight in self.language.blocks.parameters())
        stream = decoder.width / (tp if self.language.tp.sequence else 1)
        kept = 2 * stream + 2 * inputs * decoder.width + mixer / tp
        sparse = len(set(self.stage.blocks) & set(decoder.sparse_blocks))
        stacks = []
        if dense := len(self.stage.blocks) - sparse:
            stacks.append(Stack(dense, stream, kept + (2 + inputs) * decoder.mlp_width / tp))
        if sparse and (experts := decoder.experts):
            # Each of a token's experts has its own copy of it. The router keeps its probabilities in fp32.
            inner = experts.top_k * experts.width + experts.shared_width
            mixture = (2 + inputs) * inner / tp + inputs * experts.top_k * decoder.width + 2 * experts.count
            stacks.append(Stack(sparse, stream, kept + mixture))
        if self.vision is not None:
            tower, blocks = self.vision.config, len(self.vision.blocks) * self.trains_tower
            patches = tower.grid**2 / self.config.tokens_per_tile
            stacks.append(Stack(blocks, tower.width, 8 * tower.width + 2 * tower.mlp_width, patches))
        return stacks

    def _positions(self, batch: Batch) -> Tensor | None:
        if batch.images is None or batch.images.places is None or self.config.projector is None:
            return None
        return torch.stack([batch.images.places[:, axis] for axis in self.config.projector.rope_axes], dim=1)

    def _tower_features(self, tower: Tower, images: Images) -> Tensor:
        if images.unsized:
            images = replace(images, pixels=tiles_of(images.unsized))
        cache = self.feature_cache
        return tower(images.pixels, images.grids) if cache is None else cache.features(tower, images)

    def _blank_features(self, tower: Tower, like: Tensor) -> Tensor:
        config = tower.config
        if self.trains_tower:
            return tower(tower.blank(like), [Grid(1, 1)])
        return like.new_zeros(1, config.grid**2, config.width * config.readouts)


AnyModel = Model | StockModel


def new_model(
    config: AnyConfig, tp: TensorParallel = ALONE, stage: Stage | None = None, lora: Lora | None = None
) -> AnyModel:
    return StockModel(config, lora) if isinstance(config, StockConfig) else Model(config, tp, stage, lora)


def tensor_specs(config: Parts | StockConfig) -> dict[str, Spec]:
    """Every tensor by its name, with the whole tower, of which a model builds only what its projector reads."""
    if isinstance(config, StockConfig):
        return stock_specs(config)
    parts, vision, projector = nn.Module(), config.vision, config.projector
    if vision is not None:
        parts.vision = TOWERS[vision.family].module(vision, vision.layers, normed=True)
    if vision is not None and projector is not None and config.language is not None:
        parts.projector = FAMILIES[projector.form].projector(projector, vision.width, config.language.width)
    if config.language is not None:
        parts.language = Decoder(config.language, ALONE, Stage(range(config.language.layers)))
    return {name: each.spec for name, each in declared(parts).items()}


def _for_any_length(forward: Forward, block: nn.Module | None = None) -> Forward:
    """Every tensor that a block takes has its tokens, rows, groups or tiles first, and only that size varies."""

    def call(*args: object) -> Tensor:
        for tensor in tree_leaves(args):
            if isinstance(tensor, Tensor) and tensor.dim():
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        # Whatever a checkpoint says, the compiler would keep what an autograd.Function inside it saves.
        with (
            torch._functorch.config.patch(activation_memory_budget=0.0) if block and block.recompute else nullcontext()
        ):
            return forward(*args)

    return call
