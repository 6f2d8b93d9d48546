"""Scores prediction files. No model is involved, and torch is not imported."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vlm.data.formats.values import as_text
from vlm.data.images import image_source
from vlm.data.pages import require_page
from vlm.errors import InputError, Problem, RowError
from vlm.evaluate.columns import (
    IMAGES,
    REFERENCES,
    Reading,
    Row,
    as_file,
    id_problems,
    list_of,
    read_rows,
)
from vlm.evaluate.metrics import find_metric
from vlm.evaluate.record import Record
from vlm.evaluate.references import join_references
from vlm.evaluate.result import Result
from vlm.evaluate.scoring import compare, judge

PREDICTIONS = ("prediction", "pred", "predicted_answer", "model_answer", "model_output", "response", "output")


def score_predictions(
    predictions: str | Path,
    metric: str,
    *,
    answers: str | Path | None = None,
    by: Sequence[str] = (),
    against: str | Path | None = None,
    report: str | Path | None = None,
    images: str | Path | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    sheet: str | None = None,
) -> Result:
    """Scores rows of `prediction` and `answers`, or predictions whose references are in the file `answers`.

    `by` names columns to break the score down by, `against` other predictions for the same questions to compare
    with, and `report` an HTML file to write, with thumbnails from the folder `images`.
    """
    find_metric(metric)
    by = [by] if isinstance(by, str) else by
    if report is not None:
        require_page(Path(report))
    reading = Reading(images, encoding=encoding, delimiter=delimiter, sheet=sheet)
    records, problems = read_predictions(predictions, answers, reading)
    judged = judge(records, metric)
    result = Result.of(judged, by, problems)
    if against is not None:
        records, problems = read_predictions(against, answers, reading)
        theirs = judge(records, metric)
        problems = result.problems + problems + theirs.problems
        result = replace(result, against=compare(judged, theirs), problems=problems)
    if report is not None:
        from vlm.evaluate.report import write_report

        write_report(Path(report), str(predictions), judged, result)
        result = replace(result, files={"report": str(report)})
    return result


def read_predictions(
    path: str | Path, answers: str | Path | None, reading: Reading
) -> tuple[list[Record], list[Problem]]:
    """An answer file decides what is asked: each of its rows without a prediction is added, to count as wrong."""
    if Path(path).is_dir() and (Path(path) / "predictions.jsonl").is_file():
        path = Path(path) / "predictions.jsonl"
    rows = list(read_rows(path, reading))
    names = {name for row in rows for name in row.fields}
    # LLaVA writes its predictions as `text`, and submissions have them as `answer`.
    candidates = PREDICTIONS if answers is None else (*PREDICTIONS, "text", "answer")
    column = next((name for name in candidates if name in names), None)
    if column is None and names:
        raise InputError(
            f"{path} has no column `prediction`, only {', '.join(sorted(names)):.300}. Add it, or if the predictions "
            "are in `text` or `answer`, name the file of references with --answers."
        )
    records = [_record(row, column or "prediction") for row in rows]
    problems = id_problems(records)
    if answers is not None:
        records, unanswered = join_references(records, answers, reading)
        records += [replace(each, error=each.error or f"{Path(path).name} has no row for it") for each in unanswered]
    elif names and not any(record.answers for record in records):
        raise InputError(f"{path} has no references. Add the column `answers`, or name their file with --answers.")
    return records, problems


def _record(row: Row, column: str) -> Record:
    fields = row.fields
    try:
        record = row.record([name for name in (*REFERENCES, "label") if name != column])
        images = _images(row)
    except RowError as error:
        return row.failed(error)
    question = str(fields.get("question", fields.get("prompt", "")))
    columns = {name: value for name, value in record.columns.items() if name != column}
    record = replace(record, question=question, images=images, columns=columns)
    try:
        # A table holds a blank where the failed question's prediction was null.
        if fields.get("error") and not fields.get(column):
            raise RowError(str(fields["error"]))
        return replace(record, prediction=as_text(fields[column]) if column in fields else None)
    except RowError as error:
        return replace(record, error=str(error))


def _images(row: Row) -> tuple[str, ...]:
    """They only tell rows apart and illustrate the report, so none has to exist."""
    names = []
    for value in list_of(next((row.fields[name] for name in IMAGES if row.fields.get(name)), [])):
        try:
            names.append(str(as_file(image_source(value, row.image_folder))))
        except RowError:
            names.append(str(value))
    return tuple(names)
