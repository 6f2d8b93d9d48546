"""Records CUDA graphs at little cost, since training needs new ones while it runs.

`torch.cuda.graph` would wait for the device, and hand all cached memory back to the driver.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")

SPARE_BYTES = 4 << 30  # of the driver's; while a graph is recorded, the allocator cannot free its cache for more


class Recorder:
    """Its graphs share their memory, so they must not run at the same time, and each overwrites the others' results."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._latest: torch.cuda.CUDAGraph | None = None  # a pool lives as long as one of its graphs

    def start_afresh(self) -> None:
        """The memory of its graphs so far goes with them. The stream stays, since cuBLAS keeps a workspace for each."""
        self._latest = None

    def record(self, work: Callable[[], T], rehearses: bool = False) -> tuple[torch.cuda.CUDAGraph, T]:
        """If it `rehearses`, the work first runs once, which compiles its kernels."""
        graph, usual = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(usual)
        try:
            with torch.cuda.stream(self._stream):
                if rehearses:
                    work()
                if torch.cuda.mem_get_info(self._stream.device)[0] < SPARE_BYTES:
                    torch.cuda.empty_cache()
                graph.capture_begin(self._latest.pool() if self._latest else None, capture_error_mode="thread_local")
                try:
                    result = work()
                finally:
                    graph.capture_end()
        finally:
            usual.wait_stream(self._stream)
        self._latest = graph
        return graph, result


_idle: defaultdict[torch.device, list[Recorder]] = defaultdict(list)


def recorder_for(owner: object, device: torch.device) -> Recorder:
    """When its owner is gone, it serves the next with the memory that it has."""
    idle = _idle[device]
    recorder = idle.pop() if idle else Recorder(device)
    weakref.finalize(owner, idle.append, recorder)
    return recorder
