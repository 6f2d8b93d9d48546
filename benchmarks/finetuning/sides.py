"""Each side runs in a process of its own, which pays for its imports and frees the GPU when it ends."""

import faulthandler
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing import get_context
from multiprocessing.connection import Connection, wait
from pathlib import Path
from pkgutil import resolve_name
from typing import Self

import psutil

from benchmarks.finetuning.files import write_files
from benchmarks.finetuning.trial import Trial
from benchmarks.results import Result

READY = "ready"
PEER_PATH = "VLM_BENCHMARK_PEER_PATH"


class Side:
    """`function` is `module:name`, for only that process to import. It takes the trial, and returns the result."""

    def __init__(self, name: str, function: str, trial: Trial, log: Path) -> None:
        self.name, self.function, self.trial, self.log = name, function, trial, log
        self.result: Result | None = None

    def start(self, takes_turns: bool) -> Self:
        context, trial = get_context("spawn"), replace(self.trial, started=time.time())
        self.connection, theirs = context.Pipe()
        self.log.parent.mkdir(parents=True, exist_ok=True)
        self.log.write_text("")
        self._process = context.Process(target=_serve, args=(self.function, trial, self.log, theirs, takes_turns))
        self._process.start()
        theirs.close()
        self.say("starts")
        return self

    def is_ready(self, seconds: float) -> bool:
        """Waits so long for its next word. Unless that asks for a turn, the side has ended."""
        deadline = time.monotonic() + seconds
        while self._process.is_alive() and time.monotonic() < deadline and not self.connection.poll(0.2):
            pass  # the pipe alone would not tell of its death, since its forks hold that open
        with suppress(EOFError, OSError):
            if self.connection.poll():
                if (word := self.connection.recv()) == READY:
                    return True
                self.result = word
        if self.result is None and self._process.is_alive() and time.monotonic() >= deadline:
            self.say("is out of time")
            os.kill(self._process.pid, signal.SIGUSR2)  # it logs where it hangs
            time.sleep(0.5)
        self.end()
        return False

    def take_turn(self, seconds: float) -> None:
        self.say("has its turn")
        with suppress(OSError):
            self.connection.send(None)
        self.is_ready(seconds)

    def end(self) -> None:
        self.send_signal(signal.SIGKILL)
        self._process.join()
        print(self.log.read_text(errors="replace"), end="")
        self.say(self.result or "failed")

    def send_signal(self, number: int) -> None:
        """To its process and to those that it has started."""
        with suppress(psutil.NoSuchProcess):
            family = [process := psutil.Process(self._process.pid), *process.children(True)] if self.is_alive else []
            for each in family:
                with suppress(psutil.NoSuchProcess):
                    each.send_signal(number)

    @property
    def is_alive(self) -> bool:
        return self._process.is_alive()

    def say(self, words: object) -> None:
        print(time.strftime("%X"), self.name, words, flush=True)


def one_by_one(sides: Sequence[Side], patience: float, turn: float) -> Iterator[Side]:
    """Yields each when it has ended."""
    write_files(side.trial for side in sides)
    for side in sides:
        if _has_files(side.trial):
            try:
                side.start(takes_turns=False).is_ready(patience + turn)
            finally:
                side.send_signal(signal.SIGKILL)
        yield side


def together(sides: Sequence[Side], patience: float, turn: float) -> Iterator[Side]:
    """All start at once, and are then timed in order. Any that are late are stopped meanwhile, and get a second go."""
    late = [side.start(takes_turns=True) for side in sides]
    try:
        write_files(side.trial for side in sides)
        for side in [side for side in late if not _has_files(side.trial)]:
            late.remove(side)
            side.end()
            yield side
        for _ in range(2):
            ready, deadline = set(), time.monotonic() + patience
            while late and time.monotonic() < deadline:
                spoken = wait([side.connection for side in late], 0.2)
                for side in [side for side in late if side.connection in spoken or not side.is_alive]:
                    late.remove(side)
                    if side.is_ready(1):
                        side.say("is ready")
                        ready.add(side)
                    else:
                        yield side
            for side in late:
                side.send_signal(signal.SIGSTOP)
            for side in filter(ready.__contains__, sides):
                side.take_turn(turn)
                yield side
            for side in late:
                side.send_signal(signal.SIGCONT)
        for side in late:
            if side.is_ready(0):
                side.take_turn(turn)
            yield side
    finally:
        for side in sides:
            side.send_signal(signal.SIGKILL)


def _has_files(trial: Trial) -> bool:
    return trial.model.exists() and trial.rows.exists()


def _serve(function: str, trial: Trial, log: Path, connection: Connection, takes_turns: bool) -> None:
    def wait_for_turn() -> None:
        connection.send(READY)
        connection.recv()

    file = log.open("a")
    for stream in (sys.stdout, sys.stderr):
        os.dup2(file.fileno(), stream.fileno())
    sys.stdout.reconfigure(line_buffering=True)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2, all_threads=False)
    os.environ["UNSLOTH_COMPILE_LOCATION"] = str(log.with_suffix(""))  # by default all would share one folder
    # On Hopper, fla refuses a Triton as old as torch 2.11's. So that peer alone may bring its own.
    if trial.workload.family == "qwen3_5" and ".with_" in function and (path := os.environ.get(PEER_PATH)):
        sys.path.insert(0, path)
    measure = resolve_name(function)
    while not _has_files(trial):  # they are written during the imports
        time.sleep(0.1)
    connection.send(measure(replace(trial, wait_for_turn=wait_for_turn) if takes_turns else trial))
    connection.recv()  # until it is killed, with its children
