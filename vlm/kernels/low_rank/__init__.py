"""The two gradients of an adapter's second product, low bᵀ, from one reading of that product's wide gradient."""

import torch
from torch import Tensor

from vlm.kernels.support import use_triton

MOST_RANK = 32  # beyond it, the partial sums are more traffic than a second reading
COLUMNS = 256  # of the wide gradient, for each program
PROGRAMS = 264  # two for each multiprocessor of an H100


def low_rank_gradients(grad: Tensor, low: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Of low (T, rank) and b (out, rank), from their product's grad (T, out)."""
    if b.shape[1] > MOST_RANK or not use_triton("adapters", grad.device, grad.dtype):
        return grad @ b, grad.T @ low
    for_low, for_b = torch.ops.vlm.low_rank_gradients(grad, low, b)
    return for_low.sum(0).to(low.dtype), for_b.sum(0).to(b.dtype)


torch.library.define("vlm::low_rank_gradients", "(Tensor grad, Tensor low, Tensor b) -> (Tensor, Tensor)")


@torch.library.register_fake("vlm::low_rank_gradients")
def _blanks(grad: Tensor, low: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """They come in parts: low's from each strip of columns, and b's from each share of the rows."""
    strips = -(-b.shape[0] // COLUMNS)
    shapes = (strips, *low.shape), (max(PROGRAMS // strips, 1), *b.shape)
    return low.new_empty(shapes[0], dtype=torch.float32), b.new_empty(shapes[1], dtype=torch.float32)


def _in_parts(grad: Tensor, low: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    from vlm.kernels.low_rank.fused import gradients

    parts = _blanks(grad, low, b)
    gradients(grad.contiguous(), low, b.contiguous(), *parts, COLUMNS)
    return parts


torch.library.impl("vlm::low_rank_gradients", "default", _in_parts)
