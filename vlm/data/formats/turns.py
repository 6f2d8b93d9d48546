"""Finds the turns of a row, however they are spelled."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vlm.batch import ImageSource
from vlm.data.conversation import Role
from vlm.data.formats.answers import Answers, answer_keys, question_key, read_answers, read_captions
from vlm.data.formats.clips import KINDS, PLACE, VIDEOS, clip_of
from vlm.data.formats.columns import CONTEXTS, OPTIONS, QUESTIONS, REASONING, SYSTEMS, TURN_LISTS, layout_of
from vlm.data.formats.conventions import Conventions, Inferences
from vlm.data.formats.drafts import Draft, Parts
from vlm.data.formats.images import image_values, in_usual_columns, located
from vlm.data.formats.options import Options, options_of
from vlm.data.formats.structured import IMAGE_KINDS, TEXT_KINDS, is_structured_content, json_text
from vlm.data.formats.tools import CALLS, RESULTS, as_json, call_named_by, calling_turn, joined, read_calls, unpadded
from vlm.data.formats.values import (
    Fields,
    as_list,
    as_text,
    by_row,
    from_cell,
    is_blank,
    is_empty,
    looks_listed,
    normalized,
)
from vlm.data.images import image_source
from vlm.data.rows.jsonfiles import WrittenFloat
from vlm.data.rows.names import plain_name, plain_names
from vlm.errors import ColumnError, RowError

ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "chatgpt"), "assistant"),
}
# Keys and types of content that no supported model can learn from.
REFUSED = {
    **dict.fromkeys((*VIDEOS, "input_video"), "video beside a turn's content"),
    **dict.fromkeys(("audio", "audios", "audio_url", "input_audio"), "audio"),
}
_OF_TOOLS = frozenset(("tools", "tool_use", "tool_result", *CALLS))

_OF_ANY_TURN = {"role", "from", "content", "value", "text"}
_IN_AN_IMAGE_PART = ("image", "image_url", "url", "path", "source")
_SETTING = re.compile(r"true|false|on|off|yes|no|none|null|low|medium|high|[\d.]+", re.IGNORECASE)
_LEADING_IMAGES = re.compile(r"(?:<image>\s*)*")


@dataclass(frozen=True)
class Script:
    """A row's turns. The last answer stands apart if it came from a column, since there may be several."""

    drafts: list[Draft]
    answers: Answers
    options: Options
    asked: str  # the column of the question or the turns, or "" beside a caption
    question: str  # the last, as it was written


def turn_list_key(fields: Fields) -> str | None:
    for key in (key for key in TURN_LISTS if key in fields and not is_empty(from_cell(fields[key]))):
        # Beside a question, `turns: 3` is a stray key.
        if isinstance(from_cell(fields[key]), list | dict) or fields.keys().isdisjoint((*QUESTIONS, "caption")):
            return key
    return None


@dataclass(frozen=True)
class TurnReader:
    conventions: Conventions
    inferences: Inferences

    def script(self, fields: Fields) -> Script:
        """The caller has checked that there is a question, a list of turns or a caption."""
        if key := turn_list_key(fields):
            return self._posed(self._turn_list(fields[key], key), fields, key)
        history = [] if is_blank(fields.get("history")) else self._turn_list(fields["history"], "history")
        script = self._exchange(fields)
        return replace(script, drafts=history + script.drafts)

    def system(self, fields: Fields) -> list[Draft]:
        key = next((key for key in SYSTEMS if self._is_filled(fields, key)), None)
        if key == "system_message":
            self.inferences.read(key)
        return [] if key is None else [Draft("system", read_parts(fields[key], self.conventions.folder))]

    def _turn_list(self, value: Any, key: str) -> list[Draft]:
        items = by_row(from_cell(value, decimals=WrittenFloat))
        if not isinstance(items, list):
            raise RowError(f"`{key}` must be a list of turns, not {value!r:.80}.")
        ignored = self.conventions.ignored
        drafts: list[Draft] = []
        for item in items:
            if isinstance(item, list) and len(item) == 2:
                item = {"user": item[0], "assistant": item[1]}
            fields = plain_names(item) if isinstance(item, dict) else {}
            if ignored:  # as a bare name, or as in messages.images
                kept = (name for name in fields if name in _OF_ANY_TURN or ignored.isdisjoint([name, f"{key}_{name}"]))
                fields = {name: fields[name] for name in kept}
            refuse_unsupported(fields, CALLS if "role" in fields or "from" in fields else ())
            if _speaker(fields) in CALLS:
                calling = calling_turn(_content(fields), self.conventions.pads)
                calling = self._reasoned(replace(calling, supervised=_is_supervised(fields)), fields)
                whole = joined(drafts[-1], calling) if drafts else None
                drafts = [*drafts[:-1], whole] if whole else [*drafts, calling]
            elif "role" in fields or "from" in fields:
                drafts.append(self._message(fields, key))
            elif any(name in fields for name in QUESTIONS):
                drafts += self._round(fields, key)
            else:
                raise RowError(f"a turn needs `role` and `content`, or `from` and `value`, but one is {item!r:.80}.")
        return drafts

    def _exchange(self, fields: Fields) -> Script:
        """A question and its answer that stand side by side."""
        asked = question_key(fields)
        if asked and is_empty(question := fields[asked]):
            raise RowError("the question is empty. Fill it in, or remove the row.")
        if not asked:
            return self._posed([Draft("user", [])], fields, asked)
        if _is_messages(question, last_role="user"):  # only the completion of such a prompt is learned
            drafts = [replace(each, supervised=each.role != "assistant") for each in self._turn_list(question, asked)]
            return self._posed(drafts, fields, asked)
        details = ("input", "context") if asked == "instruction" else ()
        filled = [fields[key] for key in details if self._is_filled(fields, key)]
        extra = [f"\n{_joined(each) if isinstance(each, list) else as_text(each)}" for each in filled]
        return self._posed([Draft("user", [*read_parts(question, self.conventions.folder), *extra])], fields, asked)

    def _posed(self, drafts: list[Draft], fields: Fields, asked: str) -> Script:
        """Puts the row's context and hint before its last question and its options after it, unless it has them."""
        conventions, inferences = self.conventions, self.inferences
        last = next((at for at in reversed(range(len(drafts))) if drafts[at].role == "user"), None)
        if last is None:
            raise RowError("the conversation has no user turn. Add the question.")
        is_answered = drafts[-1].role not in ("user", "tool")
        keys = answer_keys(fields, asked, conventions, is_answered)
        question, before, after = drafts[last].text, "", ""
        is_choice = (asked or keys[0]) and not (conventions.open_answers and keys[0] == "direct_answers")
        options = options_of(fields, conventions) if is_choice else Options()
        if options.texts and options.stand_in(question, "123456789"):  # then the answer is one of those numbers
            options = Options()
        if asked or (keys[0] and (options.texts or not conventions.named.isdisjoint(["answer", "answers"]))):
            answers = read_answers(fields, keys, options, conventions, inferences)
        else:
            answers = read_captions(fields, conventions, inferences)
        for key in (key for key in CONTEXTS if key in fields and (key, asked) != ("context", "instruction")):
            text, shown = _prose(fields, key), "\n".join([before, *(draft.text for draft in drafts[: last + 1])])
            if text and f" {' '.join(text.split())} " not in f" {' '.join(shown.replace('<image>', ' ').split())} ":
                before += f"{text}\n"
                inferences.read(key)
        if options.texts and not options.stand_in(question):
            after = "".join(f"\n{line}" for line in options.lines())
            inferences.read(*options.columns)
        if before or after:
            drafts[last] = replace(drafts[last], parts=_around(drafts[last].parts, before, after))
        if is_answered and not drafts[-1].reasoning:
            drafts[-1] = self._reasoned(drafts[-1], fields)
        return Script(drafts, answers, options, asked, question)

    def answer(self, answer: Any, fields: Fields) -> Iterator[Draft]:
        if _is_messages(answer, last_role="assistant"):
            *others, last = self._turn_list(answer, "completion")
        else:
            others, last = [], Draft("assistant", read_parts(answer, self.conventions.folder))
        yield from (*others, last if last.reasoning else self._reasoned(last, fields))

    def _is_filled(self, fields: Fields, key: str) -> bool:
        if fields.get(key) == "nan" and key not in self.conventions.verbatim:  # as pandas prints nothing
            self.inferences.parsed(key)
            return False
        return not is_empty(fields.get(key))

    def _round(self, fields: Fields, key: str) -> Iterator[Draft]:
        """An item of a list that is a question with its answer."""
        own = replace(self, conventions=replace(self.conventions, answer_as=None))
        yield from self.system(fields)
        script = own._exchange(fields)
        *others, question = script.drafts
        texts = (script.asked, *script.answers.columns, *script.options.columns)
        yield from (*others, replace(question, images=self._images_on(fields, key, texts)))
        for answer in script.answers.learned[:1]:
            for draft in own.answer(answer, fields):
                yield draft if draft.role != "assistant" or _is_supervised(fields) else replace(draft, supervised=False)

    def _message(self, fields: Fields, key: str) -> Draft:
        role, content, is_bare = _speaker(fields), _content(fields), fields.keys() <= _OF_ANY_TURN
        if role not in ROLES and role not in RESULTS:
            speaker = fields.get("role", fields.get("from"))
            raise RowError(f"the role {speaker!r:.40} is unknown. Use system, user, assistant or tool.")
        images = () if is_bare else self._images_on(fields, key, CALLS)
        calls = () if is_bare else sum((read_calls(fields.get(name), self.conventions.pads) for name in CALLS), ())
        if calls and ROLES.get(role) != "assistant":
            raise RowError(f"a turn of the role {role} has tool calls. Move them to an assistant's turn.")
        if role in RESULTS:
            return Draft("tool", self._result(content), calls=call_named_by(fields), images=images)
        if ROLES[role] == "user" and is_empty(content) and not images:
            raise RowError("a question is empty. Fill it in, or remove the turn.")
        if ROLES[role] != "assistant":
            draft = Draft(ROLES[role], read_parts(content, self.conventions.folder), images=images)
            own = {name: fields[name] for name in (*CONTEXTS, *OPTIONS) if name in fields}
            return self._posed([draft], own, key).drafts[0] if own and draft.role == "user" else draft
        if is_structured_content(content):
            content = json_text(content, self.conventions.pads)
        thoughts = [part for part in as_list(content) if isinstance(part, dict) and part.get("type") in REASONING]
        if thoughts:
            content = [part for part in content if part not in thoughts] if isinstance(content, list) else None
            fields = {"reasoning": [part.get(part["type"]) or part.get("text") for part in thoughts]} | fields
        draft = Draft("assistant", read_parts(content, self.conventions.folder), is_bare or _is_supervised(fields))
        return draft if is_bare and not thoughts else self._reasoned(replace(draft, calls=calls, images=images), fields)

    def _result(self, content: Any) -> Parts:
        """Text and images, or else any value, as JSON."""
        kinds = [each.get("type") if isinstance(each, dict) else None for each in as_list(content)]
        are_parts = isinstance(content, list) and kinds and all(kind in (*TEXT_KINDS, *IMAGE_KINDS) for kind in kinds)
        if are_parts or not isinstance(content, dict | list):
            return read_parts(content, self.conventions.folder)
        return [as_json(unpadded(content) if self.conventions.pads else content)]

    def _images_on(self, fields: Fields, key: str, texts: tuple[str, ...]) -> tuple[ImageSource, ...]:
        """In the usual keys, or else in the first that has any, since others tend to say where they came from."""
        usual = in_usual_columns(fields, self.conventions.folder)
        if usual.images:
            self.inferences.read(*(f"{key}.{name}" for name in usual.columns if name in fields))
            return tuple(usual.images)
        for name in layout_of(tuple(fields)).others:
            if name not in (*_OF_ANY_TURN, *texts, "id") and (found := list(image_values(fields[name]))):
                self.inferences.read(f"{key}.{name}")
                return tuple(located(each, self.conventions.folder) for each in found)
        return ()

    def _reasoned(self, answer: Draft, fields: Fields) -> Draft:
        key = next((key for key in REASONING if key in fields and _prose(fields, key)), None)
        if key is None or normalized(reasoning := _prose(fields, key)) in normalized(answer.text):
            return answer
        self.inferences.read(key)
        return replace(answer, reasoning=reasoning.removeprefix("<think>").removesuffix("</think>").strip())


def read_parts(content: Any, folder: Path) -> Parts:
    if isinstance(content, str):
        return [content]
    if isinstance(content, list) and len(content) > 1 and not any(isinstance(item, dict) for item in content):
        remedy = "Make it one text, or a row of each. Beside a question, several references go in `answers`."
        raise RowError(f"a turn is the list {content!r:.80}. {remedy}")
    parts: Parts = []
    for item in as_list(content):
        if not isinstance(item, dict):
            parts.append(as_text(item))
            continue
        fields = plain_names(item)
        kind = plain_name(str(fields["type"])) if "type" in fields else _implied_kind(fields)
        if kind in KINDS:
            key = next((key for key in (*KINDS, "url", "path") if not is_empty(fields.get(key))), None)
            parts.append(clip_of(fields[key], folder) if key else PLACE)
            continue
        if kind in REFUSED:
            raise _unsupported(REFUSED[kind], kind)
        if kind in _OF_TOOLS:
            raise _misplaced(kind)
        if kind in TEXT_KINDS:
            parts += [image_source(fields["image"], folder)] if not is_blank(fields.get("image")) else []
            parts.append(as_text(fields.get("text", fields.get("content", fields.get("value")))))
        elif kind in IMAGE_KINDS:
            key = next((key for key in _IN_AN_IMAGE_PART if not is_empty(fields.get(key))), None)
            parts.append(image_source(fields[key], folder) if key else None)
        else:
            raise RowError(f"the content {item!r:.80} is neither text nor an image. Write it as a string.")
    return parts


def refuse_unsupported(fields: Fields, read: Collection[str]) -> None:
    """Of the keys for tools, only those that are `read` here are in their place."""
    for key in fields:
        if (key in REFUSED or (key in _OF_TOOLS and key not in read)) and not is_blank(from_cell(fields[key])):
            raise _unsupported(REFUSED[key], key) if key in REFUSED else _misplaced(key)


def _speaker(turn: Fields) -> str:
    return plain_name(str(turn.get("role", turn.get("from"))))


def _content(turn: Fields) -> Any:
    return next((turn[name] for name in ("content", "value", "text") if name in turn), None)


def _implied_kind(part: Fields) -> str:
    """Of a part with no `type`. One such as {"text": ..., "box": ...} is a structured answer, and has no kind."""
    filled = [key for key in part if not is_empty(part[key])] or list(part)
    return "" if "text" in filled and len(filled) > 1 else next(iter(filled), "")


def _prose(fields: Fields, key: str) -> str:
    """Nothing where the column holds a number or a setting."""
    items = as_list(from_cell(fields[key]) if looks_listed(fields[key]) else fields[key])
    if any(isinstance(item, dict | list | bytes) and not is_empty(item) for item in items[:1]):
        raise ColumnError(
            f"`{key}` is {fields[key]!r:.60}, and no text. Make it one, or set data.columns.ignore=[{key}]."
        )
    text = _joined([item for item in items if isinstance(item, str)]).strip()
    return "" if _SETTING.fullmatch(text) else text


def _joined(value: list[Any]) -> str:
    """Several passages or steps get a line each."""
    return "\n".join(as_text(item) for item in value if not is_blank(item))


def _around(parts: Parts, before: str, after: str) -> Parts:
    """Images that open the question stay in front."""
    parts = list(parts)
    first = next((at for at, part in enumerate(parts) if isinstance(part, str) and part), None)
    if first is None:
        return [*parts, (before + after.removeprefix("\n")).removesuffix("\n")]
    text = str(parts[first])
    opening = _LEADING_IMAGES.match(text)
    start = opening.end() if opening else 0
    parts[first] = text[:start] + before + text[start:]
    return [*parts[:-1], parts[-1] + after] if isinstance(parts[-1], str) else [*parts, after.removeprefix("\n")]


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
    is_whole = not {"content", "tool_calls"}.isdisjoint(items[-1]) and items[-1]["role"] == last_role
    return items is value or (is_whole and (last_role == "user" or len(items) == 1))


def _unsupported(what: str, name: str) -> RowError:
    return RowError(f"the row has {what} (`{name}`), which is not read. Remove it.")


def _misplaced(name: str) -> RowError:
    return RowError(
        f"`{name}` is not read in that place. Give the row `tools`, an assistant's turn `tool_calls`, and each result "
        "a turn with the role `tool`."
    )
