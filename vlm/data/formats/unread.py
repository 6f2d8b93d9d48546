"""Finds the columns that look like a part of the prompt, but did not get into it."""

import re
import unicodedata
from pathlib import Path, PureWindowsPath
from typing import Any

from vlm.data.conversation import Conversation
from vlm.data.formats.placement import IMAGE_NAME
from vlm.data.formats.turns import QUESTIONS, TURN_LISTS
from vlm.data.formats.values import Fields, as_list, from_cell, is_empty
from vlm.data.images import is_image, is_url
from vlm.data.rows.names import plain_names

PROMPT_PARTS = (
    *(key for key in QUESTIONS if key not in ("user", "human")),  # those two may only say who asked
    *("context", "passage", "hint", "options", "choices", "option_a", "option_b", "a", "b"),
    *("system", "system_prompt", "history"),
)
REASONING = ("reasoning_content", "reasoning", "thinking")  # beside the content of a turn

UNREAD_REMEDY = "If it matters, write text into the question or the answer, and list all images in `images`."

_SAYS_IMAGE = re.compile("image|img|photo|picture")


def unread_columns(row: Fields, conversation: Conversation) -> list[str]:
    """Goes by the text, so that options which were also written into the question raise no alarm."""
    fields = plain_names(row)
    others = _image_names(fields, conversation) + _image_contents(fields, conversation) + _reasoning(fields)
    if not (keys := [key for key in PROMPT_PARTS if key in fields]):
        return others
    # An option may well be the answer, and still be missing from the question.
    before_answer = conversation.turns[:-1] if conversation.turns[-1].role == "assistant" else conversation.turns
    prompt = _squeezed("".join(turn.text for turn in before_answer))
    texts = [key for key in keys if not any(_squeezed(_first_text(each)) in prompt for each in _readings(fields[key]))]
    return others + texts


def _image_names(fields: Fields, conversation: Conversation) -> list[str]:
    names = {key: _first_text(value).strip() for key, value in fields.items() if key != "id"}
    likely = [key for key, name in names.items() if len(name) < 1000 and IMAGE_NAME.search(name)]
    if not conversation.images:
        return [key for key in likely if not any(names[key] in turn.text for turn in conversation.turns)]
    files = {_stem(str(image.content)) for image in conversation.images if isinstance(image.content, Path)}
    # Beside an image that is inside the row, a name only says where it came from. So does a URL.
    others = [key for key in likely if files and _SAYS_IMAGE.search(key) and not is_url(names[key])]
    return [key for key in others if _stem(names[key]) not in files]


def _stem(path: str) -> str:
    return unicodedata.normalize("NFC", PureWindowsPath(path).stem).casefold()


def _image_contents(fields: Fields, conversation: Conversation) -> list[str]:
    read = [image.content for image in conversation.images]
    items = ((key, item) for key, value in fields.items() for item in as_list(value)[:1])
    contents = {key: item.get("bytes") if isinstance(item, dict) else item for key, item in items}
    return [key for key, each in contents.items() if isinstance(each, bytes) and each not in read and is_image(each)]


def _reasoning(fields: Fields) -> list[str]:
    turns = [turn for key in (*TURN_LISTS, "completion") for turn in as_list(from_cell(fields.get(key)))]
    return [key for key in REASONING if any(isinstance(turn, dict) and not is_empty(turn.get(key)) for turn in turns)]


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
