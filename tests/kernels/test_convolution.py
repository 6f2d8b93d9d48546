import pytest
import torch
import torch.nn.functional as F

from tests.support.kernels import interpreted, relative_error
from vlm.kernels.convolution import causal_convolution, convolution_step, last_window
from vlm.kernels.convolution.heads import convolved_heads

LENGTHS = [5, 1, 4, 2]
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])


def problem(taps):
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in [(sum(LENGTHS), 3), (3, taps), (3,)]]


@pytest.mark.parametrize("taps", [1, 4, 20])
def test_a_packed_stream_matches_conv1d_on_each_sample(taps):
    inputs = x, weight, bias = problem(taps)
    separate = [F.conv1d(F.pad(part.T, (taps - 1, 0)), weight[:, None], bias, groups=3).T for part in x.split(LENGTHS)]
    outs, d_out = (causal_convolution(*inputs, POSITIONS), torch.cat(separate)), torch.randn_like(x)
    torch.testing.assert_close(*([out, *torch.autograd.grad(out, inputs, d_out)] for out in outs))


def test_a_step_from_the_last_window_continues_each_sample():
    x, weight, bias = problem(taps=4)
    rows = torch.tensor([4, 8, 11])
    out, window = convolution_step(x[rows], weight, bias, last_window(x, POSITIONS, rows - 1, taps=4))
    torch.testing.assert_close(out, causal_convolution(x, weight, bias, POSITIONS)[rows])
    assert torch.equal(window, last_window(x, POSITIONS, rows, taps=4))


@pytest.mark.parametrize("length", [0.0, 0.3])
@pytest.mark.parametrize(
    ("device", "dtype", "width"),
    [
        pytest.param("cpu", torch.float32, 6, marks=interpreted),
        pytest.param("cuda", torch.bfloat16, 128, marks=pytest.mark.gpu),
    ],
)
def test_fused_heads_are_conv1d_on_each_sample(device, dtype, width, length):
    lengths = (1, 2, 130, 5)
    positions = torch.cat([torch.arange(each) for each in lengths]).int().to(device)

    def exactly(x, weight):
        samples = [F.conv1d(F.pad(each.T, (3, 0)), weight[:, None], groups=len(weight)).T for each in x.split(lengths)]
        heads = F.silu(torch.cat(samples)).unflatten(1, (-1, width))
        return (heads * length / (heads.square().sum(2, keepdim=True) + 1e-6).sqrt() if length else heads).flatten(1)

    def results(function, dtype):
        torch.manual_seed(0)
        drawn = (torch.randn(shape).bfloat16() for shape in [(sum(lengths), 2 * width)] * 2 + [(2 * width, 4)])
        x, grad, weight = (each.to(device, dtype).requires_grad_() for each in drawn)
        return (out := function(x, weight)), *torch.autograd.grad(out, (x, weight), grad)

    ours = results(lambda *given: convolved_heads(*given, positions, width, length), dtype)
    for actual, expected in zip(ours, results(exactly, torch.float64), strict=True):
        assert relative_error(actual, expected) < (1e-5 if dtype == torch.float32 else 5e-3)
