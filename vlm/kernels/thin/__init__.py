"""Linear layers on the few rows of a decoding step, where the time goes to reading weights and to launching kernels.

One kernel does all that belongs to one input: several layers, their biases and adapters, SwiGLU and the residual sum.
"""

from typing import NamedTuple

from torch import Tensor

MOST_ROWS, MOST_RANK = 256, 64
MOST_PLAIN_ROWS = 64  # beyond, cuBLAS is faster unless this saves it many launches


class Map(NamedTuple):
    """x -> x weightᵀ + bias + scale · x aᵀ bᵀ. The tensors are contiguous, and have x's type."""

    weight: Tensor
    bias: Tensor | None = None
    a: Tensor | None = None
    b: Tensor | None = None
    scale: float = 0.0

    @property
    def form(self) -> tuple[bool, int, float]:
        """Maps that run together must have the same."""
        return self.bias is None, 0 if self.a is None else len(self.a), self.scale
