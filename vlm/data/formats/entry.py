"""A row as a conversation with its references. The format follows from the row's own keys."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from vlm.batch import ImageSource
from vlm.data.boxes.notation import in_pixels
from vlm.data.conversation import BOX, NAME, Conversation
from vlm.data.formats.answers import answer_keys, question_key, read_answers, read_captions
from vlm.data.formats.checks import refuse_malformed, refuse_other_purposes, refuse_unread
from vlm.data.formats.clips import PLACE, listed_clips, place_clips, set_aside
from vlm.data.formats.columns import CAPTIONS_AT_A_PINCH, OPTIONS, QUESTIONS, REFERENCES, layout_of
from vlm.data.formats.conventions import Conventions, Inferences, with_roles
from vlm.data.formats.images import located, refuse_unused, usual_columns
from vlm.data.formats.objects import with_objects
from vlm.data.formats.options import Options, read_options
from vlm.data.formats.placement import place_images, with_images, without_marks
from vlm.data.formats.tools import paired, read_tools
from vlm.data.formats.turns import TurnReader, refuse_unsupported, turn_list_key
from vlm.data.formats.values import Fields, is_blank, list_of
from vlm.data.rows.names import plain_names
from vlm.errors import RowError, without_secrets


@dataclass(frozen=True)
class Entry:
    conversation: Conversation  # which may end with a question
    references: tuple[str, ...]  # for the last question, if columns give them
    is_each_turn_asked: bool  # false where a column is called the reference
    options: tuple[str, ...]
    question: str  # the last, without its context, hint and options


def read_conversation(row: Fields, image_folder: Path, need_answer: bool = True) -> Conversation:
    """A row that comes from no file."""
    conventions = Conventions(image_folder, purpose="train" if need_answer else "eval")
    return read_entry(plain_names(row), conventions, Inferences()).conversation


def read_entry(fields: Fields, conventions: Conventions, inferences: Inferences, caption: int = 0) -> Entry:
    """Raises RowError for a row that cannot be used. `caption` chooses among several. No image is opened."""
    clips, fields = listed_clips(given := fields, conventions.folder)
    refuse_unsupported(fields, read=["tools"])
    fields = with_roles(fields, conventions, inferences)
    if not _holds_conversation(fields, conventions):
        raise _no_conversation(given)
    reader = TurnReader(conventions, inferences)
    script = reader.script(fields)
    if script.drafts[0].role != "system":
        script.drafts[:0] = reader.system(fields)
    drafts, inline = set_aside(script.drafts)
    drafts, images = with_images(fields, replace(script, drafts=drafts), conventions, inferences)
    for answer in script.answers.learned[caption : caption + 1]:
        drafts += reader.answer(answer, fields)
    offered = "tools"
    if any(draft.calls for draft in drafts):
        drafts = list(paired(drafts))
        offered = "functions" if is_blank(fields.get("tools")) else offered  # only beside calls is that name sure
    tools = read_tools(fields[offered], offered, conventions.pads) if offered in fields else ()
    turns = place_clips(tuple(place_images(drafts, images.images)), inline, clips)
    first = with_objects(Conversation(turns, tools), fields)
    if not script.asked and not first.images:
        raise _no_conversation(given)
    if conventions.purpose == "train":
        refuse_other_purposes(fields, first, inferences)
    if "image" not in conventions.named:
        refuse_unused(fields, images, first.images, conventions.folder)
    refuse_malformed(first, need_answer=conventions.purpose == "train")
    refuse_unread(fields, script, first, conventions)
    is_each = not any(key in REFERENCES for key in script.answers.columns)
    question = script.question.replace("<video>", "").replace(PLACE, "") if clips or inline else script.question
    return Entry(first, script.answers.references, is_each, script.options.texts, without_marks(question))


def _holds_conversation(fields: Fields, conventions: Conventions) -> bool:
    if turn_list_key(fields) or layout_of(tuple(fields)).captions or conventions.named & {"answer", "answers"}:
        return True
    # MMMU-Pro shows the question in the image.
    only_options = () if conventions.has_questions else OPTIONS
    return not fields.keys().isdisjoint((*QUESTIONS, "text", *CAPTIONS_AT_A_PINCH, *only_options))


def _no_conversation(fields: Fields) -> RowError:
    keys = ", ".join(key for key in fields if not key.startswith("http"))[:200] or "none"
    return RowError(
        f"the row holds no conversation; its keys with a value are: {keys}. Give it `conversations`, `messages`, "
        "`question` and `answer`, or `image` and `caption`, or say what its columns mean with data.columns."
    )


class Glance(NamedTuple):
    """What scoring needs of a row. Other programs' predictions need not hold a conversation, nor have their images."""

    question: str
    references: tuple[str, ...]
    options: tuple[str, ...]
    images: list[ImageSource | str]  # a text stands for one that cannot be a file, such as a URL


def glance(fields: Fields, conventions: Conventions, turns_answer: bool = True) -> Glance:
    """Unless `turns_answer`, a conversation ends with the prediction, and gives no reference."""
    fields = with_roles(fields, conventions, inferences := Inferences())
    asked, options = question_key(fields), read_options(fields)
    options = options if options.are_sure or conventions.names_options else Options()
    keys = answer_keys(fields, asked, conventions)
    references = read_answers(fields, keys, options, conventions, inferences).references
    question = fields[asked] if isinstance(fields.get(asked), str | int | float) else ""
    if turn_list_key(fields):
        with suppress(RowError):
            script = TurnReader(conventions, inferences).script(fields)
            question, last = question or without_marks(script.question), script.drafts[-1]
            references = references or (last.text,) * (turns_answer and last.role == "assistant" and not last.calls)
    elif not references and not question:
        references = read_captions(fields, conventions, inferences).references
    if not is_blank(fields.get("objects")):
        question, references = _filled(str(question), references, fields, conventions)
    return Glance(str(question), references, options.texts, _images(fields, conventions))


def _filled(
    question: str, references: tuple[str, ...], fields: Fields, conventions: Conventions
) -> tuple[str, tuple[str, ...]]:
    """With names and pixels for their marks, as an evaluation writes them. Only the image says where boxes lie."""
    is_answer_marked = any(mark in each for each in references for mark in (BOX, NAME))
    if not (is_answer_marked or BOX in question or NAME in question):
        return question, references
    try:
        turns = in_pixels(read_entry(fields, conventions, Inferences()).conversation).turns
    except RowError:
        if is_answer_marked:
            raise
        return question, references
    asked = next((turn.text for turn in reversed(turns) if turn.role == "user"), question)
    return asked, (turns[-1].text,) if is_answer_marked else references


def _images(fields: Fields, conventions: Conventions) -> list[ImageSource | str]:
    key = next(iter(usual_columns(fields)), "imgname")
    images: list[ImageSource | str] = []
    for value in (each for each in list_of(fields.get(key)) if not is_blank(each)):
        try:
            images.append(located(value, conventions.folder))
        except RowError:
            images.append(without_secrets(str(value)))
    return images
