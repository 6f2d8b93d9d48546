# mypy: allow-untyped-defs
"""The grouped products in Triton. The grid suits any runs, and each program finds its own rows."""

import triton
import triton.language as tl
from torch import Tensor

from vlm.kernels.tiles import product as dot
from vlm.kernels.tiles import side_for


def product(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    (groups, outputs, inputs), y = weight.shape, x.new_empty(len(x), weight.shape[1])
    rows, columns, depth = _side(triton.cdiv(len(x), groups), x), _side(outputs, x), min(_side(inputs, x), _depth(x))
    most_tiles = len(x) // rows + min(groups, len(x))  # each run may end in a part of one
    _product[(most_tiles * triton.cdiv(outputs, columns),)](
        x, weight, ends, y, *weight.stride(),
        GROUPS=groups, GROUPS_SIDE=triton.next_power_of_2(groups), OUTPUTS=outputs, INPUTS=inputs,
        ROWS=rows, COLUMNS=columns, DEPTH=depth, num_warps=_warps(rows, columns), num_stages=3,
    )  # fmt: skip
    return y


def weight_gradient(grad: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    outputs, inputs = grad.shape[1], x.shape[1]
    gradient, rows, columns = x.new_empty(len(ends), outputs, inputs), _side(outputs, x), _side(inputs, x)
    _weight_gradient[triton.cdiv(inputs, columns), triton.cdiv(outputs, rows), len(ends)](
        grad, x, ends, gradient, OUTPUTS=outputs, INPUTS=inputs,
        ROWS=rows, COLUMNS=columns, DEPTH=_depth(x), num_warps=_warps(rows, columns), num_stages=3,
    )  # fmt: skip
    return gradient


def _side(size: int, like: Tensor) -> int:
    return min(side_for(size), 256 // like.element_size())


def _depth(like: Tensor) -> int:
    return 128 // like.element_size()


def _warps(rows: int, columns: int) -> int:
    return 8 if rows * columns >= 128 * 128 else 4


@triton.jit
def _product(
    X, W, Ends, Y, group_stride, output_stride, input_stride,
    GROUPS: tl.constexpr, GROUPS_SIDE: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    tile, columns = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    groups = tl.arange(0, GROUPS_SIDE)
    ends = tl.load(Ends + groups, mask=groups < GROUPS, other=0)
    starts = tl.load(Ends + groups - 1, mask=(groups > 0) & (groups < GROUPS), other=0)
    counts = (ends - starts + ROWS - 1) // ROWS
    is_before = tl.cumsum(counts, 0) <= tile
    group = tl.sum(is_before.to(tl.int32), 0)
    if group < GROUPS:
        start = tl.sum(tl.where(groups == group, starts, 0), 0)
        rows = start + (tile - tl.sum(tl.where(is_before, counts, 0), 0)) * ROWS + tl.arange(0, ROWS)
        is_row, is_column = (rows < tl.load(Ends + group))[:, None], (columns < OUTPUTS)[None, :]
        x_at = X + rows.to(tl.int64)[:, None] * INPUTS
        w_at = W + group.to(tl.int64) * group_stride + columns[None, :] * output_stride
        y = tl.zeros([ROWS, COLUMNS], tl.float32)
        for first in range(0, INPUTS, DEPTH):
            inner = first + tl.arange(0, DEPTH)
            x = tl.load(x_at + inner[None, :], mask=is_row & (inner < INPUTS)[None, :], other=0.0)
            w = tl.load(w_at + inner[:, None] * input_stride, mask=(inner < INPUTS)[:, None] & is_column, other=0.0)
            y = dot(x, w, y)
        y_at = Y + rows.to(tl.int64)[:, None] * OUTPUTS + columns[None, :]
        tl.store(y_at, y.to(Y.dtype.element_ty), mask=is_row & is_column)


@triton.jit
def _weight_gradient(
    Grad, X, Ends, Out, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    inputs, outputs = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    group, is_input, is_output = tl.program_id(2), (inputs < INPUTS)[None, :], outputs < OUTPUTS
    start, end = tl.load(Ends + group - 1, mask=group > 0, other=0), tl.load(Ends + group)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(start, end, DEPTH):
        rows = (first + tl.arange(0, DEPTH)).to(tl.int64)[:, None]
        grad = tl.load(Grad + rows * OUTPUTS + outputs[None, :], mask=(rows < end) & is_output[None, :], other=0.0)
        x = tl.load(X + rows * INPUTS + inputs[None, :], mask=(rows < end) & is_input, other=0.0)
        total = dot(tl.trans(grad), x, total)
    out_at = Out + (group.to(tl.int64) * OUTPUTS + outputs[:, None]) * INPUTS + inputs[None, :]
    tl.store(out_at, total.to(Out.dtype.element_ty), mask=is_output[:, None] & is_input)
