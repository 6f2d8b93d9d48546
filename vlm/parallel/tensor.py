"""Tensor parallelism's ways into a layer and out of it.

Between blocks the residual stream is whole on every rank or, under sequence parallelism, split by token. Inside a
mixer or an MLP every rank has all tokens and its own share of the heads or channels.
"""

from dataclasses import dataclass

from torch import Tensor

from vlm.parallel.group import Group


@dataclass(frozen=True)
class TensorParallel(Group):
    sequence: bool = False

    def enter(self, x: Tensor) -> Tensor:
        """From the residual stream to the input of column-parallel layers."""
        return self._pair(x, "gather", "sum and split") if self.sequence else self.fan_out(x)

    def leave(self, x: Tensor) -> Tensor:
        """From a row-parallel layer's partial sums to the residual stream."""
        return self._pair(x, "sum and split", "gather") if self.sequence else self.sum(x)

    def fan_out(self, x: Tensor) -> Tensor:
        """Marks a value that all ranks have and each puts to its own use, so that its gradient is their sum."""
        return self._pair(x, "nothing", "sum")

    def to_stream(self, x: Tensor) -> Tensor:
        """From a value that is whole on every rank to the residual stream."""
        return self._pair(x, "split", "gather") if self.sequence else x

    def on_stream(self, weight: Tensor) -> Tensor:
        """Marks a replicated weight that is applied to the residual stream."""
        return self.fan_out(weight) if self.sequence else weight


ALONE = TensorParallel()
