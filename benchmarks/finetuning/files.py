"""Where the models and samples lie. What an earlier call wrote for the same workload is used again."""

import time
import traceback
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import astuple
from multiprocessing import get_context
from pathlib import Path

from benchmarks.finetuning.cases import Case, Workload
from benchmarks.finetuning.samples import ROWS, write_samples
from benchmarks.finetuning.trial import Trial

SPARE_STEPS = 4  # of samples: two to profile, and enough for our loader to keep decoding until then


def steps_of(case: Case) -> int:
    return 1 if case.method == "predict" else case.pace.warm_up + case.pace.timed + SPARE_STEPS


def trial_in(folder: Path, case: Case, workload: Workload) -> Trial:
    home = folder / f"{case.workload}-{_digest(workload)}"
    samples = home / f"samples-{_digest(astuple(workload))}-{steps_of(case)}"
    return Trial(case, workload, home / "model", samples / ROWS)


def write_files(trials: Iterable[Trial]) -> None:
    """Each folder in a process of its own. One that fails prints its error, and does not appear."""
    jobs: dict[Path, tuple[Callable[..., None], *tuple[object, ...]]] = {}
    for trial in trials:
        jobs[trial.model] = _write_model, trial.workload
        jobs[trial.rows.parent] = write_samples, trial.workload, steps_of(trial.case)
    with ProcessPoolExecutor(len(jobs), get_context("spawn"), max_tasks_per_child=1) as pool:
        writing = {pool.submit(*job, folder): folder for folder, job in jobs.items() if not folder.exists()}
        for done in as_completed(writing):
            if error := done.exception():
                traceback.print_exception(error)
            print(time.strftime("%X"), "could not write" if error else "wrote", writing[done], flush=True)


def _write_model(workload: Workload, folder: Path) -> None:
    from benchmarks.finetuning.models import write_model  # the parent process does without torch

    write_model(workload, folder)


def _digest(value: object) -> str:
    return f"{zlib.crc32(repr(value).encode()):08x}"
