"""Reads a row in any of the usual instruction formats. The format follows from each row's own keys."""

import ast
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vlm.batch import ImageSource
from vlm.data.conversation import Conversation, Role, Turn
from vlm.data.images import image_source
from vlm.data.rows.names import plain_name, plain_names
from vlm.errors import RowError

MAX_CHARACTERS = 4_000_000  # about a million tokens

TURN_LISTS = ("conversations", "messages", "conversation", "texts", "dialog", "dialogue", "turns", "chat")
# Each question key, with the answer key that is preferred beside it.
QUESTIONS = {
    "question": "answer",
    "query": "response",
    "prompt": "completion",
    "instruction": "output",
    "user": "assistant",
    "human": "assistant",
    "problem": "solution",
    "input": "output",
}
ANSWERS = (*dict.fromkeys(QUESTIONS.values()), "gpt", "bot", "multiple_choice_answer", "answers", "caption")
IMAGES = ("images", "image")
OTHER_IMAGES = ("image_path", "image_paths", "image_file", "image_url", "image_name", "img", "img_path")
MAYBE_IMAGES = ("file_name", "filename", "file", "path", "photo", "picture")  # when the value looks like one
ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "chatgpt"), "assistant"),
}
# Keys, roles and types of content that no model here can learn from.
REFUSED = {
    **dict.fromkeys(("video", "videos", "video_url", "input_video"), "video"),
    **dict.fromkeys(("audio", "audios", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("tool", "tools", "tool_call", "tool_calls", "tool_use", "tool_result"), "tool calls"),
    **dict.fromkeys(("tool_response", "function", "functions", "function_call", "observation"), "tool calls"),
}

_PLACEHOLDER = re.compile(r"(?:\r?\n)?<image>(?:\r?\n)?")
_IMAGE_NAME = re.compile(r"\.(jpe?g|png|gif|bmp|webp|tiff?|avif)\s*$", re.IGNORECASE)

Fields = dict[str, Any]


@dataclass(frozen=True)
class _Draft:
    """A turn before the row's images are dealt out. None is a place for the next of them."""

    role: Role
    parts: list[str | ImageSource | None]
    supervised: bool = True


def read_conversation(row: Fields, image_folder: Path, need_answer: bool = True) -> Conversation:
    """Raises RowError for a row that cannot be used. No image is opened."""
    fields = plain_names(row)
    _refuse_unsupported(fields)
    drafts = list(_drafts(fields, image_folder))
    if not any(draft.role == "user" for draft in drafts):
        raise RowError("the conversation has no user turn. Add the question.")
    system = fields.get("system") or fields.get("system_prompt")
    if not _is_empty(system) and drafts[0].role != "system":
        drafts.insert(0, _Draft("system", _parts(system, image_folder)))
    conversation = Conversation(tuple(_place_images(drafts, _row_images(fields, image_folder))))
    _check(conversation, need_answer)
    return conversation


def _drafts(fields: Fields, folder: Path) -> Iterator[_Draft]:
    for key in TURN_LISTS:
        if not _is_empty(fields.get(key)):
            yield from _turn_list(fields[key], key, folder)
            return
    if not any(key in fields for key in (*QUESTIONS, "caption")):
        keys = ", ".join(fields)[:200] or "none"
        raise RowError(
            f"the row holds no conversation; its keys with a value are: {keys}. Give it `conversations`, `messages`, "
            "`question` and `answer`, or `instruction` and `output`."
        )
    if not _is_empty(fields.get("history")):
        yield from _turn_list(fields["history"], "history", folder)
    yield from _exchange(fields, folder)


def _turn_list(value: Any, key: str, folder: Path) -> Iterator[_Draft]:
    items = _from_cell(value)
    if isinstance(items, dict) and all(isinstance(column, list) for column in items.values()):
        items = [dict(zip(items, cells, strict=False)) for cells in zip(*items.values(), strict=False)]  # by column
    if not isinstance(items, list):
        raise RowError(f"`{key}` must be a list of turns, not {value!r:.80}.")
    for item in items:
        if isinstance(item, list) and len(item) == 2:
            item = {"user": item[0], "assistant": item[1]}
        fields = plain_names(item) if isinstance(item, dict) else {}
        _refuse_unsupported(fields)
        if "role" in fields or "from" in fields:
            yield _message(fields, folder)
        elif any(name in fields for name in QUESTIONS):
            if not _is_empty(fields.get("system")):
                yield _Draft("system", _parts(fields["system"], folder))
            yield from _exchange(fields, folder)
        else:
            raise RowError(f"a turn needs `role` and `content`, or `from` and `value`, but one is {item!r:.80}.")


def _message(fields: Fields, folder: Path) -> _Draft:
    speaker = str(fields.get("role", fields.get("from")))
    role = plain_name(speaker)
    _refuse_unsupported({role: True})
    if role not in ROLES:
        raise RowError(f"the role {speaker!r:.40} is unknown. Use system, user or assistant.")
    content = next((fields[key] for key in ("content", "value", "text") if key in fields), None)
    if ROLES[role] == "user" and _is_empty(content):
        raise RowError("a question is empty. Fill it in, or remove the turn.")
    return _Draft(ROLES[role], _parts(content, folder), ROLES[role] != "assistant" or _is_supervised(fields))


def _exchange(fields: Fields, folder: Path) -> Iterator[_Draft]:
    """A question and its answer that stand side by side."""
    asked = next((key for key in QUESTIONS if not _is_empty(fields.get(key))), None)
    answered = next((key for key in (QUESTIONS.get(asked or ""), *ANSWERS) if not _is_empty(fields.get(key or ""))), "")
    question, answer = fields.get(asked or ""), fields.get(answered or "")
    if asked is None and answered != "caption":
        raise RowError("the question is empty. Fill it in, or remove the row.")
    if _is_messages(question):  # only the completion of such a prompt is learned
        yield from (
            replace(draft, supervised=draft.role != "assistant") for draft in _turn_list(question, "prompt", folder)
        )
    else:
        details = [fields.get(key) for key in ("input", "context")] if asked == "instruction" else []
        extra = [f"\n{_text(detail)}" for detail in details if not _is_empty(detail)]
        yield _Draft("user", _parts(question, folder) + list(extra))
    if _is_messages(answer):
        yield from _turn_list(answer, "completion", folder)
    elif answer is not None:
        yield _Draft("assistant", _parts(_commonest(answer) if answered == "answers" else answer, folder))


def _commonest(answers: Any) -> Any:
    """The answer that most annotators gave."""
    answers = _from_cell(answers)
    if not isinstance(answers, list):
        return answers
    texts = [_text(answer.get("answer", answer) if isinstance(answer, dict) else answer) for answer in answers]
    return max(dict.fromkeys(texts), key=texts.count, default=None)


def _parts(content: Any, folder: Path) -> list[str | ImageSource | None]:
    if isinstance(content, list) and len(content) > 1 and not any(isinstance(item, dict) for item in content):
        raise RowError(f"a turn is the list {content!r:.80}. Make it one text, or name several references `answers`.")
    parts: list[str | ImageSource | None] = []
    for item in content if isinstance(content, list) else [] if content is None else [content]:
        if not isinstance(item, dict):
            parts.append(_text(item))
            continue
        fields = plain_names(item)
        kind = plain_name(str(fields.get("type", "text" if "text" in fields else next(iter(fields), ""))))
        _refuse_unsupported({kind: True})
        if kind in ("text", "input_text", "output_text"):
            parts.append(_text(fields.get("text", fields.get("content", fields.get("value")))))
        elif kind in ("image", "image_url", "input_image"):
            named = [fields[key] for key in ("image", "image_url", "url", "path") if not _is_empty(fields.get(key))]
            parts.append(image_source(named[0], folder) if named else None)
        else:
            raise RowError(f"the content {item!r:.80} is neither text nor an image. Remove it.")
    return parts


def _row_images(fields: Fields, folder: Path) -> list[ImageSource]:
    def sources(key: str) -> list[ImageSource]:
        value = _from_cell(fields.get(key))
        return [
            image_source(one, folder) for one in (value if isinstance(value, list) else [value]) if not _is_empty(one)
        ]

    several, single = map(sources, IMAGES)
    if several and single and single[0] not in several:
        raise RowError("`image` and `images` name different images. Keep one of the two.")
    if several or single:
        return several or single
    likely = [key for key in MAYBE_IMAGES if isinstance(fields.get(key), str) and _IMAGE_NAME.search(fields[key])]
    return next(filter(None, (sources(key) for key in (*OTHER_IMAGES, *likely) if key in fields)), [])


def _place_images(drafts: list[_Draft], images: list[ImageSource]) -> Iterator[Turn]:
    """Deals the row's images out to its image parts, else to its `<image>` marks, else puts them in front."""
    if any(not isinstance(part, str) for draft in drafts if draft.role != "user" for part in draft.parts):
        raise RowError("an image stands in an answer or a system prompt. Move it to a user turn.")
    inline = [part for draft in drafts for part in draft.parts if isinstance(part, ImageSource)]
    if all(isinstance(part, str) for draft in drafts for part in draft.parts):
        drafts = [
            replace(draft, parts=list(_split(draft.parts))) if draft.role == "user" else draft for draft in drafts
        ]
    places = sum(part is None for draft in drafts for part in draft.parts)
    if not places and not inline:
        next(draft for draft in drafts if draft.role == "user").parts[:0] = images
    elif places != len(images) and (places or images != inline):
        found = f"{_count(places or len(inline), 'image placeholder')} but {_count(len(images), 'image')}"
        raise RowError(f"the row has {found}. Give each image one <image>, or leave them all out.")
    waiting = iter(images)
    for draft in drafts:
        parts: list[str | ImageSource] = []
        for part in draft.parts:
            if isinstance(part, str) and parts and isinstance(parts[-1], str):
                parts[-1] += part
            elif part != "":
                parts.append(next(waiting) if part is None else part)
        if parts or draft.role != "system":
            yield Turn(draft.role, tuple(parts), draft.supervised)


def _split(texts: list[Any]) -> Iterator[str | None]:
    first, *others = _PLACEHOLDER.split("".join(texts))
    yield first
    for text in others:
        yield from (None, text)


def _check(conversation: Conversation, need_answer: bool) -> None:
    text = "".join(turn.text for turn in conversation.turns)
    if len(text) > MAX_CHARACTERS:
        raise RowError(f"the row has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Split it.")
    if half := re.search(r"[\ud800-\udfff]", text):
        raise RowError(f"the text holds {half[0]!a}, half of a character that was cut in two. Remove it.")
    if not any(turn.parts for turn in conversation.turns if turn.role == "user"):
        raise RowError("the question is empty. Fill it in, or remove the row.")
    answers = [turn.text for turn in conversation.turns if turn.role == "assistant" and turn.supervised]
    if need_answer and not answers:
        raise RowError("the row has no answer to learn from. Add one, or remove the row.")
    if need_answer and not all(answer.strip() for answer in answers):
        raise RowError("an answer is empty. Fill it in, or remove the turn.")


def _refuse_unsupported(fields: Fields) -> None:
    for key in fields:
        if key in REFUSED and not _is_empty(_from_cell(fields[key])):
            raise RowError(f"the row has {REFUSED[key]} (`{key}`), but only text and images are supported. Remove it.")


def _is_supervised(fields: Fields) -> bool:
    for key in ("weight", "loss", "train"):
        flag = str(fields.get(key, 1)).strip().lower()
        if re.fullmatch(r"false|0(\.0*)?", flag):
            return False
        if not re.fullmatch(r"true|1(\.0*)?", flag):
            raise RowError(f"a turn has `{key}` {flag:.40}, but a turn is learned or not. Use 1 or 0.")
    return True


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) and "role" in item for item in value)


def _is_empty(value: Any) -> bool:
    if isinstance(value, dict):  # Arrow's form of an absent mapping
        return all(map(_is_empty, value.values()))
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _text(value: Any) -> str:
    if isinstance(value, dict | list | bytes):
        raise RowError(f"{value!r:.80} stands where text belongs. Write it as a string.")
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _from_cell(value: Any) -> Any:
    """A table's cell holds a list or a mapping as JSON, or as pandas prints it."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
