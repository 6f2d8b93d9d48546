"""Tables as people keep them: a header somewhere near the top, and every cell as the text that it shows."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from vlm.console import warn_once
from vlm.data.rows.file import MAX_ROW_BYTES, Row, RowFile
from vlm.data.rows.formulas import RESULTS, unguarded
from vlm.data.rows.jsonfiles import converted_rows
from vlm.data.rows.names import IMAGE_SUFFIX, KNOWN_NAMES, plain_name
from vlm.data.rows.store import BLOCK, Stored, cached_json
from vlm.errors import InputError, RowError

DELIMITERS = (",", ";", "\t", "|")
HEADER_WITHIN = 50  # records

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))  # a cell may hold an image

# Flickr8k's captions and most transcripts for OCR have no header, and no quoting.
CAPTION_LINE = re.compile(rf"([^\t,;|\"]+?{IMAGE_SUFFIX})(?:#\d+)?([\t,;| ]) *(\S.*)", re.IGNORECASE)

Record = list[str] | RowError


class Header(NamedTuple):
    position: int  # among the records
    cells: list[str]

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def known(self) -> int:
        return len(KNOWN_NAMES & {plain_name(cell) for cell in self.cells if len(cell) < 100})


def find_header(records: Iterable[Record]) -> Header:
    """The first record with the most known names, or else the first that is as wide as the table."""
    top = enumerate(islice(records, HEADER_WITHIN))
    candidates = [Header(position, cells) for position, cells in top if isinstance(cells, list) and not _blank(cells)]
    if not candidates:
        return Header(0, [])
    usual_width = Counter(each.width for each in candidates).most_common(1)[0][0]
    first_wide = next(each for each in candidates if each.width >= usual_width)
    best = max(candidates, key=lambda each: (each.known, each.width >= usual_width))
    # One known word is as likely to be a title or an answer.
    return best if best.known > 1 else first_wide


def table_rows(records: Iterable[Record], header: Header, name: str) -> Iterator[Row | RowError]:
    """The records below the header, by its names. Columns without a name are left out."""
    columns = {index: cell.strip() for index, cell in enumerate(header.cells) if cell.strip()}
    for column, count in Counter(columns.values()).items():
        if count > 1 and plain_name(column) in KNOWN_NAMES:
            raise InputError(f"{name} has {count} columns named {column!r}. Rename or remove all but one.")
    for cells in islice(records, header.position + 1, None):
        if isinstance(cells, RowError):
            yield cells
        elif cells == header.cells and header.width > 1:
            warn_once(f"{name} repeats its header further down. Those lines are not rows.")
        elif not _blank(cells) and cells != ["```"]:  # the end of a table copied from Markdown
            yield {column: cells[index] if index < len(cells) else "" for index, column in columns.items()}


def open_delimited(stored: Stored, delimiter: str | None, quotes: bool | None) -> RowFile:
    with stored.path.open(encoding="utf-8-sig", errors="replace") as lines:
        first = lines.readline(BLOCK)
    if line := CAPTION_LINE.match(first):
        return converted_rows(stored, _caption_rows(stored, line[2]), delimiter, is_table=True)
    if quotes is None:
        cached_json(lambda: _refuse_rows_in_cells(stored, delimiter), "quotes", stored.key, delimiter)
    settings = (delimiter, "unquoted") if quotes is False else (delimiter,)
    return converted_rows(stored, _delimited_rows(stored, delimiter, quotes is not False), *settings, is_table=True)


def _caption_rows(stored: Stored, delimiter: str) -> Iterator[Row | RowError]:
    with stored.path.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
        for text in filter(str.strip, lines):
            if not (line := CAPTION_LINE.match(text)) or line[2] != delimiter:
                yield RowError(f"the line {text[:60]!r} is not an image's name and its caption. Correct or remove it.")
                continue
            caption = line[3].rstrip()
            if delimiter != "\t" and re.fullmatch(r'"(?:[^"]|"")*+"', caption):
                caption = caption[1:-1].replace('""', '"')
            elif delimiter != " " and _has_columns(caption, delimiter):
                raise InputError(f"{stored.origin} has no header. Add one that names its columns, such as `image`.")
            yield {"image": line[1], "caption": caption}


def _refuse_rows_in_cells(stored: Stored, declared: str | None) -> None:
    """Two stray quotes make one cell of all between them. A small table inside a cell looks just the same."""
    delimiter, header = _find_layout(stored, declared)
    for number, cells in enumerate(islice(_records(stored, delimiter), header.position + 1, None), 1):
        if isinstance(cells, RowError) or header.width < 2 or not any("\n" in cell for cell in cells):
            continue
        if any('"' in cell and "\n" in cell for cell in cells):  # doubled, so whoever wrote them knew about quoting
            continue
        lines = [line for line in delimiter.join(cells).split("\n") if line.strip()]
        fit = len(lines) > 1 and all(line.count(delimiter) == len(header.cells) - 1 for line in lines)
        if fit and all(_has_columns(line, delimiter) for line in lines[1:]):
            raise InputError(
                f"{stored.origin}, row {number}: a pair of quotes encloses what looks like {len(lines)} whole rows. "
                "If they are rows, set data.quotes=false. If they are one cell, set data.quotes=true."
            )


def _has_columns(text: str, delimiter: str) -> bool:
    """Whether a delimiter in the text is more than punctuation, as in `1,000` and `Yes, two`."""
    mark = re.escape(delimiter)
    return bool(re.search(rf"{mark}(?!\s|$)(?!(?<=\d.)\d)" if delimiter in ",;" else mark, text))


def _delimited_rows(stored: Stored, declared: str | None, quoted: bool) -> Iterator[Row | RowError]:
    delimiter, header = _find_layout(stored, declared)
    # Spaces around cells are the file's style if its header has them too, and otherwise part of the text.
    padded = any(cell != cell.strip() for cell in header.cells)
    if padded:
        header = find_header(_records(stored, delimiter, padded, quoted))
    width = max((index + 1 for index, cell in enumerate(header.cells) if cell.strip()), default=0)
    is_guarded = set(RESULTS) <= set(header.cells)

    def checked(cells: Record) -> Record:
        if isinstance(cells, RowError):
            return cells
        if damage := re.search(r"[\udc80-\udcff]", " ".join(cells)):
            passage = damage.string[max(damage.start() - 20, 0) : damage.end() + 20].encode(errors="replace").decode()
            return RowError(f"the row is not UTF-8 at {passage!r}. Correct it, or set data.encoding.")
        if not _blank(cells[width:]):
            remedy = f"Put quotes around text that holds {delimiter!r}, or set data.delimiter."
            return RowError(f"the row has {len(cells)} cells, but the header has {width}. {remedy}")
        return list(map(unguarded, cells)) if is_guarded else cells

    header = header._replace(cells=list(map(unguarded, header.cells))) if is_guarded else header
    yield from table_rows(map(checked, _records(stored, delimiter, padded, quoted)), header, str(stored.origin))


def _find_layout(stored: Stored, declared: str | None) -> tuple[str, Header]:
    """The delimiter that gives the most convincing header, and that header."""
    with stored.path.open(encoding="utf-8-sig", errors="replace") as lines:
        first = lines.readline(4096)
    if declared is not None:
        declared = "\t" if declared.lower() in ("tab", r"\t") else declared
        if len(declared) != 1 or declared in '"\r\n':
            raise InputError(f"data.delimiter must be one character or `tab`, not {declared!r}.")
    hint = re.match(r'"?sep=(.)', first, re.IGNORECASE)
    delimiters = [declared] if declared else [hint[1]] if hint else DELIMITERS
    headers = {delimiter: find_header(_records(stored, delimiter)) for delimiter in delimiters}
    merit = {delimiter: (header.known, header.width > 1) for delimiter, header in headers.items()}
    best = [delimiter for delimiter in delimiters if merit[delimiter] == max(merit.values())]
    # Text below the header may be full of another delimiter.
    best = [each for each in best if headers[each].position == min(headers[other].position for other in best)]
    if len(best) > 1 and headers[best[0]].width > 1:
        choices = " or ".join(map(repr, best))
        raise InputError(f"{stored.origin}: its columns could be separated by {choices}. Set data.delimiter.")
    return best[0], headers[best[0]]


def _records(stored: Stored, delimiter: str, padded: bool = False, quoted: bool = True) -> Iterator[Record]:
    """The file's records. A line with a stray quote is dealt with alone, so that it cannot swallow those after it."""
    again: list[str] = []  # lines to read once more, last first
    taken: list[str] = []  # the lines of the record being read

    def feed(lines: Iterator[str]) -> Iterator[str]:
        while line := again.pop() if again else next(lines, ""):
            taken.append(line)
            yield re.sub(r'(?<=") +$', "", line) if padded else line

    with stored.path.open(encoding="utf-8-sig", errors="surrogateescape") as stream:
        first = stream.readline()
        lines = chain(["\n" if re.match(r'"?sep=.', first, re.IGNORECASE) else first], stream)
        quote = '"' if quoted else None
        while True:
            reader = csv.reader(feed(lines), delimiter=delimiter, skipinitialspace=padded, quotechar=quote, strict=True)
            try:
                for cells in reader:
                    taken.clear()
                    yield [cell.strip() for cell in cells] if padded else cells
                return
            except csv.Error as error:
                line = taken[0].removesuffix("\n")
                again.extend(reversed(taken[1:]))
                taken.clear()
                if delimiter in "\t|":  # many programs write these without any quoting
                    yield [cell.strip() if padded else cell for cell in line.split(delimiter)]
                else:
                    remedy = 'Close its quotes, and write a quote inside them as "".'
                    yield RowError(f"the row {line[:60]!r} is not valid CSV ({error}). {remedy}")


def _blank(cells: list[str]) -> bool:
    return not any(cell.strip(" \t\n\xa0\x1a") for cell in cells)
