"""An adapter's two thin gradients, against autograd in float64."""

import pytest
import torch

import vlm.kernels.low_rank as module
from tests.support.kernels import interpreted, relative_error


def check(tokens, width, rank, device, dtype, tolerance):
    torch.manual_seed(0)
    grad, lows, b = (torch.randn(shape).bfloat16().double() for shape in ((tokens, width), (tokens, 40), (width, rank)))
    low = lows[:, 3 : 3 + rank].requires_grad_()
    exact = torch.autograd.grad(low @ b.requires_grad_().T, (low, b), grad)
    grad, lows, b = (each.detach().to(device, dtype) for each in (grad, lows, b))
    for actual, expected in zip(module.low_rank_gradients(grad, lows[:, 3 : 3 + rank], b), exact, strict=True):
        assert actual.dtype == dtype
        assert relative_error(actual, expected) < tolerance


@interpreted
def test_the_interpreted_kernel_is_right(monkeypatch):
    monkeypatch.setattr(module, "use_triton", lambda *_: True)
    monkeypatch.setattr(module, "PROGRAMS", 4)
    check(150, 272, 5, "cpu", torch.float32, 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "width", "rank"), [(3, 1024, 4), (5000, 6144, 16), (1000, 1104, 32)])
def test_the_gpus_kernel_is_right(tokens, width, rank):
    check(tokens, width, rank, "cuda", torch.bfloat16, 3e-3)
