"""The epilogues in plain PyTorch. Each takes the products, and then what is read beside them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.kernels.activations import activate


class Epilogue(NamedTuple):
    apply: Callable[..., tuple[Tensor, ...]]
    products: int
    reads: int
    writes: int


def keep(product: Tensor) -> tuple[Tensor]:
    return (product,)


def add(product: Tensor, other: Tensor) -> tuple[Tensor]:
    return (product + other,)


def activation(name: str, product: Tensor) -> tuple[Tensor]:
    return (activate(name, product),)


def swiglu(gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    """The activation, and what its gradient needs."""
    return F.silu(gate) * up, gate, up


def swiglu_gradient(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    """The gradients of gate and up."""
    return torch.ops.aten.silu_backward(grad * up, gate), grad * F.silu(gate)


def exponentials(logits: Tensor, columns: int) -> tuple[Tensor, Tensor, Tensor]:
    shifts = logits[:, :columns].amax(1).float()
    out = (logits - shifts[:, None]).exp().to(logits.dtype)
    out[:, columns:] = 0
    return out, out.sum(1, dtype=torch.float32), shifts


EPILOGUES = {
    "keep": Epilogue(keep, products=1, reads=0, writes=1),
    "add": Epilogue(add, products=1, reads=1, writes=1),
    "gelu_tanh": Epilogue(partial(activation, "gelu_tanh"), products=1, reads=0, writes=1),
    "quick_gelu": Epilogue(partial(activation, "quick_gelu"), products=1, reads=0, writes=1),
    "swiglu": Epilogue(swiglu, products=2, reads=0, writes=3),
    "swiglu_gradient": Epilogue(swiglu_gradient, products=1, reads=2, writes=2),
}
