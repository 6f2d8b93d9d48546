"""The chunked, sharded loss against dense cross-entropy in float64."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import vlm.kernels.loss as module
from tests.support.kernels import interpreted, relative_error
from tests.support.ranks import run_ranks
from vlm.batch import IGNORE_INDEX
from vlm.kernels.loss import linear_cross_entropy


def problem(rows, vocabulary, width=16):
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(count, width, generator=generator) for count in (rows, vocabulary))
    targets = torch.randint(vocabulary, (rows,), generator=generator)
    targets[1::4] = IGNORE_INDEX
    return hidden, 2 * weight / width**0.5, targets


def dense(hidden, weight, targets, smoothing):
    hidden, weight = hidden.double().requires_grad_(), weight.double().requires_grad_()
    loss = F.cross_entropy(hidden @ weight.T, targets, reduction="sum", label_smoothing=smoothing)
    return loss, *torch.autograd.grad(loss / 4, (hidden, weight))


def on_shard(hidden, weight, targets, smoothing, rows, float8=False):
    """This rank's loss and gradients, with `rows` rows of the head, of which those beyond the vocabulary are junk."""
    group = dist.group.WORLD if dist.is_initialized() else None
    first = rows * dist.get_rank() if group else 0
    real = weight[first : first + rows]
    hidden, shard = hidden.clone().requires_grad_(), F.pad(real, (0, 0, 0, rows - len(real)), value=3).requires_grad_()
    place = {"first_id": first, "columns": len(real), "vocabulary": len(weight), "group": group}
    loss = linear_cross_entropy(hidden, shard, targets, **place, label_smoothing=smoothing, float8=float8)
    return loss.detach(), *torch.autograd.grad(loss / 4, (hidden, shard))


def assert_dense(ranks, hidden, weight, targets, smoothing, tolerance=1e-5, loss_tolerance=None):
    loss, hidden_grad, weight_grad = dense(hidden, weight, targets, smoothing)
    losses, hidden_grads, weight_grads = zip(*ranks, strict=True)
    assert all(relative_error(each, loss) < (loss_tolerance or tolerance / 10) for each in losses)
    assert relative_error(sum(hidden_grads), hidden_grad) < tolerance
    assert relative_error(torch.cat(weight_grads)[: len(weight)], weight_grad) < tolerance
    assert not torch.cat(weight_grads)[len(weight) :].any()
    assert not sum(hidden_grads)[targets == IGNORE_INDEX].any()


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_chunks_add_up_to_dense_cross_entropy(monkeypatch, smoothing):
    monkeypatch.setitem(module.LOGITS_IN_A_CHUNK, "cpu", 4000)
    case = *problem(300, 37), smoothing
    assert_dense([on_shard(*case, 40)], *case)


@pytest.mark.parametrize(("rows", "smoothing"), [(6, 0.0), (8, 0.1), (16, 0.1)])  # 16 leaves a rank only padding
def test_two_ranks_match_dense_cross_entropy(rows, smoothing):
    case = *problem(9, 11), smoothing
    assert_dense(run_ranks(on_shard, 2, *case, rows), *case)


def test_float8_rounds_the_gradients_and_not_the_loss(monkeypatch):
    monkeypatch.setitem(module.LOGITS_IN_A_CHUNK, "cpu", 4000)
    case = *problem(300, 37), 0.1
    ranks = run_ranks(on_shard, 2, *case, 32, True)
    assert_dense(ranks, *case, tolerance=8e-2, loss_tolerance=1e-6)
    assert relative_error(sum(rank[1] for rank in ranks), dense(*case)[1]) > 1e-2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_capped_logits_match_dense_cross_entropy(monkeypatch, device, dtype, tolerance):
    monkeypatch.setitem(module.LOGITS_IN_A_CHUNK, device, 2**17)
    hidden, weight, targets = problem(300, 1208, width=64)
    ours = [each.to(device, dtype).requires_grad_() for each in (hidden, weight)]
    exact = [each.detach().cpu().double().requires_grad_() for each in ours]
    shard = {"first_id": 0, "columns": 1208, "vocabulary": 1208, "group": None}
    loss = linear_cross_entropy(*ours, targets.to(device), **shard, label_smoothing=0.1, cap=3.0)
    wanted = F.cross_entropy(3 * torch.tanh(exact[0] @ exact[1].T / 3), targets, reduction="sum", label_smoothing=0.1)
    results = (loss, *torch.autograd.grad(loss, ours)), (wanted, *torch.autograd.grad(wanted, exact))
    assert all(relative_error(got.cpu(), each) < tolerance for got, each in zip(*results, strict=True))


def test_micro_batches_are_summed_in_place():
    hidden, weight, targets = problem(12, 11)
    _, *expected = dense(hidden, weight, targets, 0.0)
    shard, places = {"first_id": 0, "columns": 11, "vocabulary": 11, "group": None}, set()
    hidden.requires_grad = weight.requires_grad = True
    for rows in (slice(5), slice(5, 12)):
        (linear_cross_entropy(hidden[rows], weight, targets[rows], **shard, sums_in_place=True) / 4).backward()
        places.add(weight.grad.data_ptr())
    torch.testing.assert_close([hidden.grad, weight.grad], expected, check_dtype=False)
    assert len(places) == 1


def test_padding_is_not_in_the_softmax():
    ranks = run_ranks(on_shard, 2, torch.zeros(1, 4), torch.ones(11, 4), torch.tensor([10]), 0.0, 6)
    assert [float(loss) for loss, *_ in ranks] == pytest.approx([math.log(11)] * 2)


@pytest.mark.parametrize("rows", [0, 3])
def test_no_targets_give_zero_loss_and_gradients(rows):
    hidden, weight, targets = problem(rows, 11)
    assert not any(each.any() for each in on_shard(hidden, weight, targets.fill_(IGNORE_INDEX), 0.1, 11))


@pytest.mark.parametrize(("grad_enabled", "head_trains", "products"), [(1, 1, 3), (1, 0, 2), (0, 1, 1)])
def test_only_wanted_gradients_are_computed(monkeypatch, grad_enabled, head_trains, products):
    hidden, weight, targets = problem(5, 11)
    hidden.requires_grad, weight.requires_grad = True, bool(head_trains)
    with torch.set_grad_enabled(bool(grad_enabled)), FlopCounterMode(display=False) as counter:
        linear_cross_entropy(hidden, weight, targets, first_id=0, columns=11, vocabulary=11, group=None)
    assert counter.get_total_flops() == products * 2 * 5 * 11 * 16


@interpreted
@pytest.mark.parametrize("rows", [4104, 8])
def test_interpreted_kernels_match_on_two_ranks(monkeypatch, rows):
    monkeypatch.setattr(module, "use_triton", lambda *_: True)
    case = *problem(6, 5000 if rows > 8 else 7), 0.1
    assert_dense(run_ranks(on_shard, 2, *case, rows), *case)


@pytest.mark.gpu
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_gpu_matches_dense_cross_entropy(monkeypatch, dtype, tolerance, smoothing):
    monkeypatch.setitem(module.LOGITS_IN_A_CHUNK, "cuda", 2**24)
    hidden, weight, targets = problem(1000, 50257, width=64)
    case = hidden.to("cuda", dtype), weight.to("cuda", dtype), targets.cuda(), smoothing
    assert_dense([on_shard(*case, 50264)], *case, tolerance)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("size", "is_sure"), [(1, False), (1, True), (64, False)], ids=["unsure", "sure", "overflowing"]
)
def test_exponentials_match_dense_cross_entropy(monkeypatch, device, size, is_sure):
    """Small whole numbers keep the logits exact in bf16, so that a wrong shift or total has nowhere to hide."""
    monkeypatch.setattr(module, "takes_weight", lambda _: True)
    monkeypatch.setitem(module.LOGITS_IN_A_CHUNK, device, 2**18)
    hidden, weight, targets = problem(300, 1203, width=64)
    hidden, weight = weight[targets].sign() if is_sure else size * hidden.round(), weight.sign() / 4
    case = hidden.to(device, torch.bfloat16), weight.to(device, torch.bfloat16), targets.to(device), 0.0
    assert_dense([on_shard(*case, 1216)], *case, tolerance=1e-2, loss_tolerance=2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "smoothing"), [(64, 0.1), (1024, 0.0)])
def test_gpu_rounds_to_float8_as_the_cpu_does(monkeypatch, width, smoothing):
    monkeypatch.setitem(module.LOGITS_IN_A_CHUNK, "cuda", 2**23)
    hidden, weight, targets = problem(1024, 20001, width)
    case = hidden.bfloat16(), weight.bfloat16(), targets
    results = (
        on_shard(*(each.to(device) for each in case), smoothing, 20032, float8=True) for device in ("cuda", "cpu")
    )
    for actual, expected in zip(*results, strict=True):
        assert relative_error(actual, expected) < 3e-2
