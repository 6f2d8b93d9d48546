"""`train.patience`."""

import pytest

from tests.support.recipes import metrics, tiny_recipe
from tests.support.runs import train_on
from vlm import InputError, load_recipe, train_model
from vlm.train.trainer import Trainer
from vlm.weights.checkpoint import Checkpoint

LOSSES = [5, 6, 4, 4, 7, 8, 9, 9, 9, 9]  # by step. The third is the best, and the fourth no better


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    def validate(self):
        return {"valid_loss": LOSSES[self.at - 1]}

    def train(self, number, step, train=Trainer.train):
        self.at = number
        return train(self, number, step)

    monkeypatch.setattr(Trainer, "at", 2, raising=False)  # for the step that a job resumes at, which is never a gain
    monkeypatch.setattr(Trainer, "train", train)
    monkeypatch.setattr(Trainer, "validate", validate)
    settings = ["train.steps=10", "train.patience=2", "model.language.layers=1", "train.batch_size=2"]
    return load_recipe(tiny_recipe(tmp_path, "llama"), [*settings, "data.valid_fraction=0.1"])


def steps_of(run):
    return Checkpoint.open(run / "best").step, Checkpoint.open(run / "model").step, len(metrics(run, "step"))


def test_a_run_ends_for_good_when_its_patience_has_run_out_and_goes_on_with_more(recipe):
    result = train_model(recipe)
    assert (result.finished, result.step, steps_of(result.output)) == (True, 5, (3, 5, 5))
    assert train_model(recipe) == train_model(recipe, ["train.patience=1"]) == result
    with pytest.raises(InputError, match="Or add patience"):
        train_model(recipe, ["train.steps=20", "train.allow_changes=true"])
    assert steps_of(train_model(recipe, ["train.patience=4"]).output) == (3, 7, 7)
    assert steps_of(train_model(recipe, ["train.patience=null"]).output) == (3, 10, 10)


def test_the_count_survives_a_resume_on_another_layout(recipe):
    assert not train_on(recipe, "", until=4).finished
    assert steps_of(train_on(recipe, "dp=2").output) == (3, 5, 5)


def test_a_job_that_died_before_its_final_model_trains_no_further(recipe, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("vlm.train.saver.Saver.write_final_model", lambda _: 1 / 0)
        train_model(recipe)
    assert steps_of(train_model(recipe).output) == (3, 5, 5)


def test_with_an_eval_section_the_score_counts(recipe, tmp_path, monkeypatch):
    scores, rows = iter([10.0, 30.0, 20.0, 30.0]), []
    monkeypatch.setattr("vlm.evaluate.Scorer.__call__", lambda *_: next(scores))
    (tmp_path / "asked.jsonl").write_text('{"question": "To be?", "answer": "or not"}\n')
    result = train_model(recipe, [f"eval.questions={tmp_path / 'asked.jsonl'}", "eval.every=2"], callbacks=rows.append)
    assert (result.score, steps_of(result.output)) == (30, (4, 8, 8))
    assert [row.get("score") for row in rows] == [None, 10, None, 30, None, 20, None, 30]


def test_patience_that_can_never_run_out_is_not_passed_over(recipe, tmp_path, warnings):
    with pytest.raises(InputError, match=r"train\.patience needs something to measure"):
        train_model(recipe, ["data.valid_fraction=0"])
    assert not (tmp_path / "run").exists()
    train_model(recipe, ["train.steps=3"])
    assert "train.patience=2 cannot run out in 3 steps" in warnings[0]
