"""Rows as CSV or as a workbook, in which no text becomes a formula."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from vlm.data.rows.formulas import guarded
from vlm.errors import InputError

SHEET_ROWS = 1_048_575  # below the header
CELL_CHARACTERS = 32_767
EXACT_BELOW = 10**15  # a spreadsheet keeps 15 digits

# What XML cannot hold is written as _x001B_, so text that looks like that needs the same.
_NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def write_csv(target: Path, columns: Sequence[str], rows: Iterable[dict[str, Any]], is_ascii: bool) -> None:
    """Excel needs a byte order mark for all but ASCII."""

    def cell(value: Any) -> Any:
        text = _flat(value)
        return guarded(text) if isinstance(text, str) else text

    with target.open("w", encoding="utf-8" if is_ascii else "utf-8-sig", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerows(map(cell, line) for line in _lines(columns, rows))


def write_workbook(target: Path, columns: Sequence[str], rows: Iterable[dict[str, Any]]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    def cell(value: Any, number: int, column: str) -> Any:
        value = _flat(value)
        if not isinstance(value, str) and (not isinstance(value, int) or abs(value) < EXACT_BELOW):
            return value
        text = _NOT_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", str(value))
        if len(text) > CELL_CHARACTERS:
            raise InputError(
                f"Row {number}: `{column}` has {len(text):,} characters, and a workbook's cell holds "
                f"{CELL_CHARACTERS:,}. Give --out the same name with .csv or .jsonl, which keeps the answers."
            )
        written = WriteOnlyCell(sheet, text)
        written.data_type = "s"
        return written

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("predictions")
    try:
        for number, line in enumerate(_lines(columns, rows)):
            sheet.append([cell(value, number, column) for column, value in zip(columns, line, strict=True)])
    finally:
        workbook.save(target)  # which alone closes the sheet's temporary file


def _lines(columns: Sequence[str], rows: Iterable[dict[str, Any]]) -> Iterable[Iterable[Any]]:
    return chain([columns], (map(row.get, columns) for row in rows))


def _flat(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value
