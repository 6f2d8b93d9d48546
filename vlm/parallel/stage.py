"""Which part of a model a pipeline stage holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise


@dataclass(frozen=True)
class Stage:
    blocks: range
    first: bool = True  # holds the tower, the projector and the embedding
    last: bool = True  # holds the final norm and the head
    later: int = 0  # stages after it


def balanced_stages(block_costs: Sequence[float], first_cost: float, last_cost: float, count: int) -> list[Stage]:
    """Contiguous stages of at least one block, as even in cost as can be. The two ends carry an extra cost."""
    blocks = len(block_costs)
    before = [0.0, *(first_cost + cost for cost in accumulate(block_costs))]
    before[-1] += last_cost

    @cache
    def best(start: int, stages: int) -> tuple[float, tuple[int, ...]]:
        """The least sum of squared costs for the blocks from `start` on, and where its stages end."""
        if stages == 1:
            return (before[blocks] - before[start]) ** 2, (blocks,)
        rests = ((end, *best(end, stages - 1)) for end in range(start + 1, blocks - stages + 2))
        return min(((before[end] - before[start]) ** 2 + cost, (end, *ends)) for end, cost, ends in rests)

    bounds = enumerate(pairwise((0, *best(0, count)[1])), start=1)
    return [Stage(range(start, end), start == 0, end == blocks, count - number) for number, (start, end) in bounds]
