"""What the mixers remember of the sequences that are being continued, and the two passes that use it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vlm.batch import Boundaries
from vlm.kernels.paged_attention import PageTable, Turn, paged_attention

Attend = Callable[[Tensor, Tensor, Tensor, Boundaries], Tensor]


class Cache:
    """A page has one token's keys and values, so sequences can share any prefix. A seat has one sequence's states.

    A mixer's tensors are made when it first writes, in the shape of what it writes.
    """

    def __init__(self, pages: int, seats: int, device: torch.device) -> None:
        self.pages = pages
        self.table = torch.zeros(seats, 0, dtype=torch.int32, device=device)  # each seat's pages, in order
        self.keys: dict[nn.Module, Tensor] = {}
        self.values: dict[nn.Module, Tensor] = {}
        self.states: dict[nn.Module, Tensor] = {}

    @property
    def bytes_per_page(self) -> int:
        return sum(pool[0].nbytes for pool in (*self.keys.values(), *self.values.values()))

    def reserve(self, pages: int, longest: int) -> bool:
        """Makes room for so many pages, and for a sequence of that length. Returns whether any tensor moved."""
        moves = pages > self.pages or longest > self.table.shape[1]
        if pages > self.pages:
            for pools in (self.keys, self.values):
                for mixer, pool in pools.items():
                    pools[mixer] = torch.cat([pool, pool.new_zeros(pages - self.pages, *pool.shape[1:])])
            self.pages = pages
        if longest > self.table.shape[1]:
            self.table = nn.functional.pad(self.table, (0, max(2 * longest, 2048) - self.table.shape[1]))
        return moves


@dataclass(frozen=True, eq=False)
class _Pass:
    """T new tokens of B sequences."""

    cache: Cache
    pages: Tensor  # (T,) where each token is written
    seats: Tensor  # (B,)

    def remember(self, mixer: nn.Module, states: Tensor) -> None:
        """(B, ...), after each sequence's last token."""
        _pool(self.cache.states, mixer, len(self.cache.table), states).index_copy_(0, self.seats, states)

    def _store(self, mixer: nn.Module, q: Tensor, k: Tensor, v: Tensor, turn: Turn | None) -> tuple[Tensor, ...]:
        """The queries, and the pools of keys and values."""
        cache = self.cache
        keys, values = _pool(cache.keys, mixer, cache.pages, k), _pool(cache.values, mixer, cache.pages, v)
        if turn is None:
            return q, keys.index_copy_(0, self.pages, k), values.index_copy_(0, self.pages, v)
        from vlm.kernels.paged_attention.store import turn_and_store

        return turn_and_store(q, k, v, turn, keys, values, self.pages), keys, values


@dataclass(frozen=True, eq=False)
class Prefill(_Pass):
    """The prompts' tokens that were not in the cache. Attention sees them in a stream of the whole prompts, S long."""

    last: Tensor  # (B,) each prompt's last among the new tokens
    rows: Tensor  # (T,) the new tokens in the stream
    stream: Tensor  # (S,) its pages
    queries: Tensor  # (S,) its tokens among the new ones. Any will do for one that was there already
    boundaries: Boundaries  # the stream's

    def attend(
        self, mixer: nn.Module, q: Tensor, k: Tensor, v: Tensor, attend: Attend, turn: Turn | None = None
    ) -> Tensor:
        """`attend` is training's kernel."""
        q, keys, values = self._store(mixer, q, k, v, turn)
        q, k, v = (
            q.index_select(0, self.queries),
            keys.index_select(0, self.stream),
            values.index_select(0, self.stream),
        )
        return attend(q, k, v, self.boundaries).index_select(0, self.rows)


@dataclass(frozen=True, eq=False)
class Step(_Pass):
    """One more token for each sequence."""

    lengths: Tensor  # (B,) with that token

    def recall(self, mixer: nn.Module) -> Tensor:
        return self.cache.states[mixer].index_select(0, self.seats)

    def attend(
        self,
        mixer: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        cap: float = 0.0,
        turn: Turn | None = None,
    ) -> Tensor:
        q, keys, values = self._store(mixer, q, k, v, turn)
        return paged_attention(q, keys, values, PageTable(self.cache.table, self.seats, self.lengths), scale, cap)


def _pool(tensors: dict[nn.Module, Tensor], mixer: nn.Module, size: int, like: Tensor) -> Tensor:
    if mixer not in tensors:
        tensors[mixer] = like.new_zeros(size, *like.shape[1:])
    return tensors[mixer]
