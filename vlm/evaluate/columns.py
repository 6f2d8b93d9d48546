"""What the columns of question, answer and prediction files mean, in the spellings that benchmarks use."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from vlm.batch import ImageSource
from vlm.config.recipe import DataSection, Source
from vlm.data import formats
from vlm.data.formats.values import Fields, as_text, from_cell
from vlm.data.rows import open_rows, plain_names
from vlm.errors import InputError, Problem, RowError
from vlm.evaluate.record import Record
from vlm.files import cache_folder, publishing, user_path

IDS = ("question_id", "id", "qid", "pid", "index")
REFERENCES = ("answers", "answer", "references", "reference", "ground_truth", "gt_answer", "multiple_choice_answer")
CHOICES = ("choices", "options")
IMAGES = (*formats.IMAGES, *formats.OTHER_IMAGES, "imgname")
CONVERSATIONS = (*formats.QUESTIONS, *formats.TURN_LISTS)
LONGEST_KEPT = 2000  # characters of a column that is carried along for breakdowns

_NOT_KEPT = {*REFERENCES, *CHOICES, *IMAGES, *CONVERSATIONS, "question_id", "text", "prediction", "score", "error"}


@dataclass(frozen=True)
class Reading:
    """How to open a file, where its content does not tell."""

    images: str | Path | None = None  # the folder that image paths start from; default: each file's own
    split: str = "test"  # of a hub data set or a folder
    subset: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    sheet: str | None = None


@dataclass(frozen=True)
class Row:
    file: str
    number: int
    image_folder: Path
    fields: Fields  # under plain names
    error: str | None = None

    def failed(self, reason: object) -> Record:
        """The row as far as it can be read, so that it still counts where it belongs."""
        return Record(self.file, self.number, _id(self.fields), columns=_columns(self.fields), error=str(reason))

    def record(self, references: Sequence[str] = REFERENCES) -> Record:
        """All but the question, its images and the prediction, whose columns depend on the kind of file."""
        if self.error is not None:
            raise RowError(self.error)
        choices = _choices(self.fields)
        answers = next(filter(None, (_answers(self.fields, name, choices) for name in references)), ())
        columns = _columns(self.fields)
        return Record(self.file, self.number, _id(self.fields), answers=answers, choices=choices, columns=columns)


def read_rows(path: str | Path, reading: Reading) -> Iterator[Row]:
    images = None if reading.images is None else user_path(reading.images).absolute()
    if images is not None and not images.is_dir():
        raise InputError(f"The image folder {images} does not exist. Correct its path.")
    data = DataSection(train=str(path), encoding=reading.encoding, delimiter=reading.delimiter, sheet=reading.sheet)
    files = open_rows(Source(path=str(path), split=reading.split, subset=reading.subset), data)
    if not any(map(len, files)):
        raise InputError(f"{path} has no rows. Name a file that has some.")
    for file in files:
        for number, row in enumerate(file.scan(), 1):
            try:
                if isinstance(row, RowError):
                    raise row
                fields, error = plain_names(row), None
            except RowError as fault:
                fields, error = {}, str(fault)
            yield Row(file.name, number, images or file.folder, fields, error)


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
        with publishing(path) as scratch:
            scratch.write_bytes(image.content)
    return path


def list_of(value: Any) -> list[Any]:
    """A list, also from a table's cell. Anything else is a list of one."""
    if isinstance(parsed := from_cell(value), list):
        return parsed
    if isinstance(value, str) and re.match(r"""\s*\[\s*["'“]""", value):
        raise RowError(f"{value!r:.80} begins like a list but cannot be read as one. Write it as JSON.")
    return [value]


def _id(fields: Fields) -> str | int | None:
    value = next((fields[name] for name in IDS if str(fields.get(name, "")).strip()), None)
    if value is None or isinstance(value, int):
        return value
    whole = re.fullmatch(r"(\d+)\.0", str(value).strip())  # from pandas, in a column with a gap
    return int(whole[1]) if whole else str(value).strip()


def _option_columns(fields: Fields) -> str:
    """MMBench's A, B, C and D, of which the last may be blank."""
    if not {"a", "b"} <= fields.keys():
        return ""
    return "".join(letter for letter in ascii_lowercase[:10] if letter in fields)


def _choices(fields: Fields) -> tuple[str, ...]:
    listed = next((fields[name] for name in CHOICES if fields.get(name)), None)
    if listed is not None:
        options = list(listed.values()) if isinstance(listed, dict) else list_of(listed)
    else:
        last = _option_columns(fields)[-1:]
        options = [fields.get(letter) for letter in ascii_lowercase if letter <= last]
    texts = [as_text(option) for option in options]
    while texts and not texts[-1].strip():
        texts.pop()
    if len(texts) > len(ascii_uppercase):
        raise RowError(f"it has {len(texts)} options, more than there are letters. Write them into the question.")
    if len(texts) == 1 and listed is not None:
        raise RowError(f"its options are the one text {texts[0]!r:.60}. Write them as a list, or as columns A, B, C.")
    return tuple(texts)


def _answers(fields: Fields, name: str, choices: tuple[str, ...]) -> tuple[str, ...]:
    value = fields.get(name)
    if value is None or (isinstance(value, str) and not value.strip()):
        return ()
    if isinstance(value, dict):  # Arrow's form of VQAv2's list of annotators
        value = value.get("answer", value)
    # In a column of single answers, [2010, 2011] is one of ChartQA's answers and no list.
    items = list_of(value) if name.endswith("s") or isinstance(value, list) else [value]
    texts = [
        as_text(item.get("answer", item) if isinstance(item, dict) else item) for item in items if item is not None
    ]
    letters = {str(index): letter for index, letter in enumerate(ascii_uppercase[: len(choices)])}
    # ScienceQA gives the option's index. In a table that is text like any other, and an option's own text wins.
    has_numbers = any(isinstance(each, int) for column in CHOICES for each in list_of(fields.get(column)))
    is_index = isinstance(value, int) and not has_numbers
    return tuple(letters.get(text, text) if is_index or text not in choices else text for text in texts)


def _columns(fields: Fields) -> Fields:
    left_out = _NOT_KEPT | set(_option_columns(fields))
    kept = {}
    for name, value in fields.items():
        items = value if isinstance(value, list) else [value]
        if name in left_out or any(isinstance(item, dict | list | bytes) for item in items):
            continue
        if len(str(value)) <= LONGEST_KEPT:
            plain = [item if _fits_json(item) else str(item) for item in items]
            kept[name] = plain if isinstance(value, list) else plain[0]
    return kept


def _fits_json(value: Any) -> bool:
    return isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
