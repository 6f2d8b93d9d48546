"""95% intervals by the bootstrap. Questions on one image are not independent, so images are what is resampled."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from vlm.evaluate.record import Record

RESAMPLES = 2000
COUNTS_AT_ONCE = 1 << 22

Interval = tuple[float, float]


def interval(records: Sequence[Record], figure: Callable[[np.ndarray], np.ndarray]) -> Interval | None:
    """`figure` maps how often each question counts, (resamples, N), to (resamples,). None for a single image."""
    numbers: dict[Hashable, int] = {}
    units = np.array([numbers.setdefault(_unit(record), len(numbers)) for record in records])
    if len(numbers) < 2:
        return None
    random = np.random.default_rng(0)
    at_once = max(1, COUNTS_AT_ONCE // len(records))
    figures = []
    for done in range(0, RESAMPLES, at_once):
        shape = min(at_once, RESAMPLES - done), len(numbers)
        draws = random.integers(len(numbers), size=shape) + len(numbers) * np.arange(shape[0])[:, None]
        counts = np.bincount(draws.ravel(), minlength=draws.size).reshape(shape)
        figures.append(figure(counts[:, units].astype(float)))
    defined = (values := np.concatenate(figures))[~np.isnan(values)]
    if not len(defined):
        return None
    low, high = np.percentile(defined, [2.5, 97.5])
    return float(low), float(high)


def _unit(record: Record) -> Hashable:
    image_id = record.columns.get("image_id")
    return record.images or (record if image_id is None else str(image_id))
