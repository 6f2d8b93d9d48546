"""The memory plan, and what happens when it was too bold."""

import gc
from contextlib import closing
from itertools import count

import psutil
import pytest
import torch

from tests.support.ranks import run_ranks
from tests.support.recipes import tiny_recipe
from vlm import load_recipe, train_model
from vlm.errors import InputError, RunError
from vlm.models.model import Model
from vlm.parallel.world import joined
from vlm.recipe.schema import Recipe
from vlm.train import hardware, memory
from vlm.train.compilation import is_worth_compiling
from vlm.train.fitting import ENOUGH_TOKENS
from vlm.train.footprint import GIB, Device, footprint
from vlm.train.job import prepare
from vlm.train.memory import require_room_for_start
from vlm.train.trainer import Trainer, share_of_model


def first_step(recipe, trouble=lambda trainer: None):
    """Its loss and gradient norm, and the plan that it ended with."""
    job = prepare(load_recipe(recipe, ["train.compile=false", "model.language.layers=3"]))
    with joined(job.recipe.parallel) as world:
        trainer = Trainer(job, world)
        trouble(trainer)
        with closing(trainer.loader):
            return trainer.train(1, trainer.loader.step(1)).tolist(), trainer.plan


def fail(*_):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize(("precision", "in_backward"), [("fp32", True), ("bf16", False), ("bf16", True)])
def test_a_step_that_ran_out_of_memory_is_the_same_step(tmp_path, precision, in_backward):
    """The middle block fails from the second micro-batch on, until it recomputes. bf16 runs under FSDP."""
    recipe = load_recipe(tiny_recipe(tmp_path, "llama"), [f"train.precision={precision}", "train.token_budget=90"])
    calls = count()

    def too_large(block, args):
        if next(calls) and not block.recompute:
            args[0].register_hook(fail) if in_backward else fail()

    actual, plan = first_step(recipe, lambda trainer: trainer.model.blocks()[1].register_forward_pre_hook(too_large))
    assert plan == memory.MemoryPlan(token_budget=45, recompute=True)
    assert actual == pytest.approx(first_step(recipe)[0], rel=1e-5 if precision == "fp32" else 5e-3)


def test_the_cpus_allocator_counts_and_other_failures_do_not(tmp_path):
    def trouble(failure):
        def hook(_, args):
            if len(args[0].ids) > 100:
                failure()

        return lambda trainer: trainer.model.register_forward_pre_hook(hook)

    recipe = tiny_recipe(tmp_path, "llama")
    assert first_step(recipe, trouble(lambda: torch.empty(2**60, dtype=torch.uint8)))[1].token_budget <= 100
    with pytest.raises(RuntimeError, match="negative dimension"):
        first_step(recipe, trouble(lambda: torch.empty(-1)))


@pytest.mark.parametrize("limit", ["train.feature_cache_gib=100000", "train.token_budget=1000000000"])
def test_a_limit_that_the_data_cannot_reach_costs_nothing(tmp_path, caplog, limit):
    plan = first_step(load_recipe(tiny_recipe(tmp_path), ["train.token_budget=null", limit]))[1]
    assert plan.token_budget >= ENOUGH_TOKENS["cpu"]
    assert not plan.recompute
    assert "may not fit" not in caplog.text


def test_the_plan_is_shown(tmp_path, caplog):
    caplog.set_level("INFO", "vlm")
    train_model(tiny_recipe(tmp_path, "llama"), ["train.steps=1", "train.token_budget=10", "train.recompute=true"])
    assert "Micro-batches of up to 45 tokens, with recomputation" in caplog.messages


def test_a_sample_that_never_fits_gets_advice(tmp_path):
    with pytest.raises(RunError, match=r"even with one sample at a time.*train\.lora"):
        first_step(tiny_recipe(tmp_path, "llama"), lambda trainer: trainer.model.register_forward_pre_hook(fail))


def leaving(gib, job, model):
    """A CPU that has so much beside the model's state."""
    state = sum(footprint(job, model, Device("cpu", False, 0)).state.values())
    return lambda *_: Device("cpu", False, (state + gib * GIB) / 0.7)


def test_less_memory_means_smaller_micro_batches_and_then_recomputation(monkeypatch):
    job = prepare(
        Recipe(model={"language": "llama-1b"}, data={"train": "random", "max_length": 256}, train={"steps": 1})
    )
    plans = []
    with joined(job.recipe.parallel) as world:
        model = Model(job.source.config)
        for gib in (50, 5, 3.4):
            monkeypatch.setattr(memory, "device_of", leaving(gib, job, model))
            plans.append(memory.plan_memory(job, model, world))
    assert [plan.recompute for plan in plans] == [False, False, True]
    assert plans[0].token_budget > plans[1].token_budget > 256


def test_the_plan_counts_the_buffers_that_a_stage_holds(tmp_path):
    """Steps with other numbers of micro-batches, and validation, must not leave theirs behind."""
    settings = ["parallel.pp=3", "train.token_budget=45", "train.batch_size=9", "data.valid_fraction=0.2"]
    job = prepare(load_recipe(tiny_recipe(tmp_path, "llama"), settings))

    def held_and_planned():
        with joined(job.recipe.parallel) as world:
            trainer = Trainer(job, world)
            trainer.train(1, trainer.loader.pack(job.dataset.step(1)[:5]))
            trainer.validate()
            trainer.train(2, trainer.loader.step(2))
            streams = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.shape == (45, 48)]
            held = sum({each.data_ptr(): each.nbytes for each in streams if not each.is_meta}.values())
            planned = footprint(job, share_of_model(job, world), Device("cpu", False, 0))
            return held, planned.step_tokens * planned.stream

    stream = 9 * 45 * 48 * 4
    assert run_ranks(held_and_planned, 3) == [(count * stream,) * 2 for count in (1, 2, 1)]


def test_a_pipeline_plans_for_its_whole_step(warnings):
    def plan(schedule, batch_size):
        train, layout = {"steps": 1, "batch_size": batch_size}, {"pp": 2, "schedule": schedule}
        data = {"train": "random", "max_length": 256}
        job = prepare(Recipe(model={"language": "llama-1b"}, data=data, train=train, parallel=layout))
        with joined(job.recipe.parallel) as world:
            model = share_of_model(job, world)
            memory.device_of = leaving(7, job, model)
            return memory.plan_memory(job, model, world).recompute, "may not fit" in "".join(warnings)

    cases = [("1f1b", 64), ("afab", 4), ("afab", 64), ("1f1b", 3072)]
    plans = run_ranks(lambda: [plan(*case) for case in cases], 2)[0]
    assert plans == [(False, False), (False, False), (True, False), (True, True)]


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/", {"memory.max": 2000}, 2000),
        ("0::/slurm/job/step", {"slurm/job/memory.max": 3000, "slurm/job/step/memory.max": "max"}, 3000),
        ("5:cpu:/other\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": 4000}, 4000),
        ("0::/mine", {"mine/memory.max": "max", "other/memory.max": 5000}, None),
        (None, {}, None),
    ],
    ids=["container", "job", "older container", "no limit", "not Linux"],
)
def test_a_control_groups_limit_is_the_hosts_memory(tmp_path, monkeypatch, membership, files, limit):
    for name, content in (files | ({"cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(hardware, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(hardware, "GROUPS", tmp_path)
    assert hardware.host_memory() == (limit or psutil.virtual_memory().total)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", False),
        ("train.compile=true", True),
        ("train.steps=200 train.batch_size=4", True),
        ("train.steps=200 train.batch_size=4 train.lora.rank=4", False),
        ("train.steps=200 train.batch_size=4 train.lora.rank=4 parallel.zero=3", True),
        ("train.batch_size=1024", True),
    ],
    ids=["short", "asked for", "many steps", "many steps in CUDA graphs", "many steps in FSDP", "large steps"],
)
def test_a_gpu_compiles_unless_the_run_is_too_short(overrides, expected):
    recipe = Recipe(model={"language": "llama-1b"}, data={"train": "random", "max_length": 256}, train={"steps": 3})
    job = prepare(load_recipe(recipe, overrides.split()))
    assert is_worth_compiling(job) == expected


def test_first_weights_that_the_host_cannot_keep_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("vlm.train.memory.host_memory", lambda: 1000)
    with joined(tiny_recipe(tmp_path).parallel.replace(dp=1)) as world:
        require_room_for_start([torch.zeros(100)], world)
        with pytest.raises(InputError, match=r"train\.grpo\.beta keeps"):
            require_room_for_start([torch.zeros(100)] * 2, world)
