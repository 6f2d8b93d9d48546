"""What ranks and workers have in common: how they start, and that they end with their parent."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from multiprocessing.context import BaseContext
from types import FrameType, ModuleType

from vlm.parallel.signals import STOP_SIGNALS

CAN_BLOCK_SIGNALS = hasattr(signal, "pthread_sigmask")  # not on Windows


@contextmanager
def starting_children(context: BaseContext) -> Iterator[None]:
    """Processes that start inside do not run the user's script again, and hear no stop signal until `settle_in`."""
    main = sys.modules["__main__"]
    if CAN_BLOCK_SIGNALS and context.get_start_method() != "fork":
        resource_tracker.ensure_running()  # starting it later would unblock the signals
    with blocking_stop_signals():
        try:
            sys.modules["__main__"] = ModuleType("__main__")
            yield
        finally:
            sys.modules["__main__"] = main


@contextmanager
def blocking_stop_signals() -> Iterator[None]:
    """Processes that start inside inherit that."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS) if CAN_BLOCK_SIGNALS else None
    try:
        yield
    finally:
        if mask is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def settle_in(on_stop_signal: Callable[[int, FrameType | None], object]) -> None:
    """A child's first call."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    for number in STOP_SIGNALS:
        signal.signal(number, on_stop_signal)
    if CAN_BLOCK_SIGNALS:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
