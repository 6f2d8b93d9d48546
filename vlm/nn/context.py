"""What a mixer knows besides its input."""

from typing import NamedTuple

from torch import Tensor

from vlm.batch import Boundaries
from vlm.nn.cache import Prefill, Step
from vlm.parallel.context import WHOLE, ContextParallel


class Context(NamedTuple):
    boundaries: Boundaries
    rotation: Tensor | None  # (T, 2, pairs of channels that turn), RoPE's cosines and sines
    cache: Prefill | Step | None
    cp: ContextParallel = WHOLE  # the input and the rotation are its stretch, and the boundaries are whole
