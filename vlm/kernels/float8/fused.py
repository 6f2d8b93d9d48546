# mypy: allow-untyped-defs
"""The cast to float8 in both layouts, from one read."""

import triton
import triton.language as tl
from torch import Tensor

ROWS, COLUMNS = 64, 128


def cast(x: Tensor, gain: Tensor, x8: Tensor, x8_t: Tensor) -> None:
    """Writes x * gain to `x8`, and transposed to `x8_t` unless that is empty. The conversion saturates."""
    rows, columns = x.shape
    grid = (triton.cdiv(rows, ROWS) * triton.cdiv(columns, COLUMNS),)
    _cast[grid](x, gain, x8, x8_t, rows, columns, x8.stride(0), ROWS, COLUMNS, gain.dim() > 0, len(x8_t) > 0)


@triton.jit
def _cast(
    X, Gain, X8, X8T, rows, columns, stride,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BY_ROW: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    tile, across = tl.program_id(0), tl.cdiv(columns, COLUMNS)
    row = (tile // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (tile % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < columns)
    x = tl.load(X + row * columns + column, mask=inside).to(tl.float32)
    gain = tl.load(Gain + row, mask=row < rows) if BY_ROW else tl.load(Gain)
    x8 = (x * gain).to(X8.dtype.element_ty)
    tl.store(X8 + row * stride + column, x8, mask=inside)
    if TRANSPOSED:
        tl.store(X8T + column * rows + row, x8, mask=inside)
