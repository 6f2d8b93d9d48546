"""Compiles and launches CUDA C++ with the libraries that PyTorch's wheels bring along, so that it needs no toolkit."""

import ctypes
from ctypes import c_uint32, c_uint64, c_void_p
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc
from torch import Tensor

BOX_ROWS, BOX_ROW_BYTES, MAP_BYTES = 64, 128, 128
UNSIGNED_TYPES = {1: 0, 2: 1}  # by size; these and the next are from cuda.h
NOT_INTERLEAVED, SWIZZLE_128_BYTES, FETCH_128_BYTES, FILL_WITH_ZEROS = 0, 3, 2, 0


def build(source: Path, architecture: str, defines: dict[str, object]) -> bytes:
    """The machine code. Functions are the device's unless marked, and headers lie beside the source."""
    program = _checked(nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], []))
    options = [f"-arch={architecture}", "-std=c++17", "-default-device", "-ftz=true", f"-I{source.parent}"]
    options += [f"-D{name}={value}" for name, value in defines.items()]
    (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    if failed:
        raise RuntimeError(_read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode())
    return _read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)


class Kernel:
    """A function that takes one structure, loaded on one device."""

    def __init__(self, code: bytes, name: str, device: torch.device, threads: int, shared_bytes: int) -> None:
        self._device, self._threads, self._shared_bytes = device.index, threads, shared_bytes
        self.multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device.index))))
        self.make_current()
        self._function = _checked(driver.cuModuleGetFunction(_checked(driver.cuModuleLoadData(code)), name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(self._function, limit, shared_bytes))

    def make_current(self) -> None:
        """Autograd's thread starts without a context, which every call to the driver needs."""
        _checked(driver.cuCtxSetCurrent(self._context))

    def launch(self, blocks: int, argument: bytes) -> None:
        stream, arguments = torch._C._cuda_getCurrentRawStream(self._device), (ctypes.c_char_p * 1)(argument)
        shape = blocks, 1, 1, self._threads, 1, 1, self._shared_bytes
        _checked(driver.cuLaunchKernel(self._function, *shape, stream, ctypes.addressof(arguments), 0))


def tensor_map(matrix: Tensor) -> bytes:
    """Describes a matrix to the copy engine, which then moves it in swizzled boxes. A transposed one is as it lies."""
    (rows, columns), (down, across) = matrix.shape, matrix.stride()
    if across != 1:
        rows, columns, down = columns, rows, across
    return _encoded(matrix.data_ptr(), rows, columns, down if rows > 1 else columns, matrix.itemsize)


@lru_cache(maxsize=8192)  # weights stay where they are
def _encoded(address: int, rows: int, columns: int, stride: int, size: int) -> bytes:
    # The driver wants the result on a 64-byte boundary, and the bindings' own CUtensorMap is not.
    room = ctypes.create_string_buffer(MAP_BYTES + 64)
    start = -ctypes.addressof(room) % 64
    failed = _driver().cuTensorMapEncodeTiled(
        ctypes.byref(room, start),
        UNSIGNED_TYPES[size],
        2,
        c_void_p(address),
        (c_uint64 * 2)(columns, rows),
        (c_uint64 * 1)(stride * size),
        (c_uint32 * 2)(BOX_ROW_BYTES // size, BOX_ROWS),
        (c_uint32 * 2)(1, 1),
        *(NOT_INTERLEAVED, SWIZZLE_128_BYTES, FETCH_128_BYTES, FILL_WITH_ZEROS),
    )
    if failed:
        _checked((driver.CUresult(failed),))
    return room.raw[start : start + MAP_BYTES]


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _read(program: Any, size_of: Any, write: Any) -> bytes:
    content = bytearray(_checked(size_of(program)))
    _checked(write(program, content))
    return bytes(content)


def _checked(result: tuple[Any, ...]) -> Any:
    failed, *values = result
    if failed:
        raise RuntimeError(f"CUDA reports {failed.name}.")
    return values[0] if values else None
