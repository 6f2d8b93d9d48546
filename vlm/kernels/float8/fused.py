# mypy: allow-untyped-defs
"""The cast to float8 in both layouts, from one read."""

import triton
import triton.language as tl
from torch import Tensor

ROWS, COLUMNS = 64, 128


def cast(x: Tensor, scale: Tensor, x8: Tensor, x8_t: Tensor) -> None:
    """Writes x / scale to `x8`, and transposed to `x8_t` unless that is empty. The conversion saturates."""
    rows, columns = x.shape
    grid = (triton.cdiv(rows, ROWS) * triton.cdiv(columns, COLUMNS),)
    _cast[grid](x, scale, x8, x8_t, rows, columns, ROWS, COLUMNS, TRANSPOSED=len(x8_t) > 0)


@triton.jit
def _cast(X, Scale, X8, X8T, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TRANSPOSED: tl.constexpr):
    tile, across = tl.program_id(0), tl.cdiv(columns, COLUMNS)
    row = (tile // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (tile % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < columns)
    x = tl.load(X + row * columns + column, mask=inside).to(tl.float32)
    x8 = (x * (1 / tl.load(Scale))).to(X8.dtype.element_ty)
    tl.store(X8 + row * columns + column, x8, mask=inside)
    if TRANSPOSED:
        tl.store(X8T + column * rows + row, x8, mask=inside)
