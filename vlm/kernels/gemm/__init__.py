"""Matrix products that finish with an elementwise epilogue, which so needs no pass over memory of its own.

The kernel is CUDA C++, for Hopper. It matches cuBLAS, and hides the epilogue behind the next tile's products. Triton
can do neither, and gained nothing over cuBLAS and a separate pass.
"""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from vlm.console import warn_once
from vlm.kernels.gemm import reference
from vlm.kernels.gemm.reference import EPILOGUES
from vlm.kernels.linear import matmul

ALIGNMENT = 16  # of every dimension but the rows
SHORTEST_SUM = 1024  # below it, the products are over too soon to hide an epilogue


def fused_gemm(
    epilogue: str,
    a: Tensor,
    b: Sequence[Tensor],
    reads: Sequence[Tensor] = (),
    scales: Tensor | None = None,
    low_rank: Sequence[Tensor] = (),
) -> list[Tensor]:
    """What the epilogue makes of a (m, k) times each b (n, k), and of the (m, n) `reads`. It records no gradient.

    Float8 operands come with `scales`, a power of two for each product. The results are then bf16, and one more
    follows them: the largest magnitude in each.

    `low_rank` is a second a (m, r) and a second (n, r) for each b, whose products join the sums before any scale.
    """
    return torch.ops.vlm.fused_gemm(epilogue, a, list(b), list(reads), scales, list(low_rank))


def exponentials(hidden: Tensor, weight: Tensor, columns: int, guess: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """exp(logit - shift) for hidden (m, k) and weight (n, k), with zeros after `columns`; each row's total; its shift.

    The kernel shifts by the fp32 `guess`, which should be one of the row's logits, unless that would overflow.
    """
    if has_kernel(hidden.device):
        from vlm.kernels.gemm import launch

        return launch.exponentials(hidden.contiguous(), weight, columns, guess)
    return reference.exponentials(matmul(hidden, weight.T), columns)


def suits_fusing(*sides: int) -> bool:
    """Whether the kernel takes weights with these sides, and gains by it."""
    return all(side >= SHORTEST_SUM and side % ALIGNMENT == 0 for side in sides)


def takes_weight(weight: Tensor) -> bool:
    """Whether the kernel runs on this very matrix, and gains by it."""
    is_aligned = weight.is_contiguous() and weight.data_ptr() % 16 == 0  # not a given in DeepSpeed's flat buffers
    return is_aligned and weight.dtype == torch.bfloat16 and suits_fusing(*weight.shape) and has_kernel(weight.device)


@torch.compiler.assume_constant_result
def has_kernel(device: torch.device) -> bool:
    return _builds_for(device)


@cache
def _builds_for(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) != (9, 0):
        return False
    try:
        from vlm.kernels.gemm import launch

        launch.machine_code("add", torch.bfloat16, torch.bfloat16, transposed=False)
    except (ImportError, RuntimeError) as error:
        warn_once(f"Fused matrix products need cuda-bindings and NVRTC. cuBLAS runs, and is slower: {error}")
        return False
    return True


torch.library.define(
    "vlm::fused_gemm",
    "(str epilogue, Tensor a, Tensor[] b, Tensor[] reads, Tensor? scales, Tensor[] low_rank) -> Tensor[]",
)


@torch.library.register_fake("vlm::fused_gemm")
def _blanks(
    epilogue: str, a: Tensor, b: list[Tensor], reads: list[Tensor], scales: Tensor | None, low_rank: list[Tensor]
) -> list[Tensor]:
    count, dtype = EPILOGUES[epilogue].writes, a.dtype if scales is None else torch.bfloat16
    results = [a.new_empty(a.shape[0], b[0].shape[0], dtype=dtype) for _ in range(count)]
    return results if scales is None else [*results, scales.new_zeros(count)]


def _run(
    epilogue: str, a: Tensor, b: list[Tensor], reads: list[Tensor], scales: Tensor | None, low_rank: list[Tensor]
) -> list[Tensor]:
    if has_kernel(a.device):
        from vlm.kernels.gemm import launch

        results, reads = _blanks(epilogue, a, b, reads, scales, low_rank), [each.contiguous() for each in reads]
        launch.with_epilogue(epilogue, a.contiguous(), b, reads, scales, low_rank, results)
        return results
    dtype = a.dtype if scales is None else torch.bfloat16
    products = [matmul(a.to(dtype), each.to(dtype).T) for each in b]
    for product, each in zip(products, low_rank[1:], strict=False):
        product += matmul(low_rank[0], each.T)
    if scales is None:
        return list(EPILOGUES[epilogue].apply(*products, *reads))
    results = list(EPILOGUES[epilogue].apply(*map(torch.mul, products, scales), *reads))
    return [*results, torch.stack([each.abs().amax() for each in results]).float()]


torch.library.impl("vlm::fused_gemm", "default", _run)
