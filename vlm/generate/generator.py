"""What every generator takes and gives."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from vlm.batch import Example
from vlm.generate.sampling import GREEDY, Sampling

HALVED = "A batch did not fit in memory and was halved. A lower --batch-size avoids the wasted attempts."


class Constraint(Protocol):
    """Narrows one answer's tokens. Where the answer may end, it allows the model's stop tokens."""

    def allowed(self, vocabulary: int) -> Tensor:
        """(vocabulary,) bool, on the host: the tokens that may come next. Raises `InputError` if there are none."""

    def advance(self, token: int) -> None:
        """Is told each token that was chosen, except one that stops the answer."""


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Example
    max_new_tokens: int
    sampling: Sampling = GREEDY
    constraint: Constraint | None = None
    alternatives: int = 0  # how many of the likeliest tokens to report at each step


class Event(NamedTuple):
    """One step of one answer. After one with an `end`, the generator has forgotten the request."""

    request: Request
    token: int | None  # None if the answer ends without adding to its text
    end: Literal["stop", "length", "error"] | None = None
    log_probability: float = 0.0  # the model's own, before the temperature or a constraint
    alternatives: tuple[tuple[int, float], ...] = ()  # tokens and their log-probabilities, the likeliest first
    error: Exception | None = None  # an `InputError`, as for a broken image, or a `RunError` for a lack of memory
    stop_token: int = 0  # where the end is "stop"


class Generator(Protocol):
    """Answers requests, which may come and go between two steps. One thread uses it at a time."""

    runs_ahead: bool  # whether the device works on the next step while the caller deals with this one

    def submit(self, request: Request) -> None:
        """Queues it. Raises `InputError` for a prompt that this model can never take."""

    def step(self) -> list[Event]:
        """Starts the waiting requests that there is room for, and gives each running one its next token."""

    def cancel(self, request: Request) -> None:
        """Forgets it, if it has not ended."""

    def __len__(self) -> int:
        """The requests that wait or run."""

    def close(self) -> None:
        """Forgets all requests, and frees the cache."""
