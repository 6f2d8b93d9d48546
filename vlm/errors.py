"""What goes wrong, in the forms that reach users."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches


class InputError(Exception):
    """Bad input. The message gives the cause and the remedy; commands print it and exit with 2."""


class RowError(InputError):
    """A fault in one row. Whoever knows the file and the row turns it into a `Problem`."""


class HubError(InputError):
    """The hub cannot be reached, and its cache lacks what is needed."""


class RunError(Exception):
    """Work that began well cannot go on. Commands print the message and exit with 1."""


@dataclass(frozen=True)
class Problem:
    """A row that cannot be used as it stands. Rows count from 1."""

    file: str
    row: int
    reason: str

    def __str__(self) -> str:
        return f"{self.file}, row {self.row}: {self.reason}"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or all of them when none is near."""
    known = sorted(known)
    nearest = get_close_matches(name, known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(known)}."
