"""`vlm eval`: from a model and a question file to predictions, a score and a report."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from vlm.console import log
from vlm.data.conversation import Conversation
from vlm.data.rows import plain_name
from vlm.errors import InputError, Problem
from vlm.evaluate import folder as files
from vlm.evaluate.answerer import Answerer, Settings
from vlm.evaluate.answering import BATCH_SIZE, Decoding
from vlm.evaluate.benchmark import Benchmark, load_benchmark
from vlm.evaluate.columns import Reading
from vlm.evaluate.control import with_wrong_images
from vlm.evaluate.journal import Answer, Journal
from vlm.evaluate.metrics import find_metric
from vlm.evaluate.questions import Question, check_sight, read_questions
from vlm.evaluate.record import Record
from vlm.evaluate.report import write_report
from vlm.evaluate.result import Result
from vlm.evaluate.scoring import Judged, compare, group_by, judge, rehearse
from vlm.evaluate.submission import write_submission
from vlm.files import user_path, write_text


def evaluate_model(
    model: str | Path,
    questions: str | Path,
    metric: str | None = None,
    *,
    benchmark: str | Path | None = None,
    answers: str | Path | None = None,
    images: str | Path | None = None,
    limit: int | None = None,
    out: str | Path | None = None,
    by: Sequence[str] = (),
    wrong_images: bool = False,
    suffix: str | None = None,
    max_new_tokens: int | None = None,
    special_tokens: Sequence[str] = (),
    max_tiles: int | None = None,
    precision: str = "auto",
    batch_size: int = BATCH_SIZE,
    devices: int | None = None,
    split: str = "test",
    subset: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    sheet: str | None = None,
) -> Result:
    """Answers greedily, scores, and writes the results to `out`. Called again after an interruption, it resumes.

    The arguments are the options of `vlm eval`. `metric`, `suffix` and `max_new_tokens` override the benchmark's.
    """
    for name, value in {"limit": limit, "batch_size": batch_size, "devices": devices, "max_tiles": max_tiles}.items():
        if value is not None and value < 1:
            raise InputError(f"{name} must be at least 1, not {value}.")
    by, special_tokens = ([names] if isinstance(names, str) else names for names in (by, special_tokens))
    plan = load_benchmark(benchmark, metric=metric, suffix=suffix, max_new_tokens=max_new_tokens)
    find_metric(plan.metric)
    settings = Settings(
        str(model), precision, max_tiles, Decoding(plan.max_new_tokens, tuple(special_tokens), batch_size)
    )
    reading = Reading(images, split, subset, encoding, delimiter, sheet)
    asked, problems = read_questions(questions, reading, answers, limit, plan.suffix)

    records = [question.record for question in asked]
    has_references = any(record.answers for record in records)
    if has_references:
        rehearse(records, plan.metric)
    elif wrong_images:
        raise InputError(f"--wrong-images compares scores, and {questions} has no references. Add --answers.")
    for column in by:
        group_by(records, column)
    by = by or [column for column in plan.by if any(plain_name(column) in record.columns for record in records)]
    rounds = [[question.conversation for question in asked]]
    rounds += [with_wrong_images(rounds[0])] if wrong_images else []

    answerer = Answerer(settings)
    check_sight(records, answerer.blueprint.config.vision is not None, str(model))
    folder = user_path(out) if out else files.default_folder(model, questions, answerer.identity)
    given = _answer_rounds(answerer, rounds, folder, devices)
    predicted = [_predicted(asked, each) for each in given]
    if cut := sum(each.cut for each in given[0]):
        log.warning(f"{cut:,} answers were cut at {plan.max_new_tokens} tokens. --max-new-tokens allows more.")

    if has_references:
        judged = [judge(each, plan.metric) for each in predicted]
        result = _save_scored(folder, f"{model} on {Path(questions).name}", Result.of(judged[0], by, problems), *judged)
    else:
        result = _save_unscored(folder, predicted[0], plan, problems)
    result = _with_file(result, "summary", folder / files.SUMMARY)
    used = asdict(settings) | {"questions": str(questions), "suffix": plan.suffix, "limit": limit}
    write_text(folder / files.SUMMARY, json.dumps(result.as_dict() | {"settings": used}, indent=1) + "\n")
    return result


def _answer_rounds(
    answerer: Answerer, rounds: list[list[Conversation]], folder: Path, devices: int | None
) -> list[list[Answer]]:
    """All rounds in one pass, in which the control reuses each image's features."""
    files.make_folder(folder)
    journal = folder / files.JOURNAL
    keys = [answerer.keys(conversations) for conversations in rounds]
    wanted = {
        key: conversation
        for own_keys, conversations in zip(keys, rounds, strict=True)
        for key, conversation in zip(own_keys, conversations, strict=True)
        if conversation.turns
    }
    known = Journal(journal).read()
    missing = {key: conversation for key, conversation in wanted.items() if key not in known}
    if len(missing) < len(wanted):
        log.info(f"Resuming: {len(wanted) - len(missing):,} of {len(wanted):,} answers are in {journal} already.")
    if missing:
        # Now, so that an interruption does not leave another model's predictions standing for this one's.
        files.set_results_aside(folder)
        answerer.answer(missing, journal, devices)
        known = Journal(journal).read()
    return [[known[key] if key in wanted else Answer(None) for key in own_keys] for own_keys in keys]


def _predicted(questions: Sequence[Question], answers: Sequence[Answer]) -> list[Record]:
    return [
        replace(question.record, prediction=answer.text, error=question.record.error or answer.error)
        for question, answer in zip(questions, answers, strict=True)
    ]


def _save_scored(folder: Path, title: str, result: Result, judged: Judged, control: Judged | None = None) -> Result:
    rows = {files.PREDICTIONS: _scored_rows(judged)}
    result = _with_file(result, "predictions", folder / files.PREDICTIONS)
    if control is not None:
        rows[files.WRONG_IMAGES] = _scored_rows(control)
        result = replace(result, wrong_images=compare(judged, control))
        result = _with_file(result, "wrong_images", folder / files.WRONG_IMAGES)
    files.write_predictions(folder, rows)
    write_report(folder / files.REPORT, title, judged, result)
    return _with_file(result, "report", folder / files.REPORT)


def _save_unscored(folder: Path, records: Sequence[Record], plan: Benchmark, problems: list[Problem]) -> Result:
    unanswered = [record.problem(f"left unanswered: {record.error}") for record in records if record.error]
    files.write_predictions(folder, {files.PREDICTIONS: [record.as_row() for record in records]})
    paths = {"predictions": str(folder / files.PREDICTIONS), "submission": str(write_submission(folder, records, plan))}
    return Result(plan.metric, None, len(records), problems=problems + unanswered, files=paths)


def _with_file(result: Result, name: str, path: Path) -> Result:
    return replace(result, files=result.files | {name: str(path)})


def _scored_rows(judged: Judged) -> list[dict[str, Any]]:
    pairs = zip(judged.records, judged.verdicts, strict=True)
    return [record.as_row() | {"score": verdict.score} for record, verdict in pairs]
