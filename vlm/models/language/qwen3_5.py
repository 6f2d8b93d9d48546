"""Qwen3.5: gated DeltaNet in three blocks of four, and in the fourth attention with a gate on its output."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from vlm.kernels.convolution.heads import convolved_heads
from vlm.kernels.support import use_triton
from vlm.models.conversion import Conversion, Place
from vlm.models.language.config import DecoderConfig
from vlm.models.language.dragon.delta_net import Decay, recur, with_length
from vlm.models.language.dragon.heads import into_heads, out_of_heads
from vlm.models.language.family import DecoderFamily
from vlm.models.language.llama import ATTENTION_BIAS, LLAMA_KEYS, LLAMA_NAMES
from vlm.nn.context import Context
from vlm.nn.convolution import Convolution
from vlm.nn.linear import side_by_side
from vlm.nn.norm import Norm
from vlm.nn.parameters import local, normal
from vlm.parallel.tensor import TensorParallel

LAYER_TYPES = {"q": "linear_attention", "a": "full_attention"}


class GroupedDeltaNet(nn.Module):
    """Several value heads read one head's queries and keys, and a rank holds whole such groups."""

    def __init__(self, config: DecoderConfig, index: int, tp: TensorParallel) -> None:
        super().__init__()
        self.shape = shape = config.delta_net
        self.scale, heads, self.group = config.query_scale(shape.key_dim), shape.key_heads, shape.group
        units = shape.key_dim, shape.key_dim, self.group * shape.value_dim
        self.q_proj, self.k_proj, self.v_proj = (into_heads(config, heads, unit, tp) for unit in units)
        self.q_conv, self.k_conv, self.v_conv = (
            Convolution(heads * unit, shape.taps, normal(config.init_std), bias=False, tp=tp, unit=unit)
            for unit in units
        )
        self.z_proj = into_heads(config, heads, units[2], tp)
        self.alpha_proj, self.beta_proj = (into_heads(config, heads, self.group, tp) for _ in "ab")
        self.decay = Decay(shape.value_heads, tp, self.group)
        self.norm = Norm("rms", shape.value_dim, config.norm_eps, tp, per_head=True)
        self.o_proj = out_of_heads(config, heads, units[2], tp)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """(T, width) -> (T, this rank's value heads × their width)."""
        q, k, v, z = side_by_side(x, self.q_proj, self.k_proj, self.v_proj, self.z_proj)
        q = _heads(self.q_conv, q, context, self.shape.key_dim, self.scale).repeat_interleave(self.group, dim=1)
        k = _heads(self.k_conv, k, context, self.shape.key_dim, 1.0).repeat_interleave(self.group, dim=1)
        v = _heads(self.v_conv, v, context, self.shape.value_dim, 0.0)
        y = recur(self, (q, k, v, self.decay(self.alpha_proj(x)), self.beta_proj(x).float().sigmoid()), context)
        return self.norm(y).flatten(1) * F.silu(z)


def _heads(convolution: Convolution, x: Tensor, context: Context, width: int, length: float) -> Tensor:
    """(T, heads, width), activated, and scaled to that length unless it is 0."""
    if context.cache is None and context.cp.size == 1 and use_triton("the convolution", x.device, x.dtype):
        weight = local(convolution.weight)[:, 0]
        return convolved_heads(x, weight, context.boundaries.positions, width, length).unflatten(1, (-1, width))
    heads = F.silu(convolution(x, context)).unflatten(1, (-1, width))
    return with_length(heads, length) if length else heads


class Qwen35(DecoderFamily):
    def read_layers(self, theirs: Any) -> dict[str, Any]:
        letters = {kind: letter for letter, kind in LAYER_TYPES.items()}
        share = theirs.rope_parameters.get("partial_rotary_factor", 1)
        pattern = "".join(letters.get(kind, "?") for kind in theirs.layer_types)
        return {"pattern": pattern, "rotary_dim": int(theirs.head_dim * share)}

    def write_layers(self, config: DecoderConfig) -> dict[str, Any]:
        kinds = [LAYER_TYPES.get(letter, LAYER_TYPES["a"]) for letter in config.mixers]
        return {"layer_types": kinds, "partial_rotary_factor": config.rotary_width / config.head_width}


_DELTA_NAMES: dict[str, str | Place] = {
    **{f"{each}_proj": Place("in_proj_qkv", slot, 3) for slot, each in enumerate("qkv")},
    **{f"{each}_conv": Place("conv1d", slot, 3) for slot, each in enumerate("qkv")},
    "z_proj": "in_proj_z",
    "alpha_proj": "in_proj_a",
    "beta_proj": "in_proj_b",
    "decay.A_log": "A_log",
    "decay.dt_bias": "dt_bias",
    "norm": "norm",
    "o_proj": "out_proj",
}
QWEN3_5 = Qwen35(
    {"pattern": "qqqa", "qk_norm": True, "attention_gate": True, "centred_gains": True},
    Conversion(
        "Qwen3_5ForCausalLM",
        keys=LLAMA_KEYS
        | ATTENTION_BIAS
        | {
            "delta_net.key_heads": "linear_num_key_heads",
            "delta_net.value_heads": "linear_num_value_heads",
            "delta_net.key_dim": "linear_key_head_dim",
            "delta_net.value_dim": "linear_value_head_dim",
            "delta_net.taps": "linear_conv_kernel_dim",
        },
        names=LLAMA_NAMES,
        fixed={"hidden_act": "silu"},
        prefix="model.",
        mixers={"q": ("layers.#.linear_attn", _DELTA_NAMES)},
    ),
    carried="mtp.",  # a draft layer for speculative decoding, which transformers drops
)
