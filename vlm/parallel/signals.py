"""The signals with which schedulers and people ask a job to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name)]


@contextmanager
def handling_stop_signals(handle: Callable[[int], object]) -> Iterator[None]:
    """Calls `handle(number)` in place of stopping. A second Ctrl-C still interrupts."""

    def handler(number: int, _: object) -> None:
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        handle(number)

    can_handle = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in STOP_SIGNALS if can_handle}
    try:
        yield
    finally:
        for number, old_handler in previous.items():
            signal.signal(number, old_handler)
