"""Tensor parallelism's collectives, each paired with the one that its gradient needs.

Between blocks the residual stream is whole on every rank or, under sequence parallelism, split by token. Inside a
mixer or an MLP every rank has all tokens and its own share of the heads or channels.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

Collective = Literal["nothing", "sum", "gather", "sum and split", "split"]


@dataclass(frozen=True)
class TensorParallel:
    """This rank's place in its tensor-parallel group. The default is a group of one, where all of this is free."""

    size: int = 1
    rank: int = 0
    group: dist.ProcessGroup | None = None
    group_name: str = ""
    sequence: bool = False

    @classmethod
    def over(cls, group: dist.ProcessGroup, sequence: bool = False) -> "TensorParallel":
        if group.size() == 1:
            return cls()
        return cls(group.size(), group.rank(), group, group.group_name, sequence)

    def share_of(self, count: int) -> int:
        """How many of `count` heads or channels each rank holds. The last ranks' may be padding."""
        return -(-count // self.size)

    def enter(self, x: Tensor) -> Tensor:
        """From the residual stream to the input of column-parallel layers."""
        return self._pair(x, "gather", "sum and split") if self.sequence else self.fan_out(x)

    def leave(self, x: Tensor) -> Tensor:
        """From a row-parallel layer's partial sums to the residual stream."""
        return self._pair(x, "sum and split", "gather") if self.sequence else self.sum(x)

    def sum(self, x: Tensor) -> Tensor:
        """Adds up the ranks' partial values."""
        return self._pair(x, "sum", "nothing")

    def fan_out(self, x: Tensor) -> Tensor:
        """Marks a value that all ranks have and each puts to its own use, so that its gradient is their sum."""
        return self._pair(x, "nothing", "sum")

    def to_stream(self, x: Tensor) -> Tensor:
        """From a value that is whole on every rank to the residual stream."""
        return self._pair(x, "split", "gather") if self.sequence else x

    def on_stream(self, weight: Tensor) -> Tensor:
        """Marks a replicated weight that is applied to the residual stream."""
        return self.fan_out(weight) if self.sequence else weight

    def _pair(self, x: Tensor, forward: Collective, backward: Collective) -> Tensor:
        return x if self.size == 1 else _Pair.apply(x, forward, backward, self.size, self.rank, self.group_name)


ALONE = TensorParallel()


class _Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Collective, backward: Collective, *place: Any) -> Tensor:
        ctx.backward_collective, ctx.place = backward, place
        return _run(x, forward, *place)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _run(grad, ctx.backward_collective, *ctx.place), None, None, None, None, None


def _run(x: Tensor, collective: Collective, size: int, rank: int, group_name: str) -> Tensor:
    """Functional collectives, since the compiler can trace them. Gathers and splits are along the tokens."""
    ops = torch.ops._c10d_functional
    if collective == "sum":
        return ops.wait_tensor(ops.all_reduce(x.contiguous(), "sum", group_name))
    if collective == "gather":
        return ops.wait_tensor(ops.all_gather_into_tensor(x.contiguous(), size, group_name))
    if collective == "sum and split":
        return ops.wait_tensor(ops.reduce_scatter_tensor(x.contiguous(), "sum", size, group_name))
    if collective == "split":
        return x.chunk(size)[rank].clone()
    return x.view_as(x)
