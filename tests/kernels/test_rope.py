"""RoPE against products of complex numbers."""

import pytest
import torch

import vlm.kernels.rope as module
import vlm.kernels.rope.normed as normed_module
from tests.support.kernels import interpreted, relative_error
from vlm.kernels.rope import rotate
from vlm.kernels.rope.normed import normed_and_turned


def as_complex(q, k, rotation):
    turn = torch.complex(*rotation.double().split(1, dim=1))
    return [torch.cat([z.real, z.imag], 2) for z in (torch.complex(*x.chunk(2, dim=2)) * turn for x in (q, k))]


def results(rotate, heads, kv_heads, size, device, dtype):
    generator = torch.Generator().manual_seed(0)
    drawn = (torch.randn(5, count, size, generator=generator).bfloat16() for count in (heads, kv_heads) * 2)
    q, k, *grads = (each.to(device, dtype).requires_grad_() for each in drawn)
    angles = 7 * torch.rand(5, size // 2, generator=generator).to(device)
    turned = rotate(q, k, torch.stack([angles.cos(), angles.sin()], dim=1))
    return *turned, *torch.autograd.grad(turned, (q, k), grads)


def check(rotate, shape, device="cpu", dtype=torch.float32):
    exact = results(as_complex, *shape, "cpu", torch.float64)
    for actual, expected in zip(results(rotate, *shape, device, dtype), exact, strict=True):
        assert relative_error(actual, expected) < (1e-6 if dtype == torch.float32 else 3e-3)


def check_normed(function, heads, size, device="cpu", dtype=torch.float32):
    def exactly(x, gain, eps, rotation):
        return as_complex(*[x * gain / (x.square().mean(2, keepdim=True) + eps).sqrt()] * 2, rotation)[0]

    def outcome(function, device, dtype):
        generator = torch.Generator().manual_seed(0)
        drawn = (torch.randn(shape, generator=generator).bfloat16() for shape in [(5, heads, size)] * 2 + [(size,)])
        x, grad, gain = (each.to(device, dtype).requires_grad_() for each in drawn)
        angles = 7 * torch.rand(5, size // 2, generator=generator).to(device)
        rotation = torch.stack([angles.cos(), angles.sin()], dim=1)
        out, frozen = (function(x, each, 0.1, rotation) for each in (gain, gain.detach()))
        return out, *torch.autograd.grad(out, (x, gain), grad), *torch.autograd.grad(frozen, x, grad)

    for actual, expected in zip(outcome(function, device, dtype), outcome(exactly, "cpu", torch.float64), strict=True):
        assert relative_error(actual, expected) < (1e-6 if dtype == torch.float32 else 3e-3)


def test_the_reference_is_right():
    check(rotate, (6, 3, 12))
    check_normed(normed_and_turned, 3, 12)


@interpreted
def test_the_interpreted_kernel_is_right_when_compiled(monkeypatch):
    for each in (module, normed_module):
        monkeypatch.setattr(each, "use_triton", torch.compiler.assume_constant_result(lambda *_: True))
    check(torch.compile(rotate, backend="aot_eager", fullgraph=True), (6, 3, 12))
    check_normed(torch.compile(normed_and_turned, backend="aot_eager", fullgraph=True), 3, 12)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gpus_kernel_is_right(dtype):
    for shape in [(32, 8, 64), (9, 3, 80), (64, 1, 128)]:
        check(rotate, shape, "cuda", dtype)
        check_normed(normed_and_turned, shape[0], shape[2], "cuda", dtype)
