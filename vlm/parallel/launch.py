"""Starts ranks on this machine. They end together, and none outlives the process that started them."""

import logging
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch

from vlm.console import log, show_messages
from vlm.errors import InputError, RunError
from vlm.parallel.children import settle_in, starting_children
from vlm.parallel.signals import Stopped, handling_stop_signals, interruptible, stop

T = TypeVar("T")

SECONDS_TO_HEAR_ALL = 1.0  # one rank's death makes its neighbours fail too; wait for them, and report the first


@dataclass(frozen=True)
class _Failure:
    time: float
    error: InputError | RunError | Stopped


def launch(function: Callable[..., T], ranks: int, *args: Any) -> list[T]:
    """Calls `function(*args)` in new processes, with RANK, LOCAL_RANK and WORLD_SIZE set, and returns their results.

    Stop signals are passed on, and raise Stopped unless `function` handles them. The first failure ends all ranks
    and is raised here, once.
    """
    gpus = torch.cuda.device_count()
    if 0 < gpus < ranks:
        raise InputError(
            f"The layout needs {ranks} ranks, and this machine has {gpus} GPU(s). Lower parallel.dp, cp, tp or pp, "
            "use a launcher for several machines, or set CUDA_VISIBLE_DEVICES= to run on the CPU."
        )
    # Forking from a server that has done the imports saves each rank seconds, but CUDA does not survive a fork.
    forks = sys.platform == "linux" and not gpus
    context: Any = multiprocessing.get_context("forkserver" if forks else "spawn")
    if forks:
        context.set_forkserver_preload([name for name in sys.modules if name.startswith(("vlm.", "transformers."))])
    processes, receivers, early = [], [], list[int]()
    try:
        for rank in range(ranks):
            receiver, sender = context.Pipe(duplex=False)
            place = _environment(rank, ranks)
            process = context.Process(target=_rank_main, args=(function, args, place, log.level, sender))
            # A start that was cut short would leave a rank that nobody knows of.
            with handling_stop_signals(early.append), starting_children(context), sender:
                process.start()
            processes.append(process)
            receivers.append(receiver)
            if early:
                stop(early[0])
        with handling_stop_signals(lambda number: _pass_on(number, processes)):
            return _collect(processes, receivers)
    finally:
        for process in processes:
            process.kill()
            process.join()


@contextmanager
def naming_rank(rank: int) -> Iterator[None]:
    """Turns an unforeseen exception into an error that says where it happened, so that it can be shown once."""
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        raise RunError(f"Rank {rank} failed:\n{traceback.format_exc().rstrip()}") from error


def _environment(rank: int, ranks: int) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // ranks))}
    if sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    return defaults | dict(os.environ) | {name: str(value) for name, value in place.items()}


def _pass_on(number: int, processes: Sequence[BaseProcess]) -> None:
    if sys.platform == "win32":
        return  # there any signal kills, and Ctrl-C is the only one that comes
    for process in processes:
        if process.pid is not None and process.is_alive():
            with suppress(ProcessLookupError):
                # Ctrl-C reaches the ranks by itself, and a second one would abort them.
                os.kill(process.pid, signal.SIGTERM if number == signal.SIGINT else number)


def _collect(processes: Sequence[BaseProcess], receivers: list[Connection]) -> list[Any]:
    outcomes: dict[int, Any] = {}
    failures: list[_Failure] = []
    waiting = {receiver: rank for rank, receiver in enumerate(receivers)}
    while waiting and (ready := wait(waiting, SECONDS_TO_HEAR_ALL if failures else None)):
        for receiver in [each for each in waiting if each in ready]:
            rank = waiting.pop(receiver)
            try:
                outcomes[rank] = receiver.recv()
            except EOFError:
                processes[rank].join(SECONDS_TO_HEAR_ALL)
                outcomes[rank] = _Failure(0.0, RunError(_describe_death(rank, processes[rank].exitcode)))
            if isinstance(outcomes[rank], _Failure):
                failures.append(outcomes[rank])
    if failures:
        raise min(failures, key=lambda failure: failure.time).error
    return [outcomes[rank] for rank in range(len(processes))]


def _describe_death(rank: int, code: int | None) -> str:
    if code is None or code >= 0:
        return f"Rank {rank} died with exit code {code}."
    name = signal.Signals(-code).name
    hint = " The system does that when memory runs out." if name == "SIGKILL" else ""
    return f"Rank {rank} was killed by {name}.{hint}"


def _rank_main(
    function: Callable[..., Any], args: tuple[Any, ...], environment: dict[str, str], level: int, sender: Connection
) -> None:
    early: list[int] = []
    settle_in(lambda number, _: early.append(number))
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    rank = int(environment["RANK"])
    show_messages()
    log.setLevel(logging.ERROR if rank else level or logging.WARNING)
    try:
        with naming_rank(rank), interruptible():
            if early:
                stop(early[0])
            outcome = function(*args)
    except (InputError, RunError, Stopped) as error:
        outcome = _Failure(time.time(), error)
    except KeyboardInterrupt:
        outcome = _Failure(time.time(), RunError(f"Rank {rank} was interrupted."))
    sender.send(outcome)
    os._exit(0)  # an orderly exit would wait for collectives that a failed neighbour never joins
