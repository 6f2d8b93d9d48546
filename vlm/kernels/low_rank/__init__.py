"""An adapter's thin products. Their time goes to reading a wide matrix, so each reading serves all that it can.

With a `gain`, that includes the matrix's cast to float8, as `float8_cast` makes it. Without, the cast is empty.
"""

import torch
from torch import Tensor

from vlm.kernels.float8.casts import GRADIENTS, VALUES
from vlm.kernels.support import use_triton

Gradients = tuple[Tensor, Tensor, Tensor]

MOST_RANK = 32  # beyond it, the gradients' partial sums are more traffic than a second reading


def narrowed(x: Tensor, a: Tensor, gain: Tensor | None) -> tuple[Tensor, Tensor]:
    """x (T, in) times a (rank, in), which may be those of three layers; and x's cast."""
    if gain is not None and len(a) <= 3 * MOST_RANK and use_triton("adapters", x.device, x.dtype):
        return torch.ops.vlm.narrowed(x, a, gain)
    return x @ a.T, _cast(x, gain, VALUES)


def widening_gradients(grad: Tensor, low: Tensor, b: Tensor, scale: float, gain: Tensor | None) -> Gradients:
    """From the grad (T, out) of low (T, rank) times b (out, rank): low's, b's times `scale` in fp32, and its cast."""
    if b.shape[1] <= MOST_RANK and use_triton("adapters", grad.device, grad.dtype):
        return torch.ops.vlm.widening_gradients(grad, low, b, scale, gain)
    return grad @ b, (grad.T @ low).float() * scale, _cast(grad, gain, GRADIENTS)


def _cast(x: Tensor, gain: Tensor | None, dtype: torch.dtype) -> Tensor:
    return x.new_empty(0) if gain is None else torch.ops.vlm.float8_cast([x.contiguous()], gain, dtype, False)[0]


torch.library.define("vlm::narrowed", "(Tensor x, Tensor a, Tensor gain) -> (Tensor, Tensor)")
torch.library.define(
    "vlm::widening_gradients",
    "(Tensor grad, Tensor low, Tensor b, float scale, Tensor? gain) -> (Tensor, Tensor, Tensor)",
)


@torch.library.register_fake("vlm::narrowed")
def _blanks(x: Tensor, a: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], a.shape[0]), x.new_empty(x.shape, dtype=VALUES)


@torch.library.register_fake("vlm::widening_gradients")
def _blank_gradients(grad: Tensor, low: Tensor, b: Tensor, scale: float, gain: Tensor | None) -> Gradients:
    cast = grad.new_empty(0) if gain is None else grad.new_empty(grad.shape, dtype=GRADIENTS)
    return low.new_empty(low.shape), b.new_empty(b.shape, dtype=torch.float32), cast


def _narrowed(x: Tensor, a: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    from vlm.kernels.low_rank import fused

    results = _blanks(x, a, gain)
    fused.narrow(x.contiguous(), a.contiguous(), gain, *results)
    return results


def _widening_gradients(grad: Tensor, low: Tensor, b: Tensor, scale: float, gain: Tensor | None) -> Gradients:
    from vlm.kernels.low_rank import fused

    results = _blank_gradients(grad, low, b, scale, gain)
    fused.gradients(grad.contiguous(), low, b.contiguous(), scale, gain, *results)
    return results


torch.library.impl("vlm::narrowed", "default", _narrowed)
torch.library.impl("vlm::widening_gradients", "default", _widening_gradients)
