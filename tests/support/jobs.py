"""`vlm train` as a job in a session of its own, to be signalled, killed or sabotaged."""

import multiprocessing
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.ranks import PATIENCE
from tests.support.runs import with_layout
from vlm.cli import main
from vlm.train.job import prepare
from vlm.train.metrics import read_rows
from vlm.train.trainer import Trainer

FORK = multiprocessing.get_context("fork")


class Job:
    """Forked from the test, with ranks that are forked in turn, which spares each job two rounds of imports.

    `sabotage(step, rank)` is called on every rank before every step.
    """

    def __init__(self, recipe, layout, sabotage=None):
        recipe = with_layout(recipe, layout)
        self.run = Path(recipe.output)
        name = self.run.with_name(f"job-{time.monotonic_ns()}")
        self._log = name.with_suffix(".log")
        prepare(recipe)
        recipe.save(name.with_suffix(".yaml"))
        self._process = FORK.Process(target=_main, args=(name.with_suffix(".yaml"), self._log, sabotage))
        self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)

    @property
    def output(self):
        return self._log.read_text()

    def wait_for_step(self, step):
        wait_until(lambda: len(read_rows(self.run / "metrics.jsonl")) >= step or not self._process.is_alive())
        assert self._process.is_alive(), self.output

    def exit_code(self, patience=PATIENCE):
        """Once no process of the job is left."""
        with self:
            wait_until(lambda: not self._process.is_alive() and not session_members(self.pid), patience)
        return self._process.exitcode


def wait_until(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, "the job hangs"
        time.sleep(0.1)


def session_members(leader):
    members = []
    for pid in psutil.pids():
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getsid(pid) == leader and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                members.append(pid)
    return members


def _main(recipe_file, log, sabotage):
    os.setsid()
    sys.stdout = sys.stderr = log.open("a", buffering=1)
    sys.argv = ["vlm", "train", str(recipe_file)]
    multiprocessing.get_context = lambda method: FORK
    train = Trainer.train

    def sabotaged(self, number, step):
        sabotage(number, self.world.mesh.get_rank())
        return train(self, number, step)

    if sabotage:
        Trainer.train = sabotaged
    main()
