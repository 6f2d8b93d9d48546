"""Fills a conversation's `<bbox>` and `<ref-object>` marks in one model's notation, and reads that back."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat

from vlm.batch import ImageSource
from vlm.data.boxes.geometry import Frame, in_fractions, pixels_of
from vlm.data.conversation import BOX, NAME, Conversation
from vlm.errors import RowError

Found = tuple[str | None, list[int]]  # an object's name, and its coordinates

_MARK = re.compile(rf'"{NAME}"|{NAME}|{BOX}')
_LISTING = re.compile(rf"\s*(?:(?:{NAME}\s*)?{BOX}[\s,;]*)+")
_AS_JSON = re.compile(rf'\{{\s*"bbox_2d"\s*:\s*{BOX}\s*,\s*"label"\s*:\s*"{NAME}"\s*\}}')
_JSON_LIST = re.compile(rf"\s*(?:```json\s*)?\[\s*((?:{_AS_JSON.pattern}[\s,]*)+)\]\s*(?:```\s*)?")
_NUMBER = r"-?\d+(?:\.\d+)?"


@dataclass(frozen=True)
class Notation:
    """The default: a list of numbers for a box, and JSON for an answer that only lists objects."""

    grid: int | None = 1000  # units along each side; None for the pixels of the image as the model gets it
    y_first: bool = False
    key: str = "bbox_2d"

    tokens = re.compile("(?!)")  # those that it writes, where a tokenizer has them
    box_pattern = re.compile(rf"\[\s*{_NUMBER}\s*,\s*{_NUMBER}\s*(?:(?:,\s*{_NUMBER}\s*){{2}})?\]")

    def name(self, name: str) -> str:
        return name

    def box(self, numbers: list[int]) -> str:
        return str(numbers)

    def listing(self, objects: Sequence[Found]) -> str:
        entries = [
            {self.key if len(numbers) == 4 else "point_2d": numbers} | ({} if name is None else {"label": name})
            for name, numbers in objects
        ]
        return json.dumps(entries, ensure_ascii=False)

    def one_by_one(self, text: str) -> str:
        """Boxes that a model has written as a group, each as `box` would write it."""
        return text

    def marked(self, text: str) -> tuple[str, list[str]]:
        """A text whose boxes are marks already, with marks for its names too, and those."""
        return text.replace(f'"{self.key}"', f'"{PLAIN.key}"'), []

    def ordered(self, numbers: list[int] | list[float]) -> list:
        """From x before y to its own order, or back."""
        return [numbers[index ^ self.y_first] for index in range(len(numbers))]


class TaggedNotation(Notation):
    """Each name stands between tags, and its boxes follow it."""

    name_pattern: re.Pattern[str]

    def listing(self, objects: Sequence[Found]) -> str:
        return "".join(("" if name is None else self.name(name)) + self.box(numbers) for name, numbers in objects)

    def marked(self, text: str) -> tuple[str, list[str]]:
        return self.name_pattern.sub(NAME, text), self.name_pattern.findall(text)


PLAIN = Notation()


def filled(conversation: Conversation, notation: Notation, frame_of: Callable[[ImageSource], Frame]) -> Conversation:
    """With text in place of the marks. It may be the start of the conversation that has the objects."""
    if (objects := in_fractions(conversation).objects) is None:
        return conversation
    images, frames = conversation.images, {}

    def coordinates() -> Iterator[list[int]]:
        for box in objects.boxes:
            if box.image >= len(images):
                raise RowError(f"a box comes before image {box.image + 1}, in which it lies. Show the image earlier.")
            if box.image not in frames:
                frames[box.image] = frame_of(images[box.image])
            yield frames[box.image].coordinates(box.corners)

    fill, turns = _Filler(notation, iter(objects.names), coordinates()), []
    for turn in conversation.turns:
        reasoning, is_answer = fill(turn.reasoning), turn.role == "assistant"
        parts = tuple(fill(part, is_answer) if isinstance(part, str) else part for part in turn.parts)
        turns.append(replace(turn, parts=parts, reasoning=reasoning))
    return replace(conversation, turns=tuple(turns), objects=None)


def in_pixels(conversation: Conversation) -> Conversation:
    """As people read it, and as it is scored: in the default notation, and the pixels of the upright originals."""
    return filled(conversation, PLAIN, pixels_of)


def answer_in_pixels(
    answer: str, asked: Conversation, notation: Notation, frame_of: Callable[[ImageSource], Frame]
) -> str:
    """A model's answer as `in_pixels` writes the right one. Its boxes lie in the same images as that one's, in turn."""
    assert asked.objects is not None
    text = "".join(turn.reasoning + turn.text for turn in asked.turns)
    wanted = [box.image for box in asked.objects.boxes[text.count(BOX) :] if box.image < len(asked.images)] or [0]
    if BOX in answer or NAME in answer or not asked.images:
        return answer
    answer, boxes = notation.one_by_one(answer), []
    for box, index in zip(notation.box_pattern.findall(answer), chain(wanted, repeat(wanted[-1])), strict=False):
        numbers, image = notation.ordered([*map(float, re.findall(_NUMBER, box))]), asked.images[index]
        width, height = pixels_of(image)[:2]
        fractions = frame_of(image).fractions(numbers)
        boxes.append([round(each * size) for each, size in zip(fractions, (width, height) * 2, strict=False)])
    marked, names = notation.marked(notation.box_pattern.sub(BOX, answer))
    fill = _Filler(PLAIN, iter(names), iter(boxes))
    fill.last_name = next(reversed(asked.objects.names[: text.count(NAME)]), None)
    return fill(marked, is_answer=True)


class _Filler:
    def __init__(self, notation: Notation, names: Iterator[str], boxes: Iterator[list[int]]) -> None:
        self._notation, self._names, self._boxes = notation, names, map(notation.ordered, boxes)
        self.last_name: str | None = None

    def __call__(self, text: str, is_answer: bool = False) -> str:
        """An answer that is only objects becomes a list of them. A box there without a name has the last one."""
        if is_answer and (listed := _JSON_LIST.fullmatch(text)):
            text = _AS_JSON.sub(NAME + BOX, listed[1])
        if not (is_answer and _LISTING.fullmatch(text)):
            return _MARK.sub(lambda mark: self._written(mark[0]), text)
        objects = []
        for mark in _MARK.findall(text):
            if mark == BOX:
                objects.append((self.last_name, next(self._boxes)))
            else:
                self.last_name = next(self._names)
        return self._notation.listing(objects)

    def _written(self, mark: str) -> str:
        if mark == BOX:
            return self._notation.box(next(self._boxes))
        self.last_name = next(self._names)
        name = self._notation.name(self.last_name)
        return name if mark == NAME else json.dumps(name, ensure_ascii=False)
