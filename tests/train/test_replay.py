"""The padding and the buffers around replayed blocks. Here a graph is a plain call; test_gpu.py has real ones."""

from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from tests.support.compare import assert_same_tensors
from tests.support.recipes import metrics, tiny_recipe
from vlm import load_recipe, train_model
from vlm.parallel.world import joined
from vlm.train import replay, trainer
from vlm.train.job import prepare


@pytest.fixture
def replays(monkeypatch):
    """Switches replaying on or off, and gives the list of what is recorded."""
    recorded = []

    def record(work):
        recorded.append(work.__name__)
        return SimpleNamespace(replay=work), None

    def switch(on):
        monkeypatch.setattr(trainer, "suits_replay", lambda *_: on)
        return recorded

    monkeypatch.setattr(replay, "Recorder", lambda _: SimpleNamespace(record=record))
    monkeypatch.setattr(replay, "LEAST_STEP", 32)
    return switch


def gradients_of_two_steps(job):
    found = []
    with joined(job.recipe.parallel) as world, closing((own := trainer.Trainer(job, world)).loader):
        for number in (1, 2):
            own.engine.backward(own.loader.step(number))
            found.append({name: shard.tensor.clone() for name, shard in own.engine.gradients().items()})
            own.engine.update(number, 1.0)
    return found


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("vlm", ["train.lora.rank=2"]),
        ("vlm", ["train.freeze=[vision, language]"]),
        ("gpt2", ["train.lora.rank=2"]),
        ("qwen3_vl", ["train.lora.rank=2"]),
    ],
)
def test_padding_changes_no_gradient(tmp_path, tiny, replays, kind, settings):
    recipe = tiny_recipe(tmp_path, "gpt2" if kind == "gpt2" else "vlm")
    recipe = recipe.replace(model={"pretrained": tiny(kind)}) if kind == "qwen3_vl" else recipe
    job = prepare(load_recipe(recipe, settings))
    expected, recorded = gradients_of_two_steps(job), replays(True)
    for actual, theirs in zip(gradients_of_two_steps(job), expected, strict=True):
        assert_same_tensors(actual, theirs, 1e-4)
    assert {"_forward", "_backward"} == set(recorded)


def test_a_run_goes_on_without_graphs_that_have_no_room(tmp_path, replays, monkeypatch, caplog):
    def no_room(_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    recipe = load_recipe(tiny_recipe(tmp_path), ["train.lora.rank=2"])
    expected = metrics(train_model(recipe).output, "loss", "grad_norm")
    replays(True)
    monkeypatch.setattr(replay, "Recorder", no_room)
    actual = metrics(train_model(recipe.replace(output=str(tmp_path / "tight"))).output, "loss", "grad_norm")
    assert actual == pytest.approx(expected, rel=1e-5)
    assert caplog.text.count("without CUDA graphs") == 1


@pytest.mark.parametrize("width", [64, 40_000])
def test_lengths_are_few_and_waste_little(width):
    with torch.device("meta"):
        own = replay.Replay([torch.nn.Linear(width, width)], most_tokens=32_000)
    lengths = {tokens: own.padded(tokens) for tokens in range(128, 32_001, 128)}
    assert all(tokens <= length <= min(max(1.25 * tokens, tokens + 128), 32_000) for tokens, length in lengths.items())
    assert len(set(lengths.values())) <= (24 if width == 64 else 125)
