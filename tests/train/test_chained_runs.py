"""Runs that start from an earlier run, and take their frozen weights from it."""

from pathlib import Path

import numpy as np
import pytest

from tests.support.recipes import metrics, shallow_recipe
from tests.support.runs import KEYS, train_on
from tests.support.tokenizers import small_tokenizer
from vlm import InputError, chat, export_model, load_recipe, train_model
from vlm.recipe.schema import ModelSection
from vlm.weights.source import load_model, resolve_model

pytestmark = pytest.mark.slow


def following(first, *settings):
    recipe = first.replace(model=ModelSection(pretrained=first.output), output=f"{first.output}-next")
    return load_recipe(recipe, settings)


@pytest.mark.parametrize("until", [1, None], ids=["its checkpoint is pruned", "its model is replaced"])
def test_the_earlier_run_may_go_on_if_it_leaves_the_borrowed_parts_alone(tmp_path, caplog, until):
    first = load_recipe(shallow_recipe(tmp_path), ["train.freeze=[vision, language]", "train.keep_checkpoints=1"])
    train_on(first, "dp=1", until)
    second = following(first, "train.freeze=[vision]", "train.lora.rank=2")
    unbroken = train_model(second, [f"output={tmp_path / 'unbroken'}"]).output
    assert ("has not finished" in caplog.text) == bool(until)
    stopped = train_on(second, "dp=1", until=1).output

    train_model(first, ["train.steps=4", "train.allow_changes=true"])
    load_model(stopped)
    np.testing.assert_allclose(metrics(train_model(second).output, *KEYS), metrics(unbroken, *KEYS), rtol=1e-5)


def test_borrowed_weights_that_trained_on_are_refused(tmp_path):
    first = shallow_recipe(tmp_path)
    train_model(first)
    stopped = train_on(second := following(first, "train.lora.rank=2"), "dp=1", until=1).output
    train_model(first, ["train.steps=4", "train.allow_changes=true"])
    with pytest.raises(InputError, match="has changed since"):
        load_model(stopped)
    with pytest.raises(InputError, match="other frozen language weights"):
        train_model(second)


def test_settings_that_undo_the_earlier_training_are_named(tmp_path, caplog):
    run = str(train_model(shallow_recipe(tmp_path, "llama")).output)
    resolve_model(ModelSection(language={"base": run, "vocab_size": 400}, tokenizer="bytes"))
    assert "leaves out" not in caplog.text and "renumbers" not in caplog.text
    resolve_model(ModelSection(language={"base": run, "activation": "gelu"}))
    assert "leaves out 2 tensors" in caplog.text and "gate_proj" in caplog.text
    small_tokenizer().save_pretrained(tmp_path / "other")
    resolve_model(ModelSection(pretrained=run, tokenizer=str(tmp_path / "other")))
    assert "lacks or renumbers" in caplog.text


def test_a_model_of_captions_says_that_it_knows_no_template(tmp_path, caplog):
    run = train_model(shallow_recipe(tmp_path), ["data.template=plain", "train.steps=1"]).output
    chat(run, "Why?", max_new_tokens=1)
    assert "data.template=plain" in caplog.text


def test_an_export_fills_the_working_folder_in_place(tmp_path, monkeypatch):
    run = train_model(shallow_recipe(tmp_path, "llama")).output
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    export_model(run, ".")
    assert {path.name for path in Path().iterdir()} == {path.name for path in export_model(run, "../new").iterdir()}
