"""An adapter's thin products, against autograd in float64."""

import pytest
import torch

import vlm.kernels.low_rank as module
from tests.support.kernels import interpreted, relative_error


def check(tokens, width, rank, device, dtype, tolerance, gain=None):
    torch.manual_seed(0)
    wide, lows, b = (torch.randn(shape).bfloat16().double() for shape in ((tokens, width), (tokens, 40), (width, rank)))
    low = lows[:, 3 : 3 + rank].requires_grad_()
    exact = torch.autograd.grad(low @ b.requires_grad_().T, (low, b), wide)
    wide, lows, b = (each.detach().to(device, dtype) for each in (wide, lows, b))
    *gradients, grad_cast = module.widening_gradients(wide, lows[:, 3 : 3 + rank], b, 3.0, gain)
    narrow, cast = module.narrowed(wide, b.T, gain)
    for actual, expected in zip([*gradients, narrow], [exact[0], 3 * exact[1], exact[0]], strict=True):
        assert relative_error(actual, expected) < tolerance
    return wide, cast, grad_cast


@interpreted
def test_the_interpreted_kernel_is_right(monkeypatch):
    monkeypatch.setattr(module, "use_triton", lambda *_: True)
    monkeypatch.setattr("vlm.kernels.low_rank.fused.PROGRAMS", 4)  # so that each takes several tiles
    check(150, 528, 5, "cpu", torch.float32, 1e-6)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.is_available() and torch.cuda.get_device_capability()[0] != 9, reason="is for Hopper")
@pytest.mark.parametrize(("tokens", "width", "rank"), [(3, 1024, 4), (5000, 6144, 16), (1000, 1104, 32)])
def test_the_gpus_kernels_are_right(tokens, width, rank):
    check(tokens, width, rank, "cuda", torch.bfloat16, 3e-3)
    wide, *casts = check(tokens, width, rank, "cuda", torch.bfloat16, 3e-3, gain=torch.tensor(32.0).cuda())
    for cast, dtype in zip(casts, (torch.float8_e4m3fn, torch.float8_e5m2), strict=True):
        assert torch.equal(cast.float(), (32 * wide).to(dtype).float())
