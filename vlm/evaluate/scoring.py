"""From predictions to figures. Every question counts: one that cannot be judged is wrong, and is reported."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from vlm.data.rows import plain_name
from vlm.errors import InputError, Problem, RowError, did_you_mean
from vlm.evaluate.extraction import label_form
from vlm.evaluate.intervals import Interval, interval
from vlm.evaluate.metrics import Metric, Verdict, find_metric
from vlm.evaluate.record import Record

MOST_FIELDS = 100  # where keys are data, there is no end to them
STRIDE = 1_000_000  # copy k of a question has its id plus k times this, in a circular benchmark

Naming = Callable[[Record], Hashable]  # what tells a question from the others of its file


@dataclass(frozen=True)
class Subset:
    score: float
    n: int
    interval: Interval | None


@dataclass(frozen=True)
class Comparison:
    """Other predictions for the same questions. The difference is ours minus theirs, and so is the interval."""

    score: float
    difference: float
    interval: Interval | None
    better: int  # questions on which ours are better
    worse: int


@dataclass(frozen=True)
class Judged:
    """Records with a verdict for each."""

    metric: Metric
    records: Sequence[Record]
    verdicts: Sequence[Verdict]
    problems: list[Problem] = field(default_factory=list)

    @property
    def scores(self) -> np.ndarray:
        return np.array([verdict.score for verdict in self.verdicts], dtype=float)

    @property
    def unparsed(self) -> float:
        """In percent of the answers."""
        return 100 * sum(not verdict.parsed for verdict in self.verdicts) / len(self.verdicts)

    def by_question(self) -> "Judged":
        """What the figures are of. Where the metric is circular, a question has the worst verdict of its copies."""
        groups = question_rows(self.records, self.metric)
        worst = [min((self.verdicts[row] for row in rows), key=lambda verdict: verdict[:2]) for rows in groups]
        return replace(self, records=[self.records[rows[0]] for rows in groups], verdicts=worst)

    def figures(self) -> dict[str, float]:
        tallies, figures = self.metric.totals(self.records)
        return {name: float(value) for name, value in figures(tallies(self.verdicts).actual.sum(0)).items()}

    def estimate(self, figure: str = "score") -> Subset:
        tallies, figures = self.metric.totals(self.records)
        spread = interval(self.records, lambda sums: figures(sums)[figure], *tallies(self.verdicts))
        return Subset(self.figures()[figure], len(self.records), spread)

    def breakdown(self, column: str) -> dict[str, Subset]:
        groups = group_by(self.records, column)
        values = sorted(groups, key=_by_number)
        return {value: self.only(groups[value]).estimate(self.metric.subset_figure) for value in values}

    def by_field(self) -> dict[str, Subset]:
        """The commonest fields of structured answers, each over the rows in which either side has it."""
        rows = defaultdict(list)
        for row, verdict in enumerate(self.verdicts):
            for name in verdict.fields:
                rows[name].append(row)

        def estimate(name: str) -> Subset:
            part = self.only(rows[name])
            return replace(
                part, verdicts=[each._replace(counts=each.fields[name]) for each in part.verdicts]
            ).estimate()

        return {name: estimate(name) for name in sorted(rows, key=lambda name: -len(rows[name]))[:MOST_FIELDS]}

    def only(self, rows: list[int]) -> "Judged":
        return Judged(self.metric, [self.records[row] for row in rows], [self.verdicts[row] for row in rows])


def judge(records: Sequence[Record], name: str | Metric) -> Judged:
    metric = find_metric(name)
    verdict_on = judge_of(metric, records)
    verdicts, problems = [], []
    for record in records:
        try:
            verdicts.append(verdict_on(record))
        except RowError as error:
            verdicts.append(metric.forfeit(metric.read(record.prediction or ""), _read_references(record, metric)))
            problems.append(record.problem(f"counted as wrong: {error}"))
    if len(problems) == len(records):
        hint = "" if records[0].error else " Check the metric and the columns."
        raise InputError(f"No row can be scored with {metric.name}.{hint} {problems[0]}")
    return Judged(metric, records, verdicts, problems)


def judge_of(metric: Metric, records: Sequence[Record]) -> Callable[[Record], Verdict]:
    """For one of these records, or one like them. It raises RowError for one that cannot be judged."""
    rule = metric.fitted([_read_references(each, metric) for each in records]) if metric.fitted else metric.judge

    def verdict_on(record: Record) -> Verdict:
        answer, read = _as_read(record, metric)
        verdict = rule(answer, read)
        if not answer and (record.prediction or "").strip():  # all reasoning, which pope would take for a yes
            verdict = metric.forfeit(answer, read)
        is_parsed = verdict.parsed and (bool(answer) or (bool(read.answers) and not any(read.answers)))
        return verdict._replace(score=float(verdict.score), parsed=is_parsed)

    return verdict_on


def contrast(record: Record, metric: Metric) -> dict[str, Any]:
    """What differs between a prediction and its reference, if the metric can tell."""
    with suppress(RowError):
        return metric.contrast(*_as_read(record, metric)) if metric.contrast else {}
    return {}


def _as_read(record: Record, metric: Metric) -> tuple[str, Record]:
    """The part of the prediction that is judged, and the record with that of each reference."""
    if record.error is not None or record.prediction is None:
        raise RowError(record.error or "it has no prediction")
    if not record.answers and not metric.is_own:
        raise RowError("it has no reference answer")
    return _reader(record, metric)(record.prediction), _read_references(record, metric)


def _reader(record: Record, metric: Metric) -> Callable[[str], str]:
    """Where a reference would have nothing left, its tags are the very text that is asked for."""
    return metric.read if all(metric.read(each) or not each.strip() for each in record.answers) else str.strip


def _read_references(record: Record, metric: Metric) -> Record:
    """A reference without reasoning stays as it is, since anls counts even its outer spaces."""
    read = _reader(record, metric)
    references = tuple(each if (left := read(each)) == each.strip() else left for each in record.answers)
    return replace(record, answers=references)


def rehearse(records: Sequence[Record], metric: Metric) -> Judged:
    """Scores blank predictions, which finds what is wrong with the references before a model has run for hours."""
    judged = judge([replace(record, prediction="") for record in records], metric)
    judged.figures()
    return judged


def group_by(records: Sequence[Record], column: str) -> dict[str, list[int]]:
    """The records that have each value of a column. A row with a list of values belongs to each."""
    rows = [record.as_row() | record.columns for record in records]  # a file's own `cut` comes before ours
    names = {key for row in rows for key in row}
    name = plain_name(column)
    if name not in names:
        raise InputError(f"{records[0].file} has no column {column!r}. {did_you_mean(column, names)}")
    groups = defaultdict(list)
    spellings: dict[str, str] = {}
    for index, row in enumerate(rows):
        cell = row.get(name)
        labels = map(_label, cell if isinstance(cell, list) and cell else [cell])
        for value in dict.fromkeys(spellings.setdefault(label_form(label), label.strip()) for label in labels):
            groups[value].append(index)
    return groups


def _by_number(label: str) -> tuple[float, str]:
    """Numbers by their value, and then the texts."""
    return float(label) if re.fullmatch(r"-?\d+(\.\d+)?", label) else math.inf, label


def _label(value: Any) -> str:
    if value in (None, "", []):
        return "(none)"
    return str(value).lower() if isinstance(value, bool) else str(value)


def compare(ours: Judged, theirs: Judged) -> Comparison:
    """Both are scored on the same resamples, so what the questions have in common cancels."""
    paired = replace(ours, verdicts=theirs.only(_partners(ours.records, theirs.records)).verdicts)
    ours, paired = ours.by_question(), paired.by_question()
    tallies, figures = ours.metric.totals(ours.records)

    def difference(sums: np.ndarray) -> np.ndarray:
        first, second = np.split(sums, 2, axis=-1)
        return figures(first)["score"] - figures(second)["score"]

    one, other = tallies(ours.verdicts), tallies(paired.verdicts)
    outcomes = ((one.actual, other.actual), (one.low, other.high), (one.high, other.low))
    gains = (ours.scores - paired.scores) * (-1 if ours.metric.lower_is_better else 1)
    their_score = paired.figures()["score"]
    return Comparison(
        score=their_score,
        difference=ours.figures()["score"] - their_score,
        interval=interval(ours.records, difference, *map(np.hstack, outcomes)),
        better=int((gains > 0).sum()),
        worse=int((gains < 0).sum()),
    )


def _partners(ours: Sequence[Record], theirs: Sequence[Record]) -> list[int]:
    """The index in `theirs` for each of `ours`. Ids may be mere row numbers, so what is asked comes first."""
    by_id = all(any(record.id is not None for record in records) for records in (ours, theirs))
    namings: list[Naming] = []
    if all(any(record.question for record in records) for records in (ours, theirs)):
        namings.append(lambda record: (record.question, record.image_names, str(record.id)))
        namings.append(lambda record: (record.question, record.image_names))
    namings.append(lambda record: str(record.id) if by_id and record.id is not None else record.question)

    for naming in namings:
        our_keys, their_keys = _keys(ours, naming), _keys(theirs, naming)
        if our_keys.keys() == their_keys.keys():
            found = [their_keys[key] for key in our_keys]
            alone = [record for record, index in zip(ours, found, strict=True) if _unrelated(record, theirs[index])]
            if not alone:
                return found
        else:
            alone = [ours[index] for key, index in our_keys.items() if key not in their_keys]
            alone += [theirs[index] for key, index in their_keys.items() if key not in our_keys]
    raise InputError(
        f"A paired comparison needs the same questions and references in both files, but {len(alone)} rows have "
        f"no partner. The first is {alone[0].file}, row {alone[0].row}. Evaluate both on one question file."
    )


def _keys(records: Sequence[Record], naming: Naming) -> dict[Hashable, int]:
    """Rows that nothing tells apart are paired in their order."""
    seen = Counter[Hashable]()
    keys: dict[Hashable, int] = {}
    for index, record in enumerate(records):
        seen[key := (naming(record), record.answers)] += 1
        keys[key, seen[key]] = index
    return keys


def _unrelated(one: Record, other: Record) -> bool:
    """Another program may wrap the question in a prompt, reword it, or call the image differently."""
    same_question = one.gist in other.question.casefold() or other.gist in one.question.casefold()
    return not same_question and not (one.images and one.image_names == other.image_names)


def question_rows(records: Sequence[Record], metric: Metric) -> list[list[int]]:
    """The records of each question, with the original first. Without rotated copies, each is a question.

    By MMBench's rule a question is asked once for each rotation of its options, and is right only if all of them are.
    """
    each_alone = [[index] for index in range(len(records))]
    if not metric.circular:
        return each_alone
    ids = [_number(record.id) for record in records]
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, (record, name) in enumerate(zip(records, ids, strict=True)):
        # VLMEvalKit names the original in `g_index` where it has rotated a benchmark itself.
        groups[record.columns.get("g_index", record if name is None else name % STRIDE)].append(index)
    questions = [sorted(group, key=lambda index: ids[index] or 0) for group in groups.values()]

    # Other files' ids can be a million apart by chance, so the file as a whole must bear it out.
    copies = [(records[first], records[other]) for first, *others in questions for other in others]
    alike = sum(_is_copy(*pair) for pair in copies)
    if 2 * alike > max(len(copies), sum((name or 0) >= STRIDE for name in ids)):
        return questions
    return each_alone


def _is_copy(one: Record, other: Record) -> bool:
    return one.id != other.id and one.gist == other.gist and sorted(one.choices) == sorted(other.choices)


def may_have_copies(records: list[Record]) -> bool:
    ids = {name for record in records if (name := _number(record.id)) is not None}
    return any(name - STRIDE in ids for name in ids) or any("g_index" in record.columns for record in records)


def _number(name: object) -> int | None:
    """An id as an integer, if it is one. Tables hold them as text."""
    return int(text) if (text := str(name)).isdecimal() and len(text) < 19 else None
