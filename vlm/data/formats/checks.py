"""Refuses rows that read as a conversation, but would not be learned or asked as their author meant."""

import re
from functools import lru_cache

from vlm.data.conversation import Conversation
from vlm.data.formats.columns import ANSWERS, OPTIONS, QUESTIONS, REASONING, REFERENCES, TURN_LISTS, layout_of
from vlm.data.formats.conventions import Conventions, Inferences
from vlm.data.formats.pairs import own_columns, rejected_keys
from vlm.data.formats.turns import Script
from vlm.data.formats.values import Fields, as_list, from_cell, is_blank, normalized
from vlm.errors import ColumnError, RowError

MAX_CHARACTERS = 4_000_000  # about a million tokens

_HALF_CHARACTER = re.compile(r"[\ud800-\udfff]")
_DENIAL = re.compile(r"\W*(false|no|0)\b", re.IGNORECASE)

# `user` and `human` may only say who asked, and `solution` explains an answer.
_PROMPT = re.compile(
    rf"(?:{'|'.join(QUESTIONS.keys() - {'user', 'human'})})(?:_?\d)?|(?:context|hint|passage)_?\d"
    r"|instructions|questions|text|history|choice|option|distractors?_?\d?|(?:wrong|incorrect)_answers"
)
_ANSWER = re.compile(
    rf"(?:{'|'.join({*ANSWERS, *REFERENCES} - {'solution', 'answers', 'gpt', 'bot'})})(?:_?\d|_[a-e])?"
)


def refuse_malformed(conversation: Conversation, need_answer: bool) -> None:
    calls = (call.name + call.arguments for turn in conversation.turns for call in turn.calls)
    names = conversation.objects.names if conversation.objects else ()
    text = "".join([*(turn.reasoning + turn.text for turn in conversation.turns), *calls, *conversation.tools, *names])
    if len(text) > MAX_CHARACTERS:
        raise RowError(f"the row has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Split it.")
    if not text.isascii() and (half := _HALF_CHARACTER.search(text)):
        raise RowError(f"the text holds {half[0]!a}, half of a character that was cut in two. Remove it.")
    if not any(turn.parts for turn in conversation.turns if turn.role == "user"):
        raise RowError("the question is empty. Fill it in, or remove the row.")
    answers = [turn for turn in conversation.turns if turn.role == "assistant" and turn.supervised]
    if need_answer and not answers:
        raise RowError(
            "the row has no answer to learn from. Add one, name its column with data.columns.answer, or remove the row."
        )
    if need_answer and not all(answer.calls or answer.text.strip() for answer in answers):
        raise RowError("an answer is empty. Fill it in, or remove the turn.")


def refuse_other_purposes(fields: Fields, conversation: Conversation, inferences: Inferences) -> None:
    """Raises for a row whose answer was not written to be learned as it stands."""
    rejected = rejected_keys(fields)
    inferences.read(*rejected)
    if is_chosen := "chosen" in fields and conversation.turns[-1].role == "user":
        rejected = rejected or ["rejected"]
    if rejected:
        keys = "data.columns.answer=chosen " * is_chosen + f"data.columns.ignore=[{', '.join(rejected)}]"
        raise RowError(
            f"the row is a preference pair, and the objective is sft. Set train.objective=dpo, or to learn only its "
            f"better answer, set {keys}."
        )
    for key in (key for key, name in own_columns("chosen", fields).items() if name in REASONING):
        raise ColumnError(
            f"`{key}` would not be learned. Name it with data.columns.reasoning={key}, or set "
            f"data.columns.ignore=[{key}]."
        )
    # Beside a plain question and answer, or an answer that says the same, `label` is the truth and no rating.
    has_turns = any(key in fields for key in ("completion", *TURN_LISTS))
    is_rated = has_turns and not _DENIAL.match(conversation.turns[-1].text)
    for key in ("kto_tag", "label") if is_rated else ("kto_tag",):
        if str(fields.get(key)).lower() == "false":
            raise RowError(f"`{key}` is false, which marks a bad answer. Remove the row, or that key if it does not.")


def refuse_unread(fields: Fields, script: Script, conversation: Conversation, conventions: Conventions) -> None:
    """Raises for a column that looks like a part of the prompt or a second answer, and is not used.

    It goes by the text, so that what was also written into the question or the answer raises no alarm.
    """
    prompts, answers = _suspects(tuple(fields))
    used = {script.asked, *script.answers.columns[:1], *(() if script.asked in TURN_LISTS else ["history"])}
    if len(script.answers.columns) > 1 and not script.asked:  # several captions
        used.update(script.answers.columns)
    for key in (key for key in prompts if key not in used and (texts := _texts(fields[key]))):
        shown = "".join(normalized(turn.text) for turn in conversation.turns)
        question = normalized(next(turn.text for turn in conversation.turns if turn.role == "user"))
        # Alpaca's `text` is the whole row written out.
        if not any(text in shown or (key == "text" and question and question in text) for text in texts):
            raise ColumnError(
                f"`{key}` looks like a part of the prompt, and the model would not see it. Show it with "
                f"data.columns.context=[{key}], or set data.columns.ignore=[{key}]."
            )
    for key in (key for key in layout_of(tuple(fields)).others if _holds_questions(fields[key])):
        raise ColumnError(
            f"`{key}` holds questions or options that the model would not see. Name them with data.columns.messages "
            f"or data.columns.options, as in {key}.options, or set data.columns.ignore=[{key}]."
        )
    columns = script.answers.columns
    if columns[:1] == ("solution",) or conventions.named & {"answer", "answers"}:  # `answer` sums a solution up
        return
    for key in answers:
        # A `reference` may be a citation, which matters only if it would be scored against.
        matters = key in columns[-1:] if key.startswith("reference") else conventions.purpose == "train"
        if not matters or key in used or not (texts := _texts(fields[key])):
            continue
        given = [turn.reasoning + turn.text for turn in conversation.turns if turn.role == "assistant"]
        references = () if key in columns[-1:] else script.answers.references
        known = "".join(map(normalized, [*given, *script.options.texts, *references]))
        if given and not any(text in known for text in texts) and not (script.options.texts and key in REFERENCES):
            raise ColumnError(
                f"`{key}` looks like a second answer. Name the one that counts with data.columns.answer, or set "
                f"data.columns.ignore=[{key}]."
            )


@lru_cache(maxsize=1024)
def _suspects(keys: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return tuple(filter(_PROMPT.fullmatch, keys)), tuple(filter(_ANSWER.fullmatch, keys))


def _holds_questions(value: object) -> bool:
    if isinstance(value, dict):
        return any(isinstance(value.get(key), list) and value[key] for key in OPTIONS)
    return isinstance(value, list) and any(isinstance(each, dict) and "question" in each for each in value[:1])


def _texts(value: object) -> list[str]:
    """A value as it stands, and if it is a list, its first text. Nothing for one that says nothing."""
    if is_blank(value) or is_blank(first := from_cell(value)):
        return []
    while isinstance(first, list | dict) and first:
        if isinstance(first, dict):
            first = next((first[key] for key in ("content", "value", "text", "answer") if first.get(key)), None)
        parts = (each for each in as_list(first) if not isinstance(each, dict) or "image" not in str(each.get("type")))
        first = next(parts, None)
    scalars = (each for each in (value, first) if isinstance(each, str | int | float) and not isinstance(each, bool))
    return [normalized(str(each)) for each in scalars]
