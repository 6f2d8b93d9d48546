"""Rows in memory are read as the same rows in a file are."""

import io
import os
import shutil
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import vlm
from tests.support.datafiles import write_rows
from tests.support.recipes import DECODERS, metrics
from tests.support.runs import KEYS, train_on
from vlm.data.formats import Reader
from vlm.data.images import load_image
from vlm.data.rows import open_rows
from vlm.errors import InputError
from vlm.recipe.given import as_source
from vlm.recipe.schema import Columns, Source

MODEL = {"vision": "vit-tiny", "language": DECODERS["llama"]}
FORMS = {"list": list, "frame": pd.DataFrame, "dataset": datasets.Dataset.from_list}


def noise(seed, shape=(12, 20, 3), top=256, dtype=np.uint8):
    return Image.fromarray(np.random.default_rng(seed).integers(top, size=shape).astype(dtype))


def some_rows(count=6):
    return [{"image": noise(n % 3), "question": f"Which {n}?", "answer": "ab" * n + "."} for n in range(count)]


def opened(value):
    (file,) = open_rows(Source(path=as_source(value, "rows")))
    return file


def pictures(value):
    file = opened(value)
    return [load_image(image) for row in file for image in Reader(file, Columns()).read(row).conversation.images]


@pytest.mark.parametrize("form", FORMS)
def test_equal_rows_get_one_path_and_others_another(form):
    first, again, changed = some_rows(), some_rows(), some_rows()
    changed[4]["image"].putpixel((0, 0), (1, 2, 3))
    paths = [as_source(FORMS[form](rows), "rows") for rows in (first, again, changed)]
    assert paths[0] == paths[1] != paths[2]
    assert pictures(FORMS[form](changed)) == [row["image"] for row in changed]


def test_a_data_set_is_read_as_it_is_shown_however_it_is_stored():
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["cat", "dog"]))
    whole = datasets.Dataset.from_dict({"text": list("abcd"), "label": [0, 1, 1, 0]}, features)
    joined = datasets.concatenate_datasets([whole.select([0]), whole.select([1, 2, 3])]).with_format("numpy")
    assert as_source(joined, "rows") == as_source(whole, "rows")
    assert list(opened(whole.select([2, 0]))) == [{"text": "c", "label": "dog"}, {"text": "a", "label": "cat"}]
    shouted = whole.with_transform(lambda batch: {"text": [text.upper() for text in batch["text"]]})
    assert [row["text"] for row in opened(shouted)] == list("ABCD")


def test_a_frames_values_stay_what_they_show():
    columns = {"a": np.float32([0.1, np.nan]), "b": pd.array([7, None]), "c": [np.array(["x", "y"]), None]}
    frame = pd.DataFrame(columns | {"d": pd.to_datetime(["2024-01-02", None])}, pd.Index(["p", "q"], name="id"))
    assert list(opened(frame)) == [
        {"id": "p", "a": 0.1, "b": 7, "c": ["x", "y"], "d": "2024-01-02 00:00:00"},
        {"id": "q", "a": None, "b": None, "c": None, "d": None},
    ]


def test_every_kind_of_image_is_seen_as_it_would_be_directly():
    turned, clear = noise(0), noise(1).convert("P")
    turned.getexif()[274], clear.info["transparency"] = 6, 0
    images = [turned, clear, *(noise(2).convert(mode) for mode in ("1", "LA", "CMYK", "YCbCr", "F", "I"))]
    images += [noise(3, (12, 20, 4)), noise(4, (12, 20), 4096, np.uint16)]
    expected = [load_image(image).tobytes() for image in images]
    assert [each.tobytes() for each in pictures([{"image": image, "caption": "A"} for image in images])] == expected


def test_a_photo_is_kept_as_its_file_until_it_is_drawn_on(tmp_path):
    noise(0).save(path := tmp_path / "a.jpg")
    photo = Image.open(path)
    first = as_source(rows := [{"image": photo, "caption": "A"}] * 3, "rows")
    assert photo.tile and Path(first).with_name("contents").read_bytes() == path.read_bytes()
    photo.load()
    assert as_source(rows, "rows") == first
    photo.putpixel((0, 0), (1, 2, 3))
    assert pictures(rows)[0].tobytes() == photo.tobytes()


@pytest.mark.parametrize("form", FORMS)
def test_image_paths_start_from_the_working_folder(form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    noise(0).save("a.png")
    assert pictures(FORMS[form]([{"image": "a.png", "caption": "A"}])) == [noise(0)]


def test_check_names_the_key_and_the_row_of_a_damaged_image():
    noise(0, (90, 90, 3)).save(content := io.BytesIO(), "PNG")
    rows = some_rows()
    rows[2]["image"] = Image.open(io.BytesIO(content.getvalue()[:500]))
    report = vlm.check_data({"model": MODEL, "data": {"train": rows}})
    assert [(each.file, each.row) for each in report.problems] == [("data.train", 3)]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (7, "data.train must be a path.* not int"),
        ({"question": ["Why?"]}, "not dict. Put a row in a list"),
        (iter([]), "not list_iterator"),
        (datasets.DatasetDict(), "Choose a split"),
        (pd.DataFrame(), "no rows"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns named 'a'"),
        (["A text. " * 50], "too long for a path"),
        ([{"text": "A"}, "B"], "row 2: a row must be a dict"),
        ([{"text": {1}}], "row 1: `text` holds a set"),
        ([{"image": np.zeros((4, 4, 3))}], "Image.fromarray"),
        ([{"path": "a.json", "wieght": 2}], "Did you mean weight"),
    ],
)
def test_a_wrong_value_is_refused(value, message):
    with pytest.raises(InputError, match=message):
        vlm.load_recipe({"model": MODEL, "data": {"train": value}})


def test_rows_are_no_recipe_and_no_override():
    with pytest.raises(InputError, match=r"Rows go in its data\.train"):
        vlm.load_recipe(some_rows())
    with pytest.raises(InputError, match="not an override"):
        vlm.load_recipe("tiny-llama", some_rows())


def test_rows_stand_wherever_a_recipe_has_a_file():
    rows, named = some_rows(), [{"path": "a.png", "caption": "A"}]
    mixture = ["a.json", {"path": rows, "weight": 2}, pd.DataFrame(rows)]
    recipe = vlm.load_recipe("smolvlm-lora", {"data.train": mixture, "data.valid": named, "eval.questions": rows})
    file, weighted, frame = recipe.data.train
    assert (file.path, weighted.weight, list(opened(recipe.data.valid))) == (str(Path("a.json").absolute()), 2, named)
    assert list(opened(weighted.path)) == list(opened(frame.path)) == list(opened(recipe.eval.questions))


@pytest.mark.slow
def test_rows_train_as_their_file_does_on_two_ranks_and_after_the_cache_is_lost(tmp_path):
    def recipe(train, name):
        steps = {"steps": 3, "batch_size": 4, "lr": 1e-3}
        return vlm.load_recipe({"model": MODEL, "data": {"train": train}, "train": steps, "output": tmp_path / name})

    for n in range(3):
        noise(n).save(tmp_path / f"{n}.png")
    file = write_rows(tmp_path / "rows.jsonl", [row | {"image": f"{n % 3}.png"} for n, row in enumerate(some_rows())])
    train_on(recipe(file, "file"), "dp=1")
    assert train_on(recipe(some_rows(), "list"), "dp=2", until=1).step == 1
    shutil.rmtree(Path(os.environ["VLM_CACHE"], "given"))
    assert train_on(recipe(some_rows(), "list"), "dp=2").finished
    np.testing.assert_allclose(metrics(tmp_path / "list", *KEYS), metrics(tmp_path / "file", *KEYS), rtol=1e-4)
    with pytest.raises(InputError, match="trained differently"):
        vlm.train_model(recipe(some_rows(5), "list"))


def test_a_recipe_object_takes_rows():
    recipe = vlm.Recipe(model=MODEL, data={"train": some_rows()}, eval={"questions": pd.DataFrame(some_rows())})
    assert len(opened(recipe.data.train)) == len(opened(recipe.eval.questions)) == 6


@pytest.mark.parametrize("call", [vlm.evaluate_model, vlm.export_model, vlm.chat])
def test_rows_in_the_place_of_a_model_are_refused(call, tmp_path):
    with pytest.raises(InputError, match="where a path belongs"):
        call([{"question": "Which?", "answer": "This"}] * 20, str(tmp_path))
