"""The rows of all of a recipe's files under one numbering, and the way from a row to an example."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

from vlm.batch import Example
from vlm.config.recipe import DataSection, Source, as_sources
from vlm.console import warn_once
from vlm.data.conversation import Conversation
from vlm.data.formats import read_conversation
from vlm.data.processor import Processor
from vlm.data.rows import RowFile, open_rows
from vlm.data.rows.file import Row
from vlm.errors import InputError, Problem, RowError


@dataclass(frozen=True)
class DataFile:
    rows: RowFile
    count: int  # how many of them are used, from the first
    images: Path
    weight: float


class Corpus:
    """The rows of `data.train`, then those of `data.valid`."""

    def __init__(self, data: DataSection, processor: Processor) -> None:
        self.data, self.processor = data, processor
        train = [file for source in as_sources(data.train) for file in _open(source, data)]
        self.files = train + [file for source in as_sources(data.valid, "validation") for file in _open(source, data)]
        self.starts = list(accumulate((file.count for file in self.files), initial=0))
        self.train_files, self.first_valid = len(train), self.starts[len(train)]

    def __len__(self) -> int:
        return self.starts[-1]

    def locate(self, row: int) -> tuple[DataFile, int]:
        which = bisect_right(self.starts, row) - 1
        return self.files[which], int(row) - self.starts[which]

    def read(self, row: int) -> tuple[Row, Conversation]:
        file, index = self.locate(row)
        fields = file.rows[index]
        return fields, read_conversation(fields, file.images)

    def conversation(self, row: int) -> Conversation:
        return self.read(row)[1]

    def encode(self, conversation: Conversation, max_length: int | None) -> Example:
        return self.processor.encode(
            conversation, max_length, template=self.data.template, special_tokens=tuple(self.data.special_tokens)
        )

    def example(self, row: int) -> Example:
        origin = self.origin(row)
        try:
            return replace(self.encode(self.conversation(row), self.data.max_length), origin=origin)
        except RowError as error:
            raise RowError(f"{origin}: {error}") from None

    def origin(self, row: int) -> str:
        file, index = self.locate(row)
        return f"{file.rows.name}, row {index + 1}"

    def problem(self, row: int, reason: str) -> Problem:
        file, index = self.locate(row)
        return Problem(file.rows.name, index + 1, reason)


def _open(source: Source, data: DataSection) -> Iterator[DataFile]:
    files = open_rows(source, data)
    total = sum(map(len, files))
    if not total:
        raise InputError(f"{source.path} has no rows. Name a file that has some.")
    folder = source.images or data.images
    if folder and not Path(folder).is_dir():
        raise InputError(f"The image folder {folder} does not exist. Correct data.images.")
    wanted = max(round(total * source.fraction), 1)
    for rows in files:
        if not len(rows):
            warn_once(f"{rows.name} has no rows.")
        count = min(len(rows), wanted)
        wanted -= count
        yield DataFile(rows, count, Path(folder).absolute() if folder else rows.folder, source.weight)
