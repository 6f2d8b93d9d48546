"""Scores prediction files. No model is involved, and torch is not imported."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from vlm.data.formats.columns import PREDICTIONS, value_at
from vlm.data.formats.structured import json_text
from vlm.data.formats.values import as_text, looks_listed
from vlm.data.pages import require_page
from vlm.data.rows import Part, plain_name, plain_names
from vlm.data.rows.memory import is_given
from vlm.errors import InputError, Problem, RowError, without_secrets
from vlm.evaluate.choosing import choose_metric
from vlm.evaluate.metrics import Named, find_metrics
from vlm.evaluate.record import Record
from vlm.evaluate.result import Result
from vlm.evaluate.rows import (
    Reading,
    Row,
    Rows,
    as_columns,
    check_columns,
    id_problems,
    join_references,
    record_of,
    require_readable,
    rows_of,
)
from vlm.evaluate.scoring import judge
from vlm.recipe.given import as_source


def score_predictions(
    predictions: Rows,
    metric: Named | Sequence[Named] | None = None,
    *,
    answers: Rows | None = None,
    by: Sequence[str] = (),
    against: Rows | None = None,
    report: str | Path | None = None,
    images: str | Path | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    sheet: str | None = None,
    quotes: bool | None = None,
    columns: Mapping[str, Any] | None = None,
) -> Result:
    """Scores rows of `prediction` and `answers`, or predictions whose references are in the file `answers`.

    `by` names columns to break the score down by, `against` other predictions for the same questions to compare
    with, and `report` an HTML file to write, with thumbnails from the folder `images`. `columns` is like a
    recipe's `data.columns`. `metric` is as in `evaluate_model`.
    """
    metrics = find_metrics(metric)
    predictions = _file_of(as_source(predictions, "predictions"))
    answers = None if answers is None else as_source(answers, "answers")
    against = None if against is None else _file_of(as_source(against, "against"))
    by = [by] if isinstance(by, str) else by
    if report is not None:
        require_page(Path(report))
    reading = Reading(images, "test", None, encoding, delimiter, sheet, quotes, as_columns(columns), metrics)
    check_columns([predictions, answers, against], reading)
    records, problems = read_predictions(predictions, answers, reading)
    metrics = metrics or [choose_metric(records)]
    judged, theirs = [judge(records, each) for each in metrics], []
    if against is not None:
        records, their_problems = read_predictions(against, answers, reading)
        theirs, problems = [judge(records, each) for each in metrics], problems + their_problems
    result = Result.of(judged, by, problems, against=theirs)
    if report is not None:
        from vlm.evaluate.report import write_report

        title = "Predictions" if is_given(Path(predictions)) else str(predictions)
        write_report(Path(report), title, judged, result)
        result = replace(result, files={"report": str(report)})
    return result


def read_predictions(
    path: str | Path, answers: str | Path | None, reading: Reading
) -> tuple[list[Record], list[Problem]]:
    """An answer file decides what is asked: each of its rows without a prediction is added, to count as wrong."""
    path = _file_of(path)
    parts = reading.parts(path, whole=True)
    names = {plain_name(name) for part in parts for name in reading.reader(part).findings.columns}
    # LLaVA writes its predictions as `text`, and submissions have them as `answer`.
    candidates = PREDICTIONS if answers is None else (*PREDICTIONS, "text", "answer")
    usual = (name for name in candidates if name in names and name not in map(plain_name, reading.columns.ignore))
    column = reading.columns.prediction or next(usual, None)
    if column is None and names:
        raise InputError(
            f"{path} has no column `prediction`, only {', '.join(sorted(names)):.300}. Name it with "
            "data.columns.prediction, or if it is `text` or `answer`, name the file of references with --answers."
        )
    records = [record for part in parts for record in _records(part, reading, column or "prediction")]
    problems = id_problems(records)
    if answers is not None:
        records, unanswered = join_references(records, answers, reading)
        records += [replace(each, error=each.error or f"{Path(path).name} has no row for it") for each in unanswered]
    elif names and not reading.keeps_rows and not any(record.answers for record in records):
        require_readable(records)
        raise InputError(f"{path} has no references. Add the column `answers`, or name their file with --answers.")
    return records, problems


def _file_of(path: str | Path) -> str | Path:
    """An evaluation's folder stands for its predictions."""
    return inside if (inside := Path(path) / "predictions.jsonl").is_file() else path


def _records(part: Part, reading: Reading, column: str) -> list[Record]:
    others = reading.columns.replace(prediction=None, ignore=[*reading.columns.ignore, column])
    reader = replace(reading, columns=others).reader(part, purpose="score")
    rows = list(rows_of(part, reader, reading.keeps_rows))
    predictions = [value_at(plain_names(row.stored), column) for row in rows]
    if 2 * sum(map(looks_listed, predictions)) > len(predictions):  # then a list is what the model was taught to write
        reader.conventions = replace(reader.conventions, lists="text")
    if not reading.metrics or reading.leads("json", "iou"):  # to which it is all the same how a value was spelled
        predictions = [_unparsed(prediction, reader.conventions.pads) for prediction in predictions]
    return [_record(row, prediction, column) for row, prediction in zip(rows, predictions, strict=True)]


def _record(row: Row, prediction: Any, column: str) -> Record:
    record, fields = record_of(row, turns_answer=column != "response"), row.fields  # ms-swift adds it to the turns
    prompt = without_secrets(fields["prompt"]) if isinstance(fields.get("prompt"), str) else ""
    record = replace(record, prompt=prompt, cut=str(fields.get("cut")).lower() == "true")
    try:
        # A table holds a blank where the failed question's prediction was null.
        if record.error or (fields.get("error") and not prediction):
            raise RowError(record.error or str(fields["error"]))
        prediction = _unwrapped(prediction)
        return replace(record, prediction=None if prediction is None else as_text(prediction))
    except RowError as error:
        return replace(record, error=str(error))


def _unwrapped(prediction: Any) -> Any:
    while isinstance(prediction, list) and len(prediction) == 1:  # as lmms-eval logs it
        (prediction,) = prediction
    return prediction


def _unparsed(prediction: Any, padded: bool) -> Any:
    """A program may have parsed the model's JSON, or its box, before it stored it."""
    with suppress(RowError):
        return json_text(prediction, padded) if isinstance(_unwrapped(prediction), dict | list) else prediction
    return prediction
