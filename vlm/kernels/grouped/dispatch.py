"""Takes tokens to their experts' rows and back.

Each way is the other's gradient, and both only gather. Autograd's own would add into shared rows, on a GPU in any
order, and in bf16 with a rounding after each term.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Dispatch(NamedTuple):
    """A row for each choice of each token, sorted by expert."""

    order: Tensor  # (T × k,) each row's index among the choices
    rows: Tensor  # (T, k) each choice's row
    ends: Tensor  # (experts,) int32, of each expert's rows

    @classmethod
    def of(cls, chosen: Tensor, experts: int) -> "Dispatch":
        in_order, order = chosen.flatten().sort(stable=True)
        rows = torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=order.device))
        ends = torch.searchsorted(in_order, torch.arange(experts, device=order.device), right=True, out_int32=True)
        return cls(order, rows.view_as(chosen), ends)

    def spread(self, x: Tensor) -> Tensor:
        """(T, width) -> (T × k, width)."""
        return _Move.apply(x, self.order, self.rows, True)

    def collect(self, y: Tensor) -> Tensor:
        """(T × k, width) -> (T, width), the sum of each token's rows."""
        return _Move.apply(y, self.order, self.rows, False)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, rows: Tensor, spreads: bool) -> Tensor:
        ctx.save_for_backward(order, rows)
        ctx.spreads = spreads
        return _move(x, order, rows, spreads)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        order, rows = ctx.saved_tensors
        return _move(grad, order, rows, not ctx.spreads), None, None, None


def _move(x: Tensor, order: Tensor, rows: Tensor, spreads: bool) -> Tensor:
    if spreads:
        return x.index_select(0, order // rows.shape[1])
    if torch.compiler.is_compiling():  # term by term it becomes one pointwise kernel, and not a short reduction
        terms = [x.index_select(0, each) for each in rows.unbind(1)]
        return sum(terms[1:], terms[0])
    x = x.index_select(0, rows.flatten())
    return x if rows.shape[1] == 1 else x.view(-1, rows.shape[1], x.shape[1]).sum(1)
