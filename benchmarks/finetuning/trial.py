"""What one side is told."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.finetuning.cases import Case, Workload


@dataclass(frozen=True)
class Trial:
    case: Case
    workload: Workload
    model: Path
    rows: Path
    overrides: tuple[str, ...] = ()  # of our command
    profile: bool = False
    wait_for_turn: Callable[[], None] | None = None  # where other sides share the card
    started: float = field(default_factory=time.time)

    def first_step(self) -> dict[str, int]:
        """For a result, when that step has ended. The figure says nothing if others started at the same time."""
        return {} if self.wait_for_turn else {"first_step_seconds": round(time.time() - self.started)}
