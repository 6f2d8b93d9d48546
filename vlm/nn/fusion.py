"""Residuals that run a branch's activation, its adapters and its sum inside the matrix products.

Each says exactly which layers it computes. Any other kind of layer, norm or residual, a subclass too, is left alone.
"""

from torch import Tensor, nn

from vlm.kernels.float8 import float8_swiglu_onto
from vlm.kernels.fused_layers import project_onto, swiglu_onto
from vlm.kernels.gemm import ALIGNMENT, suits_fusing
from vlm.kernels.lora import adapted_project, adapted_swiglu_onto
from vlm.kernels.norm import fork
from vlm.nn.attention import Attention
from vlm.nn.block import Block, Residual
from vlm.nn.linear import Linear
from vlm.nn.mlp import SwiGLU
from vlm.nn.norm import Norm

NARROWER = 4  # a fused adapter's outputs may be, than other products' sides, for the sake of grouped keys


class Fused(Residual):
    def fork(self, stream: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        return fork(stream, norm.weight, norm.eps) if norm.is_plain_rms else super().fork(stream, norm)


class FusedProjection(Fused):
    """Around a branch that ends in one product."""

    @staticmethod
    def takes(layer: nn.Module) -> bool:
        return _is_wide_product(layer, float8=False)

    def join(self, stream: Tensor, layer: Linear, x: Tensor) -> Tensor:
        return project_onto(stream, x, layer.weight)


class FusedSwiGLU(Fused):
    @staticmethod
    def takes(layer: nn.Module) -> bool:
        return _is_wide_swiglu(layer, float8=False)

    def join(self, stream: Tensor, layer: SwiGLU, x: Tensor) -> Tensor:
        return swiglu_onto(stream, x, layer.gate_proj.weight, layer.up_proj.weight, layer.down_proj.weight)


class Float8SwiGLU(Residual):
    """The norm is left to the compiler, which finds the largest magnitudes in the norm's own passes."""

    @staticmethod
    def takes(layer: nn.Module) -> bool:
        return _is_wide_swiglu(layer, float8=True)

    def join(self, stream: Tensor, layer: SwiGLU, x: Tensor) -> Tensor:
        return float8_swiglu_onto(stream, x, layer.gate_proj.weight, layer.up_proj.weight, layer.down_proj.weight)


class AdaptedProjection(Fused):
    @staticmethod
    def takes(layer: nn.Module) -> bool:
        return isinstance(layer, Linear) and layer.fuses_adapter and layer.bias is None

    def join(self, stream: Tensor, layer: Linear, x: Tensor) -> Tensor:
        return adapted_project(layer.form, x, [layer.adapted], onto=stream)[0]


class AdaptedSwiGLU(Fused):
    @staticmethod
    def takes(layer: nn.Module) -> bool:
        if type(layer) is not SwiGLU or not all(map(AdaptedProjection.takes, layer.children())):
            return False
        return layer.gate_proj.form == layer.up_proj.form == layer.down_proj.form

    def join(self, stream: Tensor, layer: SwiGLU, x: Tensor) -> Tensor:
        layers = [each.adapted for each in (layer.gate_proj, layer.up_proj, layer.down_proj)]
        return adapted_swiglu_onto(layer.down_proj.form, stream, x, layers)


def fuse(block: Block) -> None:
    """For a block whose adapters and float8 layers are settled, under an engine that calls `backward`."""
    if block.around_mixer != Residual():
        return
    for layer in block.modules():
        if isinstance(layer, Linear):
            layer.fuses_adapter = _is_wide_adapted(layer)
    block.around_mixer = _fused(block.mixer.o_proj)
    if block.mlp is not None:
        block.around_mlp = _fused(block.mlp)


def is_all_fused(block: Block) -> bool:
    """Whether it is left with no pass over its tokens that a compiler could spare."""
    mixer, layers = block.mixer, list(block.modules())
    return (
        type(mixer) is Attention
        and not (mixer.gated or block.recompute)
        and all(isinstance(each, Fused) for each in (block.around_mixer, block.around_mlp))
        and all(each.is_plain_rms for each in layers if isinstance(each, Norm))
        and not any(
            each.float8 or (each.is_adapted and not each.fuses_adapter) for each in layers if isinstance(each, Linear)
        )
    )


def _fused(layer: nn.Module) -> Residual:
    kinds = FusedProjection, FusedSwiGLU, Float8SwiGLU, AdaptedProjection, AdaptedSwiGLU
    return next((kind() for kind in kinds if kind.takes(layer)), Residual())


def _is_wide_product(layer: nn.Module, float8: bool) -> bool:
    return isinstance(layer, Linear) and layer.is_plain and layer.float8 == float8 and suits_fusing(*layer.weight.shape)


def _is_wide_swiglu(layer: nn.Module, float8: bool) -> bool:
    return type(layer) is SwiGLU and all(_is_wide_product(each, float8) for each in layer.children())


def _is_wide_adapted(layer: Linear) -> bool:
    if not layer.is_adapted or layer.frozen.requires_grad:
        return False
    outputs, inputs = layer.shape
    return suits_fusing(inputs, outputs * NARROWER) and outputs % ALIGNMENT == 0
