"""Adapters inside the products, compiled on a GPU, against autograd in float64."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.kernels import relative_error
from vlm.kernels.four_bit import dequantize, quantize
from vlm.kernels.lora import Adapted, adapted_project, adapted_swiglu_onto

WIDTH, INNER, TOKENS, RANK = 1024, 1280, 1152, 16


@pytest.mark.gpu
@pytest.mark.parametrize(("form", "tolerance"), [("plain", 0.015), ("nf4", 0.015), ("float8", 0.15)])
def test_outputs_and_gradients_are_right(form, tolerance):
    if form == "nf4":
        pytest.importorskip("bitsandbytes")
    torch.manual_seed(0)

    def draw(rows, columns, size=None):
        return (torch.randn(rows, columns, device="cuda") * (size or columns**-0.5)).bfloat16().requires_grad_()

    shapes = [(WIDTH, WIDTH), (256, WIDTH), (INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER)]
    weights = stored = [draw(*shape).detach() for shape in shapes]
    if form == "nf4":
        stored = [quantize(weight, weight.device) for weight in weights]
        weights = [dequantize(stored[i], list(shape), form, torch.bfloat16) for i, shape in enumerate(shapes)]
    factors = [(draw(RANK, inputs), draw(outputs, RANK)) for outputs, inputs in shapes]
    x, stream = draw(TOKENS, WIDTH, 1), draw(TOKENS, WIDTH, 1)

    def fused():
        layers = [Adapted(weight, *own, 0.5) for weight, own in zip(stored, factors, strict=True)]
        onto = adapted_project(form, x, layers[:1], stream)
        return *adapted_project(form, x, layers[:2]), *onto, adapted_swiglu_onto(form, stream, x, layers[2:])

    def exact():
        q, k, gate, up, down = (w + 0.5 * b.double() @ a.double() for w, (a, b) in zip(weights, factors, strict=True))
        wide = x.double()
        return wide @ q.T, wide @ k.T, stream + wide @ q.T, stream + (F.silu(wide @ gate.T) * (wide @ up.T)) @ down.T

    def results(outputs):
        torch.manual_seed(1)
        loss = sum((each * torch.randn(each.shape, device="cuda")).sum() for each in outputs)
        return *outputs, *torch.autograd.grad(loss, [x, stream, *(each for own in factors for each in own)])

    for actual, expected in zip(results(torch.compile(fused, fullgraph=True)()), results(exact()), strict=True):
        assert relative_error(actual, expected.double()) < tolerance
