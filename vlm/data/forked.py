"""Runs a function in a copy of this process, which has an interpreter lock of its own."""

import gc
import os
import pickle
import signal
import socket
import traceback
from collections.abc import Callable
from contextlib import suppress
from io import BufferedIOBase
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar

import numpy as np
import torch

from vlm.errors import RunError

P = ParamSpec("P")
T = TypeVar("T")


class Forked(Generic[P, T]):
    """Takes one call at a time. The function must not touch a GPU, and the copy ends when this process does."""

    def __init__(self, function: Callable[P, T]) -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads do not survive a fork, and it warns
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._process = os.fork()
            if not self._process:
                ours.close()
                _serve(function, theirs)
            self._stream = ours.makefile("rwb")

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            _send((args, kwargs), self._stream)
            result, error = pickle.load(self._stream)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise RunError(
                "The process that prepares the data has died, perhaps for lack of memory. "
                "Lower data.workers, or set it to 0 to see an error in this process."
            ) from None
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        if not self._stream.closed:
            os.kill(self._process, signal.SIGKILL)
            os.waitpid(self._process, 0)
            with suppress(OSError):  # a request may be left unsent
                self._stream.close()


def _serve(function: Callable[..., Any], connection: socket.socket) -> NoReturn:
    """Leaves by `_exit` alone, so that none of the parent's clean-up runs twice."""
    try:
        gc.freeze()  # collecting one of the parent's GPU tensors here would crash
        torch.set_num_threads(1)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # the parent stops in its own time
            signal.signal(number, signal.SIG_IGN)
        stream = connection.makefile("rwb")
        while True:
            args, kwargs = pickle.load(stream)
            try:
                result = function(*args, **kwargs)
            except Exception as error:
                error.add_note(traceback.format_exc())
                _send((None, error), stream)
            else:
                _send((result, None), stream)
    finally:
        os._exit(0)


def _send(message: object, stream: BufferedIOBase) -> None:
    _Pickler(stream, protocol=5).dump(message)
    stream.flush()


class _Pickler(pickle.Pickler):
    """Tensors go as arrays, which are read straight from the socket. Containers have too little shared memory."""

    def reducer_override(self, value: object) -> Any:
        return (_tensor, (value.numpy(),)) if isinstance(value, torch.Tensor) else NotImplemented


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array)
