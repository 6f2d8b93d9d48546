"""The learning rate's course: warm-up, plateau, decay, floor."""

import math
from collections.abc import Callable

from vlm.config.recipe import TrainSection

DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "1-sqrt": lambda progress: 1 - math.sqrt(progress),
    "constant": lambda _: 1.0,
}


def rate_factor(train: TrainSection, step: int, steps: int) -> float:
    """The share of its peak rate that every parameter has in `step` (from 1) of `steps`."""
    done = step - 1
    warmup = math.floor(train.warmup_fraction * steps) if train.warmup_steps is None else train.warmup_steps
    if done <= warmup:
        rising = {"linear": step / (warmup + 1), "from-zero": done / max(warmup, 1), "constant": 1.0}
        return rising[train.warmup_style]
    start = warmup if train.decay_start is None else train.decay_start
    length = train.decay_steps or max(steps - start, 1)
    floor = train.min_lr / train.lr if train.lr else 0.0
    return floor + (1 - floor) * DECAYS[train.decay](min(max((done - start) / length, 0), 1))
