import pytest
import torch
import torch.nn.functional as F

from vlm.kernels.convolution import causal_convolution, convolution_step, last_window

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
