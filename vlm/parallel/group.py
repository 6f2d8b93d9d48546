"""A rank's place in a group, and the group's collectives, each paired with the one that its gradient needs."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
import torch.distributed as dist
from torch import Tensor

Collective = Literal["nothing", "sum", "gather", "sum and split", "split", "swap"]


@dataclass(frozen=True)
class Group:
    """The default is a group of one, where all of this is free."""

    size: int = 1
    rank: int = 0
    group: dist.ProcessGroup | None = None
    group_name: str = ""

    @classmethod
    def over(cls, group: dist.ProcessGroup, **settings: Any) -> Self:
        return cls() if group.size() == 1 else cls(group.size(), group.rank(), group, group.group_name, **settings)

    def share_of(self, count: int) -> int:
        """How many of `count` heads or channels each rank holds. The last ranks' may be padding."""
        return -(-count // self.size)

    def sum(self, x: Tensor) -> Tensor:
        """Adds up the ranks' partial values."""
        return self._pair(x, "sum", "nothing")

    def swap(self, x: Tensor) -> Tensor:
        """(size, ...) -> the same. Entry r goes to rank r, and what comes from there takes its place."""
        return self._pair(x, "swap", "swap")

    def exchange(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Sends each rank its run of rows, and returns the runs that they send. Any may be empty."""
        return _Exchange.apply(x, sent, received, self.group_name)

    def _pair(self, x: Tensor, forward: Collective, backward: Collective) -> Tensor:
        return x if self.size == 1 else _Pair.apply(x, forward, backward, self.size, self.rank, self.group_name)


class _Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Collective, backward: Collective, *place: Any) -> Tensor:
        ctx.backward_collective, ctx.place = backward, place
        return _run(x, forward, *place)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _run(grad, ctx.backward_collective, *ctx.place), None, None, None, None, None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], received: list[int], group_name: str) -> Tensor:
        ctx.way_back = received, sent, group_name
        return _all_to_all(x, sent, received, group_name)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _all_to_all(grad, *ctx.way_back), None, None, None


def _run(x: Tensor, collective: Collective, size: int, rank: int, group_name: str) -> Tensor:
    """Functional collectives, since the compiler can trace them. All are along the first dimension."""
    ops = torch.ops._c10d_functional
    if collective == "sum":
        return ops.wait_tensor(ops.all_reduce(x.contiguous(), "sum", group_name))
    if collective == "gather":
        return ops.wait_tensor(ops.all_gather_into_tensor(x.contiguous(), size, group_name))
    if collective == "sum and split":
        return ops.wait_tensor(ops.reduce_scatter_tensor(x.contiguous(), "sum", size, group_name))
    if collective == "swap":
        return _all_to_all(x, [1] * size, [1] * size, group_name)
    if collective == "split":
        return x.chunk(size)[rank].clone()
    return x.view_as(x)


def _all_to_all(x: Tensor, sent: list[int], received: list[int], group_name: str) -> Tensor:
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(ops.all_to_all_single(x.contiguous(), received, sent, group_name))
