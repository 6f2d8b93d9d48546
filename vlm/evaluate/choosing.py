"""The metric for references, when the user names none."""

import re
from collections import Counter
from collections.abc import Sequence
from string import ascii_uppercase

from vlm.console import log
from vlm.evaluate.extraction import after_reasoning, final_answer, named_option
from vlm.evaluate.metrics import METRICS, Metric
from vlm.evaluate.metrics.boxes import boxes_in, references_of
from vlm.evaluate.metrics.fields import json_in
from vlm.evaluate.metrics.treebank import word_count
from vlm.evaluate.record import Record

ROWS_LOOKED_AT = 1000
ANNOTATORS = 5  # so many answers, of which some are the same, are several people's
SENTENCE = 7  # words, which a right answer seldom has just as the reference does
CAPTION = 3

REASONS = {
    "exact": "short answers",
    "choice": "options",
    "vqa": "the answers of several annotators",
    "iou": "boxes",
    "json": "JSON",
    "math": "formulas",
    "cer": "transcripts",
    "cider": "captions",
    "rouge": "sentences",
}

_FORMULA = re.compile(r"\\(?:boxed|[dt]?frac|sqrt|pi|cdot|times|circ)(?![a-z])|^#### -?[\d.,]+\Z", re.MULTILINE)
_TRANSCRIBING = re.compile(r"transcri|\bocr\b|\b(?:read|extract|copy|type)\b.{0,20}\btext\b", re.IGNORECASE)


def choose_metric(records: Sequence[Record]) -> Metric:
    """The one that suits most rows. It says which."""
    answered = [record for record in records if record.answers]
    sample = answered[:: len(answered) // ROWS_LOOKED_AT + 1]
    votes = Counter(map(_suited, sample))
    if votes["iou"]:  # and the images in which there is nothing to find
        votes["iou"] += (empty := sum(record.answers == ("None.",) for record in sample))
        votes["exact"] -= empty
    if not votes:
        return METRICS["exact"]
    name, count = votes.most_common(1)[0]
    if name in ("choice", "iou", "json") and count < 0.9 * len(sample):  # the other rows would all count as wrong
        name = "exact"
    name = "rouge" if name == "cider" and len(answered) == 1 else name
    kind = REASONS[name] if 2 * votes[name] > len(sample) else "of several kinds"
    log.info(f"Scoring with {name}, since no metric is named and the references are {kind}.")
    return METRICS[name]


def _suited(record: Record) -> str:
    answers, text = record.answers, after_reasoning(references_of(record)[0])
    if record.choices and named_option(text, dict(zip(ascii_uppercase, record.choices, strict=False))):
        return "choice"
    structure = json_in(text, alone=True)
    if _are_boxes(text, structure):
        return "iou"
    if structure is not None:
        return "json"
    if _TRANSCRIBING.search(record.question):
        return "cer"
    if _FORMULA.search(text):
        return "math"
    words = 0 if '{"' in text else word_count(final_answer(text))  # a tool's call is right or wrong
    if len(answers) >= ANNOTATORS and len(set(answers)) <= len(answers) - 2 and words < SENTENCE:
        return "vqa"
    if words >= CAPTION and not record.question:
        return "cider"
    if words >= SENTENCE:
        return "cider" if len(answers) > 1 else "rouge"
    return "exact"


def _are_boxes(text: str, structure: object) -> bool:
    """JSON that holds more than boxes and labels is scored whole, and four numbers need not be corners."""
    entries = structure if isinstance(structure, list) else [structure]
    if any(isinstance(each, dict) and not all(map(_names_box_or_label, each)) for each in entries):
        return False
    return bool(boxes := boxes_in(text)) and all(x1 < x2 and y1 < y2 for (x1, y1, x2, y2), _ in boxes)


def _names_box_or_label(key: str) -> bool:
    return key == "label" or key.startswith(("box", "bbox"))
