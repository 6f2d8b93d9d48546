"""Preference pairs as TRL, LLaMA-Factory, ms-swift and RLAIF-V write them. Each becomes two ordinary rows."""

import re
from typing import Any

from vlm.data.formats.answers import question_key
from vlm.data.formats.clips import VIDEOS
from vlm.data.formats.columns import ANSWERS, IMAGES, QUESTIONS, REASONING, SYSTEMS, TURN_LISTS
from vlm.data.formats.structured import is_structured
from vlm.data.formats.turns import ROLES, turn_list_key
from vlm.data.formats.values import Fields, as_list, by_row, from_cell, is_blank, is_empty
from vlm.errors import RowError

_KIND = "(?:response|message|answer|completion|output|conversation|text)s?"
_CHOSEN, _REJECTED = (re.compile(f"{side}(?:_{_KIND})?|{_KIND}_{side}") for side in ("chosen", "rejected"))
_REJECTED_PARTS = tuple(f"rejected_{name}" for name in (*IMAGES, *VIDEOS, "objects"))  # each makes a pair by itself
# A side may have its own of these, as in `chosen_reasoning`. That replaces the row's under any name of its group.
_GROUPS = (REASONING, IMAGES, VIDEOS, SYSTEMS, ("prompt", "question"), ("tools",), ("objects",))
_OWN = {
    **{f"{side}_{name}": (side, name) for side in ("chosen", "rejected") for group in _GROUPS for name in group},
    **{f"{name}_{side}": (side, name) for side in ("chosen", "rejected") for name in REASONING},
}
_FLAG = re.compile(r"true|false|yes|no|0|1", re.IGNORECASE)


def rejected_keys(fields: Fields) -> list[str]:
    """None if the row is no pair. `rejected` may only be a reviewer's flag."""
    keys = [key for key in fields if _REJECTED.fullmatch(key) or key in _REJECTED_PARTS]
    keys = [key for key in keys if not is_blank(from_cell(fields[key]))]
    if "rejected" in keys and _are_flags(fields):
        keys.remove("rejected")
    return keys


def is_surely_pair(fields: Fields) -> bool:
    """A bare `rejected` beside an ordinary answer may be a reviewer's note."""
    keys = rejected_keys(fields)
    return bool(keys) and (keys != ["rejected"] or any(map(_CHOSEN.fullmatch, fields)))


def both_rows(fields: Fields) -> tuple[Fields, Fields]:
    """The row with its chosen answer, and with its rejected one."""
    if not (keys := rejected_keys(fields)):
        raise RowError(
            "the row has no rejected answer, and this run learns from pairs. Give it `chosen` and `rejected`."
        )
    chosen = [key for key in fields if _CHOSEN.fullmatch(key) and not is_empty(fields[key])]
    rejected = [key for key in keys if key not in _REJECTED_PARTS]
    for sides in (chosen, rejected):
        if len(sides) > 1:
            raise RowError(f"both `{sides[0]}` and `{sides[1]}` are there. Set data.columns.ignore to one of them.")
    rest = {key: value for key, value in fields.items() if not _CHOSEN.fullmatch(key) and not _REJECTED.fullmatch(key)}
    answers = (fields[keys[0]] if keys else None for keys in (chosen, rejected or chosen))
    rows = (_as_seen_by(side, rest) for side in ("chosen", "rejected"))
    better, worse = (
        row if answer is None else _answered(row, answer) for row, answer in zip(rows, answers, strict=True)
    )
    return better, worse


def own_columns(side: str, fields: Fields) -> dict[str, str]:
    """Those that only this side has, each with the name of the row's column that it stands for."""
    own = {key: _OWN[key] for key in fields if key in _OWN and not is_blank(from_cell(fields[key]))}
    return {key: name for key, (owner, name) in own.items() if owner == side}


def _as_seen_by(side: str, fields: Fields) -> Fields:
    own = {name: fields[key] for key, name in own_columns(side, fields).items()}
    replaced = {name for group in _GROUPS if not own.keys().isdisjoint(group) for name in group}
    return {key: value for key, value in fields.items() if key not in _OWN and key not in replaced} | own


def _are_flags(fields: Fields) -> bool:
    """`chosen: yes, rejected: no` are answers, unless the row has one of its own that is of another kind."""
    if not _FLAG.fullmatch(str(fields["rejected"])):
        return False
    if not (chosen := [str(fields[key]) for key in fields if _CHOSEN.fullmatch(key)]):
        return True
    own = [fields[key] for key in ANSWERS if not is_empty(fields.get(key))]
    own += _turns(fields, turn_list_key(fields))[len(_turns_asked(fields)) :]
    return bool(_FLAG.fullmatch(chosen[0]) and own) and not _FLAG.fullmatch(str(own[0]))


def _answered(fields: Fields, answer: Any) -> Fields:
    """With this in the place of the row's last answer. It is a text, an assistant's turns, or all the turns."""
    turns = as_list(from_cell(answer))
    roles = list(map(_role, turns))
    are_turns = bool(roles) and all(roles) and not is_structured(turns)
    rest = {key: value for key, value in fields.items() if key not in ANSWERS}
    if are_turns and "user" in roles:
        history = _before(turns[0], fields)
        rest = {key: value for key, value in rest.items() if key not in (*TURN_LISTS, *QUESTIONS)}
        return rest | {"messages": [*history, *turns]}
    if are_turns:
        turns = [
            {"role": role, **{k: v for k, v in turn.items() if k not in ("role", "from")}}
            for role, turn in zip(roles, turns, strict=True)
        ]
    if key := turn_list_key(fields):
        return rest | {
            key: [*_turns_asked(fields), *(turns if are_turns else [{"role": "assistant", "content": answer}])]
        }
    if not (key := question_key(fields)):
        raise RowError("the pair has no question. Put it in `prompt`, and only the answers in `chosen` and `rejected`.")
    return rest | {QUESTIONS[key]: turns if are_turns else answer}


def _before(first: Any, fields: Fields) -> list[Any]:
    """What leads up to a side with several turns. A `prompt` may repeat their start, and `messages` all of them."""
    key = question_key(fields)
    if _role(first) == "assistant":
        return _turns_asked(fields) or ([{"role": "user", "content": fields[key]}] if key else [])
    prompt = _turns(fields, key)
    if first in prompt:
        return prompt[: prompt.index(first)]
    return prompt if prompt and _role(prompt[-1]) in ("system", "assistant") else []


def _turns_asked(fields: Fields) -> list[Any]:
    """Those of the row's list, up to its last question."""
    turns = _turns(fields, turn_list_key(fields) or question_key(fields))
    return turns[:-1] if turns and _role(turns[-1]) == "assistant" else turns


def _turns(fields: Fields, key: str | None) -> list[Any]:
    turns = by_row(from_cell(fields.get(key or "")))
    return turns if isinstance(turns, list) else []


def _role(turn: Any) -> str:
    speaker = str(turn.get("role") or turn.get("from") or "").lower() if isinstance(turn, dict) else ""
    return ROLES.get(speaker, speaker)
