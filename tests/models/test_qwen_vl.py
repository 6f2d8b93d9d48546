"""Qwen on our own modules, against transformers and across layouts."""

import json
import shutil
from itertools import chain, repeat

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.models.stock.samples import SAMPLES, first_step, recipe_for
from tests.support.compare import assert_same_tensors
from tests.support.generators import generate
from tests.support.runs import assert_verified
from tests.support.tiny import save_tiny
from tests.support.tiny.reference import InFloat64, Reference, picture
from vlm import InputError, chat, check_data, export_model, load_recipe, train_model, verify_layout
from vlm.batch import Example
from vlm.data.conversation import Conversation
from vlm.data.packing import group_examples, pack
from vlm.generate.dialogue import user_turn
from vlm.models.families import Naming, read_config
from vlm.models.model import tensor_specs
from vlm.recipe.schema import Recipe
from vlm.train.job import prepare
from vlm.weights.experts import to_layout
from vlm.weights.lazy import as_theirs, computed
from vlm.weights.source import build_model

pytestmark = pytest.mark.slow
QWENS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_vl_moe", "qwen3_5_moe")
NATIVE = "model.implementation=native"
# The last two share the first one's image.
QUESTIONS = [*SAMPLES, (SAMPLES[0][0], "Which colours?", "Many."), (SAMPLES[0][0], "Is it round?", "No")]


def native(model, folder, *overrides, samples=QUESTIONS):
    recipe = recipe_for(model, folder, NATIVE, *overrides, samples=samples)
    rows = (folder / "rows.jsonl").read_text()
    (folder / "rows.jsonl").write_text(rows.replace("5-0.png", "0-0.png").replace("6-0.png", "0-0.png"))
    return recipe


def assert_same_step(recipe, model, wanted):
    loss, gradients, _ = first_step(recipe, name=str)
    assert loss == pytest.approx(wanted.item(), rel=1e-5)
    wanted.backward()
    place = Naming(prepare(recipe).source.config, model.config.model_type).of_modules().place
    ours = as_theirs({name: computed(each.shape, each.clone) for name, each in gradients.items()}, place)
    theirs = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
    assert_same_tensors({name: each.read() for name, each in to_layout(ours, "stacked").items()}, theirs)


@pytest.mark.parametrize("frozen", ["", "vision"])
@pytest.mark.parametrize("family", QWENS)
def test_the_loss_and_every_gradient_equal_transformers(tiny, tmp_path, family, frozen):
    """In fp32, transformers' own rounding would take up most of the tolerance for the hybrid with experts."""
    reference, losses = Reference(tiny(family)), []
    reference.model.double().set_experts_implementation("eager")  # its grouped product has no float64
    for name, each in reference.model.model.visual.named_parameters():
        each.requires_grad_("merger" in name or not frozen)
    for sample in QUESTIONS:
        inputs, start = reference._with_targets(*sample)
        with InFloat64():
            logits = reference.model(**inputs).logits[0, start - 1 : -1]
        losses.append(cross_entropy(logits, inputs["input_ids"][0, start:], reduction="none"))
    recipe = native(tiny(family), tmp_path, f"train.freeze=[{frozen}]")
    assert_same_step(recipe, reference.model, torch.cat(losses).mean())


@pytest.mark.parametrize("doubled", [0, 1], ids=["stills", "beside a clip"])
def test_one_frame_of_an_image_stands_for_both(tiny, tmp_path, doubled):
    job = prepare(native(tiny("qwen3_vl"), tmp_path))
    model = build_model(job.source, "fp32", torch.device("cpu"), "Qwen")
    processor, groups = job.source.processor, group_examples(job.dataset.step(1), False)
    readers = chain([processor.pixels] * doubled, repeat(processor.pixels_for_gpu))
    batch = pack(groups, lambda source: next(readers)(source))
    assert batch.images.pixels.shape[2] == 1 + doubled
    torch.testing.assert_close(model.embed(batch), model.embed(pack(groups, processor.pixels)), rtol=1e-4, atol=1e-5)


def test_text_only_qwen3_5_trains_and_is_exported_as_transformers_has_it(tmp_path):
    folder = save_tiny("qwen3_5_text", tmp_path / "model")
    (tmp_path / "text.txt").write_text("To be or not to be, that is the question.")
    data, train = {"train": str(tmp_path / "text.txt"), "max_length": 8}, {"batch_size": 1, "precision": "fp32"}
    section = {"language": str(folder), "implementation": "native"}
    recipe = Recipe(model=section, data=data, train=train | {"steps": 1, "lr": 1e-12}, output=str(tmp_path / "run"))
    model = AutoModelForCausalLM.from_pretrained(export_model(train_model(recipe).output, tmp_path / "export"))
    (window,) = prepare(recipe).dataset.step(1)
    ids, targets = torch.tensor(window.ids), torch.tensor(window.targets)
    assert_same_step(recipe, model, cross_entropy(model(ids[None]).logits[0], targets))


@pytest.mark.parametrize("family", QWENS)
def test_greedy_answers_of_a_batch_equal_transformers(tiny, tmp_path, family):
    source, reference = prepare(native(tiny(family), tmp_path)).source, Reference(tiny(family))
    model, processor = build_model(source, "fp32", torch.device("cpu"), "It"), source.processor
    prompts = [processor.prompt(Conversation((user_turn(text, images),))) for images, text, _ in QUESTIONS]
    answers = generate(model, processor, prompts, max_new_tokens=8)
    for (images, text, _), answer in zip(QUESTIONS, answers, strict=True):
        assert processor.tokenizer.decode(answer, skip_special_tokens=True) == reference.answer(images, text, 8)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen2_vl", "dp=2 zero=3 train.recompute=true"),
        ("qwen2_5_vl", "tp=2 pp=2 train.lora.rank=2 train.lora.parts=[language,vision]"),
        ("qwen3_vl", "pp=2 tp=2 sequence_parallel=true"),
        ("qwen3_vl", "pp=2 dp=2 zero=2 train.freeze=[vision]"),
        ("qwen3_vl", "dp=2 zero=3 engine=deepspeed"),
        ("qwen3_5", "tp=2 sequence_parallel=true"),
    ],
)
def test_a_layout_equals_one_process(tiny, tmp_path, family, layout):
    assert_verified(native(tiny(family), tmp_path, "train.freeze=[]", "train.token_budget=90"), layout)


@pytest.mark.parametrize("family", QWENS)
def test_both_exports_of_adapters_are_the_trained_model_to_transformers(tiny, tmp_path, family):
    lora = ["train.lora={rank: 2, parts: [language, vision], targets: [q_proj, v_proj, o_proj]}", "train.lr=0.02"]
    run = train_model(native(tiny(family), tmp_path, *lora)).output
    wanted = first_step(native(run, tmp_path))[0]
    merged, base = Reference(export_model(run, tmp_path / "merged")), Reference(tiny(family))
    assert base.loss(QUESTIONS) != pytest.approx(wanted, rel=1e-3)
    assert merged.loss(QUESTIONS) == pytest.approx(wanted, rel=1e-5)
    images, question, _ = QUESTIONS[2]
    assert chat(run, question, images, max_new_tokens=5) == merged.answer(images, question, 5).strip()
    base.model = PeftModel.from_pretrained(base.model, export_model(run, tmp_path / "adapter", adapter=True))
    assert base.loss(QUESTIONS) == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5"])
def test_an_export_has_its_bases_names_and_config_and_the_cap(tiny, tmp_path, family):
    base = shutil.copytree(tiny(family), tmp_path / "base")
    draft = {"mtp.fc.weight": torch.randn(4, 4)} if family == "qwen3_5" else {}
    save_file(tensors := load_file(base / "model.safetensors") | draft, base / "model.safetensors", {"format": "pt"})
    recipe = native(base, tmp_path, "train.freeze=[language,vision]", "model.max_image_tokens=20")
    export = export_model(train_model(recipe).output, tmp_path / "export")
    exported = load_file(export / "model.safetensors")
    assert exported.keys() == tensors.keys()
    assert all(torch.equal(exported[name], each) != ("merger" in name) for name, each in tensors.items())
    assert json.loads((export / "config.json").read_text()) == json.loads((base / "config.json").read_text())
    reference = Reference(export)
    ids = reference.inputs([picture(900, 700)], "?")["input_ids"]
    assert 10 < (ids == reference.model.config.image_token_id).sum() <= 20


def test_check_shows_an_image_whole_at_the_size_that_the_model_gets(tiny, tmp_path):
    (sample,) = check_data(native(tiny("qwen2_vl"), tmp_path, samples=SAMPLES[:1]), samples=1).samples
    ((shown,),), wanted = sample.images, SAMPLES[0][0][0].resize((84, 56))
    assert shown.size == wanted.size
    assert max(abs(ours - theirs) for ours, theirs in zip(shown.tobytes(), wanted.tobytes(), strict=True)) <= 2


def test_its_tower_is_lent_to_no_other_decoder(tiny, tmp_path):
    model = {"vision": str(tiny("qwen3_vl")), "language": "llama-tiny"}
    with pytest.raises(InputError, match="runs only in that model"):
        prepare(Recipe(model=model, data={"train": "rows.json"}))


def test_verify_finds_a_native_model_that_differs_from_transformers(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(Example, "places", lambda example: np.arange(len(example))[:, None].repeat(3, 1))
    verdict = verify_layout(native(tiny("qwen2_vl"), tmp_path))
    assert (verdict.passed, verdict.mismatch) == (False, "transformers")


@pytest.mark.parametrize(
    ("model_type", "tower"),
    [
        ("qwen2_vl", {"embed_dim": 1280, "hidden_size": 2048, "mlp_ratio": 4}),
        ("qwen2_5_vl", {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 2048}),
    ],
)
def test_the_flat_config_of_a_published_model_gives_the_shapes_that_transformers_builds(model_type, tower):
    values = {"model_type": model_type, "hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 2}
    values |= {"num_attention_heads": 16, "num_key_value_heads": 2, "vocab_size": 151936, "tie_word_embeddings": True}
    values |= {"sliding_window": 32768, "use_sliding_window": False, "max_window_layers": 70, "rope_theta": 1e6}
    values |= {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
    values["vision_config"] = tower | {"depth": 8, "num_heads": 16, "in_chans": 3, "spatial_patch_size": 14}
    ours = read_config(values, {}, "It")
    specs = {name: computed(each.shape, None) for name, each in tensor_specs(ours).items()}
    with torch.device("meta"):
        theirs = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**values))
    placed = as_theirs(specs, Naming(ours, model_type).of_modules().place)
    assert {name: each.shape for name, each in placed.items()} == {n: p.shape for n, p in theirs.named_parameters()}
    assert (ours.language.rope_theta, ours.language.length_limit) == (1e6, None)


@pytest.mark.gpu
@pytest.mark.parametrize("family", QWENS)
def test_compiled_blocks_are_close_to_plain_ones_in_fp32(tiny, tmp_path, family):
    recipe = native(tiny(family), tmp_path, "train.freeze=[]")
    plain = first_step(load_recipe(recipe, ["train.compile=false"]), name=str)
    # In transformers too, bf16 puts the tiny Qwen3.5's gradients off by 0.43, and its mixture's by 1.8.
    precision, tolerance = {"qwen3_5": ("bf16", 0.7), "qwen3_5_moe": ("fp32", 0.01)}.get(family, ("bf16", 0.4))
    fast = first_step(load_recipe(recipe, [f"train.precision={precision}", "train.compile=true"]), name=str)
    assert plain[0] == pytest.approx(Reference(tiny(family)).loss(QUESTIONS), rel=1e-4)
    assert fast[0] == pytest.approx(plain[0], rel=2e-2)
    assert_same_tensors(fast[1], plain[1], rtol=tolerance)
