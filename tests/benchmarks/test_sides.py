"""How the finetuning benchmark's sides take turns. These ones only run the code that they are given."""

from dataclasses import replace

import pytest

from benchmarks.finetuning.cases import CASES
from benchmarks.finetuning.files import trial_in
from benchmarks.finetuning.sides import Side, together

ACTOR = """
import os, time

def act(trial):
    before, after = trial.overrides
    exec(before)
    trial.wait_for_turn()
    start = time.time()
    exec(after)
    return {"turn": (start, time.time())}
"""


@pytest.mark.slow
def test_sides_are_timed_one_at_a_time_and_none_blocks_the_others(tmp_path, monkeypatch, capsys):
    (tmp_path / "actor.py").write_text(ACTOR)
    monkeypatch.syspath_prepend(tmp_path)
    trial = trial_in(tmp_path, CASES[0], CASES[0].work)
    trial.model.mkdir(parents=True)
    trial.rows.parent.mkdir()
    trial.rows.touch()
    scripts = {
        "late": (f"while not os.path.exists('{tmp_path}/go'): time.sleep(0.05)", ""),
        "raises": ("1 / 0", ""),
        "dies": ("", "os._exit(1)"),
        "hangs": ("", "time.sleep(600)"),
        "first": ("", "time.sleep(0.2)"),
        "second": ("", f"open('{tmp_path}/go', 'w'); time.sleep(0.2)"),
    }
    sides = [
        Side(name, "actor:act", replace(trial, overrides=script), tmp_path / f"{name}.log")
        for name, script in scripts.items()
    ]
    ended = {side.name: side.result for side in together(sides, patience=8, turn=2)}

    assert {name for name, result in ended.items() if result is None} == {"raises", "dies", "hangs"}
    moments = [moment for result in ended.values() if result for moment in result["turn"]]
    assert len(moments) == 6 and moments == sorted(moments)
    assert not any(side.is_alive for side in sides)
    printed = capsys.readouterr().out
    assert "ZeroDivisionError" in printed and "most recent call first" in printed
