"""Our side: the whole `vlm predict` command, but for the loading of its weights. The tokens are the answers'."""

import json
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from benchmarks.finetuning import card
from benchmarks.finetuning.samples import answer_lengths
from benchmarks.finetuning.trial import Trial
from benchmarks.profiling import profiled
from benchmarks.results import Result
from vlm import cli
from vlm.generate.generator import Event, Request
from vlm.generate.native import NativeGenerator
from vlm.prediction import labelling

WARM_UP_ROWS = 192
submit, step, build_model = NativeGenerator.submit, NativeGenerator.step, labelling.build_model


class Prediction:
    def __init__(self, trial: Trial, count: int) -> None:
        self.trial, self.lines = trial, trial.rows.read_text().splitlines(keepends=True)[:count]
        images = (json.loads(line)["image"] for line in self.lines)
        self.lengths = dict(zip(images, answer_lengths(trial.workload), strict=False))
        self.tokens, self.loading = 0, 0.0

    def run(self) -> float:
        """Returns its seconds."""
        trial = self.trial
        with (
            TemporaryDirectory() as scratch,
            patch.object(NativeGenerator, "submit", lambda *given: self._submit(*given)),
            patch.object(NativeGenerator, "step", lambda generator: self._step(generator)),
            patch.object(labelling, "build_model", self._build_model),
        ):
            (rows := Path(scratch, "rows.jsonl")).write_text("".join(self.lines))
            options = [f"images={trial.rows.parent}", f"out={scratch}/out.jsonl", *trial.overrides]
            options.append(f"max-new-tokens={trial.workload.new_tokens[1]}")
            sys.argv = ["vlm", "predict", str(trial.model), str(rows), *(f"--{each}" for each in options)]
            start = time.perf_counter()
            try:
                cli.main()
            except SystemExit as end:
                if end.code:
                    raise RuntimeError("vlm predict has failed.") from None
            seconds = time.perf_counter() - start - self.loading
        assert self.tokens == (wanted := sum(self.lengths.values())), f"{self.tokens} tokens came, and not {wanted}"
        return seconds

    def _submit(self, generator: NativeGenerator, request: Request) -> None:
        """An answer gets its length only here, after the questions have been put in order."""
        length = self.lengths[Path(request.prompt.images[0].source.key).name]
        object.__setattr__(request, "max_new_tokens", length)
        submit(generator, request)

    def _step(self, generator: NativeGenerator) -> list[Event]:
        events = step(generator)
        self.tokens += sum(event.token is not None for event in events)
        return events

    def _build_model(self, *arguments: Any) -> Any:
        start = time.perf_counter()
        model = build_model(*arguments)
        card.synchronize()
        self.loading += time.perf_counter() - start
        return model


def measure(trial: Trial) -> Result:
    card.claim(trial)
    Prediction(trial, WARM_UP_ROWS).run()
    card.take_turn(trial)
    card.release()
    seconds = (whole := Prediction(trial, trial.workload.samples)).run()
    result = {"tokens_per_s": round(whole.tokens / seconds), "peak_gib": card.peak_gib(), "device": card.name()}
    if trial.profile:
        print(f"{result}\nProfiling the first rows.")
        part = Prediction(trial, WARM_UP_ROWS)
        table, busy, spent = profiled(part.run, card.DEVICE)
        print(f"{table}\n{len(part.lines)} rows took {spent:.1f} s, {part.loading:.1f} of them to load the weights.")
        print(f"The device was busy for {busy:.1f} s.")
    return result | {"seconds": round(seconds, 2), "tokens": whole.tokens}
