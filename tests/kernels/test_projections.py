"""Projections that sum their gradients in place, against autograd's own sums."""

import pytest
import torch

from vlm.kernels.projections import project


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_add_up_over_weights_and_micro_batches(compiled):
    generator = torch.Generator().manual_seed(0)
    weights = [torch.nn.Parameter(torch.randn(rows, 8, generator=generator), rows != 5) for rows in (4, 5, 6)]
    batches = torch.randn(3, 7, 8, generator=generator, requires_grad=True)

    def loss(x, linear):
        return sum(each.sin().sum() for each in linear(x, *weights))

    trained = [batches, weights[0], weights[2]]
    expected = torch.autograd.grad(loss(batches, lambda x, *weights: [x @ each.T for each in weights]), trained)
    run, places = torch.compile(loss, backend="aot_eager", fullgraph=True) if compiled else loss, set()
    for index in range(3):
        run(batches[index].clone(), project).backward()
        places.add(weights[0].grad.data_ptr())
    torch.testing.assert_close([each.grad for each in trained], expected)
    assert weights[1].grad is None
    assert len(places) == 1
    with torch.no_grad():
        torch.testing.assert_close(run(batches[0].clone(), project), loss(batches[0], project))
