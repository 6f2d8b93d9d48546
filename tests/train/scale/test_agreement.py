"""Ranks whose machines differ reach one decision, or all refuse."""

import json
from contextlib import closing

import pytest
import torch
import torch.distributed as dist

from tests.support.ranks import run_ranks
from tests.support.recipes import shallow_recipe
from tests.support.runs import train_on
from vlm import InputError, load_recipe, train_model
from vlm.kernels import support
from vlm.parallel import world as worlds
from vlm.train import trainer
from vlm.train.hardware import Hardware
from vlm.train.job import prepare
from vlm.train.memory import MemoryPlan
from vlm.train.ranks import run_on_ranks
from vlm.train.saver import stored_plan
from vlm.weights.saving import latest_checkpoint

pytestmark = pytest.mark.slow
HOPPER, AMPERE = Hardware("H100", True, True, True), Hardware("A100", True, True, False)
VOLTA, CPU = Hardware("V100", True, False, False), Hardware("cpu", False, False, False)


@pytest.fixture
def recipe(tmp_path):
    recipe = load_recipe(shallow_recipe(tmp_path, "llama"), ["parallel.dp=2", "train.steps=4"])
    prepare(recipe)
    return recipe


def outcome(function, *args):
    try:
        return function(*args)
    except InputError as error:
        return str(error)


@pytest.mark.parametrize(("names", "plans_anew"), [("ab", False), ("ba", False), ("aa", True), ("ac", True)])
def test_a_run_resumes_on_devices_with_different_names(recipe, monkeypatch, names, plans_anew):
    def resume():
        plans, plan_memory = [], trainer.plan_memory
        trainer.plan_memory = lambda *args: plans.append(args) or plan_memory(*args)
        return train_model(recipe).finished, bool(plans)

    monkeypatch.setattr(worlds, "device_name", lambda _: "ab"[dist.get_rank()])
    train_on(recipe, "dp=2", until=2)
    monkeypatch.setattr(worlds, "device_name", lambda _: names[dist.get_rank()])
    assert run_ranks(resume, 2) == [(True, plans_anew)] * 2


def test_a_stored_plan_outlives_new_keys_but_not_new_values(tmp_path):
    recipe = prepare(shallow_recipe(tmp_path, "llama")).recipe
    checkpoint = latest_checkpoint(train_model(recipe).output / "checkpoints")
    del checkpoint.state["planned_for"]["data"]["add_eos"]
    with worlds.joined(recipe.parallel) as world:
        assert stored_plan(checkpoint, recipe, world) == MemoryPlan(150, recompute=False)
        assert stored_plan(checkpoint, load_recipe(recipe, ["data.add_eos=false"]), world) is None


@pytest.mark.parametrize(
    ("second", "asked", "result"),
    [
        (AMPERE, "auto", "bf16"),
        (VOLTA, "auto", "fp32"),
        (AMPERE, "fp8", "A100 has no float8"),
        (CPU, "auto", "Rank 1 sees no GPU"),
    ],
)
def test_the_precision_suits_the_least_able_device(recipe, monkeypatch, second, asked, result):
    monkeypatch.setattr(Hardware, "current", lambda: [HOPPER, second][dist.get_rank()])
    recipe = load_recipe(recipe, [f"train.precision={asked}"])
    results = run_ranks(outcome, 2, run_on_ranks, lambda job, _: job.recipe.train.precision, recipe)
    assert [each[: len(result)] for each in results] == [result] * 2


def test_no_rank_uses_triton_if_one_cannot(recipe, monkeypatch):
    def lack(job, world):
        if not world.is_leader:
            support.forgo_triton(world.device, "no compiler")
        with closing(trainer.Trainer(job, world).loader):
            return support.triton_lacks(torch.device("cpu"))

    assert run_ranks(run_on_ranks, 2, lack, recipe) == ["no compiler"] * 2


@pytest.mark.parametrize(
    ("override", "what"),
    [("train.lr=0.1", "recipe"), ("model.language.layers=3", "model"), ("data.train={}/other.jsonl", "data")],
)
def test_ranks_that_were_given_different_jobs_are_refused(recipe, tmp_path, override, what):
    (tmp_path / "other.jsonl").write_text((tmp_path / "text.jsonl").read_text() + json.dumps({"text": "more"}) + "\n")
    refusals = run_ranks(lambda: outcome(train_model, recipe, [override.format(tmp_path)] * dist.get_rank()), 2)
    assert all(f"The {what} of rank 1 differs" in each for each in refusals)


def test_a_rank_that_cannot_see_the_checkpoint_is_named(recipe, tmp_path):
    train_on(recipe, "dp=2", until=2)
    refusals = run_ranks(lambda: outcome(train_model, recipe, [f"output={tmp_path / 'local'}"] * dist.get_rank()), 2)
    assert all("Rank 1 cannot see" in each for each in refusals)
