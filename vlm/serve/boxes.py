"""The boxes in an answer, whatever the model's notation, for a client that draws them."""

import json
import re
from contextlib import suppress
from typing import Any

from vlm.data.boxes.notation import PLAIN
from vlm.data.conversation import BOX, NAME, Conversation, Objects, Turn
from vlm.data.processor import Processor

_OBJECT_OR_BOX = re.compile(rf"\{{[^{{}}]*\}}|{PLAIN.box_pattern.pattern}")
_LABEL = re.compile(r'"label"\s*:\s*("(?:[^"\\]|\\.)*")')


def boxes_in(answer: str, asked: Conversation, processor: Processor) -> list[dict[str, Any]]:
    """They are taken to lie in the first image of the last turn that has any, and count in its upright pixels."""
    shown = (Conversation((turn,)).images for turn in reversed(asked.turns))
    if processor.media is None or not (latest := next(filter(None, shown), None)):
        return []
    # Numbers in another notation than the model's would pass for pixels, and so would all beside a mark.
    own, answer = processor.media.notation.box_pattern.pattern, processor.media.notation.one_by_one(answer)
    answer = re.sub(f"({own})|{PLAIN.box_pattern.pattern}|{BOX}|{NAME}", r"\1", answer)
    alone = Conversation((Turn("user", (latest[0],)),), objects=Objects((), ()))
    boxes = []
    for entry in _OBJECT_OR_BOX.findall(processor.in_pixels(answer, alone)):
        for corners in map(_numbers, PLAIN.box_pattern.findall(entry)):
            if len(corners) == 4 or "point" in entry:  # any other two numbers are just a list
                boxes.append({"image": len(asked.images) - len(latest), "corners": corners, "label": _label(entry)})
    return boxes


def _numbers(box: str) -> list[int]:
    return [round(float(number)) for number in box.strip("[]").split(",")]


def _label(entry: str) -> str | None:
    with suppress(ValueError):
        return json.loads(found[1]) if (found := _LABEL.search(entry)) else None
    return None
