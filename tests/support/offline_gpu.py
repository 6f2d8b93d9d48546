"""Compiles our Triton kernels for a GPU that is not there, and prints the shared memory that each needs, as JSON.

python -m tests.support.offline_gpu CAPABILITY CASE ...

It needs a process of its own, since Triton decides on import whether it compiles or interprets.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from vlm.kernels.adamw import fused as adamw_kernels
from vlm.kernels.adamw.reference import Update
from vlm.kernels.attention import backends, tiles
from vlm.kernels.convolution import fused as convolution_kernels
from vlm.kernels.delta_rule import fused as delta_kernels
from vlm.kernels.float8 import fused as float8_kernels
from vlm.kernels.float8.casts import GRADIENTS, VALUES
from vlm.kernels.grouped import fused as grouped_kernels
from vlm.kernels.loss import fused as loss_kernels
from vlm.kernels.low_rank import _narrowed, _widening_gradients
from vlm.kernels.norm import fused as norm_kernels
from vlm.kernels.paged_attention import Turn
from vlm.kernels.paged_attention import fused as paged_kernels
from vlm.kernels.paged_attention.store import turn_and_store
from vlm.kernels.rope import fused as rope_kernels
from vlm.kernels.sampling.fused import draw_and_score
from vlm.kernels.scan import fused as scan_kernels
from vlm.kernels.thin import Map
from vlm.kernels.thin import fused as thin_kernels

TOKENS = 256


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(TOKENS, *shape, dtype=dtype)


def attention(head_size, dtype="bfloat16", cap=0):
    q, k = (empty(heads, int(head_size), dtype=getattr(torch, dtype)) for heads in (8, 2))
    causal, spans = empty(dtype=torch.int32), torch.empty(2, TOKENS, dtype=torch.int32)
    for limits, shared in ((causal, False), (causal, True), (spans, False)):
        backend = backends.Triton(limits, limits, shared, 0.125, float(cap))
        backend.backward(q, q, k, k, *backend.forward(q, k, k))


def paged(head_size, dtype="bfloat16", cap=0):
    q, k = (empty(heads, int(head_size), dtype=getattr(torch, dtype)) for heads in (8, 2))
    seats = empty(dtype=torch.int64)
    paged_kernels.attend(q[:2], k, k, empty(TOKENS, dtype=torch.int32), seats, seats, 0.125, float(cap))
    if int(head_size) <= 128:
        turn = Turn(empty(2, int(head_size) // 2, dtype=torch.float32), q[0, 0], q[0, 0], 1e-6)
        turn_and_store(q, k, k, turn, k, k, seats)


def thin(rows, rank, dtype="bfloat16"):
    x, weight, a, b = (
        torch.empty(*shape, dtype=getattr(torch, dtype))
        for shape in ((int(rows), 2048), (6144, 2048), (int(rank), 2048), (6144, int(rank)))
    )
    layer = Map(weight, weight[0], a, b, 2.0) if int(rank) else Map(weight)
    thin_kernels.side_by_side(x, layer, layer, layer)
    thin_kernels.swiglu(x, layer, layer)
    thin_kernels.onto(x, x, Map(*(each[:2048] if torch.is_tensor(each) else each for each in layer)))


def sampling():
    draw_and_score(empty(50_000, dtype=torch.float32), empty(2))


def grouped(dtype):
    x, ends = empty(TOKENS, dtype=getattr(torch, dtype)), torch.empty(2, dtype=torch.int32)
    weight = grouped_kernels.weight_gradient(x, x, ends)
    grouped_kernels.product(x, weight, ends)
    grouped_kernels.product(x, weight.mT, ends)


def delta(width):
    x, gates = empty(2, int(width)), empty(2, dtype=torch.float32)
    inputs = x, x, x, gates, gates, torch.tensor([0, TOKENS])
    convolved = empty(256), empty(4), empty(dtype=torch.int32), int(width), 1.0
    convolution_kernels.backward(convolution_kernels.forward(*convolved), *convolved)
    delta_kernels.backward(delta_kernels.forward(*inputs), *inputs)


def loss():
    logits, targets = empty(8192), empty(dtype=torch.int64)
    lse = loss_kernels.statistics(logits, targets, 8000)[0]
    loss_kernels.to_gradient(logits, targets, 8000, lse, 0.9, 1e-5)
    loss_kernels.multiply(logits, torch.ones(()))


def norm(width):
    x = empty(int(width))
    norm_kernels.normalize(x, x[0], x[0], 1e-5)
    norm_kernels.gradients(x, x[0], x, x, 1e-5, x, x.float())


def low_rank(rank):
    wide, thin = torch.empty(2048, 2048).bfloat16(), torch.empty(2048, int(rank)).bfloat16()
    _narrowed(wide, wide[: 3 * int(rank)], torch.ones(()))
    for gain in (None, torch.ones(())):
        _widening_gradients(wide, thin, thin, 2.0, gain)


def rope():
    q, k = empty(32, 64), empty(8, 64)
    rope_kernels.rotate_into(q, k, q, k, empty(2, 32, dtype=torch.float32), True)
    rope_kernels.norm_and_rotate(q, q, q[0, 0], q.float(), 1e-6)
    rope_kernels.norm_and_rotate_backward(q, q.float(), q, q, q[0, 0], q.float(), 1e-6)


def adamw():
    adamw_kernels.rounded_update(*[empty(64)] * 4, torch.ones(()), Update.at(1, 1e-4, (0.9, 0.95), 1e-8, 0.1, 0))


def float8():
    for dtype, gain in ((VALUES, torch.ones(())), (GRADIENTS, torch.ones(TOKENS))):
        float8_kernels.cast(empty(TOKENS), gain, empty(TOKENS, dtype=dtype), empty(TOKENS, dtype=dtype))


def scan(state):
    x, gains, mixing = empty(TOKENS), empty(dtype=torch.float32), empty(int(state), dtype=torch.float32)
    inputs = x, x, gains, mixing, mixing, mixing, gains, x, empty(dtype=torch.int32)
    scan_kernels.backward(*scan_kernels.forward(*inputs), *inputs)


def pretend(capability):
    """From here on a launch only compiles, and its kernel is added to the list that this returns."""
    target, kernels, run = GPUTarget("cuda", capability, 32), [], triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )
    triton.JITFunction.run = lambda *args, **keys: kernels.append(run(*args, **keys | {"warmup": True}))
    torch.cuda.get_device_capability = lambda _: divmod(capability, 10)
    tiling = tiles.tiling
    tiles.tiling = lambda _, *shape: tiling(torch.device("cuda"), *shape)
    return kernels


if __name__ == "__main__":
    kernels, needs = pretend(int(sys.argv[1])), {}
    for case in sys.argv[2:]:
        name, *arguments = case.split(":")
        globals()[name](*arguments)
        needs[case] = {
            kernel.name: kernel.metadata.shared for kernel in sorted(kernels, key=lambda each: each.metadata.shared)
        }
        kernels.clear()
    print(json.dumps(needs))
