"""Which of a folder's files are data."""

import pytest

from tests.support.datafiles import write_rows
from vlm.config.recipe import Source
from vlm.data.rows import list_files, open_rows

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


def test_linked_folders_are_read_once(tmp_path):
    touch(tmp_path, ["data/a/1.json", "elsewhere/2.json", "beside.json"])
    for name, target in {"b": "elsewhere", "c": "data/a", "up": ".", "a/loop": "data"}.items():
        (tmp_path / "data" / name).symlink_to(tmp_path / target)
    assert list_files(tmp_path / "data") == [tmp_path / "data/a/1.json", tmp_path / "data/b/2.json"]


def test_a_saved_data_set_is_read_without_what_was_made_from_it(tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_list(rows := [{"text": "a"}, {"text": "b"}]).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": row["text"].upper()})
    assert len(list(tmp_path.glob("*.arrow"))) == 2
    assert [row for file in open_rows(Source(path=str(tmp_path))) for row in file] == rows


@pytest.mark.parametrize(("split", "name"), [("train", "data/train-0"), ("validation", "eval"), ("test", "test/0")])
def test_a_folder_gives_the_split_that_is_asked_for(tmp_path, warnings, split, name):
    for each in ("data/train-0", "eval", "test/0"):
        write_rows(tmp_path / f"{each}.jsonl", [{"question": each}])
    assert [row for file in open_rows(Source(path=str(tmp_path), split=split)) for row in file] == [{"question": name}]
    assert warnings == [f"{tmp_path}: 2 file(s) of other splits than {split} are left out."]
