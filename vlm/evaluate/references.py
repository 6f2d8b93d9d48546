"""References that come in a file of their own, as VQAv2's annotations and POPE's labels do."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePath

from vlm.console import log
from vlm.data.formats import read_conversation
from vlm.errors import InputError, RowError
from vlm.evaluate.columns import CONVERSATIONS, IMAGES, REFERENCES, Reading, Row, read_rows
from vlm.evaluate.record import Record


def join_references(records: Sequence[Record], path: str | Path, reading: Reading) -> tuple[list[Record], list[Record]]:
    """The records with their references and the answer file's other columns, and the references left over."""
    references = [_reference(row) for row in read_rows(path, reading)]
    index = defaultdict(list)
    for reference in references:
        for key in _keys(reference):
            index[key].append(reference)

    joined = []
    used: set[Record] = set()
    reworded = 0
    for record in records:
        found = next((index[key] for key in _keys(record) if key in index), None)
        if found is None:
            joined.append(record)
            continue
        reference = next((each for each in found if each not in used), found[0])
        used.update([reference, *(each for each in found if each.answers != reference.answers)])
        reworded += bool(record.question and reference.question) and _asked(record) != _asked(reference)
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
    image = next((fields[name] for name in IMAGES if isinstance(fields.get(name), str)), "")
    images = (str(row.image_folder / image),) if 0 < len(image) < 1000 else ()
    return replace(record, question=str(question), images=images)


def _keys(record: Record) -> list[Hashable]:
    """Surest first. LLaVA's TextVQA and POPE files have ids of their own, so image and question outrank an id."""
    asked = _asked(record)
    image = PurePath(record.images[0]).stem if record.images else record.columns.get("image_id", record.id)
    keys: list[Hashable] = []
    if asked and record.id is not None:
        keys.append(("id and question", str(record.id), asked))
    if asked and image is not None:
        keys.append(("image and question", str(image), asked))
    return keys if record.id is None else [*keys, ("id", str(record.id))]


def _asked(record: Record) -> str:
    """The question without the instructions that follow it."""
    return record.question.strip().partition("\n")[0].strip().casefold()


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
