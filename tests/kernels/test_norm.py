"""The norms, against PyTorch's in float64."""

import pytest
import torch
import torch.nn.functional as F

import vlm.kernels.norm as module
from tests.support.kernels import interpreted, relative_error
from vlm.kernels.norm import fork, normalize


def results(fork, tokens, width, device, dtype):
    generator = torch.Generator().manual_seed(0)
    shapes = (tokens, width), (width,), (tokens, width), (tokens, width)
    x, gain, *grads = (torch.randn(shape, generator=generator).bfloat16().to(device, dtype) for shape in shapes)
    outputs = fork(x.requires_grad_(), gain.requires_grad_(), 0.1)
    return *outputs, *torch.autograd.grad(outputs, (x, gain), grads)


def check(fork, tokens, width, device, dtype, tolerance):
    exact = results(lambda x, gain, eps: (x, F.rms_norm(x, gain.shape, gain, eps)), tokens, width, "cpu", torch.float64)
    for actual, expected in zip(results(fork, tokens, width, device, dtype), exact, strict=True):
        assert relative_error(actual, expected) < tolerance


def check_without_gradients(width, device, dtype, tolerance):
    torch.manual_seed(0)
    x, gain, bias = (torch.randn(shape).add(1).bfloat16().double() for shape in ((3, 2, width), width, width))
    exact = {None: F.rms_norm(x, (width,), gain, 0.1), bias: F.layer_norm(x, (width,), gain, bias, 0.1)}
    for own, expected in exact.items():
        given = (None if each is None else each.to(device, dtype) for each in (x, gain, own))
        assert relative_error(normalize(*given, 0.1), expected) < tolerance


@interpreted
@pytest.mark.parametrize("compiled", [False, True])
def test_the_interpreted_kernel_is_right(monkeypatch, compiled):
    monkeypatch.setattr(module, "use_triton", torch.compiler.assume_constant_result(lambda *_: True))
    run = torch.compile(fork, backend="aot_eager", fullgraph=True) if compiled else fork
    check(run, 5, 24, "cpu", torch.float32, 1e-6)
    check_without_gradients(24, "cpu", torch.float32, 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "width"), [(3, 1024), (1000, 2560), (300, 16384)])
def test_the_gpus_kernel_is_right(tokens, width):
    check(fork, tokens, width, "cuda", torch.bfloat16, 5e-3)
    check_without_gradients(width, "cuda", torch.bfloat16, 5e-3)
