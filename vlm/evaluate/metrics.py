"""The metrics. A new one is a function here and a line in `METRICS`."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import NamedTuple

import numpy as np

from vlm.errors import InputError, RowError, did_you_mean
from vlm.evaluate.normalize import plain_form, vqa_form
from vlm.evaluate.record import Record


class Verdict(NamedTuple):
    score: float  # from 0 to 1
    parsed: bool = True  # false when no answer of the kind that was asked for can be found in the prediction


# From how often each question counts, (resamples, N), to named figures, each (resamples,). One is named "score".
Totals = Callable[[np.ndarray], dict[str, np.ndarray]]


def mean_totals(records: Sequence[Record], scores: np.ndarray) -> Totals:
    return lambda counts: {"score": _percent(counts @ scores, counts.sum(-1))}


@dataclass(frozen=True)
class Metric:
    judge: Callable[[str, Record], Verdict]  # raises RowError for a reference that it cannot use
    totals: Callable[[Sequence[Record], np.ndarray], Totals] = mean_totals
    subset_figure: str = "score"  # the figure that a breakdown shows


def exact(prediction: str, record: Record) -> Verdict:
    return Verdict(plain_form(prediction) in map(plain_form, record.answers))


def vqa(prediction: str, record: Record) -> Verdict:
    """min(1, matches / 3), averaged over the ways of leaving one annotator out."""
    people = len(record.answers)
    matches = [vqa_form(answer) for answer in record.answers].count(vqa_form(prediction))
    if people < 4:  # the rule could never give full marks
        return Verdict(matches / people)
    return Verdict((matches * min(3, matches - 1) + (people - matches) * min(3, matches)) / (3 * people))


def anls(prediction: str, record: Record) -> Verdict:
    """One minus the normalised edit distance to the nearest reference, or 0 when that is under a half."""
    from rapidfuzz.distance import Levenshtein

    def similarity(answer: str) -> float:
        edits = Levenshtein.distance(" ".join(answer.lower().split()), " ".join(prediction.lower().split()))
        # The official script takes the lengths in upper case, with their spaces still in.
        return 1 - edits / max(len(answer.upper()), len(prediction.upper()), 1)

    best = max(map(similarity, record.answers))
    return Verdict(best if best >= 0.5 else 0)


def relaxed(prediction: str, record: Record) -> Verdict:
    """A number within 5% of the reference. Text, and a reference of zero, must be equal but for case."""

    def number(text: str) -> float | None:
        try:
            return float(text.rstrip("%")) / 100 if text.endswith("%") else float(text)
        except ValueError:
            return None

    def matches(answer: str) -> bool:
        guess, truth = number(prediction), number(answer)
        if guess is None or not truth:
            return prediction.lower() == answer.lower()
        return abs(guess - truth) / abs(truth) <= 0.05

    wants_number = all(number(answer) is not None for answer in record.answers)
    return Verdict(any(map(matches, record.answers)), parsed=not wants_number or number(prediction) is not None)


# A letter must close its phrase, or "A dog" and "I think" would be options.
_LETTER = r"[(\[*]*([A-Z])(?:[)\]*]+[.:,]?|[.:]|,?(?= because| since)|(?=\n|$))(?=\s|$)"
_OPENING_LETTER = re.compile(_LETTER)
_STATED_LETTER = re.compile(rf"(?i:\b(?:answer|option|choice)(?: is)?)[:*\s]+{_LETTER}")


def choice(prediction: str, record: Record) -> Verdict:
    """The option that the prediction names by its letter or its text. One that names none is wrong."""
    truths = {_option(answer, record) for answer in record.answers} - {None}
    if not truths:
        raise RowError(f"the reference {record.answers[0]!r} is neither an option's letter nor its text")
    chosen = _option(prediction, record)
    return Verdict(chosen in truths, parsed=chosen is not None)


def _option(text: str, record: Record) -> str | None:
    stated_count = str(record.columns.get("num_choices"))
    letters = ascii_uppercase[: len(record.choices) or (int(stated_count) if stated_count.isdecimal() else None)]
    text = text.strip()
    bare = text.strip("().")
    found = _OPENING_LETTER.match(text.upper() if len(bare) == 1 else text) or _STATED_LETTER.search(text)
    if found and found[1] in letters:
        return found[1]
    for form in (str.strip, plain_form):  # options can differ in nothing but case or punctuation
        named = [letter for letter, option in zip(letters, record.choices, strict=False) if form(option) == form(text)]
        if len(named) == 1:
            return named[0]
    return None


def pope(prediction: str, record: Record) -> Verdict:
    """No if the first sentence holds "No", "no" or "not". The official scorer takes all else for yes."""
    words = prediction.split(".")[0].replace(",", "").split(" ")
    denies = not {"No", "no", "not"}.isdisjoint(words)
    affirms = re.search(r"\byes\b", prediction, re.IGNORECASE) is not None
    return Verdict(denies != _is_yes(record), parsed=denies or affirms)


def pope_totals(records: Sequence[Record], scores: np.ndarray) -> Totals:
    """The mean over the categories of F1, with yes as the positive class."""
    categories = np.array([record.category for record in records])
    if "" in categories and len(set(categories)) > 1:
        uncategorised = next(record for record in records if not record.category)
        raise InputError(str(uncategorised.problem("pope averages over categories, and this row has none. Add it.")))
    members = np.unique(categories) == categories[:, None]  # (N, categories)
    positive = np.array([[plain_form(answer) for answer in record.answers[:1]] == ["yes"] for record in records])
    hits, mistakes = scores * positive, 1 - scores
    said_yes = hits + mistakes * ~positive

    def totals(counts: np.ndarray) -> dict[str, np.ndarray]:
        found, wrong = counts @ (members * hits[:, None]), counts @ (members * mistakes[:, None])
        f1 = np.where(counts @ members > 0, np.nan_to_num(_percent(2 * found, 2 * found + wrong)), np.nan)
        return {
            "score": np.nanmean(f1, axis=-1),
            "accuracy": _percent(counts @ scores, counts.sum(-1)),
            "precision": np.nan_to_num(_percent(counts @ hits, counts @ said_yes)),
            "recall": np.nan_to_num(_percent(counts @ hits, counts @ positive)),
            "yes_share": _percent(counts @ said_yes, counts.sum(-1)),
        }

    return totals


PERCEPTION = ("existence", "count", "position", "color", "posters", "celebrity", "scene", "landmark", "artwork", "ocr")
COGNITION = ("commonsense_reasoning", "numerical_calculation", "text_translation", "code_reasoning")


def mme(prediction: str, record: Record) -> Verdict:
    """Yes or no, within the first four characters."""
    truth, opening = _is_yes(record), prediction.lower()[:4]
    if "yes" not in opening and "no" not in opening:
        return Verdict(0, parsed=False)
    return Verdict(("yes" in opening) == truth)


def mme_totals(records: Sequence[Record], scores: np.ndarray) -> Totals:
    """Summed over tasks: accuracy, plus the share of images with both answers right. 200 points a task."""
    tasks = [record.category.replace(" ", "_") for record in records]
    pairs = defaultdict(list)
    for index, (task, record) in enumerate(zip(tasks, records, strict=True)):
        if task not in PERCEPTION + COGNITION:
            hint = did_you_mean(task, PERCEPTION + COGNITION)
            raise InputError(str(record.problem(f"mme needs a task in the column `category`, not {task!r}. {hint}")))
        if not record.images and record.id is None:
            raise InputError(str(record.problem("mme pairs questions by their image. Add the column `image`.")))
        pairs[task, record.images or record.id].append(index)
    share, both_right = np.zeros((2, len(records)))  # each question's share of its image
    for pair in pairs.values():
        share[pair], both_right[pair] = 1 / len(pair), scores[pair].all()
    present = np.unique(tasks)
    members = present == np.array(tasks)[:, None]  # (N, tasks)
    perceives = np.isin(present, PERCEPTION)

    def totals(counts: np.ndarray) -> dict[str, np.ndarray]:
        def by_task(values: np.ndarray) -> np.ndarray:
            return counts @ (members * values[:, None])

        points = _percent(by_task(scores), counts @ members) + _percent(by_task(share * both_right), by_task(share))
        perception, cognition = points[:, perceives].sum(-1), points[:, ~perceives].sum(-1)
        return {"score": perception, "perception": perception, "cognition": cognition, "total": perception + cognition}

    return totals


def _is_yes(record: Record) -> bool:
    truth = plain_form(record.answers[0])
    if truth not in ("yes", "no"):
        raise RowError(f"the reference {record.answers[0]!r} is neither yes nor no")
    return truth == "yes"


def _percent(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """NaN where the whole is empty, as a small task can be in a resample."""
    with np.errstate(invalid="ignore"):
        return 100 * part / whole


METRICS = {
    "exact": Metric(exact),
    "vqa": Metric(vqa),
    "anls": Metric(anls),
    "relaxed": Metric(relaxed),
    "choice": Metric(choice),
    "pope": Metric(pope, pope_totals),
    "mme": Metric(mme, mme_totals, subset_figure="total"),
}


def find_metric(name: str) -> Metric:
    if name not in METRICS:
        raise InputError(f"There is no metric {name!r}. {did_you_mean(name, METRICS)}")
    return METRICS[name]
