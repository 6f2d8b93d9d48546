"""Layouts, resuming, scoring and exports of models on transformers' modules."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors import safe_open

from tests.models.stock.samples import SAMPLES, first_step, recipe_for
from tests.support.compare import assert_same_tensors
from tests.support.recipes import metrics
from tests.support.runs import assert_verified, train_on
from tests.support.tiny import FAMILIES
from tests.support.tiny.reference import Reference
from vlm import InputError, chat, check_data, evaluate_model, export_model, load_recipe, train_model
from vlm.train import trainer
from vlm.train.job import prepare
from vlm.train.metrics import read_rows
from vlm.train.run_folder import RunFolder

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("remembered_caps")]
LORA = ("train.lora.rank=4", "train.lr=0.02")
PICTURED = [each for each in SAMPLES if each[0]]
# Micro-batches of one or two samples, so that one rank has an image while another has none, or no sample at all.
UNEVEN = "train.token_budget=90"


def loss_of(model, reference):
    """Of the samples with images, as transformers computes it."""
    reference.model = model
    return reference.loss(PICTURED)


@pytest.mark.parametrize("family", FAMILIES)
def test_zero_3_with_recomputation_equals_one_process(tiny, tmp_path, family):
    recipe = recipe_for(tiny(family), tmp_path, "train.freeze=[]", "train.recompute=true", UNEVEN)
    assert_verified(recipe, "dp=2 zero=3")


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_vl", "dp=3"),
        ("qwen3_vl_moe", "dp=2 zero=1 train.freeze=[projector]"),
        ("gemma3", "dp=2 zero=2 train.freeze=[language]"),
        ("internvl", "dp=2 zero=3 train.freeze=[language,vision]"),
        ("gemma4", "dp=2 zero=3 train.lora.rank=4 train.lora.parts=[language,vision]"),
        ("llava_next", "dp=2 zero=3 train.pack=false"),
        ("qwen3_vl", "dp=2 zero=1 engine=deepspeed train.freeze=[]"),
        ("internvl", "dp=2 zero=2 engine=deepspeed train.lora.rank=4"),
        ("lfm2_vl", "dp=2 zero=3 engine=deepspeed train.freeze=[]"),
        ("gemma3", "dp=2 zero=3 engine=deepspeed train.lora.rank=4 train.recompute=true"),
        ("gemma4", "dp=2 zero=3 engine=deepspeed train.freeze=[]"),
        ("qwen3_5_moe", "dp=2 zero=3 engine=deepspeed"),
    ],
)
def test_a_layout_equals_one_process(tiny, tmp_path, family, layout):
    assert_verified(recipe_for(tiny(family), tmp_path, UNEVEN), layout)


# The tiny Gemma 4's gradient changes so fast that longer steps would magnify rounding a hundred times.
@pytest.mark.parametrize(
    ("family", "settings"), [("qwen3_vl_moe", ["train.freeze=[]"]), ("gemma4", [LORA[0], "train.lr=1e-4"])]
)
def test_a_run_resumes_on_another_layout(tiny, tmp_path, family, settings):
    recipe = recipe_for(tiny(family), tmp_path, "train.steps=4", *settings)
    train_on(recipe, f"output={tmp_path / 'unbroken'}")
    assert not train_on(recipe, "dp=2 zero=3", until=2).finished
    assert train_on(recipe, "dp=3 zero=1 engine=deepspeed").finished
    resumed, unbroken = (metrics(tmp_path / name, "loss", "grad_norm") for name in ("run", "unbroken"))
    np.testing.assert_allclose(resumed, unbroken, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_both_exports_of_adapters_are_the_trained_model_to_transformers(tiny, tmp_path, family):
    run = train_model(recipe_for(tiny(family), tmp_path, *LORA)).output
    wanted = first_step(recipe_for(run, tmp_path, samples=PICTURED))[0]
    merged, base = Reference(export_model(run, tmp_path / "merged")), Reference(tiny(family))
    assert base.loss(PICTURED) != pytest.approx(wanted, rel=1e-3)
    assert merged.loss(PICTURED) == pytest.approx(wanted, rel=1e-5)
    images, question, _ = PICTURED[0]
    assert chat(run, question, images, max_new_tokens=5) == merged.answer(images, question, 5).strip()

    adapter = export_model(run, tmp_path / "adapter", adapter=True)
    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == str(tiny(family))
    assert loss_of(PeftModel.from_pretrained(base.model, adapter), base) == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_untrained_export_has_its_bases_tensors(tiny, tmp_path, family):
    tensors = []
    for folder in (tiny(family), export_model(tiny(family), tmp_path / "export")):
        with safe_open(folder / "model.safetensors", "pt") as file:
            tensors.append({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


def test_check_eval_and_scoring_during_training_agree(tiny, tmp_path):
    rows = str(tmp_path / "rows.jsonl")
    settings = [f"eval.questions={rows}", "eval.max_new_tokens=12", "train.steps=60", "train.lr=0.01"]
    recipe = recipe_for(tiny("gemma4"), tmp_path, *settings)
    report = check_data(recipe, samples=5)
    assert [each.learned for each in report.samples] == [[answer] for *_, answer in SAMPLES]
    assert [len(each.images) for each in report.samples] == [len(images) for images, *_ in SAMPLES]
    run = train_model(load_recipe(recipe, ["eval.max_new_tokens=30"])).output
    assert read_rows(RunFolder(run).scores)[-1]["score"] == 100
    assert evaluate_model(run, rows, metric="exact", out=tmp_path / "eval").score == 100


@pytest.mark.parametrize("key", ["tp", "pp"])
def test_model_parallelism_is_refused_with_the_families_that_have_it(tiny, tmp_path, key):
    with pytest.raises(InputError, match=rf"parallel.{key} needs a native model \(idefics3, .*llama"):
        prepare(recipe_for(tiny("gemma3"), tmp_path, f"parallel.{key}=2"))


def test_compiled_blocks_that_share_keys_are_recomputed_rightly(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "compile_blocks", partial(trainer.compile_blocks, backend="aot_eager"))
    recipe = recipe_for(tiny("gemma4"), tmp_path)
    plain, fast = first_step(recipe), first_step(load_recipe(recipe, ["train.compile=true", "train.recompute=true"]))
    assert_same_tensors(fast[1], plain[1])


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3", "lfm2_vl", "mistral3"])
def test_bf16_is_close_to_fp32(tiny, tmp_path, family):
    recipe = recipe_for(tiny(family), tmp_path, "train.freeze=[]")
    exact, rounded = first_step(recipe), first_step(load_recipe(recipe, ["train.precision=bf16"]))
    assert rounded[0] == pytest.approx(exact[0], rel=1e-2)
    assert_same_tensors(rounded[1], exact[1], rtol=0.3)
    assert rounded[2] == exact[2]
