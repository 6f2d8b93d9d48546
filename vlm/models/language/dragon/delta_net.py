"""The gated DeltaNet mixer."""

import torch.nn.functional as F
from torch import Generator, Tensor, nn

from vlm.kernels.delta_rule import delta_prefill, delta_rule, delta_step
from vlm.models.language.config import DecoderConfig
from vlm.models.language.dragon.heads import GatedNorm, into_heads, out_of_heads
from vlm.models.language.mamba import log_uniform_steps
from vlm.nn.cache import Step
from vlm.nn.context import Context
from vlm.nn.convolution import Convolution
from vlm.nn.parameters import Layer, Spec, local, normal
from vlm.parallel.tensor import TensorParallel

TAPS = 4


class DeltaNet(nn.Module):
    """Heads never meet, so a rank holds a share of them. In `qkv_proj`, a head's q, k and v lie side by side."""

    def __init__(self, config: DecoderConfig, index: int, tp: TensorParallel) -> None:
        super().__init__()
        heads, value = config.dragon.delta_heads or config.heads, config.delta_head_width
        key = value // config.dragon.delta_key_shrink
        self.widths, self.scale = [key, key, value], config.query_scale(key)

        unit = sum(self.widths)
        self.qkv_proj = into_heads(config, heads, unit, tp)
        self.conv = Convolution(heads * unit, TAPS, normal(config.init_std), bias=False, tp=tp, unit=unit)
        self.alpha_proj, self.beta_proj = into_heads(config, heads, 1, tp), into_heads(config, heads, 1, tp)
        self.decay = Decay(heads, tp)
        self.norm = GatedNorm(config, heads, value, tp)
        self.o_proj = out_of_heads(config, heads, value, tp)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """(T, width) -> (T, this rank's heads × value width)."""
        mixed = F.silu(self.conv(self.qkv_proj(x), context))
        q, k, v = mixed.unflatten(1, (-1, sum(self.widths))).split(self.widths, dim=2)
        q, k = with_length(q, self.scale), with_length(k, 1.0)
        inputs = q, k, v, self.decay(self.alpha_proj(x)), self.beta_proj(x).float().sigmoid()
        return self.norm(recur(self, inputs, context), x)


def recur(mixer: nn.Module, inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor], context: Context) -> Tensor:
    """The delta rule, which goes on from the mixer's states in a cache, and leaves its own there."""
    if (cache := context.cache) is None:
        q, k, v, log_decay, beta = [context.cp.to_heads(each) for each in inputs]
        return context.cp.to_tokens(delta_rule(q, k, v, log_decay, beta, context.boundaries), inputs[0].shape[1])
    if isinstance(cache, Step):
        y, states = delta_step(*inputs, cache.recall(mixer))
    else:
        y, states = delta_prefill(*inputs, context.boundaries.positions, cache.last)
    cache.remember(mixer, states)
    return y


class Decay(Layer):
    """How fast each head forgets. Its parameters set time scales, for which bf16 is too coarse, so they stay fp32."""

    A_log: Tensor
    dt_bias: Tensor

    def __init__(self, heads: int, tp: TensorParallel, unit: int = 1) -> None:
        super().__init__(tp)
        self.declare("A_log", Spec((heads,), _log_of_uniform_rates, 0, unit, full_precision=True))
        self.declare("dt_bias", Spec((heads,), log_uniform_steps(0.001, 0.1, 1e-4), 0, unit, full_precision=True))

    def forward(self, alpha: Tensor) -> Tensor:
        """(T, heads) -> the logarithm of the share of the state that each token keeps."""
        return -local(self.A_log).exp() * F.softplus(alpha.float() + local(self.dt_bias))


def with_length(x: Tensor, length: float) -> Tensor:
    wide = x.float()
    return (wide * (length * (wide.square().sum(2, keepdim=True) + 1e-6).rsqrt())).to(x.dtype)


def _log_of_uniform_rates(tensor: Tensor, generator: Generator) -> Tensor:
    return tensor.uniform_(1, 16, generator=generator).log()
