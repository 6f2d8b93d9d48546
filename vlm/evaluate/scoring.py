"""From predictions to figures. Every question counts: one that cannot be judged is wrong, and is reported."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from vlm.data.rows import plain_name
from vlm.errors import InputError, Problem, RowError, did_you_mean
from vlm.evaluate.intervals import Interval, interval
from vlm.evaluate.metrics import Verdict, find_metric
from vlm.evaluate.normalize import label_form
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
    by_id = all(any(record.id is not None for record in each.records) for each in (ours, theirs))
    our_keys, their_keys = _pairing_keys(ours.records, by_id), _pairing_keys(theirs.records, by_id)
    if our_keys.keys() != their_keys.keys():
        alone = [ours.records[index] for key, index in our_keys.items() if key not in their_keys]
        alone += [theirs.records[index] for key, index in their_keys.items() if key not in our_keys]
        raise InputError(
            f"A paired comparison needs the same questions and references in both files, but {len(alone)} rows have "
            f"no partner. The first is {alone[0].file}, row {alone[0].row}. Evaluate both on one question file."
        )
    our_scores, their_scores = ours.scores, theirs.scores[[their_keys[key] for key in our_keys]]
    first, second = (find_metric(ours.metric).totals(ours.records, scores) for scores in (our_scores, their_scores))
    their_score = theirs.figures()["score"]
    return Comparison(
        score=their_score,
        difference=ours.figures()["score"] - their_score,
        interval=interval(ours.records, lambda counts: first(counts)["score"] - second(counts)["score"]),
        better=int((our_scores > their_scores).sum()),
        worse=int((our_scores < their_scores).sum()),
    )


def _pairing_keys(records: Sequence[Record], by_id: bool) -> dict[Hashable, int]:
    """Rows that nothing tells apart are paired in their order."""
    seen: dict[Hashable, int] = defaultdict(int)
    keys: dict[Hashable, int] = {}
    for index, record in enumerate(records):
        name = str(record.id) if by_id and record.id is not None else record.question
        seen[key := (name, record.answers)] += 1
        keys[key, seen[key]] = index
    return keys
