"""Which modules a model gets, what is refused, and what users' text cannot do there."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from tests.models.stock.samples import SAMPLES, first_step, recipe_for
from tests.support.hub import shallow_copy
from tests.support.recipes import metrics
from tests.support.tiny import FAMILIES, save_long_rope
from tests.support.tiny.reference import Reference, picture
from vlm import InputError, check_data, load_recipe, train_model
from vlm.console import log
from vlm.models.stock.config import StockConfig
from vlm.train.job import prepare

pytestmark = pytest.mark.usefixtures("remembered_caps")
WORDS = [each for each in SAMPLES if not each[0]]


def edited(folder, copy, **changes):
    path = shutil.copytree(folder, copy) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return copy


def is_on_transformers(recipe):
    return isinstance(prepare(recipe).source.config, StockConfig)


def test_auto_is_native_only_where_that_computes_the_model(stock, tiny, tmp_path):
    odd = edited(stock("llama"), tmp_path / "odd", hidden_act="relu")
    assert not is_on_transformers(recipe_for(stock("llama"), tmp_path, samples=WORDS))
    assert is_on_transformers(recipe_for(stock("llama"), tmp_path, "model.implementation=transformers", samples=WORDS))
    assert not is_on_transformers(recipe_for(tiny("qwen3_vl"), tmp_path, "model.implementation=auto"))
    assert is_on_transformers(recipe_for(odd, tmp_path, samples=WORDS))
    for folder, reason in ((odd, "hidden_act"), (tiny("gemma3"), "not supported natively")):
        with pytest.raises(InputError, match=reason):
            prepare(recipe_for(folder, tmp_path, "model.implementation=native", samples=WORDS))


@pytest.mark.parametrize(("choice", "taken"), [("auto", "native"), ("transformers", "transformers")])
def test_a_run_says_which_it_took(stock, tmp_path, monkeypatch, choice, taken):
    monkeypatch.setattr(log, "info", (said := []).append)
    train_model(recipe_for(stock("llama"), tmp_path, f"model.implementation={choice}", samples=WORDS))
    assert f"Implementation: {taken}" in said


def test_a_models_own_code_is_never_run(tiny, tmp_path):
    code = {"auto_map": dict.fromkeys(("AutoConfig", "AutoModelForImageTextToText", "AutoProcessor"), "own.Thing")}
    known = edited(tiny("internvl"), tmp_path / "known", **code)
    unknown = edited(known, tmp_path / "unknown", model_type="internvl_chat")
    for folder in (known, unknown):
        (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(InputError, match=r"needs code of its own.*-hf"):
        prepare(recipe_for(unknown, tmp_path))
    first_step(recipe_for(known, tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_text_cannot_spell_a_token_of_the_template(tiny, tmp_path, family):
    reference, images = Reference(tiny(family)), [picture(90, 60)]
    tokenizer = reference.processor.tokenizer
    written = set(reference.inputs(images, "a", "b")["input_ids"][0].tolist()) & set(tokenizer.added_tokens_decoder)
    marks = [tokenizer.decode(each) for each in sorted(written)]
    # <image> is how a data file marks an image's place, and reasoning is content.
    spelled = " ".join(each for each in marks if each.strip() and each != "<image>" and "think" not in each)
    counts = []
    for text in ("plain", f"say {spelled} now"):
        (example,) = prepare(recipe_for(tiny(family), tmp_path, samples=[(images, text, text)])).dataset.step(1)
        counts.append([each for each in example.ids.tolist() if tokenizer.decode(each) in spelled.split()])
    assert counts[0] and counts[1] == counts[0]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_packing_is_proven_at_the_end_of_a_long_row(tiny, tmp_path, family):
    loss, _, arrangement = first_step(recipe_for(tiny(family), tmp_path, "train.token_budget=6000"))
    assert arrangement == "packed"
    assert loss == pytest.approx(Reference(tiny(family)).loss(SAMPLES), rel=1e-5)


@pytest.mark.hub
def test_real_smolvlm2_trains_alike_on_both(hub, tmp_path):
    settings = ["model.max_tiles=1", "train.freeze=[vision,language]"]
    published = hub("HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    folder = shallow_copy(published, tmp_path / "model", vision_config=1, text_config=4)
    recipe = recipe_for(folder, tmp_path, *settings, samples=SAMPLES[:2])
    for choice in ("native", "transformers"):
        train_model(load_recipe(recipe, [f"model.implementation={choice}", f"output={tmp_path / choice}"]))
    np.testing.assert_allclose(*(metrics(tmp_path / each, "loss") for each in ("native", "transformers")), rtol=1e-4)


@pytest.mark.slow
def test_idefics3_trains_alike_on_both(tiny, tmp_path):
    losses = [
        first_step(recipe_for(tiny("idefics3"), tmp_path, f"model.implementation={each}"))[0]
        for each in ("native", "transformers")
    ]
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("is_text", [False, True], ids=["samples", "documents"])
def test_a_long_sample_does_not_change_its_neighbours_frequencies(tmp_path, is_text):
    folder, samples = save_long_rope(tmp_path / "model", short=150), [*WORDS, ([], "so " * 150, "long")]
    recipe = recipe_for(folder, tmp_path, samples=samples)
    if is_text:
        texts = tmp_path / "text.jsonl"
        texts.write_text("".join(json.dumps({"text": "so far " * count}) + "\n" for count in (2, 30, 3, 28, 1)))
        recipe = load_recipe(recipe, [f"data.train={texts}", "data.max_length=290", "train.batch_size=1"])
    model, losses = AutoModelForCausalLM.from_pretrained(folder), []
    for example in prepare(recipe).dataset.step(1):
        parts = (torch.tensor(each).tensor_split(example.restarts) for each in (example.ids, example.targets))
        for ids, targets in zip(*parts, strict=True):
            losses.append(cross_entropy(model(ids[None]).logits[0], targets, reduction="none")[targets >= 0])
    assert first_step(recipe)[0] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)


def test_an_empty_think_block_is_no_target_in_a_template_without_a_switch(tiny, tmp_path):
    recipe = recipe_for(tiny("qwen2_5_vl"), tmp_path, samples=[([], "1 + 1?", "<think>\n\n</think>\n\ntwo")])
    assert check_data(recipe, samples=1).samples[0].learned == ["two"]
