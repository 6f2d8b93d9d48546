"""The decoder of every family, or one pipeline stage of it. It never sees an image."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from vlm.batch import Boundaries
from vlm.models.language.config import DecoderConfig, ExpertsConfig
from vlm.models.language.dragon.delta_net import DeltaNet
from vlm.models.language.dragon.differential import DifferentialAttention
from vlm.models.language.mamba import Mamba
from vlm.models.language.mup import residual_gains, unit_scale
from vlm.models.language.qwen3_5 import GroupedDeltaNet
from vlm.models.language.rope import rotation
from vlm.nn.attention import Attention
from vlm.nn.block import Block, Mixer, Residual
from vlm.nn.cache import Prefill, Step
from vlm.nn.context import Context
from vlm.nn.embedding import Embedding
from vlm.nn.experts import Experts, Mixture, Routing, SparseBlock
from vlm.nn.mlp import MLP, SwiGLU
from vlm.nn.norm import Norm
from vlm.nn.parameters import normal
from vlm.parallel.context import WHOLE
from vlm.parallel.stage import Stage
from vlm.parallel.tensor import TensorParallel


def _attention(config: DecoderConfig, index: int, tp: TensorParallel) -> Attention:
    return Attention(
        config.width,
        config.heads,
        config.key_heads,
        config.head_width,
        tp,
        scale=config.query_scale(config.head_width),
        init=normal(config.init_std),
        output_init=normal(config.residual_init_std),
        qkv_bias=config.qkv_bias,
        out_bias=config.out_bias,
        qk_norm_eps=config.norm_eps if config.qk_norm else None,
        centred=config.attention_gate,
        gated=config.attention_gate,
    )


# By the letters of `DecoderConfig.pattern`. Each is built from the config, the block's index and the group.
MIXERS: dict[str, Callable[[DecoderConfig, int, TensorParallel], Mixer]] = {
    "a": _attention,
    "m": Mamba,
    "g": DeltaNet,
    "T": DifferentialAttention,
    "q": GroupedDeltaNet,
}


class Decoder(nn.Module):
    def __init__(self, config: DecoderConfig, tp: TensorParallel, stage: Stage) -> None:
        super().__init__()
        self.config, self.tp, self.stage = config, tp, stage
        self.cp = WHOLE
        self.replay: Callable[..., Tensor] | None = None  # in training, runs all blocks but the last as CUDA graphs
        self.residual = Residual(tp, *residual_gains(config), config.residual_in_fp32)
        init = normal(config.init_std)
        if stage.first or (stage.last and config.tied):
            self.embedding = Embedding(config.vocabulary, config.width, init, tp)
        if stage.first and config.positions == "learned":
            self.position_embedding = Embedding(config.max_positions, config.width, init, tp)
        # Keyed by index, so that a parameter has one name on every layout.
        self.blocks = nn.ModuleDict({str(index): self._block(index) for index in stage.blocks})
        if stage.last:
            self.norm = self._norm()
        if stage.last and not config.tied:
            self.head = Embedding(config.vocabulary, config.width, init, tp)
        if config.mup:
            unit_scale(self, config)

    @property
    def output(self) -> Embedding:
        return self.embedding if self.config.tied else self.head

    def embed(self, ids: Tensor) -> Tensor:
        """(T,) -> (T, width), whole on every rank."""
        return self.tp.sum(self.embedding(ids))

    def forward(
        self,
        x: Tensor,
        boundaries: Boundaries,
        rows: Tensor,
        cache: Prefill | Step | None = None,
        positions: Tensor | None = None,
        routings: dict[int, Routing] | None = None,
    ) -> Tensor:
        """Runs this stage's blocks on embeddings, or on the previous stage's output.

        The last stage returns the head's input at `rows`, (R, width). The others return the residual stream.
        Further widths of `x` are added to the stream, one after each block, and travel with it until then.
        `positions` are RoPE's, where they are not the boundaries'. `routings` gets each sparse block's, at `rows`.
        """
        config, in_sample = self.config, self.cp.stretch(boundaries.positions)
        if self.stage.first:
            if config.positions == "learned":
                x = x + self.tp.sum(self.position_embedding(in_sample))
            x = self.residual.start(x)

        angles, positions = None, in_sample if positions is None else positions
        if config.positions == "rope" and config.has_attention:
            angles = rotation(positions, config.rotary_width, config.rope_theta, config.rope_scaling)
        context = Context(boundaries, angles, cache, self.cp)

        indexes = list(self.blocks)
        if self.replay is not None and torch.is_grad_enabled():
            x, indexes = self.replay(partial(self._through, indexes[:-1]), x, context), indexes[-1:]
        x = self._through(indexes, x, context, rows, routings)
        if not self.stage.last:
            return x
        x = self.tp.enter(self.norm(x))
        return x if self.blocks and not self.tp.sequence else x.index_select(0, rows)

    def _through(
        self,
        indexes: list[str],
        x: Tensor,
        context: Context,
        rows: Tensor | None = None,
        routings: dict[int, Routing] | None = None,
    ) -> Tensor:
        """These blocks in turn."""
        width = self.config.width
        x, *additions = [each.contiguous() for each in x.split(width, dim=1)] if x.shape[1] > width else [x]
        for index in indexes:
            is_last = int(index) == self.config.layers - 1
            # The last block can drop the other rows right after mixing, unless they are spread over the ranks.
            kept, still_to_pick = (rows, None) if is_last and not self.tp.sequence else (None, rows)
            x = (block := self.blocks[index])(x, context, kept)
            if isinstance(block, SparseBlock):
                x, *routing = x
                if routings is not None:
                    routings[int(index)] = Routing(*(_at(still_to_pick, each) for each in routing))
            if additions:
                x, additions = x + _at(kept, additions[0]), [] if is_last else additions[1:]
        return torch.cat([x, *additions], dim=1) if additions else x

    def _block(self, index: int) -> Block:
        mixer = MIXERS[self.config.mixers[index]](self.config, index, self.tp)
        if self.config.experts and index in self.config.sparse_blocks:
            return SparseBlock(mixer, self._mixture(self.config.experts), partial(self._norm, index), self.residual)
        return Block(mixer, self._mlp() if self.config.mlp_width else None, partial(self._norm, index), self.residual)

    def _mlp(self) -> nn.Module:
        config = self.config
        inits = normal(config.init_std), normal(config.residual_init_std)
        if config.activation == "swiglu":
            return SwiGLU(config.width, config.mlp_width, self.tp, *inits, config.mlp_bias)
        return MLP(config.width, config.mlp_width, config.activation, self.tp, *inits, config.mlp_bias)

    def _mixture(self, shape: ExpertsConfig) -> Mixture:
        width, tp = self.config.width, self.tp
        inits = normal(self.config.init_std), normal(self.config.residual_init_std)
        experts = Experts(shape.count, shape.top_k, width, shape.width, tp, *inits)
        shared = SwiGLU(width, shape.shared_width, tp, *inits, bias=False) if shape.shared_width else None
        return Mixture(width, experts, shared, shape.normalize, tp, inits[0])

    def _norm(self, block: int = 0) -> Norm:
        config = self.config
        gain = config.norm_multiplier(block)
        return Norm(config.norm, config.width, config.norm_eps, self.tp, centred=config.centred_gains, multiplier=gain)


def _at(rows: Tensor | None, x: Tensor) -> Tensor:
    return x if rows is None else x.index_select(0, rows)
