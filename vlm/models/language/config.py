"""The shape of a decoder. Any family may take any mixer, so all their options are here."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from vlm.kernels.activations import Activation
from vlm.recipe.ignored import Rule
from vlm.recipe.section import Section


class RopeScaling(Section):
    """Llama 3's stretching of RoPE's low frequencies."""

    factor: PositiveFloat
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat
    original_max_positions: PositiveInt


class MambaConfig(Section):
    """Mamba-1's mixer, under the names that its authors gave the options."""

    d_state: PositiveInt = 16
    d_conv: PositiveInt = 4
    expand: PositiveInt = 2
    dt_rank: PositiveInt | Literal["auto"] = "auto"
    """A number, or a sixteenth of the width."""
    dt_min: PositiveFloat = 0.001
    dt_max: PositiveFloat = 0.1
    dt_init: Literal["random", "constant"] = "random"
    dt_scale: PositiveFloat = 1.0
    dt_init_floor: float = 1e-4
    conv_bias: bool = True
    bias: bool = False
    rescale_prenorm_residual: bool = True
    n_residuals_per_layer: PositiveInt = 1

    def rank(self, width: int) -> int:
        return math.ceil(width / 16) if self.dt_rank == "auto" else self.dt_rank

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.dt_min > self.dt_max:
            raise ValueError(f"dt_min ({self.dt_min}) must not be above dt_max ({self.dt_max}).")
        return self


class DragonConfig(Section):
    """Dragon's mixers: gated DeltaNet (g) and differential tensor-product attention (T)."""

    delta_heads: PositiveInt | None = None
    """g's heads. Default: `heads`."""
    delta_head_dim: PositiveInt | None = None
    """The width of g's values. Default: `head_dim`."""
    delta_key_shrink: PositiveInt = 2
    """How many times narrower g's queries and keys are than its values."""
    noise_heads: PositiveInt | None = None
    """How many of T's `heads` are subtracted from the others. Default: a quarter."""
    attention_key_shrink: PositiveInt = 1
    """How many times narrower T's queries and keys are than its values."""
    tpa_rank: PositiveInt = 4
    """The number of vectors from which T mixes a token's keys, and likewise its values."""
    token_shift: bool = True
    """Whether T blends in the previous token's keys and values."""
    gate_attention: bool = True
    """Whether T's output is gated, as g's is."""
    gate_offset: float = 1.15
    """Added to a gate before SiLU. The default makes the mean gate 1."""


class DeltaNetConfig(Section):
    """Qwen3.5's gated DeltaNet (q), in which several value heads share a head of queries and keys."""

    key_heads: PositiveInt = 16
    value_heads: PositiveInt = 32
    key_dim: PositiveInt = 128
    value_dim: PositiveInt = 128
    taps: PositiveInt = 4
    """Of the convolution."""

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.value_heads % self.key_heads:
            raise ValueError(f"value_heads ({self.value_heads}) must be a multiple of key_heads ({self.key_heads}).")
        return self


class ExpertsConfig(Section):
    """A mixture of SwiGLU experts in place of a block's MLP."""

    count: PositiveInt
    """In each block."""
    top_k: PositiveInt
    """How many of them a token goes through."""
    width: PositiveInt
    """The inner width of each."""
    shared_width: NonNegativeInt = 0
    """That of a further expert, which takes every token behind a gate. 0 leaves it out."""
    normalize: bool = True
    """Whether the probabilities of a token's experts are scaled to add up to 1."""
    dense_layers: tuple[NonNegativeInt, ...] = ()
    """The blocks, counted from 0, that keep an MLP of `mlp_width`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.top_k > self.count:
            raise ValueError(f"top_k ({self.top_k}) must not be above count ({self.count}).")
        return self


class UnitScaling(Section):
    """The constants of unit-scaled μP. `train.lr` sets only the hidden matrices' rates."""

    tau: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """Each branch's share of the variance of the stream that it joins."""
    embedding_lr: NonNegativeFloat = 2**-4
    head_lr: NonNegativeFloat = 2**-6
    other_lr: NonNegativeFloat = 2**-6
    """Of gains, biases, convolutions and time scales."""


MIXER_NAMES = {
    "a": "attention",
    "m": "Mamba-1",
    "g": "gated DeltaNet",
    "T": "differential tensor-product attention",
    "q": "Qwen's gated DeltaNet",
}
# Letters that mean something in the patterns of Dragon's authors.
UNIMPLEMENTED_MIXERS = {
    "w": "Dragon's own ordinary attention",
    "f": "differential attention",
    "t": "tensor-product attention",
    "A": "differential latent attention",
    "s": "DeepSeek sparse attention",
    "n": "native sparse attention",
    "c": "compressed convolutional attention",
    "k": "Kimi delta attention",
    "2": "Mamba-2",
    "3": "Mamba-3",
    "M": "Mamba-3 MIMO",
    "p": "windowed recurrence",
    "l": "DeltaNet beside ordinary attention",
    "r": "DeltaNet beside attention that reuses keys and values",
    "d": "DeltaNet beside differential attention",
}


class DecoderConfig(Section):
    """A stack of blocks, each a mixer and an optional MLP. `parse_decoder` fills in a family's defaults."""

    family: str = "llama"
    """Sets the defaults below, and the architecture of an export."""
    width: PositiveInt
    layers: PositiveInt
    """Default: the length of `pattern`, if that is given."""
    pattern: str = "a"
    """A letter for each block's mixer, repeated to fill `layers`."""
    vocab_size: NonNegativeInt = 0
    """0 takes the tokenizer's."""
    vocab_multiple: PositiveInt = 1
    """Rounds the vocabulary up. The added entries are real ones: they train and are exported."""
    tied: bool = False
    """Whether the head is the embedding."""
    heads: PositiveInt = 1
    kv_heads: PositiveInt | None = None
    """Default: `heads`."""
    head_dim: PositiveInt | None = None
    """Default: `width / heads`."""
    mlp_width: NonNegativeInt = 0
    """0 leaves the MLP out."""
    activation: Literal["swiglu", "relu2"] | Activation = "swiglu"
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: PositiveFloat = 1e-5
    centred_gains: bool = False
    """Whether a norm's gain is 1 + γ, with γ starting at 0."""
    positions: Literal["rope", "learned", "none"] = "rope"
    max_positions: PositiveInt = 8192
    """The number of learned positions. With other positions it limits nothing, and an export only records it."""
    rope_theta: PositiveFloat = 10_000.0
    rope_scaling: RopeScaling | None = None
    rotary_dim: PositiveInt | None = None
    """How many of a head's channels RoPE turns. Default: all."""
    sliding_window: PositiveInt | None = None
    """Not implemented: a sequence longer than this is refused."""
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    attention_gate: bool = False
    """Whether attention is that of Qwen3.5, with a gate on its output and centred gains for queries and keys."""
    residual_in_fp32: bool = False
    init_std: PositiveFloat = 0.02
    """Of random weights. Those that write to the residual stream get init_std / √(2 · layers), except in a Dragon."""
    mup: bool = False
    """Unit-scaled μP, under which a rate that was tuned on a narrow model suits a wide one."""
    unit_scaling: UnitScaling = UnitScaling()
    mamba: MambaConfig = MambaConfig()
    dragon: DragonConfig = DragonConfig()
    delta_net: DeltaNetConfig = DeltaNetConfig()
    experts: ExpertsConfig | None = None

    @property
    def mixers(self) -> str:
        """Each block's letter."""
        return (self.pattern * self.layers)[: self.layers]

    @property
    def sparse_blocks(self) -> list[int]:
        """Those with experts."""
        return [index for index in range(self.layers) if self.experts and index not in self.experts.dense_layers]

    @property
    def has_dense_blocks(self) -> bool:
        return len(self.sparse_blocks) < self.layers

    @property
    def vocabulary(self) -> int:
        """The number of logits."""
        return math.ceil(self.vocab_size / self.vocab_multiple) * self.vocab_multiple

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def rotary_width(self) -> int:
        return self.rotary_dim or self.head_width

    @property
    def delta_head_width(self) -> int:
        return self.dragon.delta_head_dim or self.head_width

    @property
    def noise_heads(self) -> int:
        return self.dragon.noise_heads or max(self.heads // 4, 1)

    @property
    def residual_init_std(self) -> float:
        return self.init_std if self.family == "dragon" else self.init_std / math.sqrt(2 * self.layers)

    def norm_multiplier(self, block: int) -> float | None:
        """A standard Dragon turns the norms of its deeper blocks down."""
        return (block + 1) ** -0.5 if self.family == "dragon" and not self.mup else None

    def query_scale(self, key_width: int) -> float:
        """Multiplies the product of a query and a key."""
        return key_width ** (-1.0 if self.mup else -0.5)

    @property
    def has_heads(self) -> bool:
        return set(self.mixers) != {"m"}

    @property
    def has_attention(self) -> bool:
        """Of the plain kind, with RoPE and key heads."""
        return "a" in self.mixers

    @property
    def is_dense_attention(self) -> bool:
        return self.is_all_attention and not self.experts

    @property
    def is_all_attention(self) -> bool:
        """No other mixer can continue several samples from one prefix."""
        return set(self.mixers) == {"a"}

    @property
    def length_limit(self) -> int | None:
        """The longest sequence that this model computes correctly, if there is one."""
        return self.max_positions if self.positions == "learned" else self.sliding_window

    def idle_keys(self) -> list[Rule]:
        """The settings that have no effect under the others."""
        mixers, positions = set(self.mixers), self.positions
        lacks = f"the pattern {self.pattern} has no"
        of_delta_net = "dragon.delta_heads dragon.delta_head_dim dragon.delta_key_shrink"
        of_differential = (
            "dragon.noise_heads dragon.attention_key_shrink dragon.tpa_rank dragon.token_shift dragon.gate_attention"
        )
        return [
            ("a" not in mixers, "kv_heads qk_norm attention_gate qkv_bias out_bias", f"{lacks} plain attention (a)"),
            (mixers == {"m"}, "heads head_dim", "Mamba has no heads"),
            ("m" not in mixers, " ".join(f"mamba.{key}" for key, _ in self.mamba), f"{lacks} Mamba (m)"),
            ("g" not in mixers, of_delta_net, f"{lacks} DeltaNet (g)"),
            (
                "q" not in mixers,
                " ".join(f"delta_net.{key}" for key, _ in self.delta_net),
                f"{lacks} Qwen's DeltaNet (q)",
            ),
            ("T" not in mixers, of_differential, f"{lacks} differential attention (T)"),
            (not mixers & {"g", "T"}, "dragon.gate_offset", f"{lacks} mixer of Dragon's (g or T)"),
            (positions != "rope" or "a" not in mixers, "rope_theta rope_scaling rotary_dim", "no block uses RoPE"),
            (positions != "learned", "max_positions", "only learned positions have a limit; data.max_length sets one"),
            (not self.mlp_width, "activation mlp_bias", "mlp_width is 0, so there is no MLP"),
            (not self.has_dense_blocks, "mlp_width mlp_bias", "every block has experts"),
            (self.mup, "init_std", "under mup, weights start with deviation 1"),
            (not self.mup, " ".join(f"unit_scaling.{key}" for key, _ in self.unit_scaling), "mup is off"),
        ]

    @model_validator(mode="after")
    def _check_mixers(self) -> Self:
        known = ", ".join(f"{letter} ({name})" for letter, name in MIXER_NAMES.items())
        for letter in self.pattern:
            if letter in UNIMPLEMENTED_MIXERS:
                asked = f"{letter} ({UNIMPLEMENTED_MIXERS[letter]})"
                raise ValueError(f"pattern {self.pattern!r} has {asked}, which is not implemented. Use {known}.")
        if not self.pattern or set(self.pattern) - set(MIXER_NAMES):
            raise ValueError(f"pattern {self.pattern!r} must be made of the letters {known}.")
        if set(self.pattern) != set(self.mixers):
            raise ValueError(f"layers ({self.layers}) cuts pattern {self.pattern!r} short. Raise it or leave it out.")
        if "g" in self.pattern and self.delta_head_width % self.dragon.delta_key_shrink:
            raise ValueError(f"dragon.delta_key_shrink must divide the width of g's heads, {self.delta_head_width}.")
        if "T" in self.pattern and self.head_width % (2 * self.dragon.attention_key_shrink):
            raise ValueError(f"twice dragon.attention_key_shrink must divide T's head width, {self.head_width}.")
        if "T" in self.pattern and (self.heads % self.noise_heads or self.heads == self.noise_heads):
            raise ValueError(
                f"T needs heads ({self.heads}) to be two or more whole times dragon.noise_heads ({self.noise_heads})."
            )
        return self

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.mup and self.tied:
            raise ValueError("under mup the embedding and the head have different rates, so set tied: false.")
        if self.mup and ("q" in self.pattern or self.attention_gate):
            raise ValueError("mup is not implemented for Qwen3.5's mixers. Use g for DeltaNet, and no attention_gate.")
        if self.experts and self.mup:
            raise ValueError("mup is not implemented for experts. Remove the one or the other.")
        if self.experts and self.activation != "swiglu":
            raise ValueError(f"experts are SwiGLUs, so activation cannot be {self.activation}. Set it to swiglu.")
        if self.rotary_dim and (self.rotary_dim % 2 or self.rotary_dim > self.head_width):
            raise ValueError(f"rotary_dim must be even, and at most the heads' width of {self.head_width}.")
        if self.heads % self.key_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.key_heads}).")
        if self.head_dim is None and self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads ({self.heads}), or set head_dim.")
        if self.positions == "rope" and self.head_width % 2:
            raise ValueError(f"RoPE needs heads of an even width, not {self.head_width}.")
        return self
