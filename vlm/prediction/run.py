"""`vlm predict`: from a model and images or rows to the rows with their predictions."""

import json
import os
import tempfile
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from vlm.console import log
from vlm.errors import InputError
from vlm.evaluate.answerer import Settings
from vlm.evaluate.answering import Decoding
from vlm.evaluate.record import Answer
from vlm.evaluate.rows import Reading, as_columns
from vlm.files import cache_folder, user_path
from vlm.generate.sampling import GREEDY, Sampling
from vlm.prediction.inputs import Inputs
from vlm.prediction.labelling import Labeller
from vlm.prediction.media import own_rows
from vlm.prediction.output import Output, as_json, with_answer
from vlm.recipe.given import as_source

BATCH_SIZE, LARGE_BATCH_SIZE = 64, 256
LARGE_GPU_BYTES = 32 << 30


def predict(
    model: str | Path,
    inputs: object,
    prompt: str | None = None,
    *,
    out: str | Path | None = None,
    system: str | None = None,
    schema: Mapping[str, Any] | str | Path | None = None,
    max_new_tokens: int | None = None,
    sampling: Sampling = GREEDY,
    special_tokens: Sequence[str] = (),
    max_tiles: int | None = None,
    precision: str = "auto",
    batch_size: int | None = None,
    devices: int | None = None,
    images: str | Path | None = None,
    split: str | None = None,
    subset: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    sheet: str | None = None,
    quotes: bool | None = None,
    columns: Mapping[str, Any] | None = None,
    collect: bool = True,
) -> list[dict[str, Any]]:
    """The rows of `inputs` in their order, each with `prediction` and `cut`, and with `error` if it has no answer.

    `inputs` is a folder of images or clips, a file of rows, a `datasets.Dataset`, a DataFrame, or a list of rows, paths
    or Pillow images. The other arguments are the options of `vlm predict`. With `out`, a second call resumes,
    and `collect=False` gives an empty list, so that no rows are held in memory.
    """
    _check_types({"model": model}, str | os.PathLike, "a folder or a hub id")
    _check_types({"prompt": prompt, "system": system}, str | None, "one text. For several, give rows with `question`")
    _check_types({"sampling": sampling}, Sampling, "a vlm.Sampling")
    counts = {"max_new_tokens": max_new_tokens, "max_tiles": max_tiles, "batch_size": batch_size, "devices": devices}
    _check_counts(counts)
    if 0 < (gpus := torch.cuda.device_count()) < (devices or 0):
        raise InputError(f"--devices is {devices}, and this machine has {gpus} GPU(s). Lower it.")
    special_tokens = (special_tokens,) if isinstance(special_tokens, str) else tuple(special_tokens)
    decoding = Decoding(
        max_new_tokens, special_tokens, batch_size or _usual_batch_size(), _read_schema(schema), sampling
    )
    reading = Reading(images, split or "test", subset, encoding, delimiter, sheet, quotes, as_columns(columns))
    own = own_rows(inputs)
    source = as_source(inputs if own is None else own, "inputs")
    output = None if out is None else Output.at(out, source)
    asked = Inputs.of(source, reading, split is None, prompt, system)
    if output:
        output.prepare(asked.source, asked.count())

    kept, tally = list[dict[str, Any]](), _Tally()
    embedded = output.images if output else cache_folder("images")

    def rows(labeller: Labeller) -> Iterator[dict[str, Any]]:
        for row, question, answer in labeller.results():
            tally.add(answer)
            start = row.reader.conventions.folder
            written = with_answer(as_json(row.stored, question.conversation.images, start, embedded), answer)
            if collect:
                kept.append(written if own is None else with_answer(own[row.number - 1], answer))
            yield written

    with nullcontext(output.journal) if output else tempfile.TemporaryDirectory() as journal:
        labeller = Labeller(asked, Settings(str(model), precision, max_tiles, decoding), Path(journal))
        labeller.answer(labeller.plan(), devices)
        if output:
            output.write(rows(labeller))
            log.info(f"Wrote {tally.rows:,} row{'s' * (tally.rows != 1)} to {out}")
        else:
            deque(rows(labeller), maxlen=0)
    tally.warn()
    return kept


@dataclass
class _Tally:
    rows: int = 0
    cut: int = 0
    failed: int = 0
    first_failure: str = ""

    def add(self, answer: Answer) -> None:
        self.rows += 1
        self.cut += answer.cut
        self.failed += bool(answer.error)
        self.first_failure = self.first_failure or (f"row {self.rows}: {answer.error}" if answer.error else "")

    def warn(self) -> None:
        if self.cut:
            log.warning(f"{self.cut:,} of {self.rows:,} answers were cut short, as `cut` says. Raise --max-new-tokens.")
        if self.failed:
            log.warning(f"{self.failed:,} of {self.rows:,} rows have an `error`. The first is {self.first_failure}")


def _usual_batch_size() -> int:
    is_large = torch.cuda.is_available() and torch.cuda.get_device_properties(0).total_memory >= LARGE_GPU_BYTES
    return LARGE_BATCH_SIZE if is_large else BATCH_SIZE


def _check_types(arguments: Mapping[str, object], kind: Any, wanted: str) -> None:
    for name, value in arguments.items():
        if not isinstance(value, kind):
            raise InputError(f"{name} cannot be a {type(value).__name__}. It must be {wanted}.")


def _check_counts(arguments: Mapping[str, int | None]) -> None:
    for name, value in arguments.items():
        if value is not None and (not isinstance(value, int) or value < 1):
            raise InputError(f"{name} must be a whole number of at least 1, not {value!r}.")


def _read_schema(schema: Mapping[str, Any] | str | Path | None) -> Mapping[str, Any] | None:
    _check_types({"schema": schema}, Mapping | str | Path | None, "a dict or a JSON file's name")
    if schema is None or isinstance(schema, Mapping):
        return schema if schema is None else dict(schema)
    try:
        content = json.loads(user_path(schema).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"--schema: {schema!s:.200} cannot be read ({error!s:.200}). Name a JSON file.") from None
    if not isinstance(content, dict):
        raise InputError(f'--schema: {schema} holds no JSON object. Write one such as {{"type": "object"}}.')
    return content
