"""`vlm eval`: from a model and a question file to predictions, a score and a report."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from vlm.console import log
from vlm.data.conversation import Conversation
from vlm.data.rows import plain_name
from vlm.errors import InputError, Problem, without_secrets
from vlm.evaluate import folder as files
from vlm.evaluate.answerer import Answerer, Settings
from vlm.evaluate.answering import BATCH_SIZE, Decoding
from vlm.evaluate.benchmark import Benchmark, Id, demanded_ids, load_benchmark, submission
from vlm.evaluate.folder import AnswerCache
from vlm.evaluate.metrics import Named, find_metrics
from vlm.evaluate.questions import check_sight, first_questions, with_wrong_images
from vlm.evaluate.record import Record
from vlm.evaluate.report import render_report
from vlm.evaluate.result import Result, report_cut
from vlm.evaluate.rows import Reading, Rows, as_columns, check_columns
from vlm.evaluate.scoring import Judged, group_by, judge, rehearse
from vlm.files import user_path
from vlm.recipe.given import as_source

Contents = dict[str, bytes]  # by file name


def evaluate_model(
    model: str | Path,
    questions: Rows,
    metric: Named | Sequence[Named] | None = None,
    *,
    benchmark: str | Path | None = None,
    answers: Rows | None = None,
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
    quotes: bool | None = None,
    columns: Mapping[str, Any] | None = None,
) -> Result:
    """Answers greedily, scores, and writes the results to `out`. Called again after an interruption, it resumes.

    The arguments are the options of `vlm eval`. `metric`, `suffix` and `max_new_tokens` override the benchmark's,
    and `columns` is like a recipe's `data.columns`. A metric is a name, or a function of a prediction and its row.
    Of several, the first gives the result's `score`, and the rest are in its `others`.
    """
    for name, value in {"limit": limit, "batch_size": batch_size, "devices": devices, "max_tiles": max_tiles}.items():
        if value is not None and value < 1:
            raise InputError(f"{name} must be at least 1, not {value}.")
    user_path(model)  # refuses rows in its place
    by, special_tokens = ([names] if isinstance(names, str) else names for names in (by, special_tokens))
    questions, answers = as_source(questions, "questions"), None if answers is None else as_source(answers, "answers")
    plan = load_benchmark(benchmark, suffix=suffix, max_new_tokens=max_new_tokens)
    named = find_metrics(metric) or find_metrics(plan.metric)
    settings = Settings(
        str(model), precision, max_tiles, Decoding(plan.max_new_tokens, tuple(special_tokens), batch_size)
    )
    reading = Reading(images, split, subset, encoding, delimiter, sheet, quotes, as_columns(columns), named)
    check_columns([questions, answers], reading)
    asked, problems, metrics = first_questions(questions, reading, answers, limit, plan.suffix)

    records = [question.record for question in asked]
    is_scored = any(record.answers for record in records) or any(each.is_own for each in metrics)
    if is_scored:
        for each in metrics:
            if not each.is_own:  # which need not take a blank, and whose fault costs no answer
                rehearse(records, each)
    elif wrong_images:
        raise InputError(f"--wrong-images compares scores, and {questions} has no references. Add --answers.")
    for column in by:
        group_by(records, column)
    by = by or [column for column in plan.by if any(plain_name(column) in record.columns for record in records)]
    rounds = [[question.conversation for question in asked]]
    rounds += [with_wrong_images(rounds[0])] if wrong_images else []

    answerer = Answerer(settings)
    processor = answerer.source.processor
    records = [question.record_for(processor) for question in asked]
    check_sight(records, answerer.source.config.has_tower, str(model))
    folder = user_path(out) if out else files.default_folder(model, questions, answerer.identity)
    predicted = [
        [question.in_pixels(record, processor) for question, record in zip(asked, answered, strict=True)]
        for answered in _answer_rounds(answerer, records, rounds, folder, devices)
    ]
    report_cut(predicted[0], plan.max_new_tokens, "--max-new-tokens")

    if is_scored:
        judged = [[judge(answered, each) for each in metrics] for answered in predicted]
        title = f"{model} on {Path(without_secrets(str(questions))).name}"
        result, contents = _scored(title, by, problems, *judged)
        if plan.submission == "mmbench" and not result.circular:
            log.warning(
                "The questions have no rotated copies, so this is not MMBench's circular score. Use its own file."
            )
    else:
        plan = plan.replace(metric=metrics[0].name)
        demanded = demanded_ids(questions, reading, plan, limited=limit is not None and len(records) >= limit)
        with files.writing(folder):  # a workbook passes through a temporary file
            result, contents = _unscored(predicted[0], plan, problems, demanded)
    paths = {Path(name).stem.replace("-", "_"): str(folder / name) for name in (*contents, files.SUMMARY)}
    result = replace(result, files=paths)
    texts = {"model": model, "questions": questions, "suffix": plan.suffix}
    used = asdict(settings) | {name: without_secrets(str(text)) for name, text in texts.items()} | {"limit": limit}
    summary = json.dumps(result.as_dict() | {"settings": used}, indent=1) + "\n"
    files.publish(folder, contents | {files.SUMMARY: summary.encode()})
    return result


def _answer_rounds(
    answerer: Answerer, records: Sequence[Record], rounds: list[list[Conversation]], folder: Path, devices: int | None
) -> list[list[Record]]:
    """The records with each round's predictions. All run in one pass, so the control reuses each image's features."""
    files.make_folder(folder)
    cache = folder / files.ANSWER_CACHE
    requests = [answerer.requests(conversations, records) for conversations in rounds]
    wanted = {key: request for own in requests for key, request in own if request.conversation.turns}
    known = AnswerCache(cache).read()
    missing = {key: request for key, request in wanted.items() if key not in known}
    if len(missing) < len(wanted):
        log.info(f"Resuming: {len(wanted) - len(missing):,} of {len(wanted):,} answers are in {cache} already.")
    if missing:
        # Now, so that an interruption does not leave another model's predictions standing for this one's.
        files.set_results_aside(folder)
        answerer.answer(missing, cache, devices)
        known = AnswerCache(cache).read()
    return [
        [
            record.answered(known[key]) if key in wanted else record
            for record, (key, _) in zip(records, own, strict=True)
        ]
        for own in requests
    ]


def _scored(
    title: str, by: Sequence[str], problems: list[Problem], judged: list[Judged], control: Sequence[Judged] = ()
) -> tuple[Result, Contents]:
    result = Result.of(judged, by, problems, wrong_images=control)
    contents = {files.PREDICTIONS: _scored_rows(judged)}
    if control:
        contents[files.WRONG_IMAGES] = _scored_rows(control)
    return result, contents | {files.REPORT: render_report(title, judged, result)}


def _scored_rows(judged: Sequence[Judged]) -> bytes:
    def scores(row: int) -> dict[str, Any]:
        by_metric = {each.metric.name: each.verdicts[row].score for each in judged}
        return {"score": judged[0].verdicts[row].score} | ({"scores": by_metric} if judged[1:] else {})

    return files.json_lines(record.as_row() | scores(row) for row, record in enumerate(judged[0].records))


def _unscored(
    records: Sequence[Record], plan: Benchmark, problems: list[Problem], demanded: Sequence[Id]
) -> tuple[Result, Contents]:
    unanswered = [record.problem(f"left unanswered: {record.error}") for record in records if record.error]
    cut = sum(record.cut for record in records)
    name, content = submission(records, plan, demanded)
    contents = {files.PREDICTIONS: files.json_lines(record.as_row() for record in records), name: content}
    return Result(plan.server_metric.name, None, len(records), cut=cut, problems=problems + unanswered), contents
