"""Predictions in the forms that evaluation servers take."""

import json
from collections.abc import Sequence
from pathlib import Path
from string import ascii_uppercase

from vlm.evaluate.benchmark import Benchmark
from vlm.evaluate.normalize import vqa_form
from vlm.evaluate.record import Record
from vlm.files import publishing, write_text

USUAL_FORMAT = {"vqa": "evalai", "anls": "rrc"}


def write_submission(folder: Path, records: Sequence[Record], benchmark: Benchmark) -> Path:
    """A question that could not be asked gets an empty answer, since servers refuse a file that lacks one."""
    form = benchmark.submission or USUAL_FORMAT.get(benchmark.metric, "plain")
    if form == "mmbench":
        return _write_workbook(folder / "submission.xlsx", records)
    if form == "evalai":  # VQAv2's server leaves an answer unnormalised where all annotators agree
        rows = [{"question_id": _number(each.id), "answer": vqa_form(each.prediction or "")} for each in records]
    elif form == "rrc":
        rows = [{"questionId": _number(each.id), "answer": each.prediction or ""} for each in records]
    else:
        rows = [{"question_id": each.id, "answer": each.prediction or ""} for each in records]
    write_text(path := folder / "submission.json", json.dumps(rows))
    return path


def _number(name: str | int | None) -> str | int | None:
    """Servers compare ids as integers, and tables hold them as text."""
    return int(name) if isinstance(name, str) and name.isdecimal() else name


def _write_workbook(path: Path, records: Sequence[Record]) -> Path:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, Cell, WriteOnlyCell

    def cell(value: str | int | None) -> Cell | int | None:
        if not isinstance(value, str):
            return value
        text = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("", value))
        text.data_type = "s"  # never a formula
        return text

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet()
    letters = ascii_uppercase[: max(4, *(len(record.choices) for record in records))]
    sheet.append(["index", "question", *letters, "prediction", "split"])
    for record in records:
        options = [*record.choices, *[None] * (len(letters) - len(record.choices))]
        row = [_number(record.id), record.question, *options, record.prediction or "", record.columns.get("split")]
        sheet.append([cell(value) for value in row])
    with publishing(path) as scratch:
        workbook.save(scratch)
    return path
