"""Our AdamW against torch.optim's, and the rounding of its bf16 state."""

import pytest
import torch

import vlm.kernels.adamw as module
from tests.support.kernels import interpreted, relative_error
from vlm.kernels.adamw import adamw_step

SETTINGS = {"betas": (0.9, 1 - 2**-10), "eps": 1e-3, "weight_decay": 0.1}  # torch's kernel rounds betas to fp32
ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=["cpu", pytest.param("interpreted", marks=interpreted), ON_GPU])
def device(request, monkeypatch):
    if request.param == "interpreted":
        monkeypatch.setattr(module, "use_triton", lambda *_: True)
    return "cuda" if request.param == "cuda" else "cpu"


def ours(start, grads, lr, dtype, device, seed=0):
    """The parameter and its moments after a step on half of each gradient. An empty shard comes along."""
    state = [x.to(device, dtype, copy=True) for x in (start, 0 * start, 0 * start)]
    half = torch.tensor(0.5, device=device)
    for step, grad in enumerate(grads, 1):
        tensors = state[0], grad.to(device, dtype, copy=True), *state[1:]
        adamw_step(*([x[:0], x] for x in tensors), step=step, lr=lr, grad_scale=half, seed=seed, **SETTINGS)
    return state


def torchs(start, grads, lr):
    param = start.double().requires_grad_()
    optimizer = torch.optim.AdamW([param], lr=lr, **SETTINGS)
    for grad in grads:
        param.grad = grad.double() / 2
        optimizer.step()
    return param.detach(), optimizer.state[param]["exp_avg"], optimizer.state[param]["exp_avg_sq"]


def random_problem():
    start, *grads = torch.randn(5, 30, 77, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    return start, [grad / 128 for grad in grads]


@pytest.mark.parametrize("device", ["cpu", ON_GPU])
def test_fp32_matches_torch(device):
    case = *random_problem(), 0.1
    for actual, expected in zip(ours(*case, torch.float32, device), torchs(*case), strict=True):
        assert relative_error(actual, expected) < 1e-5


def test_bf16_matches_torch_up_to_rounding(device):
    case = *random_problem(), 0.1
    for actual, expected in zip(ours(*case, torch.bfloat16, device), torchs(*case), strict=True):
        assert relative_error(actual, expected) < 8e-3


def test_updates_below_bf16s_resolution_are_kept_on_average(device):
    start = torch.full((4000,), 1.5)
    case = start, [torch.ones(4000)] * 10, 5e-4  # a step is a fifteenth of the gap between neighbouring values
    moved, expected = (ours(*case, torch.bfloat16, device)[0].cpu() - start), torchs(*case)[0] - start
    assert float(moved.mean()) == pytest.approx(float(expected.mean()), rel=0.06)


def test_rounding_follows_the_seed(device):
    first, again, other = (ours(*random_problem(), 1e-3, torch.bfloat16, device, seed)[0] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_a_nan_gradient_stays_visible(device):
    assert ours(torch.ones(64), [torch.full((64,), torch.nan)], 0.1, torch.bfloat16, device)[0].isnan().all()
