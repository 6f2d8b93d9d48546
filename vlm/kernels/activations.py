"""Activations by the names that configs use."""

import torch.nn.functional as F
from torch import Tensor


def activate(name: str, x: Tensor) -> Tensor:
    if name == "relu2":
        return x.relu().square()
    if name == "quick_gelu":
        return x * (1.702 * x).sigmoid()
    return F.gelu(x, approximate={"gelu": "none", "gelu_tanh": "tanh"}[name])
