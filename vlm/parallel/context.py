"""Context parallelism: each rank has one stretch of a micro-batch's tokens, and all of the weights.

Only mixers look across tokens. For them the ranks trade their stretch of all heads for all tokens of some heads, as in
DeepSpeed-Ulysses. So every kernel runs as it does alone, whatever the mask or the recurrence, and on equal shares.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.parallel.group import Group


@dataclass(frozen=True)
class ContextParallel(Group):
    def stretch(self, x: Tensor) -> Tensor:
        """(T, ...) -> (T / size, ...), this rank's tokens."""
        return x if self.size == 1 else x.unflatten(0, (self.size, -1))[self.rank]

    def all_tokens(self, x: Tensor) -> Tensor:
        """(T / size, ...) -> (T, ...), which each rank puts to its own use."""
        return self._pair(x, "gather", "sum and split")

    def to_heads(self, x: Tensor) -> Tensor:
        """(T / size, heads, ...) -> (T, this rank's heads, ...). The last ranks' may be blank."""
        if self.size == 1:
            return x
        return self.swap(self._padded(x, 1).unflatten(1, (self.size, -1)).transpose(0, 1)).flatten(0, 1)

    def to_tokens(self, x: Tensor, heads: int) -> Tensor:
        """The way back."""
        if self.size == 1:
            return x
        return self.swap(x.unflatten(0, (self.size, -1))).transpose(0, 1).flatten(1, 2)[:, :heads]

    def of_heads(self, weight: Tensor) -> Tensor:
        """(heads, ...) -> the part for those that `to_heads` gives this rank."""
        return self.stretch(self._padded(weight, 0))

    def before(self, x: Tensor, count: int) -> Tensor:
        """The `count` rows that precede this rank's, with zeros before the first of all."""
        tails = self.all_tokens(x[-count:])
        start = self.rank * (tails.shape[0] // self.size)
        return torch.cat([x.new_zeros(count, *x.shape[1:]), tails])[start : start + count]

    def key_copies(self, key_heads: int, group: int) -> int:
        """How often to repeat key heads, each read by a `group` of query heads, so that the ranks get equal shares."""
        even = (each for each in range(1, group) if not group % each and not key_heads * each % self.size)
        return next(even, group)

    def _padded(self, x: Tensor, dim: int) -> Tensor:
        lacking = -x.shape[dim] % self.size
        return F.pad(x, (0, 0) * (x.dim() - 1 - dim) + (0, lacking)) if lacking else x


WHOLE = ContextParallel()
