"""The DeepSpeed engine against one process and against the other engine, and the JSON files that users bring."""

import json
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from tests.support.ranks import run_ranks
from tests.support.recipes import metrics, shallow_recipe, write_conversations
from tests.support.runs import KEYS, train_on, with_layout, world_size
from vlm import InputError, load_recipe, train_model, verify_layout
from vlm.parallel.world import joined
from vlm.recipe.presets import ROOT
from vlm.train.deepspeed.settings import engine_settings
from vlm.train.job import outline, prepare
from vlm.train.trainer import Trainer
from vlm.weights.source import load_model

pytestmark = pytest.mark.slow
if find_spec("deepspeed") is None:
    pytest.skip("needs DeepSpeed", allow_module_level=True)
import_module("vlm.train.deepspeed.library")
import_module("deepspeed.runtime.zero.muon.muon_optimizer")  # or each rank would, for seconds

TOWER = "train.freeze=[]"
LORA = "train.lora={rank: 3, parts: [language, vision]}"

# The keys and values of LLaVA's scripts/zero*.json.
COMMON = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "loss_scale_window": 1000, "initial_scale_power": 16, "hysteresis": 2},
    "bf16": {"enabled": "auto"},
    **dict.fromkeys(["train_micro_batch_size_per_gpu", "train_batch_size", "gradient_accumulation_steps"], "auto"),
}
STAGE2 = {
    **{"stage": 2, "overlap_comm": True, "contiguous_gradients": True},
    **{"sub_group_size": 1e9, "reduce_bucket_size": "auto"},
}
STAGE3 = STAGE2 | {
    **{"stage": 3, "stage3_prefetch_bucket_size": "auto", "stage3_param_persistence_threshold": "auto"},
    **{"stage3_max_live_parameters": 1e9, "stage3_max_reuse_distance": 1e9},
    "stage3_gather_16bit_weights_on_model_save": True,
}
ON_HOST = {"device": "cpu", "pin_memory": True}
ZERO2, ZERO3 = COMMON | {"zero_optimization": STAGE2}, COMMON | {"zero_optimization": STAGE3}
ZERO3_OFFLOAD = COMMON | {
    "zero_optimization": STAGE3 | {"offload_optimizer": ON_HOST, "offload_param": ON_HOST},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
    "scheduler": {
        "type": "WarmupLR",
        "params": dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps"], "auto"),
    },
    **{"gradient_clipping": "auto", "steps_per_print": 1e5, "wall_clock_breakdown": False},
}
# Tiny weights would otherwise stay gathered from one use to the next, and hide a use that nothing gathers for.
FORGETFUL = {"zero_optimization": {"stage": 3, "stage3_max_reuse_distance": 0, "stage3_param_persistence_threshold": 0}}


def naming(folder, content):
    (folder / "zero.json").write_text(json.dumps(content))
    return f"parallel.deepspeed={folder / 'zero.json'}"


def verdict_of(recipe):
    prepare(recipe)
    return run_ranks(verify_layout, world_size(recipe), recipe)[0]


@pytest.mark.parametrize(
    ("kind", "layout", "file", "more"),
    [
        ("vlm", "dp=2 tp=2 engine=deepspeed", None, []),
        ("vlm", "dp=3", ZERO2, [TOWER]),
        ("vlm", "dp=2 zero=2 offload=true engine=deepspeed", None, []),
        ("vlm", "dp=2", ZERO3_OFFLOAD, [TOWER]),
        ("vlm", "dp=2 tp=2 sequence_parallel=true", FORGETFUL, [LORA, "train.recompute=true"]),
        ("gpt2", "dp=1", ZERO3 | {"bf16": {"enabled": True}}, []),
        ("llama", "dp=2", FORGETFUL, ["train.lora.rank=3", "model.language.tied=false"]),
        ("mamba", "dp=2", FORGETFUL, []),
    ],
)
def test_deepspeed_trains_like_one_process(tmp_path, kind, layout, file, more):
    more = [*more, naming(tmp_path, file)] if file else more
    verdict = verdict_of(with_layout(shallow_recipe(tmp_path, kind), layout, *more))
    assert verdict.passed, str(verdict)
    assert verdict.largest_error < 1e-4


@pytest.mark.parametrize(
    ("file", "image_counts", "more"),
    [(ZERO2, (0, 2), [TOWER]), (FORGETFUL, (1,), [TOWER]), (FORGETFUL, (0, 2), [])],
    ids=["uneven images", "an idle rank", "an unevenly run frozen tower"],
)
def test_ranks_without_images_or_targets_keep_in_step(tmp_path, file, image_counts, more):
    data = f"data.train={write_conversations(tmp_path / 'few', image_counts)}"
    verdict = verdict_of(with_layout(shallow_recipe(tmp_path), "dp=2", naming(tmp_path, file), data, *more))
    assert verdict.passed, str(verdict)


def test_a_run_moves_between_engines_with_its_moments(tmp_path):
    settings = [TOWER, "train.steps=6", f"data.valid={tmp_path / 'train.json'}", "train.valid_every=1"]
    recipe = load_recipe(shallow_recipe(tmp_path), [*settings, "train.valid_samples=3"])
    unbroken = train_model(recipe, [f"output={tmp_path / 'unbroken'}"]).output
    train_on(recipe, "dp=2 zero=3 engine=deepspeed", until=1)
    train_on(recipe, "tp=2 zero=2 engine=deepspeed", until=3)
    train_on(recipe, "dp=1", until=4)
    moved = train_on(recipe, "dp=3 zero=3 offload=true engine=deepspeed").output
    np.testing.assert_allclose(metrics(moved, *KEYS, "valid_loss"), metrics(unbroken, *KEYS, "valid_loss"), rtol=1e-4)


@pytest.mark.parametrize(("kind", "zero"), [("llama", 2), ("mamba", 3)])
def test_bf16_starts_from_unrounded_weights_and_resumes_bit_for_bit(tmp_path, kind, zero):
    recipe = load_recipe(
        shallow_recipe(tmp_path, kind), ["train.precision=bf16", "train.lr=1e-6", "train.batch_size=2"]
    )
    layout = f"dp=2 zero={zero} engine=deepspeed"
    unbroken = train_on(recipe, f"{layout} output={tmp_path / 'unbroken'}").output
    train_on(recipe, layout, until=1)
    resumed = train_on(recipe, layout).output
    other = train_model(recipe, [f"output={tmp_path / 'torch'}"]).output
    np.testing.assert_array_equal(metrics(resumed, *KEYS), metrics(unbroken, *KEYS))
    np.testing.assert_allclose(metrics(resumed, *KEYS), metrics(other, *KEYS), rtol=1e-2)
    weights = [load_model(run)[0].state_dict() for run in (resumed, other)]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


def held_share(recipe):
    job = prepare(recipe, world_size(recipe))
    with joined(job.recipe.parallel) as world:
        model = Trainer(job, world).model
        held = sum(each.ds_tensor.numel() + each.numel() for each in model.language.parameters())
        return held / sum(each.ds_numel for each in model.language.parameters())


def test_zero3_shards_frozen_weights_too(tmp_path):
    recipe = with_layout(shallow_recipe(tmp_path), "dp=2", naming(tmp_path, FORGETFUL), "train.lora.rank=2")
    assert run_ranks(held_share, 2, recipe) == pytest.approx([0.5, 0.5], abs=0.01)


def test_a_file_fills_in_what_the_recipe_leaves_open(tmp_path):
    file = ZERO3_OFFLOAD | {"gradient_clipping": 0, "optimizer": {"type": "AdamW", "params": {"betas": [0.8, 0.9]}}}
    file |= {"train_micro_batch_size_per_gpu": 7, "gradient_accumulation_steps": 1}
    job = prepare(load_recipe(shallow_recipe(tmp_path, "llama"), [naming(tmp_path, file)]))
    layout, train = job.recipe.parallel, job.recipe.train
    assert (layout.engine, layout.zero, layout.offload) == ("deepspeed", 3, True)
    assert (train.clip, train.betas, train.decay) == (None, (0.8, 0.9), "constant")
    zero = engine_settings(job.recipe, outline(job.recipe.train, job.source))["zero_optimization"]
    assert (zero["offload_param"], zero["overlap_comm"], zero["reduce_bucket_size"]) == (ON_HOST, True, 48 * 48)
    job.recipe.save(tmp_path / "resolved.yaml")
    assert prepare(load_recipe(tmp_path / "resolved.yaml")).recipe.model_dump() == job.recipe.model_dump()


@pytest.mark.parametrize("stage", [2, 3])
def test_the_shipped_files_select_their_stage(tmp_path, stage):
    file = f"parallel.deepspeed={ROOT / 'launch' / 'cluster' / f'zero{stage}.json'}"
    assert prepare(load_recipe(shallow_recipe(tmp_path, "llama"), [file])).recipe.parallel.zero == stage


@pytest.mark.parametrize(
    ("file", "override", "message"),
    [
        (ZERO2, "parallel.zero=3", "zero_optimization.stage=2, which means parallel.zero=2"),
        (ZERO2, "parallel.engine=torch", "parallel.engine is torch"),
        (ZERO2, "parallel.pp=2", "no pipelines"),
        (ZERO2, "train.precision=bf16", "A_log has to stay in fp32"),
        (ZERO3, "train.compile=true", "train.compile"),
        (ZERO3, "train={precision: bf16, optimizer_state: bf16}", "fp32 moments"),
        (ZERO3_OFFLOAD, "train.decay=cosine", 'scheduler.type="WarmupLR"'),
        ({"zero_optimization": {"stage": 0}}, None, "ZeRO 1 to 3"),
        ({"zero_optimization": {"stage": 4}}, None, "zero cannot be 4"),
        ({"zero_optimization": {"reduce_bucket_size": "big"}}, None, "reduce_bucket_size"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, None, "offload_param.device"),
        ({"zero_optimization": {"stage": 2, "offload_param": ON_HOST}}, None, "offload_param needs stage 3"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, None, "zero_quantized_weights is not supported"),
        ({"fp16": {"enabled": True}}, None, "train.precision=bf16"),
        ({"optimizer": {"type": "Lamb"}}, None, "optimizer.type"),
        ({"train_batch_size": 128}, None, "the recipe has 7"),
        ({"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2}, None, "train.batch_size=4"),
        ([], None, "one JSON object"),
        ({}, "parallel.deepspeed=missing.json", "cannot read"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, file, override, message):
    with pytest.raises(InputError) as refusal:
        train_model(shallow_recipe(tmp_path, "mamba"), filter(None, [naming(tmp_path, file), override]))
    assert message in str(refusal.value)
    assert not (tmp_path / "run").exists()


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("vlm.train.deepspeed.find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install 'deepspeed>="):
        train_model(shallow_recipe(tmp_path, "llama"), ["parallel.engine=deepspeed"])
