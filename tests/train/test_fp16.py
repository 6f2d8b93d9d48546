"""fp16 trains as fp32 does, whatever overflows, and resumes exactly."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.models.stock.samples import recipe_for
from tests.support.recipes import metrics, shallow_recipe
from tests.support.runs import train_on
from tests.support.stock import edit_tensors
from vlm import InputError, load_recipe, train_model
from vlm.kernels.loss import linear_cross_entropy
from vlm.train import loss_scale
from vlm.train.engine import TorchEngine
from vlm.train.hardware import Hardware
from vlm.train.job import prepare

pytestmark = pytest.mark.slow
FP16, KEYS = "train.precision=fp16", ("loss", "grad_norm")
T4 = Hardware("T4", is_gpu=True, has_bf16=False, has_float8=False, has_fp16=True)


def trained(recipe, name, *overrides):
    return train_model(recipe, [f"output={recipe.output}-{name}", *overrides]).output


def last_scale(run):
    return json.loads((run / "model" / "state.json").read_text())["loss_scale"]


def overflowing(original, folder):
    """As in Gemma 3, a branch writes values beyond 65,504 into the stream."""
    shutil.copytree(original, folder)
    is_branch = lambda name: name.endswith(("0.mlp.up_proj.weight", "0.mlp.down_proj.weight"))  # noqa: E731
    edit_tensors(
        folder, lambda tensors: {name: each * (5e3 if is_branch(name) else 1) for name, each in tensors.items()}
    )
    return folder


def test_the_loss_keeps_gradients_that_are_too_small_for_fp16_until_they_are_scaled():
    torch.manual_seed(0)
    directions = F.normalize(torch.randn(300, 64))
    weight = (directions / 1024).half().requires_grad_()
    hidden = (directions[:8] * 14 * 1024).half().requires_grad_()  # very sure of its targets
    targets, scale = torch.arange(8), -(2.0**12)
    options = {"first_id": 0, "columns": 300, "vocabulary": 300, "group": None}
    got = torch.autograd.grad(scale * linear_cross_entropy(hidden, weight, targets, **options), [hidden, weight])
    logits = hidden.double() @ weight.double().T
    wanted = torch.autograd.grad(scale * F.cross_entropy(logits, targets, reduction="sum"), [hidden, weight])
    assert (got[0] - wanted[0]).float().norm() < 0.05 * wanted[0].float().norm()
    assert (got[1] - wanted[1]).float().norm() < 0.05 * wanted[1].float().norm()


def test_it_follows_fp32_and_resumes_exactly_while_the_scale_moves(tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scale, "STEPS_TO_GROW", 2)
    monkeypatch.setattr(loss_scale.LossScale.__init__, "__defaults__", (2.0**24, 0))
    recipe = load_recipe(shallow_recipe(tmp_path, "llama"), [FP16, "train.steps=4"])
    unbroken = trained(recipe, "unbroken")
    assert 1 < last_scale(unbroken)["value"] < 2.0**24
    np.testing.assert_allclose(
        metrics(unbroken, *KEYS), metrics(trained(recipe, "fp32", "train.precision=fp32"), *KEYS), rtol=5e-3
    )
    train_on(recipe, "", until=3)
    resumed = train_model(recipe).output
    np.testing.assert_array_equal(metrics(resumed, *KEYS), metrics(unbroken, *KEYS))
    assert last_scale(resumed) == last_scale(unbroken)


def test_a_run_that_overflows_on_its_way_goes_on_in_fp32_and_resumes_so(tmp_path, monkeypatch):
    recipe = load_recipe(shallow_recipe(tmp_path, "llama"), [FP16, "model.quantize=nf4", "train.lora.rank=2"])
    layout = "dp=2 zero=2" if torch.__version__ < "2.12" else "dp=2 zero=3"  # older ones cannot shard 4-bit weights
    backward = TorchEngine._backward

    def overflowing_in_step_2(self, step, scale=1.0):
        return backward(self, step, scale) * (torch.inf if self.loss_scale and self.loss_scale.steps else 1)

    monkeypatch.setattr(TorchEngine, "_backward", overflowing_in_step_2)
    unbroken = train_on(recipe, f"{layout} output={tmp_path / 'unbroken'}").output
    assert last_scale(unbroken) is None
    np.testing.assert_allclose(
        metrics(unbroken, *KEYS), metrics(trained(recipe, "fp32", "train.precision=fp32"), *KEYS), rtol=5e-3
    )
    train_on(recipe, layout, until=2)
    np.testing.assert_array_equal(metrics(train_on(recipe, layout).output, *KEYS), metrics(unbroken, *KEYS))


def test_activations_that_overflow_train_in_fp32(tiny, tmp_path, warnings):
    recipe = recipe_for(overflowing(tiny("llava_next"), tmp_path / "model"), tmp_path, "train.steps=1")
    got, wanted = (metrics(trained(recipe, each, f"train.precision={each}"), *KEYS) for each in ("fp16", "fp32"))
    assert sum("overflow fp16" in each for each in warnings) == 1
    np.testing.assert_allclose(got, wanted, rtol=1e-3)


def test_auto_takes_it_on_a_card_without_bf16_but_not_for_a_run_that_began_in_fp32(tmp_path):
    recipe = load_recipe(shallow_recipe(tmp_path, "llama"), ["train.steps=1"])
    assert prepare(recipe, hardware=[T4]).recipe.train.precision == "fp16"
    for override, named in (("train.optimizer_state=bf16", "is in fp16"), ("parallel.engine=deepspeed", "has no fp16")):
        with pytest.raises(InputError, match=named):
            prepare(load_recipe(recipe, [FP16, override]))
    train_model(recipe)
    assert prepare(recipe, hardware=[T4]).recipe.train.precision == "fp32"
