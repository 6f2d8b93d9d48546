"""Trained weights are never replaced by a new start, and the best ones outlive their checkpoint."""

import json
import shutil

import pytest
from PIL import Image

from tests.support.compare import assert_same_tensors
from tests.support.recipes import metrics, shallow_recipe
from tests.support.runs import train_on
from vlm import InputError, export_model, load_recipe, train_model
from vlm.recipe.schema import DataSection, ModelSection
from vlm.train.trainer import Trainer
from vlm.weights.checkpoint import Checkpoint
from vlm.weights.source import load_model

pytestmark = pytest.mark.slow


def contents(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def delete(run, *patterns):
    for path in [path for pattern in patterns for path in run.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.fixture
def recipe(tmp_path):
    return load_recipe(shallow_recipe(tmp_path, "llama"), ["train.steps=5", "train.checkpoint_every=2"])


@pytest.fixture
def validated(recipe, monkeypatch):
    """A recipe whose validation loss is lowest after step 3."""
    train, losses = Trainer.train, {1: 6.0, 2: 7.0, 3: 4.0, 4: 5.0, 5: 8.0, 6: 9.0}

    def noting(self, number, step):
        self.number = number
        return train(self, number, step)

    monkeypatch.setattr(Trainer, "train", noting)
    monkeypatch.setattr(Trainer, "validate", lambda self: {"valid_loss": losses.get(getattr(self, "number", 0), 99.0)})
    return load_recipe(recipe, ["data.valid_fraction=0.2", "train.keep_checkpoints=1"])


@pytest.mark.parametrize("rows", [[], ["metrics.jsonl"]], ids=["with metrics", "without"])
def test_damaged_checkpoints_are_not_trained_over(recipe, rows):
    run = train_on(recipe, "dp=1", until=4).output
    delete(run, "checkpoints/*/state.json", *rows)
    before = contents(run)
    with pytest.raises(InputError, match=r"(?s)step-000004 is damaged: state\.json is missing.*step-000002.*restore"):
        train_model(recipe)
    with pytest.raises(InputError, match="no checkpoint to carry on from"):
        train_model(recipe, ["train.lr=0.1", "train.allow_changes=true"])
    assert contents(run) == before


def test_a_finished_run_needs_only_its_model_to_be_known(recipe):
    run = train_model(recipe).output
    delete(run, "checkpoints", "metrics.jsonl")
    before = contents(run)
    result = train_model(recipe)
    assert (result.step, result.finished, contents(run)) == (5, True, before)
    delete(run, "model/manifest.json")
    with pytest.raises(InputError, match="model is damaged"):
        train_model(recipe)


def test_the_model_of_a_run_that_was_made_longer_stays_and_can_train_further(recipe):
    train_model(recipe, ["train.steps=2"])
    run = train_on(recipe, "train.allow_changes=true", until=3).output
    delete(run, "checkpoints", "metrics.jsonl")
    with pytest.raises(InputError, match=rf"(?s)model of step 2.*name {run / 'model'} as model\.pretrained"):
        train_model(recipe)
    assert train_model(recipe.replace(model=ModelSection(pretrained=run / "model"), output=f"{run}-next")).finished


def test_a_checkpoint_past_the_new_end_is_noticed_without_metrics(recipe):
    delete(train_on(recipe, "dp=1", until=4).output, "metrics.jsonl")
    with pytest.raises(InputError, match="step 4, past the new end"):
        train_model(recipe, ["train.steps=3", "train.allow_changes=true"])


def test_a_run_that_left_no_weights_starts_again(recipe):
    delete(train_on(recipe, "dp=1", until=1).output, "checkpoints")
    assert metrics(train_model(recipe).output, "step").flatten().tolist() == [1, 2, 3, 4, 5]


def test_a_best_model_alone_is_not_trained_over(validated):
    delete(train_on(validated, "dp=1", until=4).output, "checkpoints", "metrics.jsonl")
    for changes in ([], ["train.lr=0.1"]):
        with pytest.raises(InputError, match="best has the model of step 3"):
            train_model(validated, changes)
    with pytest.raises(InputError, match=f"Name its best model, {validated.output}/best"):
        load_model(validated.output)


@pytest.mark.parametrize("layout", ["dp=1", "dp=2 pp=2 zero=1"])
def test_the_lowest_validation_loss_is_kept_across_a_stop(validated, layout, warnings):
    train_on(validated, layout, until=4)
    run = train_model(validated).output
    third = train_on(validated, f"{layout} output={run}-third", until=3).output
    assert_same_tensors(load_model(run / "best")[0].state_dict(), load_model(third)[0].state_dict(), rtol=0)
    assert [path.name for path in run.glob("checkpoints/*")] == ["step-000005"]
    assert "not the last, but that of step 3, with validation loss 4.0000 against 8.0000" in warnings[0]


def test_the_best_model_needs_no_base_and_is_not_mentioned_if_it_is_the_last(validated, tmp_path, warnings):
    base = export_model(
        train_model(validated, ["train.steps=1", f"output={tmp_path / 'first'}"]).output, tmp_path / "b"
    )
    run = train_model(validated.replace(model=ModelSection(pretrained=base)), ["train.steps=3", "train.lora.rank=2"])
    shutil.rmtree(base)
    best, last = (load_model(run.output / name)[0].state_dict() for name in ("best", "model"))
    assert_same_tensors(best, last, rtol=0)
    assert not warnings


def test_a_run_that_dies_before_its_first_regular_checkpoint_resumes(validated, monkeypatch):
    recipe, train = load_recipe(validated, ["train.checkpoint_every=99"]), Trainer.train
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train", lambda self, number, step: train(self, number, step) if number < 5 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train_model(recipe)
    assert Checkpoint.open(train_model(recipe).output / "best").step == 3


def test_a_best_model_is_kept_aside_when_the_validation_changes(validated):
    train_on(validated, "dp=1", until=4)
    run = train_model(validated, ["train.valid_samples=2"]).output
    assert [Checkpoint.open(run / name).step for name in ("best.1", "best")] == [3, 5]


@pytest.mark.parametrize("layout", ["dp=1", "dp=2 zero=3"])
def test_a_run_without_a_best_model_takes_it_from_its_checkpoints(recipe, tmp_path, layout):
    """As when it was stopped before runs kept one. It learns a's and is asked for b's, so its loss rises."""
    for letter in "ab":
        (tmp_path / f"{letter}.json").write_text(json.dumps([{"question": "?", "answer": letter * 40}] * 8))
    data = DataSection(train=str(tmp_path / "a.json"), valid=str(tmp_path / "b.json"))
    settings = ["train.steps=8", "train.lr=0.01", "train.keep_checkpoints=2", "train.shown_samples=0"]
    recipe = load_recipe(recipe.replace(data=data), [*settings, "model.language.layers=4"])  # two learn too slowly
    unbroken = train_on(recipe, f"{layout} train.valid_every=2 output={tmp_path / 'unbroken'}").output
    run = train_on(recipe, f"{layout} train.valid_every=2", until=4).output
    delete(run, "best")
    train_on(recipe, f"{layout} train.valid_every=2")
    assert Checkpoint.open(run / "best").step == 2 and not (run / "checkpoints" / "step-000002").exists()
    for name in ("best", "model"):
        assert_same_tensors(*(load_model(each / name)[0].state_dict() for each in (run, unbroken)), rtol=0)


def test_a_best_model_is_kept_aside_when_a_validation_image_is_replaced(tmp_path):
    recipe = load_recipe(shallow_recipe(tmp_path), ["train.steps=3", f"data.valid={tmp_path / 'valid.json'}"])
    (tmp_path / "valid.json").write_text(json.dumps([{"image": "valid.png", "question": "?", "answer": "a"}]))
    for step, colour in enumerate(("red", "red", "blue"), start=1):
        Image.new("RGB", (32, 32), colour).save(tmp_path / "valid.png")
        run = train_on(recipe, "dp=1", until=step).output
        assert (run / "best.1").exists() == (colour == "blue")


def test_a_kill_between_the_renames_of_a_model_loses_nothing(validated):
    run = train_on(validated, "dp=1", until=4).output
    (run / "best").rename(run / ".best.old.partial")
    assert Checkpoint.open(train_model(validated).output / "best").step == 3
