"""Builds the kernel for each use, which takes a second, and hands it its `Problem`."""

import struct
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.kernels.gemm.nvrtc import Kernel, build, tensor_map
from vlm.kernels.gemm.reference import EPILOGUES

THREADS, SHARED_BYTES, TILE_COLUMNS = 384, 212 * 1024, 256
TYPES = {torch.bfloat16: "bf16", torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
PROBLEM = struct.Struct("384s 384s 4i 14Q")  # two sets of tensor maps, m, n, k and the rank, and room for `Tensors`
SLICE, SLICES_IN_A_BOX = 16, 4


def with_epilogue(
    epilogue: str,
    a: Tensor,
    b: list[Tensor],
    reads: list[Tensor],
    scales: Tensor | None,
    low_rank: list[Tensor],
    results: list[Tensor],
) -> None:
    writes, largest = (results, None) if scales is None else (results[:-1], results[-1])
    _launch(epilogue, a, b, scales, largest, *[*reads, None, None][:2], *writes, low_rank=list(map(_aligned, low_rank)))


def exponentials(a: Tensor, b: Tensor, columns: int, guess: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The second attempt ends at once unless the first overflowed, so the host need not wait to learn which."""
    out = a.new_empty(len(a), len(b))
    totals, excess = guess.new_empty(-(-len(b) // TILE_COLUMNS), len(a)), torch.zeros_like(guess)
    _launch("exponentials", a, [b], None, guess, out, totals, excess, columns)
    shifts = guess + excess
    _launch("exponentials", a, [b], excess.any(), shifts, out, totals, excess, columns)
    return out, totals.sum(0), shifts


def machine_code(name: str, a: torch.dtype, b: torch.dtype, transposed: bool, rank_slices: int = 0) -> bytes:
    defines: dict[str, object] = {"PRODUCTS": 1, "FLOAT8": int(a.itemsize == 1), "B_TRANSPOSED": int(transposed)}
    defines |= {"A_TYPE": f'"{TYPES[a]}"', "B_TYPE": f'"{TYPES[b]}"', "RANK_SLICES": rank_slices}
    if epilogue := EPILOGUES.get(name):
        defines |= {"EPILOGUE": name, "PRODUCTS": epilogue.products, "READS": epilogue.reads, "WRITES": epilogue.writes}
    return build(Path(__file__).with_name("epilogues.cu" if epilogue else f"{name}.cu"), "sm_90a", defines)


def _launch(
    name: str, a: Tensor, b: list[Tensor], *fields: Tensor | int | None, low_rank: Sequence[Tensor] = ()
) -> None:
    """`fields` are those of the source's `Tensors`. All is contiguous, or in b the transpose of what is."""
    transposed, rank = not b[0].is_contiguous(), low_rank[0].shape[1] if low_rank else 0
    kernel = _kernel(a.device, name, a.dtype, b[0].dtype, transposed, min(-(-rank // SLICE), SLICES_IN_A_BOX))
    kernel.make_current()
    maps = [b"".join(map(tensor_map, own)) for own in ([a, *b], low_rank)]
    words = [each.data_ptr() if isinstance(each, Tensor) else each or 0 for each in fields]
    problem = PROBLEM.pack(*maps, a.shape[0], *b[0].shape, rank, *words, *[0] * (14 - len(words)))
    kernel.launch(kernel.multiprocessors // 2 * 2, problem)


def _aligned(factor: Tensor) -> Tensor:
    """The copy engine wants rows that start at multiples of 16 bytes, and reads zeros beyond their ends."""
    down, across = factor.stride()
    if across == 1 and down % 8 == 0 and factor.data_ptr() % 16 == 0 and factor.shape[1] % 8 == 0:
        return factor
    return F.pad(factor, (0, -factor.shape[1] % 8)).contiguous()


@cache
def _kernel(device: torch.device, name: str, a: torch.dtype, b: torch.dtype, transposed: bool, slices: int) -> Kernel:
    return Kernel(machine_code(name, a, b, transposed, slices), "product", device, THREADS, SHARED_BYTES)
