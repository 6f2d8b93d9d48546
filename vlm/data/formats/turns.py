"""Finds the turns of a row, however they are spelled."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mode
from typing import Any

from vlm.batch import ImageSource
from vlm.data.conversation import Role
from vlm.data.formats.values import Fields, as_list, as_text, from_cell, is_empty
from vlm.data.images import image_source
from vlm.data.rows.names import plain_name, plain_names
from vlm.errors import RowError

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
ANSWERS = (*dict.fromkeys(QUESTIONS.values()), "gpt", "bot", "multiple_choice_answer", "answers")
ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "chatgpt"), "assistant"),
}
# Keys and types of content that no supported model can learn from.
REFUSED = {
    **dict.fromkeys(("video", "videos", "video_url", "input_video"), "video"),
    **dict.fromkeys(("audio", "audios", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("tools", "tool_call", "tool_calls", "tool_use", "tool_result", "function_call"), "tool calls"),
}
TOOL_ROLES = ("tool", "tool_response", "function", "observation")  # as keys, these are ordinary words


@dataclass(frozen=True)
class Draft:
    """A turn before the row's images are dealt out. None is a place for the next of them."""

    role: Role
    parts: list[str | ImageSource | None]
    supervised: bool = True


def read_drafts(fields: Fields, folder: Path) -> Iterator[Draft]:
    has_question = any(key in fields for key in (*QUESTIONS, "caption"))
    for key in TURN_LISTS:
        # Beside a question, `turns: 3` is a stray key.
        if not is_empty(value := from_cell(fields.get(key))) and (isinstance(value, list | dict) or not has_question):
            yield from (drafts := list(_turn_list(value, key, folder)))
            if drafts and drafts[-1].role == "user":  # the last answer may stand in a column of its own
                yield from _answer(fields, next((name for name in ANSWERS if name in fields), ""), folder)
            return
    if not has_question:
        keys = ", ".join(fields)[:200] or "none"
        raise RowError(
            f"the row holds no conversation; its keys with a value are: {keys}. Give it `conversations`, `messages`, "
            "`question` and `answer`, `instruction` and `output`, or `image` and `caption`."
        )
    if not is_empty(fields.get("history")):
        yield from _turn_list(fields["history"], "history", folder)
    yield from _exchange(fields, folder)


def read_parts(content: Any, folder: Path) -> list[str | ImageSource | None]:
    if isinstance(content, list) and len(content) > 1 and not any(isinstance(item, dict) for item in content):
        remedy = "Make it one text, or a row of each. Beside a question, several references go in `answers`."
        raise RowError(f"a turn is the list {content!r:.80}. {remedy}")
    parts: list[str | ImageSource | None] = []
    for item in as_list(content):
        if not isinstance(item, dict):
            parts.append(as_text(item))
            continue
        fields = plain_names(item)
        kind = plain_name(str(fields["type"])) if "type" in fields else _implied_kind(fields)
        if kind in REFUSED:
            raise _unsupported(REFUSED[kind], kind)
        if kind in ("text", "input_text", "output_text"):
            parts.append(as_text(fields.get("text", fields.get("content", fields.get("value")))))
        elif kind in ("image", "image_url", "input_image"):
            named = [fields[key] for key in ("image", "image_url", "url", "path") if not is_empty(fields.get(key))]
            parts.append(image_source(named[0], folder) if named else None)
        else:
            raise RowError(f"the content {item!r:.80} is neither text nor an image. Write it as a string.")
    return parts


def refuse_unsupported(fields: Fields) -> None:
    for key in fields:
        if key in REFUSED and not is_empty(from_cell(fields[key])):
            raise _unsupported(REFUSED[key], key)


def _implied_kind(part: Fields) -> str:
    """Of a part with no `type`. One such as {"text": ..., "box": ...} is a structured answer, and has no kind."""
    filled = [key for key in part if not is_empty(part[key])] or list(part)
    return "" if "text" in filled and len(filled) > 1 else next(iter(filled), "")


def _turn_list(value: Any, key: str, folder: Path) -> Iterator[Draft]:
    items = from_cell(value)
    if isinstance(items, dict) and all(isinstance(column, list) for column in items.values()):
        items = [dict(zip(items, cells, strict=False)) for cells in zip(*items.values(), strict=False)]  # by column
    if not isinstance(items, list):
        raise RowError(f"`{key}` must be a list of turns, not {value!r:.80}.")
    for item in items:
        if isinstance(item, list) and len(item) == 2:
            item = {"user": item[0], "assistant": item[1]}
        fields = plain_names(item) if isinstance(item, dict) else {}
        refuse_unsupported(fields)
        if "role" in fields or "from" in fields:
            yield _message(fields, folder)
        elif any(name in fields for name in QUESTIONS):
            if not is_empty(fields.get("system")):
                yield Draft("system", read_parts(fields["system"], folder))
            for draft in _exchange(fields, folder):
                yield draft if draft.role != "assistant" or _is_supervised(fields) else replace(draft, supervised=False)
        else:
            raise RowError(f"a turn needs `role` and `content`, or `from` and `value`, but one is {item!r:.80}.")


def _message(fields: Fields, folder: Path) -> Draft:
    speaker = str(fields.get("role", fields.get("from")))
    role = plain_name(speaker)
    if role in TOOL_ROLES or role in REFUSED:
        raise _unsupported("tool calls", role)
    if role not in ROLES:
        raise RowError(f"the role {speaker!r:.40} is unknown. Use system, user or assistant.")
    content = next((fields[key] for key in ("content", "value", "text") if key in fields), None)
    if ROLES[role] == "user" and is_empty(content):
        raise RowError("a question is empty. Fill it in, or remove the turn.")
    return Draft(ROLES[role], read_parts(content, folder), ROLES[role] != "assistant" or _is_supervised(fields))


def _exchange(fields: Fields, folder: Path) -> Iterator[Draft]:
    """A question and its answer that stand side by side."""
    asked, answered = _exchange_keys(fields)
    if _is_messages(question := fields.get(asked), last_role="user"):  # only the completion of such a prompt is learned
        for draft in _turn_list(question, asked, folder):
            yield replace(draft, supervised=draft.role != "assistant")
    else:
        details = [fields.get(key) for key in ("input", "context")] if asked == "instruction" else []
        extra = [f"\n{as_text(detail)}" for detail in details if not is_empty(detail)]
        yield Draft("user", read_parts(question, folder) + list(extra))
    yield from _answer(fields, answered, folder)


def _answer(fields: Fields, key: str, folder: Path) -> Iterator[Draft]:
    if _is_messages(answer := fields.get(key), last_role="assistant"):
        yield from _turn_list(answer, key, folder)
    elif answer is not None:
        yield Draft("assistant", read_parts(_commonest(answer) if key == "answers" else answer, folder))


def _exchange_keys(fields: Fields) -> tuple[str, str]:
    """The keys of the question and the answer, or "". An empty answer is never made up for from another column."""
    present = [key for key in QUESTIONS if key in fields]
    if not present:
        return "", "caption"
    filled = [key for key in present if not is_empty(fields[key])]
    if not filled:
        raise RowError("the question is empty. Fill it in, or remove the row.")
    asked = next((key for key in filled if QUESTIONS[key] in fields), filled[0])
    answers = (QUESTIONS[asked], *ANSWERS, *(["caption"] if asked != "question" else []))
    return asked, next((key for key in answers if key in fields), "")


def _commonest(answers: Any) -> Any:
    """The answer that most annotators gave."""
    answers = from_cell(answers)
    if not isinstance(answers, list):
        return answers
    texts = [as_text(answer.get("answer", answer) if isinstance(answer, dict) else answer) for answer in answers]
    return mode(texts) if texts else None


def _is_supervised(fields: Fields) -> bool:
    for key in ("weight", "loss", "loss_scale", "train"):
        flag = str(fields.get(key, 1)).strip().lower()
        if re.fullmatch(r"false|0(\.0*)?", flag):
            return False
        if not re.fullmatch(r"true|1(\.0*)?", flag):
            raise RowError(f"a turn has `{key}` {flag:.40}, but a turn is learned or not. Use 1 or 0.")
    return True


def _is_messages(value: Any, last_role: Role) -> bool:
    items = from_cell(value) if isinstance(value, str) and "role" in value else value
    if not (isinstance(items, list) and items and all(isinstance(item, dict) and "role" in item for item in items)):
        return False
    # A text may also be meant as JSON. It is a cell of messages only in the form of a prompt, or of one answer.
    is_whole = "content" in items[-1] and items[-1]["role"] == last_role
    return items is value or (is_whole and (last_role == "user" or len(items) == 1))


def _unsupported(what: str, name: str) -> RowError:
    return RowError(f"the row has {what} (`{name}`), but only text and images are supported. Remove it.")
