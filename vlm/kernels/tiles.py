# mypy: allow-untyped-defs
"""The product of two tiles, for all Triton kernels."""

import triton
import triton.language as tl

SMALLEST_SIDE = 16  # of `tl.dot`


def side_for(size: int) -> int:
    """The shortest side of a factor that holds so many."""
    return max(SMALLEST_SIDE, triton.next_power_of_2(size))


@triton.jit
def product(a, b, total=None):
    return tl.dot(a, b, total, input_precision="ieee")  # fp32 means fp32; bf16 is not affected
