"""Excel workbooks."""

import datetime
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import openpyxl
from openpyxl.utils import coordinate_to_tuple, range_boundaries

from vlm.data.rows.file import Row, RowFile
from vlm.data.rows.jsonfiles import converted_rows
from vlm.data.rows.names import KNOWN_NAMES, plain_name
from vlm.data.rows.number_formats import formatted
from vlm.data.rows.store import Stored
from vlm.data.rows.tables import find_header, table_rows
from vlm.errors import InputError, RowError, did_you_mean

_ESCAPE = re.compile(r"_x(00[01][0-9A-F]|005F)_")  # a control character, or the _ of text that looks like one
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
# A program that writes formulas leaves them without values. One that gave an empty text has the type `str`.
_UNCOMPUTED = re.compile(rb'<c r="([A-Z]+\d+)"(?![^<>]*t="str")[^<>]*><f\b[^<]*(?:</f>)?(?:<v ?/>|<v></v>)?</c>')


class _ErrorValue(str):
    """What a failed formula shows, such as #REF!. It is empty for one that was never computed."""


def open_workbook(stored: Stored, sheet: str | None) -> RowFile:
    return converted_rows(stored, _workbook_rows(stored, sheet), sheet, is_table=True)


def _workbook_rows(stored: Stored, wanted: str | None) -> Iterator[Row | RowError]:
    name = str(stored.origin)
    # Given a path, openpyxl would judge the file by its extension. Its warnings are about styles.
    with stored.path.open("rb") as stream, warnings.catch_warnings(action="ignore"):
        try:
            sheet = _choose_sheet(openpyxl.load_workbook(stream, read_only=True, data_only=True), wanted, name)
            for row in table_rows(_records(sheet), find_header(_records(sheet)), name):
                yield row if isinstance(row, RowError) else _without_errors(row)
        except InputError:
            raise
        except Exception as error:  # from the zip, XML and workbook layers
            remedy = "Unpack it if it is an archive, or save it as .xlsx or CSV."
            raise InputError(f"{name} cannot be read as an Excel workbook ({error}). {remedy}") from None


def _choose_sheet(workbook: Any, wanted: str | None, name: str) -> Any:
    sheets = {sheet.title: sheet for sheet in workbook.worksheets}
    if wanted is not None:
        matches = [title for title in sheets if title.strip().casefold() == wanted.strip().casefold()]
        if not matches:
            raise InputError(f"{name} has no sheet {wanted!r}. {did_you_mean(wanted, sheets)}")
        return sheets[matches[0]]
    headers = {title: find_header(_records(sheet)) for title, sheet in sheets.items()}
    merit = {title: (min(header.known, 2), min(header.width, 2)) for title, header in headers.items()}
    best = [title for title in sheets if merit[title] == max(merit.values())]
    if len(best) > 1 and headers[best[0]].width:
        raise InputError(f"{name} has data on the sheets {', '.join(map(repr, best))}. Choose one with data.sheet.")
    return sheets[best[0]]


def _records(sheet: Any) -> Iterator[list[str]]:
    """Each row's cells as text. A cell merged downwards, such as an image beside its questions, is in each row."""
    continued = defaultdict(list)  # row number: the columns that repeat the row above
    with sheet._get_source() as source:  # a streamed sheet offers neither its merged cells nor its formulas
        xml = source.read()
    for cells in _MERGED.findall(xml):
        column, top, _, bottom = range_boundaries(cells.decode())
        for number in range(top + 1, bottom + 1):
            continued[number].append(column - 1)
    uncomputed = {coordinate_to_tuple(cell.decode()) for cell in _UNCOMPUTED.findall(xml)}
    del xml
    sheet.reset_dimensions()  # some programs state them wrongly
    above: list[str] = []
    for number, row in enumerate(sheet.iter_rows(), 1):
        texts = [_ErrorValue() if (number, at) in uncomputed else _shown(cell) for at, cell in enumerate(row, 1)]
        for column in continued.get(number, ()):
            if column < len(above):
                texts += [""] * (column + 1 - len(texts))
                texts[column] = above[column]
        yield (above := texts)


def _shown(cell: Any) -> str:
    """The text that a cell shows, so that 7 in the format 000 is 007. Dates are written the ISO way."""
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return _ErrorValue(value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, int | float):
        return formatted(value, cell.number_format or "")
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), str(value)).replace("\r\n", "\n")


def _without_errors(row: Row) -> Row | RowError:
    for column, text in row.items():
        if isinstance(text, _ErrorValue) and plain_name(column) in KNOWN_NAMES:
            if not text:
                return RowError(f"the {column} cell is a formula with no saved value. Save the workbook in Excel.")
            return RowError(f"the {column} cell shows the spreadsheet error {text}. Correct its formula.")
    return row
