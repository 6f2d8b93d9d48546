"""Safetensors files, read lazily and written one at a time."""

import math
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from vlm.console import progress
from vlm.errors import InputError, RunError
from vlm.files import write_json
from vlm.weights.lazy import LazyTensor, Region, Shape, Weights

FILE_BYTES = 2**30  # what a writer holds at once, unless one tensor is larger
SAMPLE_BYTES = 2**17  # of each tensor, for a fingerprint
SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
LFS_POINTER = b"version https://git-lfs"
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def read_tensors(path: Path) -> tuple[Weights, dict[str, str]]:
    """A file's tensors, of which only the header has been read, and its metadata."""
    try:
        with safe_open(path, "pt") as file:
            headers = {name: file.get_slice(name) for name in file.offset_keys()}
            if unknown := {header.get_dtype() for header in headers.values()} - set(DTYPES):
                raise InputError(f"{path} holds {min(unknown)} tensors. Use a model that is not quantized.")
            kinds = {name: (tuple(each.get_shape()), DTYPES[each.get_dtype()]) for name, each in headers.items()}
            return _laid_out(path, kinds), file.metadata() or {}
    except (OSError, SafetensorError) as error:
        if _is_lfs_pointer(path):
            raise InputError(f"{path} is only a Git LFS pointer. Run `git lfs pull` in its folder.") from None
        raise InputError(f"{path} is not a whole safetensors file ({error}). Copy or download it again.") from None


def _is_lfs_pointer(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(LFS_POINTER)) == LFS_POINTER
    return False


def _laid_out(path: Path, kinds: dict[str, tuple[Shape, torch.dtype]]) -> Weights:
    """`kinds` are in the file's order. safetensors has checked that they fill it to its end, without a gap."""
    tensors, stop = {}, (size := path.stat().st_size)
    for name, (shape, dtype) in reversed(kinds.items()):
        start = stop - math.prod(shape) * dtype.itemsize
        tensors[name] = LazyTensor(shape, dtype, partial(_fetch, path, size, slice(start, stop), shape, dtype))
        stop = start
    return dict(sorted(tensors.items()))


def _fetch(path: Path, size: int, span: slice, shape: Shape, dtype: torch.dtype, region: Region) -> Tensor:
    """Maps the file anew, so that its pages go with the shard. `safe_open` would parse the whole header each time."""
    with suppress(OSError):
        if path.stat().st_size == size:
            storage = torch.UntypedStorage.from_file(str(path), shared=False, nbytes=size)
            return torch.empty(0, dtype=dtype, device="cpu").set_(storage[span]).view(shape)[region]
    raise RunError(f"{path} was changed or removed while it was being read. Try again.")


def fingerprint(tensors: Weights) -> str:
    """A checksum of every tensor's name, shape and first rows: cheap at any size, and changed by any training."""
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name}{tensor.shape}".encode(), checksum)
        if tensor.shape and tensor.nbytes:
            first_rows = tensor.read((slice(math.ceil(tensor.shape[0] * SAMPLE_BYTES / tensor.nbytes)),))
            checksum = zlib.crc32(first_rows.flatten().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def group_into_files(sizes: Mapping[str, int]) -> list[list[str]]:
    groups: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if not groups or size > room:
            groups.append([])
            room = FILE_BYTES
        groups[-1].append(name)
        room -= size
    return groups


def write_file(path: Path, tensors: Iterable[tuple[str, LazyTensor]]) -> None:
    copies = {name: tensor.read().clone(memory_format=torch.contiguous_format) for name, tensor in tensors}
    try:
        save_file(copies, path, metadata={"format": "pt"})
    except SafetensorError as error:  # which is how it reports a full disk
        raise OSError(str(error)) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it readable by its owner alone


def write_weights(folder: Path, weights: Weights) -> None:
    """Writes `model.safetensors`, or several files and an index, as transformers names them."""
    sizes = {name: tensor.nbytes for name, tensor in weights.items()}
    groups = group_into_files(sizes)
    index = {}
    with progress("Writing weights", len(groups)) as advance:
        for number, names in enumerate(groups, start=1):
            file = SINGLE_FILE if len(groups) == 1 else f"model-{number:05d}-of-{len(groups):05d}.safetensors"
            write_file(folder / file, ((name, weights[name]) for name in names))
            index.update(dict.fromkeys(names, file))
            advance()
    if len(groups) > 1:
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": index})
