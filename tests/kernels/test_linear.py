import pytest
import torch
import torch.nn.functional as F

from tests.support.compare import assert_same_tensors
from vlm.kernels.linear import linear, matmul

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def as_on_amd(monkeypatch):
    monkeypatch.setattr("vlm.kernels.linear._PREFERS_ONEDNN", True)


@pytest.mark.parametrize("shape", [(3, 160), (130, 160), (2, 70, 160)])
def test_linear_equals_torchs_in_output_and_gradients(shape):
    torch.manual_seed(0)
    inputs = [torch.randn(size, requires_grad=True) for size in (shape, (150, 160), (150,))]
    upstream = torch.randn(*shape[:-1], 150)

    def results(function):
        output = function(*inputs)
        return dict(enumerate([output, *torch.autograd.grad(output, inputs, upstream)]))

    assert_same_tensors(results(linear), results(F.linear), rtol=1e-5)


@pytest.mark.parametrize("amd", [False, True])
def test_a_cpu_without_bf16_rounds_the_exact_result_once(monkeypatch, amd):
    monkeypatch.setattr("vlm.kernels.linear._PREFERS_ONEDNN", amd)
    monkeypatch.setattr("vlm.kernels.linear._LACKS_BF16", True)
    torch.manual_seed(0)
    # Small whole numbers, whose sums are exact in fp32 in any order, but too long for bf16.
    *inputs, upstream = (torch.randint(-9, 30, size) for size in ((2, 70, 160), (150, 160), (150,), (2, 70, 150)))

    def results(function, dtype):
        leaves = [each.to(dtype).requires_grad_() for each in inputs]
        output = function(*leaves)
        return [output, *torch.autograd.grad(output, leaves, upstream.to(dtype))]

    for ours, exact in zip(results(linear, torch.bfloat16), results(F.linear, torch.float64), strict=True):
        torch.testing.assert_close(ours, exact.bfloat16(), rtol=0, atol=0)


def test_matmul_takes_any_strides():
    torch.manual_seed(0)
    a, b = torch.randn(200, 300), torch.randn(400, 300)
    for left, right in [(a, b.T), (a.T[:200], b[::2, 10:]), (a[:, :150], b[:150])]:
        torch.testing.assert_close(matmul(left, right), left @ right, rtol=1e-4, atol=1e-4)
