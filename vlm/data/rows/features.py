"""Values that Arrow stores in another form than they mean: JSON as its text, and a class label as its number.

`datasets` chooses the first for any field of mixed types, such as a `content` that is a list here and a string there.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from vlm.data.rows.jsonfiles import DECODER

Restore = Callable[[Any], Any]


def restorer(schema: pa.Schema) -> Restore:
    """Turns a stored row into what it means. It can be pickled."""
    try:
        features = dict(json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"])
    except (KeyError, TypeError, ValueError):
        features = {}
    plans = {field.name: _plan(field.type) for field in schema}
    plans |= {field.name: _shortest for field in schema if pa.types.is_float32(field.type)}
    for name, feature in features.items():
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names"):
            plans[name] = partial(_label, feature["names"])
    return partial(_fields, {name: plan for name, plan in plans.items() if plan})


def _plan(kind: pa.DataType) -> Restore | None:
    if getattr(kind, "extension_name", None) == "arrow.json":
        return _parsed
    if pa.types.is_struct(kind):
        plans = {field.name: plan for field in kind if (plan := _plan(field.type))}
        return partial(_fields, plans) if plans else None
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        plan = _plan(kind.value_type)
        return partial(_items, plan) if plan else None
    return None


def _parsed(text: str) -> Any:
    return DECODER.decode(text)


def _shortest(number: float) -> float:
    """Single precision's 0.1 would print as 0.10000000149011612."""
    return float(str(np.float32(number)))


def _fields(plans: dict[str, Restore], value: dict[str, Any]) -> dict[str, Any]:
    return value | {name: plan(value[name]) for name, plan in plans.items() if value.get(name) is not None}


def _items(plan: Restore, values: list[Any]) -> list[Any]:
    return [None if value is None else plan(value) for value in values]


def _label(names: list[str], value: Any) -> Any:
    if value == -1:  # a test split's mark for no label
        return None
    return names[value] if isinstance(value, int) and 0 <= value < len(names) else value
