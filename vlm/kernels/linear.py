"""Matrix products.

PyTorch gives fp32 products on an x86 CPU to MKL, which runs at under half speed on AMD processors. oneDNN ships in
the same wheel and does not mind the vendor, but on Intel's it is the slower of the two.
"""

import platform
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _is_amd() -> bool:
    try:
        with Path("/proc/cpuinfo").open() as file:
            return "AuthenticAMD" in file.read(200)
    except OSError:
        return "AuthenticAMD" in platform.processor()


_PREFERS_ONEDNN = torch.backends.mkldnn.is_available() and _is_amd()
_SMALLEST_PRODUCT = 1 << 21  # multiplications; below this, oneDNN's set-up costs more than it saves


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """(..., in) × (out, in) -> (..., out)."""
    if not _suits_onednn(x, weight.shape[0]):
        return F.linear(x, weight, bias)
    return _Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias).unflatten(0, x.shape[:-1])


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """(m, k) × (k, n) -> (m, n), for hand-written passes: it records no gradient."""
    return _onednn_linear(a, b.T) if _suits_onednn(a, b.shape[1]) else a.detach() @ b.detach()


def _suits_onednn(x: Tensor, columns: int) -> bool:
    eager_cpu = _PREFERS_ONEDNN and x.is_cpu and not torch.compiler.is_compiling()
    return eager_cpu and x.dtype == torch.float32 and x.dim() > 1 and x.numel() * columns >= _SMALLEST_PRODUCT


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()  # any other strides get a slow reference kernel
    with torch.no_grad():
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        return (
            matmul(grad, weight) if for_x else None,
            matmul(grad.T, x) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )
