"""Matrices in bitsandbytes' 4 bits, and products with them that keep no wider copy for the backward pass.

A packed matrix is one vector of bytes, which any engine can shard: a code for each weight, two to a byte, and then
the largest magnitude of each block in fp32.
"""

import math
from functools import cache
from importlib.util import find_spec
from typing import Any, Literal

import torch
from torch import Tensor

from vlm.errors import InputError
from vlm.kernels.linear import linear, matmul

Kind = Literal["nf4", "fp4"]

BLOCK = 64  # weights, in the order of a flattened matrix
AT_ONCE = 2**22  # weights; a CPU quantizes through several copies in fp32
FEW_ROWS = 16  # up to so many, as in decoding, bitsandbytes may multiply without unpacking first


def require_bitsandbytes() -> None:
    if find_spec("bitsandbytes") is None:
        raise InputError("4-bit weights need bitsandbytes. Install it with: pip install 'bitsandbytes>=0.51'")


def packed_bytes(weights: int) -> int:
    return math.ceil(weights / BLOCK) * (BLOCK // 2 + 4)


def pack(codes: Tensor, absmax: Tensor) -> Tensor:
    codes = codes.flatten().view(torch.uint8)
    padding = codes.new_zeros(len(absmax) * BLOCK // 2 - len(codes))
    return torch.cat([codes, padding, absmax.float().view(torch.uint8)])


def quantize(matrix: Tensor, device: torch.device) -> Tensor:
    """To NF4, packed on that device."""
    # Only an import of the package itself waits for another thread's to register the kernels.
    from bitsandbytes import functional

    pieces = (piece.to(device, torch.float32) for piece in matrix.flatten().split(AT_ONCE))
    codes, states = zip(
        *(functional.quantize_4bit(piece, blocksize=BLOCK, quant_type="nf4") for piece in pieces), strict=True
    )
    return pack(torch.cat(codes), torch.cat([state.absmax for state in states]))


@torch.library.custom_op("vlm::dequantize", mutates_args=())
def dequantize(packed: Tensor, shape: list[int], kind: str, dtype: torch.dtype) -> Tensor:
    from bitsandbytes import functional

    # As whole blocks, since a CPU's kernel is for rows that are.
    codes, state = _unpack(packed, [math.ceil(math.prod(shape) / BLOCK), BLOCK], kind, dtype)
    return functional.dequantize_4bit(codes, state).flatten()[: math.prod(shape)].view(shape)


@torch.library.custom_op("vlm::dequantize_for", mutates_args=())
def dequantize_for(x: Tensor, packed: Tensor, shape: list[int], kind: str) -> Tensor:
    """For a product with x. The compiler can so neither unpack it early nor keep it for another product."""
    return dequantize(packed, shape, kind, x.dtype)


@torch.library.custom_op("vlm::four_bit_linear", mutates_args=())
def four_bit_linear(x: Tensor, packed: Tensor, shape: list[int], kind: str) -> Tensor:
    """(..., in) × (out, in) -> (..., out). It is opaque to the compiler, which might keep the unpacked matrix."""
    from bitsandbytes import matmul_4bit

    if 0 < x.shape[:-1].numel() <= FEW_ROWS and shape[1] % BLOCK == 0:
        return matmul_4bit(x.detach().contiguous(), *_unpack(packed, shape, kind, x.dtype))
    return linear(x, dequantize(packed, shape, kind, x.dtype))


@torch.library.custom_op("vlm::four_bit_input_gradient", mutates_args=())
def _input_gradient(grad: Tensor, packed: Tensor, shape: list[int], kind: str) -> Tensor:
    rows = matmul(grad.reshape(-1, shape[0]), dequantize(packed, shape, kind, grad.dtype))
    return rows.view(*grad.shape[:-1], shape[1])


def _unpack(packed: Tensor, shape: list[int], kind: str, dtype: torch.dtype) -> tuple[Tensor, Any]:
    from bitsandbytes import functional

    size = math.prod(shape) // 2
    absmax, code = packed[size:].view(torch.float32), _code(kind, packed.device)
    return packed[:size].view(-1, 1), functional.QuantState(absmax, torch.Size(shape), code, BLOCK, kind, dtype)


@cache
def _code(kind: str, device: torch.device) -> Tensor:
    from bitsandbytes import functional

    return functional.get_4bit_type(kind, device)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.settings = inputs[2:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _input_gradient(grad, *ctx.saved_tensors, *ctx.settings), None, None, None


four_bit_linear.register_autograd(_backward, setup_context=_keep)
four_bit_linear.register_fake(lambda x, packed, shape, kind: x.new_empty(*x.shape[:-1], shape[0]))
_input_gradient.register_fake(lambda grad, packed, shape, kind: grad.new_empty(*grad.shape[:-1], shape[1]))
dequantize.register_fake(lambda packed, shape, kind, dtype: packed.new_empty(shape, dtype=dtype))
dequantize_for.register_fake(lambda x, packed, shape, kind: x.new_empty(shape))
