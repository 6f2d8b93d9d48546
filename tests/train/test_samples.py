"""The sample answers of each validation."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.compare import assert_same_tensors
from tests.support.recipes import metrics, tiny_recipe, write_conversations
from tests.support.runs import KEYS, train_on
from tests.support.tokenizers import conversation, stock_inputs
from vlm import export_model, load_recipe, train_model
from vlm.train import samples
from vlm.train.trackers import log_samples
from vlm.weights.checkpoint import Checkpoint
from vlm.weights.history import History

pytestmark = pytest.mark.slow


@pytest.fixture
def recipe(tmp_path):
    rows = [{"image": f"{n}.png", "question": f"Which {n}?", "answer": "abc"[n] * (n + 2)} for n in range(3)]
    recipe = tiny_recipe(tmp_path)
    (tmp_path / "valid.json").write_text(json.dumps(rows))
    model = ["model.language.layers=2", "model.language.init_std=0.3", "train.lr=0.03"]
    return load_recipe(recipe, [*model, f"data.valid={tmp_path / 'valid.json'}", "train.shown_samples=2"])


@pytest.mark.plots
def test_the_answers_are_those_of_transformers_and_reach_the_trackers_and_the_plot(recipe, tmp_path, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    monkeypatch.setattr("vlm.evaluate.Scorer.__call__", lambda *_: 12.5)
    run = train_model(recipe, ["train.trackers=[tensorboard]", f"eval.questions={recipe.data.valid}"]).output
    rows = History(run).samples
    assert [(row["step"], row["row"]) for row in rows] == [(n, each["row"]) for n in (1, 2, 3) for each in rows[:2]]
    exported = export_model(run, tmp_path / "exported")
    model, processor = AutoModelForImageTextToText.from_pretrained(exported), AutoProcessor.from_pretrained(exported)
    for row in rows[-2:]:
        source = json.loads((tmp_path / "valid.json").read_text())[row["row"] - 1]
        assert (row["prompt"], row["reference"]) == (source["question"], source["answer"])
        assert Image.open(run / "sample-images" / row["images"][0]).size == Image.open(tmp_path / source["image"]).size
        inputs = stock_inputs(processor, conversation((tmp_path / source["image"], row["prompt"])), prompting=True)
        ids = model.generate(**inputs, max_new_tokens=len(row["reference"]) + 1 + samples.SPARE_TOKENS)
        expected = processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()
        assert row["answer"] == expected != ""

    logged = events.EventAccumulator(str(run / "tensorboard")).Reload()
    assert [(each.step, each.value) for each in logged.Scalars("score")] == [(3, 12.5)]
    texts = logged.Tensors("samples/1/text_summary")
    assert [each.step for each in texts] == [1, 2, 3]
    assert f"    reference: {rows[0]['reference']}" in texts[0].tensor_proto.string_val[0].decode()
    assert Image.open(run / "loss.png").height > 120 * (4 + 2)


def test_every_layout_gives_the_same_answers_once_across_a_resume(recipe, tmp_path):
    expected = History(train_model(recipe, [f"output={tmp_path / 'alone'}"]).output).samples
    train_on(recipe, "tp=2", until=2)
    run = train_on(recipe, "dp=2 zero=3").output
    assert History(run).samples == expected and len({row["answer"] for row in expected}) > 2
    assert [path.name for path in sorted(run.glob("checkpoints/*"))] == [f"step-00000{n}" for n in (1, 2, 3)]
    assert not (run / ".samples").exists()


@pytest.mark.parametrize("kind", ["native", "stock", "plain"])
def test_answering_leaves_the_training_and_the_random_state_alone(recipe, tmp_path, tiny, kind):
    if kind == "stock":
        recipe = recipe.replace(model={"pretrained": tiny("gemma3")})
    settings = ["train.steps=2", "train.token_budget=null", *["data.template=plain"] * (kind == "plain")]
    runs, states = [], []
    for count in (0, 2):
        torch.manual_seed(0)
        runs.append(
            train_model(recipe, [*settings, f"train.shown_samples={count}", f"output={tmp_path / f'r{count}'}"]).output
        )
        states.append(torch.get_rng_state())
    assert [len(History(run).samples) for run in runs] == [0, 4] and torch.equal(*states)
    np.testing.assert_array_equal(*(metrics(run, *KEYS, "valid_loss") for run in runs))
    weights = ({name: each.read() for name, each in Checkpoint.open(run / "model").weights.items()} for run in runs)
    assert_same_tensors(*weights, rtol=0)


def test_a_failure_or_a_death_while_answering_costs_only_the_answers(recipe, tmp_path, monkeypatch, warnings):
    monkeypatch.setattr(samples, "new_generator", lambda *_, **__: 1 / 0)
    assert train_model(recipe, [f"data.valid={write_conversations(tmp_path)}"]).finished
    (tmp_path / "died" / ".samples").mkdir(parents=True)
    assert train_model(recipe, [f"output={tmp_path / 'died'}"]).finished
    said = [each for each in warnings if "without sample answers" in each]
    assert len(said) == 2 and "ZeroDivisionError" in said[0] and "died" in said[1]


def test_weights_and_biases_gets_a_table():
    calls = []
    tracker = SimpleNamespace(name="wandb", log_table=lambda *args, step: calls.append((*args, step)))
    log_samples(tracker, [{"step": 4, "prompt": "Which?", "reference": "a", "answer": "b", "cut": False}])
    assert calls == [("samples", ["prompt", "reference", "answer"], [["Which?", "a", "b"]], 4)]
