"""A function that runs in a copy of this process, and so has an interpreter lock of its own."""

import gc
import io
import os
import pickle
import signal
import socket
import traceback
from collections.abc import Callable
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor

from vlm.errors import RunError

P = ParamSpec("P")
T = TypeVar("T")

LENGTH_BYTES = 8


class Forked(Generic[P, T]):
    """It takes one call at a time, and ends when this process does. The function must not touch a GPU."""

    def __init__(self, function: Callable[P, T], pins: bool = False) -> None:
        """If it `pins`, a result's tensors arrive in pinned memory."""
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads do not survive a fork, and it warns
        self._pins, (self._connection, theirs) = pins, socket.socketpair()
        with theirs:
            self._process = os.fork()
            if not self._process:
                self._connection.close()
                _serve(function, theirs)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            _send((args, kwargs), self._connection)
            result, error = _Unpickler(self._connection, self._pins).load()
        except (EOFError, OSError):
            raise RunError(
                "The process that prepares the data has died, perhaps for lack of memory. "
                "Lower data.workers, or set it to 0 to see an error in this process."
            ) from None
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        if self._connection.fileno() >= 0:
            os.kill(self._process, signal.SIGKILL)
            os.waitpid(self._process, 0)
            self._connection.close()


def _serve(function: Callable[..., Any], connection: socket.socket) -> NoReturn:
    """Leaves by `_exit` alone, so that none of the parent's clean-up runs twice."""
    try:
        gc.freeze()  # collecting one of the parent's GPU tensors here would crash
        torch.set_num_threads(1)
        os.nice(5)  # the GPU waits for the parent, while this one works steps ahead
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # the parent stops in its own time
            signal.signal(number, signal.SIG_IGN)
        while True:
            args, kwargs = _Unpickler(connection, pins=False).load()
            try:
                _send((function(*args, **kwargs), None), connection)
            except Exception as error:
                error.add_note(traceback.format_exc())
                _send((None, error), connection)
    finally:
        os._exit(0)


class _Pickler(pickle.Pickler):
    """Sets tensors aside, to follow the rest as plain bytes. Containers have too little shared memory."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[memoryview] = []

    def persistent_id(self, value: object) -> object:
        if not isinstance(value, Tensor):
            return None
        self.tensors.append(_bytes_of(value.contiguous()))
        return tuple(value.shape), value.dtype


def _send(message: object, connection: socket.socket) -> None:
    (pickler := _Pickler(rest := io.BytesIO())).dump(message)
    connection.sendall(rest.tell().to_bytes(LENGTH_BYTES) + rest.getvalue())
    for tensor in pickler.tensors:
        connection.sendall(tensor)


class _Unpickler(pickle.Unpickler):
    def __init__(self, connection: socket.socket, pins: bool) -> None:
        length = int.from_bytes(_fill(memoryview(bytearray(LENGTH_BYTES)), connection))
        super().__init__(io.BytesIO(_fill(memoryview(bytearray(length)), connection)))
        self._connection, self._pins = connection, pins

    def persistent_load(self, description: Any) -> Tensor:
        tensor = torch.empty(description[0], dtype=description[1], device="cpu", pin_memory=self._pins)
        _fill(_bytes_of(tensor), self._connection)
        return tensor


def _fill(buffer: memoryview, connection: socket.socket) -> memoryview:
    """In one call where it can, since every return takes the interpreter's lock from the thread that feeds the GPU."""
    missing = buffer
    while len(missing):
        if not (count := connection.recv_into(missing, 0, socket.MSG_WAITALL)):
            raise EOFError
        missing = missing[count:]
    return buffer


def _bytes_of(tensor: Tensor) -> memoryview:
    """Of a contiguous one, whose stride may still be any if it has a single entry."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data
