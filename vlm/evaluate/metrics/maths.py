"""Whether the final answer is the reference in another form, as math-verify decides."""

import re
import threading
from types import ModuleType
from typing import Any

from vlm.errors import InputError
from vlm.evaluate.extraction import after_reasoning, final_answer, plain_form
from vlm.evaluate.metrics.metric import Metric, Verdict
from vlm.evaluate.record import Record

_DELIMITED = re.compile(r"\\boxed|\\[(\[]|(?<!\\)\$")
_COMMAND = re.compile(r"\\[A-Za-z]++(?:\{[A-Za-z ]*+\})?|\b(?:sqrt|sin|cos|tan|log|exp)\b")
_WORD = re.compile(r"[A-Za-z]{3}|\b(?:is|of|[Ss]o)\b|\d [A-Za-z]{2}|[^\W\d_a-zA-Zα-ω]{2}")


def judge(prediction: str, record: Record) -> Verdict:
    """An answer in words, such as `yes`, is right if it is the reference's."""
    library = _math_verify()
    if plain_form(_last(prediction)) in (plain_form(_last(answer)) for answer in record.answers):
        return Verdict(1.0)
    given, wanted = _expressions(prediction), [_expressions(answer) for answer in record.answers]
    return Verdict(any(library.verify(each, given) for each in wanted), parsed=bool(given) or not any(wanted))


def _last(text: str) -> str:
    """GSM8K's solutions end in `#### 18`, which is no heading."""
    return final_answer(re.sub(r"(?s)\A.*^#### (?=[^\n]*\Z)", "", text.rstrip(), flags=re.MULTILINE))


def _expressions(text: str) -> list[Any]:
    """math-verify finds the answer in prose, but takes LaTeX only between delimiters: of a bare `2x` it reads 2."""
    if "\\boxed" not in text:
        text = _last(text)
    is_bare = not _DELIMITED.search(text) and not _WORD.search(_COMMAND.sub("", text))
    return _math_verify().parse(f"\\boxed{{{text.removesuffix('.')}}}" if is_bare and text else text)


def _math_verify() -> ModuleType:
    if threading.current_thread() is not threading.main_thread():
        raise InputError("The metric math limits its time by signals, which need the main thread. Score it there.")
    try:
        import math_verify
    except ImportError:
        raise InputError("The metric math needs math-verify. Install it with: pip install math-verify") from None
    return math_verify


METRICS = (Metric("math", judge, read=after_reasoning),)
