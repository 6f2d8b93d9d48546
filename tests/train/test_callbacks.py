"""Callbacks, and the result in a notebook."""

import multiprocessing
import re

import numpy as np
import pytest

from tests.support.jobs import FORK
from tests.support.ranks import run_ranks
from tests.support.recipes import metrics, tiny_recipe
from tests.support.runs import KEYS
from vlm import InputError, load_recipe, train_model
from vlm.train.result import TrainResult
from vlm.weights.history import read_rows


@pytest.fixture
def recipe(tmp_path):
    return load_recipe(tiny_recipe(tmp_path), ["train.steps=4", "model.language.layers=1", "train.shown_samples=0"])


def saved_steps(run):
    return [int(path.name[5:]) for path in sorted((run / "checkpoints").iterdir())]


def test_callbacks_get_every_row_and_stop_the_run_where_it_can_carry_on(recipe, tmp_path):
    recipe, rows = load_recipe(recipe, [f"data.valid={tmp_path / 'train.json'}", "train.valid_every=3"]), []
    callbacks = [lambda row: row.pop("tokens"), lambda row: row["step"] == 2, rows.append]
    stopped = train_model(recipe, callbacks=callbacks)
    assert (stopped.step, stopped.finished, saved_steps(stopped.output)) == (2, False, [2])
    assert train_model(recipe, callbacks=callbacks).finished
    assert rows == read_rows(stopped.output / "metrics.jsonl") and "valid_loss" in rows[2]
    plain = train_model(recipe, [f"output={tmp_path / 'plain'}"], callbacks=lambda row: row["step"] == 4)
    assert plain.finished
    np.testing.assert_array_equal(metrics(stopped.output, *KEYS), metrics(plain.output, *KEYS))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_callback_runs_in_the_callers_process_and_its_error_loses_no_step(recipe, tmp_path, monkeypatch, ranks):
    monkeypatch.setattr(multiprocessing, "get_context", lambda _: FORK)  # which spares the ranks their imports
    monkeypatch.setattr(FORK, "set_forkserver_preload", lambda _: None)
    steps = []
    with pytest.raises(ZeroDivisionError):
        train_model(recipe, [f"parallel.dp={ranks}"], callbacks=[lambda row: steps.append(1 / (row["step"] - 2))])
    assert (steps, saved_steps(tmp_path / "run")) == ([-1], [2])


def test_under_a_launcher_the_first_rank_calls_back_and_all_stop(recipe):
    def train():
        rows = []
        return train_model(recipe, callbacks=[rows.append, lambda row: row["step"] == 2]).step, len(rows)

    assert run_ranks(train, 2) == [(2, 2), (2, 0)]


@pytest.mark.parametrize("callbacks", ["print", [object()], {"on_log": print}])
def test_what_cannot_be_called_is_refused_at_once(recipe, tmp_path, callbacks):
    with pytest.raises(InputError, match="Give functions"):
        train_model(recipe, callbacks=callbacks)
    assert not (tmp_path / "run").exists()


def test_the_result_is_a_table_in_a_notebook(tmp_path):
    table = TrainResult(tmp_path / "<b>", 3, True, 0.123456, None, 50.0)._repr_html_()
    cells = dict(re.findall(r"<tr><th>(.*?)</th><td>(.*?)</td></tr>", table))
    assert cells == {
        "output": f"{tmp_path}/&lt;b&gt;",
        "step": "3",
        "finished": "True",
        "loss": "0.1235",
        "score": "50.0000",
    }
