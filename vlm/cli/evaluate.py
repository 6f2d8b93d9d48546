"""`vlm eval` and `vlm score`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Column, Table
from typer import Option

from vlm.cli.early import checked_data, checked_model
from vlm.cli.options import AsJson, MaxTiles, Precision, SpecialTokens
from vlm.cli.rows import (
    Columns,
    Delimiter,
    Devices,
    Encoding,
    HubSubset,
    Images,
    Quotes,
    Sheet,
    columns_named,
    full_disk_in_errors,
    options_in_messages,
    refuse_launcher,
)
from vlm.console import printable

if TYPE_CHECKING:
    from vlm.evaluate.result import Result
    from vlm.evaluate.scoring import Subset

Metrics = Annotated[
    list[str] | None,
    Option(
        metavar="NAME",
        help="Such as exact, json, cer or cider, or FILE.py:FUNCTION. Can be repeated. Default: by the references.",
    ),
]
Answers = Annotated[str | None, Option(metavar="FILE", help="References that come in a file of their own.")]
By = Annotated[list[str] | None, Option(metavar="COLUMN", help="Break the score down by it. Can be repeated.")]


@full_disk_in_errors()
@options_in_messages()
def evaluate(
    model: Annotated[str, typer.Argument(help="A run, a checkpoint, a Hugging Face folder or a hub id.")],
    questions: Annotated[str, typer.Argument(help="A file, folder, glob or hub id. The format is detected.")],
    metric: Metrics = None,
    benchmark: Annotated[
        str | None, Option(metavar="NAME", help="A preset or YAML file with a benchmark's metric and prompt suffix.")
    ] = None,
    answers: Answers = None,
    images: Images = None,
    limit: Annotated[int | None, Option(min=1, help="Ask only the first questions.")] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="For the results. Default: under runs/eval.")] = None,
    by: By = None,
    wrong_images: Annotated[bool, Option("--wrong-images", help="Also score with the images swapped.")] = False,
    as_json: AsJson = False,
    suffix: Annotated[str | None, Option(help="A line to add after each question.")] = None,
    max_new_tokens: Annotated[
        int | None, Option(min=1, help="The longest answer. Default: room for the references, and to reason.")
    ] = None,
    special_token: SpecialTokens = None,
    max_tiles: MaxTiles = None,
    precision: Precision = "auto",
    batch_size: Annotated[int, Option(min=1, help="The most questions at once.")] = 32,
    devices: Devices = None,
    split: Annotated[str, Option(help="Of a hub data set, a folder or a `split` column.")] = "test",
    subset: HubSubset = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    sheet: Sheet = None,
    quotes: Quotes = None,
    column: Columns = None,
) -> None:
    """Answer and score questions about images. Writes a report, and resumes if it is run again.

    Example: vlm eval runs/rad test.jsonl --metric exact --by answer_type --wrong-images
    """
    refuse_launcher("eval")
    checked_data(questions)
    checked_model(model)

    from vlm.evaluate.run import evaluate_model

    result = evaluate_model(
        model,
        questions,
        metric,
        benchmark=benchmark,
        answers=answers,
        images=images,
        limit=limit,
        out=out,
        by=by or (),
        wrong_images=wrong_images,
        suffix=suffix,
        max_new_tokens=max_new_tokens,
        special_tokens=special_token or (),
        max_tiles=max_tiles,
        precision=precision,
        batch_size=batch_size,
        devices=devices,
        split=split,
        subset=subset,
        encoding=encoding,
        delimiter=delimiter,
        sheet=sheet,
        quotes=quotes,
        columns=columns_named(column or ()),
    )
    _print_result(result, as_json)


@full_disk_in_errors()
@options_in_messages()
def score(
    predictions: Annotated[str, typer.Argument(help="Rows with `prediction` and `answers`.")],
    metric: Metrics = None,
    answers: Answers = None,
    by: By = None,
    against: Annotated[
        str | None, Option(metavar="FILE", help="Compare, paired, with other predictions for these questions.")
    ] = None,
    report: Annotated[Path | None, Option(metavar="FILE", help="Write an HTML report.")] = None,
    images: Images = None,
    as_json: AsJson = False,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    sheet: Sheet = None,
    quotes: Quotes = None,
    column: Columns = None,
) -> None:
    """Score predictions, without a model.

    Example: vlm score new/predictions.jsonl --metric vqa --against old/predictions.jsonl
    """
    from vlm.evaluate import score_predictions

    result = score_predictions(
        predictions,
        metric,
        answers=answers,
        by=by or (),
        against=against,
        report=report,
        images=images,
        encoding=encoding,
        delimiter=delimiter,
        sheet=sheet,
        quotes=quotes,
        columns=columns_named(column or ()),
    )
    _print_result(result, as_json)


def _print_result(result: Result, as_json: bool) -> None:
    from vlm.evaluate.result import report_problems

    report_problems(result.problems)
    if as_json:
        print(json.dumps(result.as_dict()))
        return
    for number, each in enumerate(result.by_metric()):
        print("\n" * bool(number) + printable("\n".join(each.sentences())))
        for heading, subsets in each.tables():
            _print_table(heading, subsets)
    if result.files:
        print()
    for name, path in result.files.items():
        print(printable(f"{name.replace('_', ' ')}: {path}"))


def _print_table(heading: str, subsets: dict[str, Subset]) -> None:
    from vlm.evaluate.result import VALUES_SHOWN, span

    numbers = (Column(name, justify="right", no_wrap=True) for name in ("n", "score", "95% interval"))
    table = Table(Column(printable(heading), overflow="fold"), *numbers, box=None, pad_edge=False)
    for value, subset in list(subsets.items())[:VALUES_SHOWN]:
        table.add_row(printable(value), f"{subset.n:,}", f"{subset.score:.2f}", span(subset.interval))
    print()
    Console(markup=False, highlight=False, emoji=False).print(table)
    if len(subsets) > VALUES_SHOWN:
        print(f"... and {len(subsets) - VALUES_SHOWN:,} more values. With --json, all are listed.")
