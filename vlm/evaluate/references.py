"""References that come in a file of their own, as VQAv2's annotations and POPE's labels do."""

import os
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vlm.console import log
from vlm.data.formats import read_conversation
from vlm.data.formats.values import as_list, from_cell
from vlm.errors import InputError, RowError
from vlm.evaluate.columns import CONVERSATIONS, IMAGES, REFERENCES, Reading, Row, read_rows
from vlm.evaluate.record import Record

# Surest first. LLaVA's TextVQA and POPE files have ids of their own, so image and question outrank an id.
MATCHED_BY = (
    *(("path", "question", "id"), ("path", "question"), ("image", "question", "id"), ("image", "question")),
    *(("question", "id"), ("id",)),
)


def join_references(records: Sequence[Record], path: str | Path, reading: Reading) -> tuple[list[Record], list[Record]]:
    """The records with their references and the answer file's other columns, and the references left over."""
    references = [_reference(row) for row in read_rows(path, reading)]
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
        raise InputError(
            f"No row of {records[0].file} matches one of {path}, by question id or by image and question. "
            "Check that both are of the same split."
        )
    if reworded:
        log.warning(f"{reworded:,} questions read differently in {path}, and were matched by their id alone.")
    return joined, [reference for reference in references if reference not in used]


def _reference(row: Row) -> Record:
    fields = row.fields
    # LLaVA's `text` is the question where a label stands beside it, and otherwise the answer.
    labelled = any(name in fields for name in (*REFERENCES, "label"))
    try:
        record = row.record((*REFERENCES, "label") if labelled else ("text",))
    except RowError as error:
        return row.failed(error)
    if not labelled and any(name in fields for name in CONVERSATIONS):
        with suppress(RowError):  # a training format, whose last answer is the reference
            record = replace(record, answers=(read_conversation(fields, row.image_folder).turns[-1].text,))
    question = fields.get("question") or (fields.get("text") if labelled else None) or ""
    named = [each for name in IMAGES for each in as_list(from_cell(fields.get(name))) if isinstance(each, str)]
    images = tuple(str(row.image_folder / image.strip()) for image in named[:1] if 0 < len(image) < 1000)
    return replace(record, question=str(question), images=images)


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
        error=record.error or error,
    )
