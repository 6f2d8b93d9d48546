"""Rows from whatever container they come in, detected from its content. Importing this does not import torch."""

import re
from pathlib import Path

from vlm.config.recipe import DataSection, Source
from vlm.data.rows.encoding import reading
from vlm.data.rows.file import RowFile
from vlm.data.rows.jsonfiles import is_json, open_json
from vlm.data.rows.listing import is_hub_id, list_files
from vlm.data.rows.names import plain_name, plain_names
from vlm.data.rows.splits import select_split
from vlm.data.rows.store import Stored, content_digest, unzipped
from vlm.data.rows.tables import open_delimited
from vlm.errors import InputError

__all__ = [
    "RowFile",
    "content_digest",
    "is_hub_id",
    "list_files",
    "open_file",
    "open_rows",
    "plain_name",
    "plain_names",
]

_UNREAD = {
    rb"\xd0\xcf\x11\xe0": "an old or password-protected Excel workbook. Save it as .xlsx or CSV",
    rb"\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY|(?s:.{257})ustar": "packed with something other than gzip. Unpack it",
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|%PDF-": "a picture or a document. Name the file that holds the rows",
    rb"version https://git-lfs": "only a Git LFS pointer. Run `git lfs pull`",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page or XML. Download the raw data file, or save it as JSON or CSV",
}


def open_rows(source: Source, data: DataSection | None = None) -> list[RowFile]:
    """The files of the source's split, whole: applying `source.fraction` is up to the caller."""
    if is_hub_id(source.path):
        from vlm.data.rows.hub import open_hub

        return [open_hub(source)]
    return [open_file(path, data) for path in select_split(source, list_files(source.path))]


def open_file(path: Path, data: DataSection | None = None) -> RowFile:
    data = data or DataSection(train=str(path))
    with reading(path):
        stored = unzipped(Stored(path, path, content_digest(path)))
        with stored.path.open("rb") as stream:
            head = stream.read(512)
        for signature, what in _UNREAD.items():
            if re.match(signature, head):
                raise InputError(f"{path} is {what}.")
        # pyarrow and openpyxl are slow to import, and most data needs neither.
        if head.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
            from vlm.data.rows.arrow import ArrowRows

            return ArrowRows(stored)
        if head.startswith(b"PK\x03\x04"):
            from vlm.data.rows.workbooks import open_workbook

            return open_workbook(stored, data.sheet)
        stored = stored.in_utf8(data.encoding)
        return open_json(stored) if is_json(stored) else open_delimited(stored, data.delimiter)
