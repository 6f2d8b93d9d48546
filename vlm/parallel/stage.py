"""Which part of a model a pipeline stage holds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stage:
    blocks: range
    first: bool = True  # holds the tower, the projector and the embedding
    last: bool = True  # holds the final norm and the head
