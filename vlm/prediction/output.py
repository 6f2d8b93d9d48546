"""The file of predictions, and what lies beside it: the journal of answers, and the images that were inside rows."""

import io
import json
import math
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PureWindowsPath
from typing import Any, Self

from PIL import Image

from vlm.batch import ImageSource
from vlm.console import log
from vlm.data.images import FORMATS, image_source, is_encoded
from vlm.data.rows import plain_name
from vlm.data.rows.formulas import RESULTS
from vlm.data.rows.store import content_digest
from vlm.errors import InputError, RowError
from vlm.evaluate.folder import json_lines, writing
from vlm.evaluate.record import Answer
from vlm.files import publishing, sync, user_path
from vlm.prediction.tables import SHEET_ROWS, write_csv, write_workbook

SUFFIXES = (".jsonl", ".csv", ".xlsx")


@dataclass(frozen=True)
class Output:
    path: Path

    @classmethod
    def at(cls, name: str | Path, source: str) -> Self:
        if not isinstance(name, str | os.PathLike) or Path(name).suffix.lower() not in SUFFIXES:
            raise InputError(f"--out cannot be {name!s:.200}. Name a file that ends in .jsonl, .csv or .xlsx.")
        if (path := user_path(name).absolute()).is_dir():
            raise InputError(f"--out {name} is a folder. Name a file.")
        if path.resolve() == user_path(source).resolve():
            raise InputError(f"--out {name} is the input. Name another file.")
        return cls(path)

    @property
    def journal(self) -> Path:
        """The same for each of the formats."""
        return self.path.with_name(f".{self.path.stem}.journal")

    @property
    def images(self) -> Path:
        return self.path.with_name(f"{self.path.stem}.images")

    @property
    def marks(self) -> Path:
        """A folder with the digest of each version that was written."""
        return self.journal / self.path.name.replace(".", "-")

    def prepare(self, source: str, rows: int) -> None:
        """Refuses now what would fail after all the answering, or on resuming."""
        path = user_path(source).absolute()
        if self.path.match(str(path)) or (path.is_dir() and self.path.resolve().is_relative_to(path.resolve())):
            raise InputError(f"--out {self.path} would be among the files of {source}. Put it in another folder.")
        if rows > SHEET_ROWS and self.path.suffix.lower() == ".xlsx":
            raise InputError(f"There are {rows:,} rows, and a workbook holds {SHEET_ROWS:,}. Write .csv or .jsonl.")
        try:
            self.marks.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path.parent).close()
        except OSError as error:
            raise InputError(f"Cannot write to {self.path.parent}: {error.strerror}. Change --out.") from None

    def write(self, rows: Iterable[dict[str, Any]]) -> None:
        with writing(self.path.parent), publishing(self.path) as scratch:
            if self.path.suffix.lower() == ".jsonl":
                with scratch.open("wb") as lines:
                    lines.writelines(json_lines([row]) for row in rows)
            else:
                self._write_table(scratch, rows)
            sync(scratch)
            self._set_aside()
            (self.marks / content_digest(scratch)).touch()

    def _write_table(self, target: Path, rows: Iterable[dict[str, Any]]) -> None:
        """The header is known only after the last row."""
        found: dict[str, Any] = {}
        is_ascii = True
        with tempfile.TemporaryFile(dir=self.journal) as lines:
            for row in rows:
                found |= row
                lines.write(line := json_lines([row]))
                is_ascii &= line.isascii()
            lines.seek(0)
            columns = [*(name for name in found if name not in RESULTS), *RESULTS]
            if self.path.suffix.lower() == ".csv":
                write_csv(target, columns, map(json.loads, lines), is_ascii)
            else:
                write_workbook(target, columns, map(json.loads, lines))

    def _set_aside(self) -> None:
        """An earlier result can be written again from the journal. One that was edited, or another file, cannot."""
        path = self.path
        if path.exists() and path.stat().st_size and not (self.marks / content_digest(path)).exists():
            aside = next(each for number in count(1) if not (each := Path(f"{path}.{number}.bak")).exists())
            path.rename(aside)
            log.warning(f"{path} held something else, which is now in {aside.name}.")


def is_result(path: Path) -> bool:
    """Whether it is a file of predictions or their folder of images, which may lie among the inputs."""
    return Output(path).journal.is_dir() if path.suffix == ".images" else Output(path).marks.is_dir()


def with_answer(row: Mapping[str, Any], answer: Answer) -> dict[str, Any]:
    """A column that has a result's name gets another."""

    def name(column: str) -> str:
        if plain_name(str(column)) not in RESULTS:
            return column
        return next(other for times in count(1) if (other := "input_" * times + column) not in row)

    result = {"prediction": answer.text, "cut": answer.cut} | ({"error": answer.error} if answer.error else {})
    return {name(column): value for column, value in row.items()} | result


def as_json(row: Mapping[str, Any], images: list[ImageSource], start: Path, folder: Path) -> dict[str, Any]:
    """With an `image` column, whose paths begin at `start`. Images inside the row become files in `folder`."""
    saved: dict[bytes, str] = {}

    def plain(value: Any) -> Any:
        if (content := _content(value)) is not None:
            known_as = value.get("path") if isinstance(value, dict) else None
            return saved.get(content) or saved.setdefault(content, str(_saved(content, known_as, folder)))
        if isinstance(value, dict):
            return {str(key): plain(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [plain(each) for each in value]
        if isinstance(value, Path):
            return (value.relative_to(start) if value.is_relative_to(start) else value).as_posix()
        if isinstance(value, float):
            return value if math.isfinite(value) else None if math.isnan(value) else str(value)
        return value if isinstance(value, str | int | None) else str(value)

    values = plain(dict(row))
    if values.get("image") is not None or any(plain_name(name) == "image" for name in values.keys() - {"image"}):
        return values
    shown = [plain(image.content) for image in images]
    return {"image": None} | values | {"image": shown[0] if len(shown) == 1 else shown or None}


def _content(value: Any) -> bytes | None:
    if isinstance(value, dict) and value.keys() <= {"bytes", "path"}:
        value = value.get("bytes")
    if isinstance(value, str) and len(value) > 40 and is_encoded(value):
        with suppress(RowError):
            value = image_source(value, Path()).content
    return value if isinstance(value, bytes) else None


def _saved(content: bytes, known_as: object, folder: Path) -> Path:
    key = ImageSource(content).key
    name = re.sub(r"[^\w.-]+", "", PureWindowsPath(known_as).name)[-50:] if isinstance(known_as, str) else ""
    path = folder / key[:2] / (f"{key}-{name}" if name else key + _suffix(content))
    if not path.exists():
        with writing(folder), publishing(path) as scratch:
            scratch.write_bytes(content)
    return path


def _suffix(content: bytes) -> str:
    try:
        kind = str(Image.open(io.BytesIO(content), formats=FORMATS).format)
    except Exception:  # decoders raise almost any type
        return ""
    return {"JPEG": ".jpg", "MPO": ".jpg", "JPEG2000": ".jp2"}.get(kind, f".{kind.lower()}")
