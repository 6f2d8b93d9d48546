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


def test_matmul_takes_any_strides():
    torch.manual_seed(0)
    a, b = torch.randn(200, 300), torch.randn(400, 300)
    for left, right in [(a, b.T), (a.T[:200], b[::2, 10:]), (a[:, :150], b[:150])]:
        torch.testing.assert_close(matmul(left, right), left @ right, rtol=1e-4, atol=1e-4)
