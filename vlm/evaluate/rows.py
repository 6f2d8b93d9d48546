"""The rows of question, answer and prediction files, as the one reader gives them, and the records made of them."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from vlm.batch import ImageSource
from vlm.console import log
from vlm.data.formats import Entry, Reader, require_columns, vote_together
from vlm.data.formats.columns import (
    CAPTIONS,
    IDS,
    IMAGES,
    OPTIONS,
    OTHER_IMAGES,
    QUESTIONS,
    REFERENCES,
    TURN_LISTS,
    layout_of,
)
from vlm.data.formats.entry import glance
from vlm.data.formats.options import Options, Votes, resolved
from vlm.data.formats.values import Fields, as_text
from vlm.data.rows import Part, open_parts, open_rows, plain_name
from vlm.data.rows.file import Row as StoredRow
from vlm.data.rows.store import caching
from vlm.errors import ColumnError, InputError, Problem, RowError, without_secrets
from vlm.evaluate.metrics import Metric
from vlm.evaluate.record import Record
from vlm.files import cache_folder, publishing, user_path
from vlm.recipe.schema import Columns, DataSection, Source

LONGEST_KEPT = 2000  # characters of a column that is carried along for breakdowns
OPEN_METRICS = ("vqa", "anls")  # they compare free text with several references

Rows = str | Path | Collection[Any]  # a file, a list of dicts, a `datasets.Dataset` or a DataFrame

_DATA_KEYS = ("encoding", "delimiter", "sheet", "quotes", "columns")  # of a recipe's `data`
_NOT_KEPT = {
    *(*REFERENCES, *OPTIONS, *IMAGES, *OTHER_IMAGES, *QUESTIONS, *TURN_LISTS, *CAPTIONS),
    *("imgname", "question_id", "text", "prediction", "cut", "score", "error", "tools"),
}

# Surest first. LLaVA's TextVQA and POPE files have ids of their own, so image and question outrank an id.
MATCHED_BY = (
    *(("path", "question", "id"), ("path", "question"), ("image", "question", "id"), ("image", "question")),
    *(("question", "id"), ("id",)),
)


@dataclass(frozen=True)
class Reading:
    """How to open a file, where its content does not tell."""

    images: str | Path | None = None  # the folder that image paths start from; default: each file's own
    split: str = "test"
    subset: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    sheet: str | None = None
    quotes: bool | None = None
    columns: Columns = field(default_factory=Columns)
    metrics: Sequence[Metric] = ()  # none leaves the choice to the references
    sees: bool = True  # false if the model is known to have no tower

    @classmethod
    def of(cls, data: DataSection, **others: Any) -> Self:
        """As training reads its own files."""
        return cls(**{key: getattr(data, key) for key in _DATA_KEYS}, **others)

    def parts(self, path: str | Path, whole: bool = False) -> list[Part]:
        """Unless the files are wanted `whole`, a `split` column chooses among their rows."""
        if (folder := self._image_folder) is not None and not folder.is_dir():
            raise InputError(f"The image folder {folder} does not exist. Correct its path.")
        keys = {key: getattr(self, key) for key in _DATA_KEYS}
        data = DataSection(train=str(path), images=folder and str(folder), **keys)
        source = Source(path=str(path), split=self.split, subset=self.subset)
        parts = (
            [Part(file, range(len(file))) for file in open_rows(source, data)] if whole else open_parts(source, data)
        )
        if not any(len(part.rows) for part in parts):
            raise InputError(f"{path} has no rows. Name a file that has some.")
        return parts

    def reader(self, part: Part, **conventions: Any) -> Reader:
        settled = {"purpose": "eval", "sees": self.sees, "open_answers": self.leads(*OPEN_METRICS)} | conventions
        return Reader(part.file, self.columns, self._image_folder, **settled)

    def leads(self, *names: str) -> bool:
        """Whether the first metric, which decides how questions are asked, is one of these."""
        return any(metric.name in names for metric in self.metrics[:1])

    @property
    def keeps_rows(self) -> bool:
        return any(metric.is_own for metric in self.metrics)

    @property
    def _image_folder(self) -> Path | None:
        return None if self.images is None else user_path(self.images).absolute()


@dataclass(frozen=True)
class Row:
    reader: Reader
    number: int
    stored: StoredRow
    fields: Fields  # under their roles' names
    error: str | None = None
    is_kept: bool = False  # in its record

    def entry(self) -> Entry:
        if self.error is not None:
            raise RowError(self.error)
        return self.reader.read(self.stored)

    def record(self, **values: Any) -> Record:
        """With the row's place, its id and its other columns."""
        values |= {key: without_secrets(values[key]) for key in ("question", "prompt", "error") if values.get(key)}
        if self.is_kept:  # but for its images, which together may outgrow memory
            values["stored"] = {
                key: value
                for key, value in self.stored.items()
                if not (plain_name(str(key)) in IMAGES or isinstance(value, bytes))
            }
        return Record(self.reader.file.name, self.number, _id(self.fields), columns=_columns(self.fields), **values)

    def failed(self, error: RowError) -> Record:
        """The row as far as it can be read, so that it still counts where it belongs. A ColumnError stops all."""
        record = self.record(error=str(error))
        if isinstance(error, ColumnError):
            raise InputError(str(record.problem(str(error)))) from None
        return record


def read_rows(path: str | Path, reading: Reading, whole: bool = False, **conventions: Any) -> Iterator[Row]:
    parts = reading.parts(path, whole)
    vote_together(readers := [reading.reader(part, **conventions) for part in parts])
    for part, reader in zip(parts, readers, strict=True):
        yield from rows_of(part, reader, reading.keeps_rows)


def rows_of(part: Part, reader: Reader, keep: bool = False) -> Iterator[Row]:
    for number, row in part.scan():
        try:
            if isinstance(row, RowError):
                raise row
            yield Row(reader, number, row, reader.fields(row), is_kept=keep)
        except RowError as error:
            yield Row(reader, number, {}, {}, str(error))


def record_of(row: Row, turns_answer: bool = True) -> Record:
    """All but the prediction, of a row whose images need not exist."""
    try:
        if row.error is not None:
            raise RowError(row.error)
        found = glance(row.fields, row.reader.conventions, turns_answer)
    except RowError as error:
        return row.failed(error)
    images = tuple(image if isinstance(image, str) else str(as_file(image)) for image in found.images)
    return row.record(question=found.question, images=images, answers=found.references, choices=found.options)


def as_columns(columns: Mapping[str, Any] | None) -> Columns:
    return Columns.parse(dict(columns or {}), "--column")


def check_columns(paths: Sequence[str | Path | None], reading: Reading) -> None:
    """Refuses a column that is named, and that none of the files has."""
    if reading.columns != Columns():
        parts = (part for path in paths if path is not None for part in reading.parts(path, whole=True))
        require_columns([reading.reader(part) for part in parts], reading.columns)


def id_problems(records: Sequence[Record]) -> list[Problem]:
    """A file may do without ids, and MME repeats its own, so these rows are reported but still count."""
    if all(record.id is None for record in records):
        return []
    problems = []
    first_with: dict[str, Record] = {}
    for record in records:
        if record.id is None:
            problems += [] if record.error else [record.problem("it has no question id, though other rows do")]
        elif (first := first_with.setdefault(str(record.id), record)) is not record:
            where = f"row {first.row}" + ("" if first.file == record.file else f" of {first.file}")
            problems.append(record.problem(f"it repeats the question id {record.id!r} of {where}; both count"))
    return problems


def as_file(image: ImageSource) -> Path:
    """An image that came inside a row goes to the cache: a benchmark's images together outgrow memory."""
    if isinstance(image.content, Path):
        return image.content
    path = cache_folder("images") / image.key
    if not path.exists():
        with caching(), publishing(path) as scratch:
            scratch.write_bytes(image.content)
    return path


def _id(fields: Fields) -> str | int | None:
    value = next((fields[name] for name in IDS if str(fields.get(name, "")).strip()), None)
    if value is None or isinstance(value, int):
        return value
    whole = re.fullmatch(r"(\d+)\.0", str(value).strip())  # from pandas, in a column with a gap
    return int(whole[1]) if whole else without_secrets(str(value).strip())


def _columns(fields: Fields) -> Fields:
    options, kept = layout_of(tuple(fields)).options.values(), {}
    for name, value in fields.items():
        items = value if isinstance(value, list) else [value]
        if name in _NOT_KEPT or name in options or any(isinstance(item, dict | list | bytes) for item in items):
            continue
        if len(str(value)) <= LONGEST_KEPT:
            plain = [item if _is_number(item) else without_secrets(str(item)) for item in items]
            kept[name] = plain if isinstance(value, list) else plain[0]
    return kept


def _is_number(value: Any) -> bool:
    """One that JSON can hold."""
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))


def bare_records(path: str | Path, reading: Reading) -> list[Record]:
    """Every row's id and plain columns. No image is opened."""
    return [row.record(error="not asked") for row in read_rows(path, reading)]


def join_references(records: Sequence[Record], path: str | Path, reading: Reading) -> tuple[list[Record], list[Record]]:
    """For references in a file of their own, as VQAv2's annotations and POPE's labels are.

    Gives the records with their references and that file's other columns, and the references left over.
    """
    references = [_reference(row) for row in read_rows(path, reading, whole=True, purpose="score")]
    index = defaultdict(list)
    for reference in references:
        for key in _keys(reference):
            index[key].append(reference)
    # Files that have an image's name in common call them all alike. Then an id never joins rows of different images.
    named_alike = {each.image_names[:1] for each in records} & {each.image_names for each in references} - {()}

    def matches(record: Record, key: Hashable) -> list[Record]:
        if not (named_alike and record.images):
            return index[key]
        return [each for each in index[key] if each.image_names in ((), record.image_names[:1])]

    joined = []
    used: set[Record] = set()
    reworded = 0
    for record in records:
        found = next(filter(None, (matches(record, key) for key in _keys(record))), None)
        if found is None:
            joined.append(record)
            continue
        reference = next((each for each in found if each not in used), found[0])
        used.update([reference, *(each for each in found if each.answers != reference.answers)])
        reworded += bool(record.question and reference.question) and record.gist != reference.gist
        joined.append(_merged(record, reference, found))
    if not used:
        raise _no_match(records, references, path)
    if reworded:
        log.warning(f"{reworded:,} questions read differently in {path}, and were matched by their id alone.")
    splits = {reference.columns.get("split") for reference in used}  # the file may hold others too
    unused = [each for each in references if each not in used and (each.error or each.columns.get("split") in splits)]
    return _with_options_named(joined, reading) if not any(each.choices for each in used) else joined, unused


def require_readable(records: Sequence[Record]) -> None:
    """Says why no row can be read, which would otherwise show only as something that they all lack."""
    if records and all(record.error for record in records):
        first = records[0]
        raise InputError(f"None of the {len(records):,} rows can be used. {first.problem(str(first.error))}")


def _no_match(records: Sequence[Record], references: Sequence[Record], path: str | Path) -> InputError:
    require_readable(records)
    require_readable(references)
    remedy = "Check that both are of the same split."
    if not all(any(map(_keys, each)) for each in (records, references)):
        remedy = "One has neither ids nor questions. If a column is the same in both, set data.columns.id=NAME."
    return InputError(
        f"No row of {records[0].file} matches one of {path}, by question id or by image and question. {remedy}"
    )


def _reference(row: Row) -> Record:
    record = record_of(row)
    # LLaVA's `text` is the question where a label stands beside it, and otherwise the answer.
    if not record.answers and isinstance(text := row.fields.get("text"), str | int | float):
        record = replace(record, question=str(row.fields.get("question", "")), answers=(as_text(text),))
    return replace(record, images=record.images[:1])


def _with_options_named(records: list[Record], reading: Reading) -> list[Record]:
    """The options are in one file, and the references that point into them in another."""
    votes, asked = Votes(), [record for record in records if record.choices and record.answers]
    for record in asked if not reading.leads("vqa") else ():
        votes.add(record.answers[0], Options(record.choices))
    naming = reading.columns.answer_as or votes.naming

    def named(record: Record) -> Record:
        try:
            options = Options(record.choices)
            return replace(record, answers=tuple(resolved(each, options, naming) for each in record.answers))
        except RowError as error:
            return replace(record, error=record.error or str(error))

    return [named(record) if naming and record.choices else record for record in records]


def _keys(record: Record) -> list[Hashable]:
    path = os.path.normpath(record.images[0]) if record.images else None
    image = record.image_names[0] if record.images else record.columns.get("image_id", record.id)
    values = {"id": record.id, "path": path, "image": image, "question": record.gist or None}
    return [
        tuple((name, str(values[name])) for name in names)
        for names in MATCHED_BY
        if all(values[name] is not None for name in names)
    ]


def _merged(record: Record, reference: Record, found: list[Record]) -> Record:
    error = (
        reference.error and f"its reference ({reference.file}, row {reference.row}) is unreadable: {reference.error}"
    )
    if rival := next((each for each in found if each.answers != reference.answers), None):
        error = f"rows {reference.row} and {rival.row} of {rival.file} both match it, with different answers"
    return replace(
        record,
        question=record.question or reference.question,
        images=record.images or reference.images,
        answers=reference.answers,
        choices=record.choices or reference.choices,
        columns=reference.columns | record.columns,
        stored=reference.stored | record.stored,
        error=record.error or error,
    )
