"""Values as tables, Arrow and JSON hand them over."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from vlm.errors import RowError

Fields = dict[str, Any]

# NumPy prints no commas between items, and an inner list as array([...], dtype=object).
_NUMPY = re.compile(
    r"""(?P<item>'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|\})(?P<gap>\s+(?=['"{]))?|\barray(?=\()|,\s*dtype=\w+"""
)


def is_empty(value: Any) -> bool:
    if isinstance(value, dict):  # Arrow's form of an absent mapping
        return all(map(is_empty, value.values()))
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def as_text(value: Any) -> str:
    if isinstance(value, dict | list | bytes):
        raise RowError(f"{value!r:.80} stands where text belongs. Write it as a string.")
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def from_cell(value: Any) -> Any:
    """A table's cell holds a list or a mapping as JSON, or as Python or NumPy prints it."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value, parse_float=str)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        as_python = _NUMPY.sub(lambda found: (found["item"] or "") + ("," if found["gap"] else ""), value)
        return ast.literal_eval(as_python.strip())
    return value
