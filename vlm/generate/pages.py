"""Which pages of the cache are in use, and which tokens they hold."""

from collections import deque
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from vlm.batch import Example, short_hash
from vlm.data.images import file_stamp

FIRST_PAGES = 2048
KEPT_PREFIXES = 64


class Prefix(NamedTuple):
    marks: np.ndarray  # as `marks_of`
    pages: list[int]  # of at least as many tokens
    images: Collection[int]  # their marks


def marks_of(prompt: Example) -> np.ndarray:
    """Its ids, with a negative number for each image in that image's slots. Equal starts give equal keys and values."""
    marks = prompt.ids.astype(np.int64)
    for slot in prompt.images:
        files = (slot.source, *getattr(slot.source, "frames", ()))
        identity = slot.source.key, slot.source.bit_depth, slot.grid, [file_stamp(each.content) for each in files]
        marks[slot.positions] = short_hash(ascii(identity).encode()) | -(1 << 63)
    return marks


class Pages:
    """Counts each page's users. Page 0 is never given out: idle rows of a step write there.

    The pages of sequences that have ended are kept for others that start alike, until they are needed.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._users = np.ones(1, np.int32)
        self._free: list[int] = []
        self._kept: deque[Prefix] = deque()

    def __len__(self) -> int:
        return len(self._users)

    def longest_match(self, marks: np.ndarray, running: Iterable[Prefix]) -> list[int]:
        """The pages of the longest start of `marks` that has some."""
        best, wanted = list[int](), [*marks.tolist(), None]
        for own, pages, _ in (*running, *self._kept):
            if len(own) > (found := len(best)) and own.item(found) == wanted[found]:
                length = min(len(own), len(marks))
                differs = own[:length] != marks[:length]
                best = max(best, pages[: differs.argmax() if differs.any() else length], key=len)
        return best

    def holds(self, mark: int) -> bool:
        return any(mark in prefix.images for prefix in self._kept)

    def make_room(self, count: int, beyond_limit: bool = False) -> bool:
        """Whether so many pages are free, after forgetting old prefixes and then growing."""
        while len(self._free) < count and self._kept:
            self.release(self._kept.popleft().pages)
        if len(self._free) >= count:
            return True
        needed = len(self) + count - len(self._free)
        if needed > self.limit and not beyond_limit:
            return False
        size = max(FIRST_PAGES, 2 * len(self), needed)
        self._grow(min(size, self.limit) if needed <= self.limit else needed + needed // 8)
        return True

    def expect(self, count: int) -> None:
        """Grows in one go, as far as the limit lets it, to hold so many in all."""
        if len(self) < min(count, self.limit):
            self._grow(min(max(count, 2 * len(self)), self.limit))

    def take(self, count: int) -> list[int]:
        """After `make_room`."""
        pages = self._free[: -count - 1 : -1]
        del self._free[len(self._free) - count :]
        self.share(pages)
        return pages

    def share(self, pages: list[int]) -> None:
        self._users[np.array(pages, np.int64)] += 1

    def release(self, pages: list[int]) -> None:
        indexes = np.array(pages[::-1], np.int64)
        self._users[indexes] -= 1
        self._free += indexes[self._users[indexes] == 0].tolist()

    def keep(self, prefix: Prefix) -> None:
        """Takes over the use of its pages."""
        self._kept.append(prefix)
        if len(self._kept) > KEPT_PREFIXES:
            self.release(self._kept.popleft().pages)

    def _grow(self, size: int) -> None:
        self._free[:0] = range(size - 1, len(self) - 1, -1)
        self._users = np.pad(self._users, (0, size - len(self)))
