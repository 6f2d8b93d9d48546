"""Casts to float8 with one scale for each tensor, and products of the results."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from vlm.kernels.gemm import fused_gemm, has_kernel
from vlm.kernels.linear import matmul
from vlm.kernels.support import use_triton

VALUES = torch.float8_e4m3fn
GRADIENTS = torch.float8_e5m2  # they need range more than digits


class Scaled(NamedTuple):
    """A matrix that stands for values × scale."""

    values: Tensor
    scale: Tensor


def quantize(
    x: Tensor | Sequence[Tensor], dtype: torch.dtype, transposed: bool, largest: Tensor | None = None
) -> tuple[Scaled, Scaled]:
    """x, or several side by side, and if asked for the transpose: a product wants the summed dimension contiguous."""
    parts = [x] if isinstance(x, Tensor) else x
    gain, scale = scaling(parts, dtype, largest)
    x8, x8_t = torch.ops.vlm.float8_cast([part.contiguous() for part in parts], gain, dtype, transposed)
    return Scaled(x8, scale), Scaled(x8_t, scale)


def scaling(parts: Sequence[Tensor], dtype: torch.dtype, largest: Tensor | None) -> tuple[Tensor, Tensor]:
    """The gain that brings the parts into the type's range, and its inverse. A power of two adds no rounding."""
    if largest is None:
        # Row by row first, which the compiler fuses into whatever produces a part.
        largest = reduce(torch.maximum, [part.abs().amax(1).float().amax() for part in parts])
    exponent = (largest.clamp(min=1e-20) / torch.finfo(dtype).max).log2().ceil()
    return (-exponent).exp2(), exponent.exp2()


def product(a: Scaled, b: Scaled, dtype: torch.dtype, short_sums: bool) -> Tensor:
    """a (m, k) and b (n, k) -> (m, n). Sums over channels are short enough for the fast, narrower accumulator."""
    if not a.values.is_cuda:  # bf16 holds float8 and the scales exactly
        return matmul(a.values.to(dtype), b.values.to(dtype).T) * (a.scale * b.scale)
    return torch._scaled_mm(a.values, b.values.T, a.scale, b.scale, out_dtype=dtype, use_fast_accum=short_sums)


def add_product(total: Tensor, a: Scaled, b: Scaled) -> Tensor:
    """total + the product of a and b."""
    if not has_kernel(total.device):
        return total + product(a, b, total.dtype, short_sums=True)
    return with_epilogue("add", a, [b], [total])[0]


def with_epilogue(
    epilogue: str, a: Scaled, b: list[Scaled], reads: list[Tensor], low_rank: Sequence[Tensor] = ()
) -> list[Tensor]:
    """As `fused_gemm`, but that no scale applies to the `low_rank` terms."""
    scales = [a.scale * each.scale for each in b]
    low_rank = [*low_rank[:1], *(factor / scale for factor, scale in zip(low_rank[1:], scales, strict=False))]
    return fused_gemm(epilogue, a.values, [each.values for each in b], reads, torch.stack(scales), low_rank)


# A block casts a dozen times, and `custom_op`'s checks would leave the GPU waiting for the host.
torch.library.define(
    "vlm::float8_cast", "(Tensor[] parts, Tensor gain, ScalarType dtype, bool transposed) -> (Tensor, Tensor)"
)


def _cast(parts: list[Tensor], gain: Tensor, dtype: torch.dtype, transposed: bool) -> tuple[Tensor, Tensor]:
    """The parts times one gain, or one for each row, and the same transposed (or nothing)."""
    whole, whole_t = _blanks(parts, gain, dtype, transposed)
    for x, end in zip(parts, accumulate(part.shape[1] for part in parts), strict=True):
        x8, x8_t = whole[:, end - x.shape[1] : end], whole_t[end - x.shape[1] : end]
        if use_triton("float8", x.device, x.dtype):
            from vlm.kernels.float8.fused import cast

            cast(x, gain, x8, x8_t)
        else:
            x8.copy_((x.float() * gain.view(-1, 1)).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max))
            x8_t.copy_(x8.T[: len(x8_t)])
    return whole, whole_t


torch.library.impl("vlm::float8_cast", "default", _cast)


@torch.library.register_fake("vlm::float8_cast")
def _blanks(parts: list[Tensor], gain: Tensor, dtype: torch.dtype, transposed: bool) -> tuple[Tensor, Tensor]:
    x, rows, columns = parts[0], parts[0].shape[0], sum(part.shape[1] for part in parts)
    return x.new_empty(rows, columns, dtype=dtype), x.new_empty(columns if transposed else 0, rows, dtype=dtype)
