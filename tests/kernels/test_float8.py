"""The float8 linear layer against the exact one."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.kernels import relative_error
from vlm.kernels.float8 import float8_project


def float8_linear(x, weight):
    """In parts, as for queries, keys and values."""
    return torch.cat(float8_project(x, *weight.tensor_split([len(weight) // 2, len(weight) * 2 // 3])), dim=1)


def results(linear, device, dtype, rows=256, inputs=64, outputs=96):
    """The output and both gradients, for tensors far outside float8's own range."""
    generator = torch.Generator().manual_seed(0)
    sizes = {(rows, inputs): 1e3, (outputs, inputs): 1e-4, (rows, outputs): 1e-8}
    x, weight, grad = ((size * torch.randn(shape, generator=generator)).bfloat16() for shape, size in sizes.items())
    x, weight = x.to(device, dtype).requires_grad_(), weight.to(device, dtype).requires_grad_()
    out = linear(x, weight)
    return out, *torch.autograd.grad(out, (x, weight), grad.to(out))


@pytest.mark.parametrize("sizes", [(), (37, 40, 24)])
def test_products_are_exact_up_to_float8s_rounding(sizes):
    exact = results(F.linear, "cpu", torch.float64, *sizes)
    for actual, expected in zip(results(float8_linear, "cpu", torch.float32, *sizes), exact, strict=True):
        assert 1e-2 < relative_error(actual, expected) < 7e-2


def test_zeros_stay_finite():
    x, weight = torch.zeros(16, 16, requires_grad=True), torch.zeros(16, 16, requires_grad=True)
    out = float8_linear(x, weight)
    assert not any(each.any() for each in (out, *torch.autograd.grad(out, (x, weight), torch.zeros_like(out))))


@pytest.mark.gpu
@pytest.mark.parametrize(("compiled", "sizes"), [(False, ()), (False, (37, 40, 24)), (True, ())])
def test_gpu_matches_the_cpus_rounding(compiled, sizes):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no float8")
    linear = torch.compile(float8_linear, fullgraph=True) if compiled else float8_linear
    emulated = results(float8_linear, "cpu", torch.float32, *sizes)
    for actual, expected in zip(results(linear, "cuda", torch.bfloat16, *sizes), emulated, strict=True):
        assert relative_error(actual, expected) < 1e-2
