"""Values as tables, Arrow and JSON hand them over."""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from vlm.errors import RowError

Fields = dict[str, Any]

_NOT_A_LETTER = re.compile(r"[\W_]+")
_LISTED = re.compile(r"""\s*\[\s*["'“]""")
# NumPy prints no commas between items, and an inner list as array([...], dtype=object).
_NUMPY = re.compile(
    r"""(?P<item>'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|\})(?P<gap>\s+(?=['"{]))?|\barray(?=\()|,\s*dtype=\w+"""
)


def is_empty(value: Any, depth: int = 8) -> bool:
    if isinstance(value, dict):  # Arrow's form of an absent mapping
        return depth > 0 and all(is_empty(each, depth - 1) for each in value.values())
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def is_blank(value: Any) -> bool:
    """For a cell that may be left out, where pandas prints `nan`."""
    return is_empty(value) or value == "nan"


def normalized(text: str) -> str:
    """Its letters and digits, for asking whether one text holds another."""
    return _NOT_A_LETTER.sub("", text.replace("<image>", "").casefold())


def list_of(value: Any) -> list[Any]:
    """A list, also from a table's cell. Anything else is a list of one."""
    if isinstance(parsed := from_cell(value), list):
        return parsed
    if looks_listed(value):
        raise RowError(f"{value!r:.80} begins like a list but cannot be read as one. Write it as JSON.")
    return [value]


def looks_listed(value: Any) -> bool:
    """Whether it is text that begins like a list of texts."""
    return isinstance(value, str) and bool(_LISTED.match(value))


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def by_row(value: Any) -> Any:
    """A list of mappings, also where Arrow has stored it as a list for each key."""
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        return [dict(zip(value, cells, strict=False)) for cells in zip(*value.values(), strict=False)]
    return value


def as_text(value: Any) -> str:
    if isinstance(value, dict | list | bytes):
        raise RowError(f"{value!r:.80} stands where text belongs. Write it as a string.")
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def from_cell(value: Any, decimals: Callable[[str], Any] = str) -> Any:
    """A table's cell holds a list or a mapping as JSON, or as Python or NumPy prints it."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value, parse_float=decimals)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        as_python = _NUMPY.sub(lambda found: (found["item"] or "") + ("," if found["gap"] else ""), value)
        return ast.literal_eval(as_python.strip())
    return value
