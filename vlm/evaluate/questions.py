"""Question files, as benchmarks ship them or in any training format."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from string import ascii_uppercase

from vlm.batch import ImageSource
from vlm.console import log, progress, warn_once
from vlm.data.conversation import Conversation, Turn
from vlm.data.formats import read_conversation
from vlm.data.formats.unread import UNREAD_REMEDY, unread_columns
from vlm.data.formats.values import Fields
from vlm.data.images import load_image
from vlm.errors import InputError, Problem, RowError
from vlm.evaluate.columns import CONVERSATIONS, IMAGES, REFERENCES, Reading, Row, as_file, id_problems, read_rows
from vlm.evaluate.record import Record
from vlm.evaluate.references import join_references


@dataclass(frozen=True)
class Question:
    record: Record
    conversation: Conversation  # ends with the user's turn; empty when the record has an error


def read_questions(
    path: str | Path, reading: Reading, answers: str | Path | None = None, limit: int | None = None, suffix: str = ""
) -> tuple[list[Question], list[Problem]]:
    """Every image is decoded here. A question that cannot be asked stays, with its reason as the record's error."""
    finder = _ImageFinder()
    rows = read_rows(path, reading)
    questions = list(islice((each for row in rows for each in _questions_of(row, finder, suffix)), limit))
    records = [question.record for question in questions]
    problems = id_problems(records)
    if answers is not None:
        records, unasked = join_references(records, answers, reading)
        if limit is None:
            problems += [each.problem(each.error or "no question matches this reference") for each in unasked]

    unreadable = _unreadable([image for each in questions for image in each.conversation.images])
    has_ids = any(record.id is not None for record in records)
    is_mixed = len({bool(record.images) for record in records if not record.error}) > 1
    for index, (question, record) in enumerate(zip(questions, records, strict=True)):
        error = record.error or next((unreadable[image] for image in record.images if image in unreadable), None)
        stand_in = f"row-{index + 1}" if has_ids else index + 1
        # The hub's test splits hold blanks in the place of answers.
        references = record.answers if any(answer.strip() for answer in record.answers) else ()
        record = replace(record, id=stand_in if record.id is None else record.id, answers=references, error=error)
        if is_mixed:
            record = replace(record, columns={"has_image": bool(record.images)} | record.columns)
        questions[index] = Question(record, Conversation(()) if error else question.conversation)
    if all(question.record.error for question in questions):
        first = questions[0].record
        raise InputError(f"None of the {len(questions):,} questions can be asked. {first.problem(str(first.error))}")
    return questions, problems


def check_sight(records: Sequence[Record], sees: bool, model: str) -> None:
    file, shown = records[0].file, any(record.images for record in records)
    if shown and not sees:
        raise InputError(f"{file} has images, and {model} reads only text. Name a vision-language model.")
    if sees and not shown:
        log.warning(f"No question has an image in {file}. If they should, name that column `image`.")


class _ImageFinder:
    """Finds the images that rows name by a number instead of a path."""

    def __init__(self) -> None:
        self._folders: dict[Path, dict[str, str]] = {}
        self._by_index: dict[str, str] = {}

    def resolve(self, fields: Fields, folder: Path) -> dict[str, object]:
        """The `image` column that the row means, or nothing if it names its images as a training row may."""
        if "index" in fields and str(fields.get("image")) in self._by_index:  # MMBench stores a picture only once
            return {"image": self._by_index[str(fields["image"])]}
        if fields.get("imgname") and not fields.get("image"):  # ChartQA
            return {"image": fields["imgname"]}
        if any(fields.get(name) for name in IMAGES) or fields.get("image_id", "") == "":
            return {}
        with suppress(RowError):
            if read_conversation(fields, folder, need_answer=False).images:
                return {}
        name = self._names_in(folder).get(str(fields["image_id"]))
        if name is None:
            raise RowError(f"no file in {folder} is image {fields['image_id']}. Name its folder as --images.")
        return {"image": name}

    def remember(self, row: Row, conversation: Conversation) -> None:
        if "index" in row.fields and conversation.images:
            self._by_index[str(row.fields["index"])] = str(as_file(conversation.images[0]))

    def _names_in(self, folder: Path) -> dict[str, str]:
        """By stem, and COCO_val2014_000000000042.jpg by 42 too."""
        if folder not in self._folders:
            files = sorted(folder.glob("*.*"))
            numbered = {found[1]: file.name for file in files if (found := re.search(r"(?:^|_)0*(\d+)$", file.stem))}
            self._folders[folder] = numbered | {file.stem: file.name for file in files}
        return self._folders[folder]


def _questions_of(row: Row, finder: _ImageFinder, suffix: str) -> Iterator[Question]:
    """One for a row with its own references, else one for each answer in its conversation, after the true history."""
    try:
        record = row.record()
        turns = _conversation(row, finder).turns
        ends = [at for at, turn in enumerate(turns) if at and turn.role == "assistant" and turn.supervised]
        if turns[-1].role == "user" and (record.answers or not ends):
            asked = [(len(turns), record.answers or row.record(["label"]).answers)]
        elif record.answers or not ends:
            asked = [(len(turns) - 1, record.answers)]
        else:
            asked = [(end, (turns[end].text,)) for end in ends]
        if any(turns[end - 1].role != "user" for end, _ in asked):
            raise RowError("an answer does not follow a question. Let the turns alternate.")
    except RowError as error:
        yield Question(_with_references(row.failed(error), row), Conversation(()))
        return
    for number, (end, references) in enumerate(asked, 1):
        *history, last = turns[:end]
        posed = (*history, _posed(last, str(row.fields.get("hint", "")).strip(), record.choices, suffix))
        conversation = Conversation(tuple(map(_with_files, posed)))
        images = tuple(image.key for image in conversation.images)
        name = record.id if len(asked) == 1 or record.id is None else f"{record.id}#{number}"
        yield Question(replace(record, id=name, question=last.text, images=images, answers=references), conversation)
    _warn_of_unused(row, record, Conversation(posed), turns[-1])


def _warn_of_unused(row: Row, record: Record, asked: Conversation, last: Turn) -> None:
    for name in unread_columns(row.fields, asked):
        warn_once(f"{row.file}: the model will not see `{name}`. {UNREAD_REMEDY}")
    has_rival = last.role == "assistant" and last.text.strip() and record.answers and last.text not in record.answers
    if has_rival and (name := next(name for name in REFERENCES if name in row.fields)) not in ("answer", "answers"):
        warn_once(f"{row.file} is scored against `{name}`, though training would read another column as the answer.")


def _with_references(record: Record, row: Row) -> Record:
    try:
        return replace(record, answers=row.record((*REFERENCES, "label")).answers)
    except RowError:
        return record


def _conversation(row: Row, finder: _ImageFinder) -> Conversation:
    fields = {name: value for name, value in row.fields.items() if name not in REFERENCES}
    if "text" in fields and not any(name in fields for name in CONVERSATIONS):  # LLaVA's question files
        fields["question"] = fields["text"]
    fields |= finder.resolve(fields, row.image_folder)
    finder.remember(row, conversation := read_conversation(fields, row.image_folder, need_answer=False))
    return conversation


def _with_files(turn: Turn) -> Turn:
    parts = (part if isinstance(part, str) else ImageSource(as_file(part)) for part in turn.parts)
    return replace(turn, parts=tuple(parts))


def _posed(turn: Turn, hint: str, choices: Sequence[str], suffix: str) -> Turn:
    """The turn as written, then the suffix. The hint and the options are added unless it holds them."""
    options = [f"{letter}. {text}" for letter, text in zip(ascii_uppercase, choices, strict=False) if text]
    lines = [] if all(option in turn.text for option in options) else options
    hint = "" if hint in turn.text else hint
    if suffix and not turn.text.rstrip().endswith(suffix):
        lines = [*lines, suffix]
    parts = list(turn.parts)
    first_text = next((at for at, part in enumerate(parts) if isinstance(part, str)), None)
    if hint and first_text is not None:
        parts[first_text] = f"{hint}\n{parts[first_text]}"
    if lines:
        ending = [str(parts.pop())] if parts and isinstance(parts[-1], str) else []
        parts.append("\n".join(ending + lines))
    return replace(turn, parts=tuple(parts))


def _unreadable(images: Sequence[ImageSource]) -> dict[str, str]:
    """Why each image that cannot be decoded cannot."""

    def fault(image: ImageSource) -> str | None:
        try:
            load_image(image)
        except RowError as error:
            return str(error)
        return None

    distinct = {image.key: image for image in images}
    faults: dict[str, str] = {}
    pool = ThreadPoolExecutor(4)
    try:
        with progress("Checking images", len(distinct)) as advance:
            for key, reason in zip(distinct, pool.map(fault, distinct.values()), strict=True):
                faults |= {key: reason} if reason else {}
                advance()
    finally:
        pool.shutdown(cancel_futures=True)
    if faults:
        log.warning(f"{len(faults):,} of {len(distinct):,} images cannot be read. Their questions count as wrong.")
    return faults
