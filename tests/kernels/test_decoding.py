"""The small kernels of a decoding step: in Triton's interpreter, and on a GPU."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.kernels import interpreted, relative_error
from vlm.kernels.paged_attention import Turn
from vlm.kernels.rope import turned
from vlm.kernels.thin import Map

pytest.importorskip("triton")

from vlm.kernels.paged_attention.store import turn_and_store
from vlm.kernels.sampling import fused as sampling
from vlm.kernels.thin import fused as thin

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, of infinities
ON_CPU, ON_GPU = (pytest.param(each, marks=mark) for each, mark in (("cpu", interpreted), ("cuda", pytest.mark.gpu)))


def applied(x, each):
    y = F.linear(x.double(), each.weight.double(), None if each.bias is None else each.bias.double())
    return y if each.a is None else y + each.scale * x.double() @ each.a.double().T @ each.b.double().T


@pytest.mark.parametrize(
    ("device", "dtype", "rows", "inputs", "widths", "rank"),
    [
        pytest.param("cpu", torch.float32, 3, 300, (40, 8, 24), 0, marks=interpreted),
        pytest.param("cpu", torch.float32, 70, 24, (24, 8, 8), 4, marks=interpreted),
        pytest.param("cuda", torch.bfloat16, 1, 2048, (2048, 512, 512), 0, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, 100, 1000, (6144, 1000, 24), 8, marks=pytest.mark.gpu),
    ],
)
def test_thin_products_are_linear_layers(device, dtype, rows, inputs, widths, rank):
    def drawn(*shape):
        return (torch.randn(shape, device=device) * shape[-1] ** -0.5).to(dtype)

    def layer(width):
        return Map(
            drawn(width, inputs), *((drawn(width), drawn(rank, inputs), drawn(width, rank), 2.0) if rank else ())
        )

    torch.manual_seed(0)
    x, stream = (torch.randn(rows, width, device=device).to(dtype) for width in (inputs, widths[0]))
    maps, up = [*map(layer, widths)], layer(widths[0])
    expected = [applied(x, each) for each in maps]
    expected += [stream + expected[0], F.silu(expected[0]) * applied(x, up)]
    got = *thin.side_by_side(x, *maps), thin.onto(stream, x, maps[0]), thin.swiglu(x, maps[0], up)
    assert max(map(relative_error, got, expected)) < (1e-5 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("device", [ON_CPU, ON_GPU])
@pytest.mark.parametrize("is_normed", [False, True])
def test_keys_are_turned_on_their_way_to_their_pages(device, is_normed):
    torch.manual_seed(0)
    q, k, v = (torch.randn(3, heads, 24, device=device) for heads in (6, 3, 3))
    angles, gains = torch.randn(3, 12, device=device), torch.randn(2, 24, device=device)
    turn = Turn(torch.stack([angles.cos(), angles.sin()], dim=1), *((*gains, 0.1) if is_normed else ()))
    pools, pages = torch.zeros(2, 6, 3, 24, device=device), torch.tensor([4, 1, 5], device=device)
    got = turn_and_store(q, k, v, turn, *pools, pages)

    q, k = (F.rms_norm(x, (24,), gain, 0.1) if is_normed else x for x, gain in zip((q, k), gains, strict=True))
    expected = torch.zeros_like(pools).index_copy(1, pages, torch.stack([turned(k, turn.rotation), v]))
    assert max(relative_error(got, turned(q, turn.rotation)), relative_error(pools, expected)) < 1e-6


@pytest.mark.parametrize("device", [ON_CPU, ON_GPU])
def test_a_draw_inverts_the_distribution(device):
    torch.manual_seed(0)
    logits, draws = 3 * torch.randn(9, 5000), torch.rand(9, dtype=torch.float64)
    logits[0, [2100, 2200, 4500]], logits[1:3, :2050], logits[3, 4000:] = 20, -torch.inf, -torch.inf
    draws[2:4], temperatures = (
        torch.tensor([0, 1 - 2**-53], dtype=torch.float64),
        torch.tensor([0, 0, 9, 9, 0.5, 1, 1, 2, 9]),
    )
    ends = (logits.double() / temperatures[:, None])[4:].softmax(1).cumsum(1)
    expected = [2100, int(logits[1].argmax()), 2050, 3999, *(ends <= draws[4:, None]).sum(1).tolist()]

    tokens, scores = sampling.draw_and_score(logits.to(device), torch.stack([temperatures, draws], dim=1)).cpu().T
    assert tokens.tolist() == expected
    assert relative_error(scores, logits.log_softmax(1)[range(9), expected]) < 1e-6


@pytest.mark.parametrize("device", [ON_CPU, ON_GPU])
def test_logits_that_have_overflowed_give_a_token_with_no_probability(device):
    logits = torch.zeros(3, 5000, device=device)
    logits[0], logits[1, 7], logits[2, 7] = torch.nan, torch.nan, torch.inf
    tokens, scores = sampling.draw_and_score(logits, torch.full((3, 2), 0.5)).T
    assert tokens.min() >= 0 and tokens.max() < 5000 and not scores.isfinite().any()
