"""From predictions to figures. Every question counts: one that cannot be judged is wrong, and is reported."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from vlm.data.rows import plain_name
from vlm.errors import InputError, Problem, RowError, did_you_mean
from vlm.evaluate.intervals import Interval, interval
from vlm.evaluate.metrics import Verdict, find_metric
from vlm.evaluate.normalize import label_form
from vlm.evaluate.pairing import partners
from vlm.evaluate.record import Record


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
    better: int  # questions on which ours score higher
    worse: int


@dataclass(frozen=True)
class Judged:
    """Records with a verdict for each."""

    metric: str
    records: Sequence[Record]
    verdicts: Sequence[Verdict]
    problems: list[Problem] = field(default_factory=list)

    @property
    def scores(self) -> np.ndarray:
        return np.array([verdict.score for verdict in self.verdicts], dtype=float)

    @property
    def unparsed(self) -> float:
        """In percent of the questions."""
        return 100 * sum(not verdict.parsed for verdict in self.verdicts) / len(self.verdicts)

    def figures(self) -> dict[str, float]:
        totals = find_metric(self.metric).totals(self.records, self.scores)
        return {name: float(value[0]) for name, value in totals(np.ones((1, len(self.records)))).items()}

    def estimate(self, figure: str = "score") -> Subset:
        totals = find_metric(self.metric).totals(self.records, self.scores)
        spread = interval(self.records, lambda counts: totals(counts)[figure])
        return Subset(self.figures()[figure], len(self.records), spread)

    def breakdown(self, column: str) -> dict[str, Subset]:
        figure = find_metric(self.metric).subset_figure
        groups = group_by(self.records, column)
        return {value: self._only(groups[value]).estimate(figure) for value in sorted(groups)}

    def _only(self, rows: list[int]) -> "Judged":
        return Judged(self.metric, [self.records[row] for row in rows], [self.verdicts[row] for row in rows])


def judge(records: Sequence[Record], metric: str) -> Judged:
    rule = find_metric(metric).judge
    verdicts, problems = [], []
    for record in records:
        try:
            if record.error is not None or record.prediction is None:
                raise RowError(record.error or "it has no prediction")
            if not record.answers:
                raise RowError("it has no reference answer")
            score, parsed = rule(record.prediction, record)
            verdicts.append(Verdict(float(score), parsed and bool(record.prediction.strip())))
        except RowError as error:
            verdicts.append(Verdict(0.0))
            problems.append(record.problem(f"counted as wrong: {error}"))
    if len(problems) == len(records):
        raise InputError(f"No row can be scored with {metric}. Check the metric and the columns. {problems[0]}")
    return Judged(metric, records, verdicts, problems)


def rehearse(records: Sequence[Record], metric: str) -> Judged:
    """Scores blank predictions, which finds what is wrong with the references before a model has run for hours."""
    judged = judge([replace(record, prediction="") for record in records], metric)
    judged.figures()
    return judged


def group_by(records: Sequence[Record], column: str) -> dict[str, list[int]]:
    """The records that have each value of a column. A row with a list of values belongs to each."""
    rows = [record.as_row() for record in records]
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


def _label(value: Any) -> str:
    if value in (None, "", []):
        return "(none)"
    return str(value).lower() if isinstance(value, bool) else str(value)


def compare(ours: Judged, theirs: Judged) -> Comparison:
    """Both are scored on the same resamples, so what the questions have in common cancels."""
    our_scores, their_scores = ours.scores, theirs.scores[partners(ours.records, theirs.records)]
    first, second = (find_metric(ours.metric).totals(ours.records, scores) for scores in (our_scores, their_scores))
    their_score = theirs.figures()["score"]
    return Comparison(
        score=their_score,
        difference=ours.figures()["score"] - their_score,
        interval=interval(ours.records, lambda counts: first(counts)["score"] - second(counts)["score"]),
        better=int((our_scores > their_scores).sum()),
        worse=int((our_scores < their_scores).sum()),
    )
