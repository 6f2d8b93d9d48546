"""Finds the columns that look like a part of the prompt, but did not get into it."""

from typing import Any

from vlm.data.conversation import Conversation
from vlm.data.formats.placement import IMAGE_NAME
from vlm.data.formats.turns import QUESTIONS
from vlm.data.formats.values import Fields, from_cell
from vlm.data.rows.names import plain_names

PROMPT_PARTS = (
    *(key for key in QUESTIONS if key not in ("user", "human")),  # those two may only say who asked
    *("context", "passage", "hint", "options", "choices", "option_a", "option_b", "a", "b"),
    *("system", "system_prompt", "history"),
)

UNREAD_REMEDY = "If the answers depend on it, write text into the question, and name a column of images `image`."


def unread_columns(row: Fields, conversation: Conversation) -> list[str]:
    """Goes by the text, so that options which were also written into the question raise no alarm."""
    fields = plain_names(row)
    pictures = [] if conversation.images else _image_columns(fields, conversation)
    if not (keys := [key for key in PROMPT_PARTS if key in fields]):
        return pictures
    # An option may well be the answer, and still be missing from the question.
    before_answer = conversation.turns[:-1] if conversation.turns[-1].role == "assistant" else conversation.turns
    prompt = _squeezed("".join(turn.text for turn in before_answer))
    texts = [key for key in keys if not any(_squeezed(_first_text(each)) in prompt for each in _readings(fields[key]))]
    return pictures + texts


def _image_columns(fields: Fields, conversation: Conversation) -> list[str]:
    names = {key: _first_text(value).strip() for key, value in fields.items() if key != "id"}
    likely = [key for key, name in names.items() if len(name) < 1000 and IMAGE_NAME.search(name)]
    return [key for key in likely if not any(names[key] in turn.text for turn in conversation.turns)]


def _readings(value: Any) -> tuple[Any, Any]:
    """A cell that looks like a list may be one, or may be text."""
    return value, from_cell(value)


def _first_text(value: Any) -> str:
    """The first entry stands for a whole list or mapping of options. A list of turns or parts gives nothing."""
    if isinstance(value, dict):
        value = list(value.values())
    while isinstance(value, list) and value:
        value = value[0]
    return str(value) if isinstance(value, str | int | float) else ""


def _squeezed(text: str) -> str:
    return "".join(text.replace("<image>", "").casefold().split())
