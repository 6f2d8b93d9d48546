"""Reads the files that `as_source` makes of rows in memory."""

from pathlib import Path
from typing import Any, BinaryIO

from vlm.data.rows.file import Row, RowFile
from vlm.data.rows.jsonfiles import JsonRows
from vlm.data.rows.store import Stored
from vlm.recipe.given import BYTES, CONTENTS, LINES, TABLE


class GivenRows(JsonRows):
    def _read(self, stream: BinaryIO, index: int) -> Row:
        return self._with_bytes(super()._read(stream, index))

    def _with_bytes(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._with_bytes(each) for each in value]
        if not isinstance(value, dict):
            return value
        if BYTES not in value:
            return {key: self._with_bytes(each) for key, each in value.items()}
        offset, size, _ = value[BYTES]
        with self._path.with_name(CONTENTS).open("rb") as contents:
            contents.seek(offset)
            return contents.read(size)


def is_given(path: Path) -> bool:
    return path.name.endswith((LINES, TABLE))


def open_given(stored: Stored) -> RowFile:
    file: RowFile
    if stored.path.name.endswith(LINES):
        file = GivenRows(stored)
    else:
        from vlm.data.rows.hub import DatasetRows

        file = DatasetRows(stored)
    file.name = stored.path.name.rpartition(".given.")[0]
    return file
