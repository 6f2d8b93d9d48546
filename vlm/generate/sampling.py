"""How the next token is chosen."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from vlm.errors import InputError
from vlm.kernels.sampling import COLDEST, draw


@dataclass(frozen=True)
class Sampling:
    """The temperature is 0, which is greedy, or by default 1 with `top_k` or `top_p`."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if not (0 <= (self.temperature or 0) < math.inf and 0 <= self.top_p <= 1):
            raise InputError("The temperature must be finite and not negative, and top-p from 0 to 1.")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top_k must be at least 1, not {self.top_k}.")

    @cached_property
    def is_truncated(self) -> bool:
        return self.top_k is not None or self.top_p < 1

    @cached_property
    def heat(self) -> float:
        """The temperature that applies."""
        return float(self.is_truncated) if self.temperature is None else self.temperature

    def choose(self, logits: Tensor, draws: Tensor) -> Tensor:
        """(B, vocabulary) -> (B,). Each row has its own uniform draw from [0, 1), so no other row changes its token."""
        if self.heat == 0:
            return logits.argmax(dim=-1)
        if self.is_truncated:
            best, ids = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
            chances = ((best - best[:, :1]) / max(self.heat, COLDEST)).softmax(dim=-1)
            best[:, 1:].masked_fill_(chances.cumsum(dim=-1)[:, :-1] >= self.top_p, -torch.inf)
            logits = torch.full_like(logits, -torch.inf).scatter_(1, ids, best)
        return draw(logits, self.heat, draws)


GREEDY = Sampling()
