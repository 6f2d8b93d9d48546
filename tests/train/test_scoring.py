"""The `eval` section during training: what it costs, and that it can stop nothing."""

import os
import shutil
import signal

import numpy as np
import pytest
import torch

from tests.support.compare import assert_same_tensors
from tests.support.jobs import Job
from tests.support.ranks import run_ranks
from tests.support.recipes import metrics, tiny_recipe
from tests.support.runs import KEYS, train_on, with_layout
from vlm import InputError, count_parameters, load_recipe, train_model
from vlm.evaluate import Scorer
from vlm.nn.parameters import shards
from vlm.train import best, memory
from vlm.train.metrics import read_rows
from vlm.weights.checkpoint import Checkpoint
from vlm.weights.source import load_model

pytestmark = pytest.mark.slow


@pytest.fixture
def recipe(tmp_path):
    asking = [f"eval.questions={tmp_path / 'train.json'}", "eval.every=1", "eval.limit=3", "eval.max_new_tokens=2"]
    return load_recipe(tiny_recipe(tmp_path), [*asking, "model.language.layers=2"])


def scored_steps(run):
    return [row["step"] for row in read_rows(run / "scores.jsonl")]


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        ("dp=1 train.lora.rank=2", torch.float32),
        ("dp=2 zero=2 train.precision=bf16 train.freeze=[]", torch.bfloat16),
        ("dp=2 engine=deepspeed", torch.float32),
    ],
)
def test_scoring_uses_the_weights_that_train_and_leaves_training_alone(recipe, tmp_path, monkeypatch, layout, dtype):
    if "deepspeed" in layout:
        pytest.importorskip("deepspeed")
    score = Scorer.__call__

    def noting(self, model, processor):
        torch.save({name: each.tensor.clone() for name, each in shards(model).items()}, tmp_path / "scored")
        return score(self, model, processor)

    monkeypatch.setattr(Scorer, "__call__", noting)
    monkeypatch.setattr(best, "load_model", lambda *_, **__: pytest.fail("a second model was loaded"))
    run = train_on(recipe, layout, until=2).output
    (run / "scores.jsonl").write_text((run / "scores.jsonl").read_text().splitlines(keepends=True)[0])
    train_on(recipe, layout)  # scores step 2 again, before it has trained anything
    plain = train_on(recipe.replace(eval=None), f"{layout} output={run}-plain").output

    assert scored_steps(run) == [1, 2, 3]
    np.testing.assert_array_equal(metrics(run, *KEYS), metrics(plain, *KEYS))
    scored, stored = torch.load(tmp_path / "scored"), Checkpoint.open(plain / "model").weights
    assert scored["language.norm.weight"].dtype == dtype
    assert_same_tensors(scored, {name: stored[name].read().to(each.dtype) for name, each in scored.items()}, rtol=0)


def test_a_split_model_is_scored_on_a_copy_that_must_fit(recipe, monkeypatch):
    def refusal():
        with pytest.raises(InputError, match="eval needs a whole copy"):
            train_model(recipe)

    def leave(share):
        monkeypatch.setattr(memory, "host_memory", lambda: share * copy / 0.7)

    recipe = with_layout(recipe, "tp=2 train.feature_cache_gib=0")
    copy = 4 * count_parameters(recipe)
    monkeypatch.setattr("vlm.train.tally.Tally.state", lambda *_, **__: {})
    leave(0.9)
    run_ranks(refusal, 2)
    leave(1.1)
    run = train_on(recipe, "", until=2).output
    leave(0.9)
    assert train_on(recipe, "").finished
    assert scored_steps(run) == [1, 2]


def test_a_scoring_that_fails_stops_nothing(recipe, monkeypatch, warnings):
    scores = iter([30.0, None, 20.0])

    def score(*_):
        if (value := next(scores)) is None:
            raise torch.OutOfMemoryError("no room")
        return value

    monkeypatch.setattr(Scorer, "__call__", score)
    result = train_model(recipe)
    assert (result.finished, scored_steps(result.output)) == (True, [1, 3])
    assert "Step 2 has no score (OutOfMemoryError: no room)" in warnings[0]
    assert "that of step 1, with a score of 30.00 against 20.00" in warnings[1]


@pytest.mark.parametrize(
    ("warning", "steps"), [(0, [2, 3]), (signal.SIGTERM, [1, 2, 3])], ids=["unwarned", "preempted"]
)
def test_a_scoring_that_was_killed_is_tried_again_only_if_a_scheduler_did_it(recipe, monkeypatch, warning, steps):
    with monkeypatch.context() as patch:
        patch.setattr(Scorer, "__call__", lambda *_: [os.kill(os.getpid(), each) for each in (warning, signal.SIGKILL)])
        assert Job(recipe, "dp=1").exit_code() == -signal.SIGKILL
    assert scored_steps(train_model(recipe).output) == steps


def test_a_best_model_that_cannot_be_scored_again_is_kept_aside(recipe, monkeypatch):
    run = train_model(recipe, ["train.steps=1"]).output
    first = load_model(run)[0].state_dict()
    monkeypatch.setattr(best, "load_model", lambda *_, **__: 1 / 0)
    train_model(recipe, ["eval.limit=2", "train.allow_changes=true"])
    assert_same_tensors(load_model(run / "best.1")[0].state_dict(), first, rtol=0)


def test_a_best_model_that_is_gone_does_not_keep_later_ones_out(recipe, monkeypatch):
    scores = iter([90.0, 20.0, 10.0])
    monkeypatch.setattr(Scorer, "__call__", lambda *_: next(scores))
    run = train_model(recipe, ["train.steps=1"]).output
    shutil.rmtree(run / "best")
    train_model(recipe, ["train.allow_changes=true"])
    assert Checkpoint.open(run / "best").step == 2


def test_the_best_error_rate_is_the_lowest(recipe, monkeypatch):
    scores = iter([120.0, 20.0, 30.0])
    monkeypatch.setattr(Scorer, "__call__", lambda *_: next(scores))
    run = train_model(recipe, ["eval.metric=cer"]).output
    assert Checkpoint.open(run / "best").step == 2


def test_a_run_that_was_scored_with_exact_resumes_without_a_metric(recipe):
    run = train_on(recipe, "eval.metric=exact", until=2).output
    assert train_on(recipe, "").finished
    assert [(row["step"], row["metric"]) for row in read_rows(run / "scores.jsonl")] == [
        (n, "exact") for n in (1, 2, 3)
    ]


@pytest.mark.plots
def test_the_first_of_several_metrics_is_the_score(recipe, tmp_path):
    (tmp_path / "own.py").write_text("def half(prediction, row):\n    return 0.5 * bool(row['conversations'])\n")
    run = train_model(recipe, [f"eval.metric=[{tmp_path}/own.py:half, cer]", "train.steps=1"]).output
    (row,) = read_rows(run / "scores.jsonl")
    assert (row["metric"], row["score"], list(row["others"])) == ("own.py:half", 50, ["cer"])
