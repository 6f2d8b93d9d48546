"""The documents of a source: each plain text file is one, and so is the text column of each row."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from io import TextIOWrapper
from itertools import islice
from pathlib import Path
from typing import cast

from vlm.config.recipe import DataSection, Source
from vlm.data.rows import RowFile, content_digest, is_hub_id, list_files, open_file, open_rows, plain_name
from vlm.data.rows.encoding import open_bytes, open_text, reading
from vlm.data.rows.file import Row
from vlm.data.rows.listing import suffix_of
from vlm.data.rows.names import KNOWN_NAMES
from vlm.data.rows.splits import ABOUT_THE_DATA, select_split
from vlm.errors import InputError, RowError, did_you_mean
from vlm.files import ROW_SUFFIXES

Document = Iterable[str]  # its text, in chunks; none if it is blank

TEXT_SUFFIXES = (".txt", ".text", ".md")
CHUNK_CHARACTERS = 1 << 16

_NOT_PLAIN = re.compile(
    rb'PAR1|ARROW1|\xff{4}|PK\x03\x04|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY|%PDF-|version https://git-lfs|[\s\[]*\{\s*"'
)
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class PlainFile:
    path: Path
    encoding: str | None
    fraction: float  # of its characters

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def identity(self) -> tuple[object, ...]:
        """The same for the same text, however it is named and however much of it is read."""
        with reading(self.path):
            return content_digest(self.path), self.encoding

    @property
    def fingerprint(self) -> tuple[object, ...]:
        return *self.identity, self.fraction

    def documents(self) -> Iterator[Document | RowError]:
        """Reads the file through first, so that a damaged one is found before any of it is tokenized."""
        try:
            characters = self._measure()
        except InputError as error:
            yield RowError(str(error).replace(self.name, "the file"))
        else:
            yield self._first(int(characters * self.fraction)) if characters else ()

    def _measure(self) -> int:
        """The number of characters, or 0 if all are blank."""
        characters, line, nuls, is_blank = 0, 1, 0, True
        for chunk in self._chunks():
            if not chunk.isascii() and (damage := _HALF_CHARACTER.search(chunk)):
                line += chunk.count("\n", 0, damage.start())
                raise InputError(f"line {line:,} has bytes that cannot be decoded. Mend it, or set data.encoding.")
            characters, is_blank = characters + len(chunk), is_blank and chunk.isspace()
            line, nuls = line + chunk.count("\n"), nuls + chunk.count("\0")
        if nuls > characters / 20:
            raise InputError("the file is binary, not text. Name a text file, or a file of rows.")
        return 0 if is_blank else characters

    def _chunks(self) -> Iterator[str]:
        with open_text(self.path, self.encoding) as stream:
            cast(TextIOWrapper, stream).reconfigure(errors="surrogateescape")  # so that damage can be located
            yield from iter(partial(stream.read, CHUNK_CHARACTERS), "")

    def _first(self, characters: int) -> Iterator[str]:
        for start, chunk in zip(range(0, characters, CHUNK_CHARACTERS), self._chunks(), strict=False):
            yield chunk[: characters - start]


@dataclass(frozen=True)
class Column:
    file: RowFile
    column: str
    rows: int  # how many are read, from the first

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def identity(self) -> tuple[object, ...]:
        return self.file.fingerprint, self.column

    @property
    def fingerprint(self) -> tuple[object, ...]:
        return *self.identity, self.rows

    def require_column(self) -> None:
        """A column that no row has is a fault of the recipe, which `on_error: skip` must not hide."""
        seen: dict[str, None] = {}
        for row in self.file.scan():
            if not isinstance(row, RowError):
                if self._key(row) is not None:
                    return
                seen |= dict.fromkeys(map(str, row) if len(seen) < 50 else ())
        if seen:
            hint = did_you_mean(self.column, seen)
            raise InputError(
                f"{self.name} has no column {self.column!r}. Name the text's with data.text_column. {hint}"
            )

    def documents(self) -> Iterator[Document | RowError]:
        for row in islice(self.file.scan(), self.rows):
            yield row if isinstance(row, RowError) else self._document(row)

    def _key(self, row: Row) -> str | None:
        if self.column in row:
            return self.column
        return next((key for key in row if plain_name(str(key)) == plain_name(self.column)), None)

    def _document(self, row: Row) -> Document | RowError:
        key = self._key(row)
        value = None if key is None else row[key]
        if value is None or value != value:  # pandas writes NaN for a missing value
            return RowError(f"the row has no `{self.column}`. Fill it in, or remove the row.")
        if isinstance(value, dict | list | bytes):
            return RowError(f"`{self.column}` is {value!r:.60}, where text belongs. Write it as a string.")
        text = str(value)
        if not text.isascii() and (half := _HALF_CHARACTER.search(text)):
            return RowError(f"the text holds {half[0]!a}, half of a character that was cut in two. Remove it.")
        return (text,) if text.strip() else ()


def open_documents(source: Source, data: DataSection) -> list[PlainFile | Column]:
    """`source.fraction` keeps the first documents, or the beginning of a file that is the only one."""
    files = open_files(source, data)
    if len(files) == 1 and isinstance(files[0], Path):
        return [PlainFile(files[0], data.encoding, source.fraction)]
    sizes = [1 if isinstance(file, Path) else len(file) for file in files]
    left = int(round(source.fraction * sum(sizes), 6))  # 0.29 × 100 is 28.999…
    column = source.text_column or data.text_column or "text"
    parts: list[PlainFile | Column] = []
    for file, size in zip(files, sizes, strict=True):
        if rows := min(size, left):
            parts.append(PlainFile(file, data.encoding, 1.0) if isinstance(file, Path) else Column(file, column, rows))
        left -= rows
    return parts


def open_files(source: Source, data: DataSection) -> list[Path | RowFile]:
    """A path stands for a file of plain text."""
    if is_hub_id(source.path):
        return [*open_rows(source, data)]
    return [path if is_plain(path) else open_file(path, data) for path in select_split(source, local_files(source))]


def local_files(source: Source) -> list[Path]:
    """Those of every split."""
    paths = list_files(source.path, (*ROW_SUFFIXES, *TEXT_SUFFIXES))
    if any(suffix_of(path) in ROW_SUFFIXES for path in paths):
        return [path for path in paths if suffix_of(path) in ROW_SUFFIXES or not ABOUT_THE_DATA.match(path.name)]
    return paths


def is_plain(path: Path) -> bool:
    """Any file is plain text unless its name or its first bytes say that it holds rows."""
    if suffix_of(path) in ROW_SUFFIXES:
        return False
    with reading(path), open_bytes(path) as stream:
        head = re.sub(rb"^(\xef\xbb\xbf|\xff\xfe|\xfe\xff)|\0", b"", stream.read(1024))
    header = re.split(r"[\t,;]", head.decode("latin-1").partition("\n")[0])
    return not _NOT_PLAIN.match(head) and len(KNOWN_NAMES.intersection(map(plain_name, header))) < 2
