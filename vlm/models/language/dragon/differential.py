"""The differential tensor-product attention mixer."""

import math

import torch
from torch import Tensor, nn

from vlm.batch import Boundaries
from vlm.kernels.capped_attention import capped_attention
from vlm.models.language.config import DecoderConfig
from vlm.models.language.dragon.heads import GatedNorm, into_heads, out_of_heads
from vlm.nn.cache import Step
from vlm.nn.context import Context
from vlm.nn.linear import Linear
from vlm.nn.norm import Norm
from vlm.nn.parameters import Layer, Spec, local, normal, ones
from vlm.parallel.context import WHOLE, ContextParallel
from vlm.parallel.tensor import TensorParallel

SCORE_CAP = 150.0


class DifferentialAttention(Layer):
    """Signal heads, each less λ times the attention of a noise head.

    Heads come in groups that share a value head: first the signal heads, then their noise head. A rank holds whole
    groups, so that the subtraction needs no other rank.
    """

    length_gain: Tensor
    lambdas: Tensor

    def __init__(self, config: DecoderConfig, index: int, tp: TensorParallel) -> None:
        super().__init__(tp)
        groups, value = config.noise_heads, config.head_width
        self.group = group = config.heads // groups
        self.key_width = key = value // config.dragon.attention_key_shrink
        self.scale = config.query_scale(key)
        # As a number, it would make torch.compile build a graph for every block.
        self.base_lambda = torch.tensor(0.8 - 0.6 * math.exp(-0.3 * (index + 1)), device="cpu")

        self.q_proj = into_heads(config, groups, group * key, tp)
        self.keys, self.values = TensorProduct(config, group, key, tp), TensorProduct(config, 1, value, tp)
        self.q_norm, self.k_norm = (
            Norm("rms", key, config.norm_eps, tp, per_head=True, centred=config.centred_gains) for _ in "qk"
        )
        self.declare("length_gain", Spec((config.heads,), ones, split=0, unit=group))
        self.declare("lambdas", Spec((4, key // 2), normal(0.1)))  # λq₁, λq₂, λk₁, λk₂
        self.norm = GatedNorm(config, groups, (group - 1) * value, tp, gated=config.dragon.gate_attention)
        self.o_proj = out_of_heads(config, groups, (group - 1) * value, tp)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """(T, width) -> (T, this rank's signal heads × head width)."""
        q = self.q_norm(self.q_proj(x).unflatten(1, (-1, self.key_width)))
        k, v = self.k_norm(self.keys(x, context)), self.values(x, context)
        # Scores grow with the logarithm of the number of keys, so that attention stays as sharp in a long sample.
        sharpness = context.cp.stretch(context.boundaries.positions).float().log1p()[:, None] * local(self.length_gain)
        q = (q * sharpness[..., None]).to(k.dtype)

        heads = self._attend(q, k, v, context).unflatten(1, (-1, self.group))
        signal, noise = heads.split([self.group - 1, 1], dim=2)
        return self.norm((signal - self._lambda() * noise).flatten(1, 2), x)

    def _lambda(self) -> Tensor:
        vectors = self.tp.fan_out(local(self.lambdas)).float()
        terms = (vectors[:2] * vectors[2:]).sum(1).exp()
        return terms[0] - terms[1] + self.base_lambda

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        """q and k (T, heads, key width), and v (T, groups, head width) -> (T, heads, head width)."""
        if (cache := context.cache) is None:
            return self._attend_in_stream(q, k, v, context.boundaries, context.cp)
        if isinstance(cache, Step):
            return cache.attend(self, q, k, v, self.scale, SCORE_CAP)
        return cache.attend(self, q, k, v, self._attend_in_stream)

    def _attend_in_stream(
        self, q: Tensor, k: Tensor, v: Tensor, boundaries: Boundaries, cp: ContextParallel = WHOLE
    ) -> Tensor:
        heads = q.shape[1]
        q, k, v = (cp.to_heads(each) for each in (q, k, v.repeat_interleave(self.group, dim=1)))
        return cp.to_tokens(capped_attention(q, k, v, boundaries, self.scale, SCORE_CAP), heads)


class TensorProduct(nn.Module):
    """Keys or values. A token's heads are mixtures of a few vectors, each then blended with the previous token's."""

    def __init__(self, config: DecoderConfig, heads_in_group: int, head_width: int, tp: TensorParallel) -> None:
        super().__init__()
        self.rank, groups = config.dragon.tpa_rank, config.noise_heads
        self.mixture_proj = into_heads(config, groups, heads_in_group * self.rank, tp)
        self.basis_proj = Linear(config.width, self.rank * head_width, normal(config.init_std), tp=tp)
        self.shift_proj = into_heads(config, groups, heads_in_group, tp) if config.dragon.token_shift else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """(T, width) -> (T, this rank's heads, head width)."""
        mixture = self.mixture_proj(x).unflatten(1, (-1, self.rank)) / self.rank
        heads = mixture @ self.basis_proj(x).unflatten(1, (self.rank, -1))
        if self.shift_proj is None:
            return heads
        blend = self.shift_proj(x).sigmoid() * (context.cp.stretch(context.boundaries.positions) > 0)[:, None]
        return heads.lerp(self._previous(heads, context), blend[..., None])

    def _previous(self, heads: Tensor, context: Context) -> Tensor:
        if context.cp.size > 1:
            return torch.cat([context.cp.before(heads, 1), heads[:-1]])
        if isinstance(cache := context.cache, Step):
            previous = cache.recall(self)
            cache.remember(self, heads)
            return previous
        if cache is not None:
            cache.remember(self, heads[cache.last])
        return heads.roll(1, dims=0)
