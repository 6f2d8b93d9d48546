"""A frozen tower's layers, with their biases, activations and residual sums inside the products where that pays."""

import torch.nn.functional as F
from torch import Tensor, nn

from vlm.kernels.activations import activate
from vlm.kernels.gemm import ALIGNMENT, EPILOGUES, fused_gemm, suits_fusing
from vlm.nn.linear import Linear
from vlm.nn.parameters import local


def fuse_frozen(tower: nn.Module) -> None:
    """No gradient may pass through it."""
    for layer in tower.modules():
        if type(layer) is Linear and layer.specs.keys() == {"weight", "bias"}:
            layer.takes_epilogues = suits_fusing(*layer.shape)


def added_to(stream: Tensor, layer: Linear, x: Tensor) -> Tensor:
    return _product("add", layer, x, stream) if layer.takes_epilogues else stream + layer(x)


def activated(name: str, layer: Linear, x: Tensor) -> Tensor:
    return _product(name, layer, x) if layer.takes_epilogues and name in EPILOGUES else activate(name, layer(x))


def _product(epilogue: str, layer: Linear, x: Tensor, *reads: Tensor) -> Tensor:
    """A bias is a term of rank 1."""
    assert layer.bias is not None
    rows, *others = (each.flatten(0, -2) for each in (x, *reads))
    bias = [rows.new_ones(rows.shape[0], ALIGNMENT), F.pad(local(layer.bias)[:, None], (0, ALIGNMENT - 1))]
    return fused_gemm(epilogue, rows, [local(layer.weight)], others, low_rank=bias)[0].view(*x.shape[:-1], -1)
