"""What runs and evaluations write is not data, even in a data folder."""

import pytest

from vlm.data.rows import list_files

RUN = [".recipe.yaml", "data.json", "metrics.jsonl", "checkpoints/step-000001/manifest.json", "model/model.json"]
EVALUATION = ["predictions.jsonl", "summary.json", "journal/0123456789ab.jsonl"]
DATA = ["a.jsonl", "diary/journal/may.jsonl", "diary/summary.json"]


def touch(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*.json*"])
@pytest.mark.parametrize("place", ["", "runs/first"])
@pytest.mark.parametrize("written", [RUN, EVALUATION, EVALUATION[-1:]], ids=["run", "evaluation", "interrupted"])
def test_results_are_left_out(tmp_path, written, place, pattern):
    touch(tmp_path, DATA)
    touch(tmp_path / place, written)
    assert list_files(tmp_path / pattern) == [tmp_path / name for name in DATA]


def test_results_can_be_asked_for(tmp_path):
    touch(tmp_path / "first", EVALUATION)
    assert list_files(tmp_path / "*/predictions.jsonl") == [tmp_path / "first/predictions.jsonl"]
