"""How each family was taught to write boxes. One that is not here gets the default."""

import re
from collections.abc import Sequence

from vlm.data.boxes.notation import PLAIN, Found, Notation, TaggedNotation
from vlm.data.conversation import BOX, NAME
from vlm.errors import RowError


class Qwen2Notation(TaggedNotation):
    tokens = re.compile(r"<\|(object_ref|box)_(start|end)\|>")
    name_pattern = re.compile(r"<\|object_ref_start\|>([^<]*)<\|object_ref_end\|>")
    box_pattern = re.compile(r"<\|box_start\|>\(\d+, ?\d+\)(?:, ?\(\d+, ?\d+\))?<\|box_end\|>")

    def name(self, name: str) -> str:
        return f"<|object_ref_start|>{name}<|object_ref_end|>"

    def box(self, numbers: list[int]) -> str:
        points = ",".join(f"({x},{y})" for x, y in zip(numbers[::2], numbers[1::2], strict=True))
        return f"<|box_start|>{points}<|box_end|>"


class InternNotation(TaggedNotation):
    tokens = re.compile(r"</?(ref|box)>")
    name_pattern = re.compile(r"<ref>([^<]*)</ref>")
    box_pattern = re.compile(rf"<box>\[{Notation.box_pattern.pattern}\]</box>")
    _group = re.compile(r"<box>\[[^<]*+</box>")

    def name(self, name: str) -> str:
        return f"<ref>{name}</ref>"

    def box(self, numbers: list[int]) -> str:
        return f"<box>[{numbers}]</box>"

    def one_by_one(self, text: str) -> str:
        return self._group.sub(lambda group: re.sub(r"\], ?\[", "]]</box><box>[[", group[0]), text)


class PaliGemmaNotation(Notation):
    """A token for each coordinate, and the name after its box."""

    tokens = re.compile(r"<loc\d{4}>")
    box_pattern = re.compile(r"(?:<loc\d{4}>){4}")
    _named = re.compile(rf"{BOX} ?([^;<]*[^;<\s])")

    def box(self, numbers: list[int]) -> str:
        if len(numbers) != 4:
            raise RowError("this model has no way to write a point. Give a box.")
        return "".join(f"<loc{each:04}>" for each in numbers)

    def listing(self, objects: Sequence[Found]) -> str:
        return " ; ".join(f"{self.box(numbers)} {name or ''}".rstrip() for name, numbers in objects)

    def marked(self, text: str) -> tuple[str, list[str]]:
        if not text.startswith(BOX):  # in a sentence, no name is set apart
            return text, []
        return self._named.sub(NAME + BOX, text), self._named.findall(text)


NOTATIONS = {
    "qwen2_vl": Qwen2Notation(),
    "qwen2_5_vl": Notation(grid=None),
    "internvl": InternNotation(),
    "paligemma": PaliGemmaNotation(grid=1023, y_first=True),
    "gemma4": Notation(y_first=True, key="box_2d"),
}


def notation_of(model_type: str) -> Notation:
    return NOTATIONS.get(model_type, PLAIN)
