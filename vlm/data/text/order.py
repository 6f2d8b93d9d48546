"""Which window comes when. Both answers are computed from the sample's number, so nothing is stored or resumed."""

import hashlib
import math
from collections.abc import Sequence
from fractions import Fraction

ROUNDS = 6


def shuffled(index: int, size: int, key: str) -> int:
    """Where `index` goes in the permutation of range(size) that `key` names.

    A Feistel network permutes the next power of four, and is applied again until it lands inside the range.
    """
    half = max(((size - 1).bit_length() + 1) // 2, 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(ROUNDS):
            noise = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise) & mask)
        index = left << half | right
        if index < size:
            return index


def apportion(samples: int, weights: Sequence[float]) -> list[int]:
    """How many of the first `samples` each source gives. No count falls as `samples` grows.

    Each source takes its rounded share of what those before it left, which spreads it evenly over the steps.
    """
    shares = [Fraction(weight) for weight in weights]
    counts, remaining = [], sum(shares)
    for share in shares:
        counts.append(math.floor(samples * share / remaining + Fraction(1, 2)))
        samples, remaining = samples - counts[-1], remaining - share
    return counts
