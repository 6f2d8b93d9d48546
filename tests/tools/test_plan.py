import json
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from multiprocessing import get_context

import pytest
from typer.testing import CliRunner

from benchmarks import product
from benchmarks.fake_ranks import traced_and_planned
from benchmarks.results import RESULTS
from benchmarks.workloads import WORKLOADS
from docs import scaling_table
from tests.objectives.support import recipe_for
from tests.support.recipes import tiny_recipe
from vlm import InputError, count_parameters, export_model, load_recipe, train_model
from vlm.cli.commands import app
from vlm.objectives.rollouts import Rollout
from vlm.parallel.world import joined
from vlm.tools.plan import A_RECENT_GPU, plan_training
from vlm.train import memory
from vlm.train.fitting import fit
from vlm.train.footprint import GIB, Device, footprint
from vlm.train.job import prepare
from vlm.train.trainer import Trainer, share_of_model

MEASURED = [row for row in json.loads(RESULTS.read_text()) if row["workload"] in WORKLOADS and "method" not in row]
LLAMA_7B = {"model": {"language": "llama-7b"}, "data": {"train": "random", "max_length": 2048}, "train": {"steps": 9}}


@pytest.mark.parametrize("row", MEASURED, ids=lambda row: f"{row['workload']} {row['precision']}")
def test_the_peak_is_within_a_tenth_of_the_one_measured_on_a_gpu(row):
    workload, settings = (
        WORKLOADS[row["workload"]],
        [f"train.{key}={row[key]}" for key in ("token_budget", "recompute")],
    )
    job = prepare(load_recipe(product.recipe_for(workload, row["precision"]), settings), hardware=[A_RECENT_GPU])
    job = replace(job, dataset=product.RandomSamples(workload, vocabulary=1000))
    on_its_card, on_too_little = (fit(job, Device("cuda", True, gib * GIB)) for gib in (78.6, row["peak_gib"]))
    assert sum(on_its_card.parts.values()) / GIB == pytest.approx(row["peak_gib"], rel=0.1)
    assert on_its_card.fits and not on_too_little.fits


@pytest.mark.parametrize(
    ("gib", "gpus", "expected", "same_training"),
    [
        (400, None, [], True),
        (140, None, ["train.token_budget"], True),
        (80, None, ["train.optimizer_state", "train.token_budget"], False),
        (80, 8, ["parallel.dp", "parallel.zero", "train.token_budget"], True),
        (56, None, ["train.optimizer_state", "train.token_budget", "train.recompute"], False),
    ],
)
def test_a_smaller_card_gets_leaner_settings(gib, gpus, expected, same_training):
    plan = plan_training(LLAMA_7B, gpu_memory=gib, gpus=gpus)
    assert {each.partition("=")[0] for each in plan.overrides} == set(expected)
    assert plan.fits and plan.peak_gib < gib and plan.same_training == same_training
    again = plan_training(LLAMA_7B, plan.overrides, gpu_memory=gib)
    assert (again.fits, again.overrides, again.peak_gib) == (True, [], plan.peak_gib)


@pytest.mark.parametrize(
    ("decoder", "length", "samples", "key"),
    [({"experts": {"count": 512, "top_k": 2, "width": 1024}}, 2048, 64, "ep"), ({}, 262144, 1, "cp")],
)
def test_many_experts_and_long_samples_get_a_layout_that_spreads_them(decoder, length, samples, key):
    decoder = scaling_table.QWEN3_MOE | {"base": "moe-tiny", "width": 4096, "layers": 2, "heads": 32} | decoder
    recipe = scaling_table.recipe_for(decoder, length, samples, "")
    plan = plan_training(recipe, gpu_memory=48, gpus=8)
    layout = load_recipe(recipe, plan.overrides).parallel
    assert plan.fits and plan.same_training and layout.ranks == 8
    assert getattr(layout, key) > 1 and plan.traffic_gib[key] > 0


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dp=16 cp=2 tp=2 ep=8 zero=3", "dp=16 tp=2 pp=2 zero=1 sequence_parallel=true"])
def test_a_traced_step_of_64_ranks_has_the_planned_memory_and_traffic(layout):
    pytest.importorskip("triton")
    decoder = scaling_table.DECODERS["235B"] | {"layers": 4}
    # The trace reserves more heap than a machine has, and a process that keeps it can no longer fork.
    with ProcessPoolExecutor(1, get_context("fork")) as child:
        traced, planned = child.submit(
            traced_and_planned, scaling_table.recipe_for(decoder, 8192, 32, f"{layout} train.recompute=true")
        ).result()
    assert planned.traffic == pytest.approx(traced.traffic, rel=0.02)
    assert planned.peak == pytest.approx(traced.peak, rel=0.1)


def test_pairs_are_planned_with_the_micro_batches_that_training_makes(tmp_path):
    job = prepare(recipe_for(tmp_path, "orpo", "train.token_budget=100000"))
    with joined(job.recipe.parallel) as world, closing((trainer := Trainer(job, world)).loader) as loader:
        most = max(len(batch.ids) for number in range(job.steps) for batch in loader.step(number + 1).batches)
    device = Device("cpu", False, 8 * GIB)
    wanted = footprint(job, share_of_model(job, world), device).parts(most, trainer.plan.recompute)
    assert fit(job, device).parts["activations"] == wanted["activations"]


@pytest.mark.parametrize("shares", [True, False])
def test_rewards_are_planned_with_the_fullest_micro_batch_that_training_could_make(tmp_path, shares):
    job = prepare(recipe_for(tmp_path, "grpo", "train.token_budget=100000", f"train.share_prefix={shares}"))
    settings, most = job.recipe.train.grpo, 0
    answers = [Rollout([token] * settings.max_new_tokens) for token in range(settings.group)]
    with joined(job.recipe.parallel) as world, closing((trainer := Trainer(job, world)).loader) as loader:
        for number in range(job.steps):
            step = loader.pack_answers([[each.after(one) for each in answers] for one in job.dataset.step(number + 1)])
            most = max(most, *(len(batch.ids) for batch in step.batches))
    device = Device("cpu", False, 8 * GIB)
    wanted = footprint(job, share_of_model(job, world), device).parts(most, trainer.plan.recompute)
    assert fit(job, device).parts["activations"] == wanted["activations"]


def test_a_budget_that_no_step_reaches_needs_no_override():
    plan = plan_training(LLAMA_7B, ["train.batch_size=1"], gpu_memory=140)
    assert plan.fits and 2048 < plan.token_budget < 32768 and plan.overrides == []


def test_the_calculated_table_is_current():
    """Two of its quicker rows. `make docs` writes all."""
    for row in (("7B", 4096, "dp=8 zero=3"), ("235B", 4096, "dp=512 ep=8 zero=3")):
        assert scaling_table.row(*row) in scaling_table.PAGE.read_text(encoding="utf-8")


def test_answers_need_room_for_the_whole_model_on_each_rank():
    rows, train = [{"question": "Which?", "answer": "This"}], {"lora": {"rank": 8}, "precision": "bf16"}
    job = {"model": {"language": "llama-7b"}, "data": {"train": rows}, "train": train, "parallel": {"dp": 8, "zero": 3}}
    changes = [{}, {"train.objective": "grpo"}, {"eval.questions": rows}]
    assert [plan_training(job, each, gpu_memory=12).fits for each in changes] == [
        True,
        False,
        False,
    ]  # 12.3 GiB in bf16


@pytest.fixture
def finetuning(tmp_path):
    wide = ["model.language.width=192", "model.language.mlp_width=1024", "train.steps=1", "train.token_budget=null"]
    start = load_recipe(tiny_recipe(tmp_path, "llama"), wide)
    base = export_model(train_model(start).output, tmp_path / "base")
    recipe = start.model_dump(exclude_unset=True) | {"model": {"pretrained": str(base)}}
    return load_recipe(recipe | {"output": str(tmp_path / "tuned")})


def test_the_command_needs_no_weights_and_exits_with_1_if_nothing_fits(finetuning, tmp_path):
    finetuning.save(path := tmp_path / "recipe.yaml")
    for file in (tmp_path / "base").glob("*.safetensors"):
        file.unlink()
    roomy, cramped = (
        CliRunner().invoke(app, ["plan", str(path), "--gpu-memory", gib, "--json"]) for gib in ("8", ".6")
    )
    assert (roomy.exit_code, cramped.exit_code) == (0, 1)
    assert [json.loads(each.stdout)["fits"] for each in (roomy, cramped)] == [True, False]
    assert "It fits 8 GiB of a GPU." in CliRunner().invoke(app, ["plan", str(path), "--gpu-memory", "8"]).stdout
    assert not (tmp_path / "tuned").exists()


def test_training_that_cannot_fit_stops_before_loading_and_names_what_would(finetuning, monkeypatch):
    room = 15 * count_parameters(finetuning)  # AdamW in fp32 takes 16 bytes for each
    monkeypatch.setattr(memory, "host_memory", lambda: room)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="does not fit in memory") as refusal:
        patch.setattr("vlm.train.trainer.start_engine", None)
        train_model(finetuning)
    overrides = str(refusal.value).partition("It fits with: ")[2].split()
    assert overrides == ["train.lora.rank=16"]
    assert train_model(finetuning, overrides).finished


def test_only_the_plan_proposes_4_bits(finetuning, monkeypatch):
    room = 3.5 * count_parameters(finetuning)  # less than its weights in fp32
    monkeypatch.setattr(memory, "host_memory", lambda: room)
    recipe = load_recipe(finetuning, ["train.lora.rank=1", "data.max_length=16"])
    plan = plan_training(recipe)
    assert plan.fits and "model.quantize=nf4" in plan.overrides and not plan.same_training
    with pytest.raises(InputError, match=r"It fits with: model\.quantize=nf4"):
        train_model(recipe)
