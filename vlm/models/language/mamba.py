"""Mamba-1: its mixer, which any decoder can take, and the family that has no other."""

import math

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from vlm.kernels.scan import last_states, scan_step, selective_scan
from vlm.models.conversion import Conversion, Place
from vlm.models.language.config import DecoderConfig, MambaConfig
from vlm.models.language.family import COMMON_KEYS, DecoderFamily
from vlm.nn.cache import Step
from vlm.nn.context import Context
from vlm.nn.convolution import Convolution
from vlm.nn.linear import Linear
from vlm.nn.parameters import Init, Layer, Spec, constant, local, ones, uniform
from vlm.parallel.tensor import TensorParallel


class Mamba(nn.Module):
    """A rank holds a share of the inner channels. They meet only in `x_proj`, which gives all of them δ, B and C."""

    def __init__(self, config: DecoderConfig, index: int, tp: TensorParallel) -> None:
        super().__init__()
        options, width = config.mamba, config.width
        channels, rank = options.expand * width, options.rank(width)
        self.tp = tp
        self.selection_sizes = [rank, options.d_state, options.d_state]

        self.in_x, self.in_z = (
            Linear(width, channels, uniform(width**-0.5), bias=options.bias, tp=tp, split="outputs") for _ in "xz"
        )
        self.conv = Convolution(channels, options.d_conv, uniform(options.d_conv**-0.5), bias=options.conv_bias, tp=tp)
        self.x_proj = Linear(channels, sum(self.selection_sizes), uniform(channels**-0.5), tp=tp, split="inputs")
        dt_init = {"random": uniform, "constant": constant}[options.dt_init]
        self.dt_proj = Linear(rank, channels, dt_init(options.dt_scale * rank**-0.5), tp=tp, split="outputs")
        self.ssm = StateSpace(channels, options, tp)
        residuals = options.n_residuals_per_layer * config.layers if options.rescale_prenorm_residual else 1
        init = uniform((channels * residuals) ** -0.5)
        self.o_proj = Linear(channels, width, init, bias=options.bias, tp=tp, split="inputs")

    def forward(self, u: Tensor, context: Context) -> Tensor:
        """(T, width) -> (T, this rank's channels)."""
        x = F.silu(self.conv(self.in_x(u), context))
        # Every rank puts the sum to use on channels of its own, so the gradient is summed as well.
        selection = self.tp.fan_out(self.tp.sum(self.x_proj.product(x)))
        delta, B, C = selection.split(self.selection_sizes, dim=1)
        return self.ssm(x, self.dt_proj(delta), B, C, self.in_z(u), context)


class StateSpace(Layer):
    """The scan and its parameters. They set time scales, for which bf16 is too coarse, so they stay fp32."""

    A_log: Tensor
    D: Tensor
    dt_bias: Tensor

    def __init__(self, channels: int, options: MambaConfig, tp: TensorParallel) -> None:
        super().__init__(tp)
        self.declare("A_log", Spec((channels, options.d_state), _log_of_index, split=0, full_precision=True))
        self.declare("D", Spec((channels,), ones, split=0, full_precision=True))
        init = log_uniform_steps(options.dt_min, options.dt_max, options.dt_init_floor)
        self.declare("dt_bias", Spec((channels,), init, split=0, full_precision=True))

    def forward(self, x: Tensor, delta: Tensor, B: Tensor, C: Tensor, gate: Tensor, context: Context) -> Tensor:
        """x, delta and gate (T, channels), and B and C (T, state size) -> (T, channels)."""
        A, D, bias = -local(self.A_log).exp(), local(self.D), local(self.dt_bias)
        positions, cache = context.boundaries.positions, context.cache
        if isinstance(cache, Step):
            y, states = scan_step(x, delta, bias, A, B, C, D, gate, cache.recall(self))
            cache.remember(self, states)
            return y
        if cache is not None:
            cache.remember(self, last_states(x, delta, bias, A, B, positions, cache.last))
        cp, channels = context.cp, x.shape[1]
        x, delta, gate = (cp.to_heads(each) for each in (x, delta, gate))
        bias, A, D = (cp.of_heads(each) for each in (bias, A, D))
        B, C = cp.all_tokens(B), cp.all_tokens(C)
        return cp.to_tokens(selective_scan(x, delta, bias, A, B, C, D, gate, positions), channels)


def log_uniform_steps(smallest: float, largest: float, floor: float) -> Init:
    """A bias whose softplus is log-uniform between the bounds, and at least `floor`."""

    def init(tensor: Tensor, generator: Generator) -> Tensor:
        steps = tensor.uniform_(math.log(smallest), math.log(largest), generator=generator).exp().clamp(min=floor)
        return steps + torch.log(-torch.expm1(-steps))

    return init


def _log_of_index(tensor: Tensor, _: Generator) -> Tensor:
    """In every channel, state n forgets at the rate n."""
    return tensor.copy_(torch.arange(1, tensor.shape[1] + 1, device=tensor.device).log())


_CONVERSION = Conversion(
    "MambaForCausalLM",
    prefix="backbone.",
    keys=COMMON_KEYS
    | {
        "width": "hidden_size",
        "layers": "num_hidden_layers",
        "norm_eps": "layer_norm_epsilon",
        "residual_in_fp32": "residual_in_fp32",
        "mamba.d_state": "state_size",
        "mamba.d_conv": "conv_kernel",
        "mamba.expand": "expand",
        "mamba.dt_rank": "time_step_rank",
        "mamba.dt_min": "time_step_min",
        "mamba.dt_max": "time_step_max",
        "mamba.dt_init": "time_step_init_scheme",
        "mamba.dt_scale": "time_step_scale",
        "mamba.dt_init_floor": "time_step_floor",
        "mamba.conv_bias": "use_conv_bias",
        "mamba.bias": "use_bias",
    },
    fixed={"hidden_act": "silu"},
    names={
        "embedding": "embeddings",
        "blocks.#.mixer_norm": "layers.#.norm",
        "blocks.#.mixer": "layers.#.mixer",
        "blocks.#.mixer.in_x": Place("layers.#.mixer.in_proj", 0, 2),
        "blocks.#.mixer.in_z": Place("layers.#.mixer.in_proj", 1, 2),
        "blocks.#.mixer.conv": "layers.#.mixer.conv1d",
        "blocks.#.mixer.ssm": "layers.#.mixer",
        "blocks.#.mixer.ssm.dt_bias": "layers.#.mixer.dt_proj.bias",
        "blocks.#.mixer.o_proj": "layers.#.mixer.out_proj",
        "norm": "norm_f",
    },
    unadaptable=(".x_proj", ".dt_proj", ".out_proj"),  # their weights go straight to the kernels, past any adapter
)
MAMBA = DecoderFamily(
    {"pattern": "m", "positions": "none", "tied": True, "residual_in_fp32": True},
    _CONVERSION,
    stale=("rescale_prenorm_residual",),  # with it, transformers shrinks out_proj again at every load
    caveat_with_tower="transformers 5.27 runs a vision-language model with a Mamba decoder, but 5.17 does not.",
)
