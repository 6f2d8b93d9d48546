"""DINOv2's tower: a class token, and a learned scale for each channel of each branch."""

from typing import Any

from torch import Tensor

from vlm.errors import InputError
from vlm.models.conversion import Conversion, Place
from vlm.models.vision.config import VisionConfig
from vlm.models.vision.family import VIT_KEYS, TowerFamily
from vlm.models.vision.vit import Tower, TowerBlock
from vlm.nn.linear import Linear
from vlm.nn.parameters import Spec, local, ones


class ScaledBlock(TowerBlock):
    attention_scale: Tensor
    mlp_scale: Tensor

    def __init__(self, config: VisionConfig) -> None:
        super().__init__(config)
        self.declare("attention_scale", Spec((config.width,), ones))
        self.declare("mlp_scale", Spec((config.width,), ones))

    def join(self, stream: Tensor, layer: Linear, x: Tensor) -> Tensor:
        return stream + layer(x) * local(self.mlp_scale if layer is self.fc2 else self.attention_scale)


class Dinov2Tower(Tower):
    has_class_token, block = True, ScaledBlock


class Dinov2Family(TowerFamily):
    """Its config gives the MLP's width as a multiple of the tower's."""

    def read_settings(self, theirs: Any, where: str) -> dict[str, Any]:
        return super().read_settings(theirs, where) | {"mlp_width": int(theirs.hidden_size * theirs.mlp_ratio)}

    def write_settings(self, config: VisionConfig) -> dict[str, Any]:
        if config.mlp_width % config.width:
            raise InputError(
                "transformers has no dinov2 tower whose mlp_width is not a multiple of its width, so this one cannot "
                "be exported. vlm chat, vlm eval and model.pretrained take its folder as it is."
            )
        return super().write_settings(config) | {"mlp_ratio": config.mlp_width // config.width}


_CONVERSION = Conversion(
    "Dinov2Model",
    keys={ours: theirs for ours, theirs in VIT_KEYS.items() if ours != "mlp_width"},
    fixed={"num_channels": 3, "qkv_bias": True, "use_swiglu_ffn": False},
    names={
        "patch_weight": "embeddings.patch_embeddings.projection.weight",
        "patch_bias": "embeddings.patch_embeddings.projection.bias",
        "class_token": Place("embeddings.cls_token", leading=2),
        "position_embedding": Place("embeddings.position_embeddings", leading=1),
        "mask_token": "embeddings.mask_token",
        "blocks.#": "encoder.layer.#.mlp",
        "blocks.#.attention_norm": "encoder.layer.#.norm1",
        "blocks.#.q_proj": "encoder.layer.#.attention.attention.query",
        "blocks.#.k_proj": "encoder.layer.#.attention.attention.key",
        "blocks.#.v_proj": "encoder.layer.#.attention.attention.value",
        "blocks.#.out_proj": "encoder.layer.#.attention.output.dense",
        "blocks.#.attention_scale": "encoder.layer.#.layer_scale1.lambda1",
        "blocks.#.mlp_norm": "encoder.layer.#.norm2",
        "blocks.#.mlp_scale": "encoder.layer.#.layer_scale2.lambda1",
        "norm": "layernorm",
    },
    unadaptable=(".query", ".key", ".value", ".dense"),  # versions of transformers name these modules differently
)
DINOV2 = Dinov2Family(
    Dinov2Tower,
    ("dinov2",),
    _CONVERSION,
    mean=(0.485, 0.456, 0.406),
    std=(0.229, 0.224, 0.225),
    crops=True,
    spare=("mask_token", "use_mask_token"),
    other_prefixes=("dinov2.",),
)
