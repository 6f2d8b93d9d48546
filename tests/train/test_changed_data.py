"""A run never goes on with other text or other images unnoticed, and a model remembers how its data was read."""

import json
import shlex
import shutil

import numpy as np
import pytest
import yaml
from PIL import Image

from tests.support.datafiles import asked, write_image, write_rows
from tests.support.recipes import DECODERS, metrics
from tests.support.runs import train_on
from tests.support.tokenizers import TEMPLATES, small_tokenizer
from vlm import InputError, Recipe, chat, evaluate_model, export_model, load_recipe, train_model
from vlm.data.processor import Processor
from vlm.data.processor.learned import FILE
from vlm.train.job import prepare
from vlm.weights.source import open_model

pytestmark = pytest.mark.slow
NEW_KEYS = ("columns", "content_tokens", "exclude_held_out", "bit_depth", "quotes")


def recipe_for(folder, rows, *overrides, name="train.jsonl"):
    for number in range(4):
        if not (folder / f"{number}.png").exists():
            write_image(folder / f"{number}.png", 50 * number)
    model = {"vision": "vit-tiny", "language": DECODERS["llama"] | {"layers": 2}}
    train = {"steps": 3, "batch_size": 4, "lr": 1e-2}
    data = {"train": str(write_rows(folder / name, rows))}
    return load_recipe(Recipe(model=model, data=data, train=train, output=str(folder / "run")), overrides)


def pictured(**columns):
    return [asked(f"Q{number}", image=f"{number}.png") | columns for number in range(4)]


def as_first_released(run):
    """Takes out of a run all that the first release did not write."""
    record = json.loads((run / "data.json").read_text())
    (run / "data.json").write_text(json.dumps({key: record[key] for key in ("format_version", "fingerprint")}))
    (run / ".images.safetensors").unlink(missing_ok=True)
    for path in (run / "recipe.yaml", run / ".recipe.yaml"):
        values = yaml.safe_load(path.read_text())
        values["data"] = {key: value for key, value in values["data"].items() if key not in NEW_KEYS}
        path.write_text(yaml.safe_dump(values))
    for path in run.rglob("manifest.json"):
        manifest = json.loads(path.read_text())
        del manifest["files"][f"processor/{FILE}"]
        path.write_text(json.dumps(manifest))
        (path.parent / "processor" / FILE).unlink()


@pytest.mark.parametrize(
    ("rows", "keys"),
    [
        (pictured(), ""),
        (pictured(context="C", options=["x", "y"]), "data.columns.ignore=[context,options]"),
        (
            pictured(answer="['x', 'x', 'y']", reasoning="So."),
            "data.columns.ignore=[reasoning] data.columns.verbatim=[answer]",
        ),
        ([*pictured(split="train"), *pictured(split="test")], "data.columns.ignore=[split]"),
    ],
    ids=["the same", "prompt", "answer", "rows"],
)
def test_an_older_run_resumes_only_on_the_text_that_it_had(tmp_path, rows, keys):
    recipe = recipe_for(tmp_path, rows)
    train_model(recipe, [*shlex.split(keys), f"output={tmp_path / 'unbroken'}"])
    train_on(recipe, keys, until=1)
    as_first_released(tmp_path / "run")
    if keys:
        with pytest.raises(InputError, match="reads its rows differently") as refusal:
            train_model(recipe)
        assert f"add {keys}." in str(refusal.value)
    assert train_model(recipe, shlex.split(keys)).finished
    np.testing.assert_array_equal(metrics(tmp_path / "run", "loss"), metrics(tmp_path / "unbroken", "loss"))


def test_a_key_that_changes_the_text_is_a_change_and_one_that_does_not_is_none(tmp_path):
    train_on(recipe := recipe_for(tmp_path, pictured(hint="H", notes="N")), "", until=1)
    with pytest.raises(InputError, match=r"data\.columns\.ignore was"):
        train_model(recipe, ["data.columns.ignore=hint"])
    assert train_model(recipe, ["data.columns.ignore=notes"]).finished


def test_a_replaced_image_is_a_change_of_the_data(tmp_path):
    train_on(recipe := recipe_for(tmp_path / "here", pictured()), "", until=1)
    sound = (image := tmp_path / "here/2.png").read_bytes()
    write_image(image, 7)
    with pytest.raises(InputError, match=r"1 of the images changed, first in .*train.jsonl, row 3.*allow_changes"):
        train_model(recipe)
    for name in ("allowed", "unrecorded", "moved"):
        shutil.copytree(tmp_path / "here", tmp_path / name)
    (tmp_path / "unrecorded/run/.images.safetensors").unlink()
    (tmp_path / "moved/2.png").write_bytes(sound)
    shutil.rmtree(tmp_path / "here")
    for name, overrides in {"allowed": ["train.allow_changes=true"], "unrecorded": [], "moved": []}.items():
        data = f"data.train={tmp_path / name / 'train.jsonl'}"
        assert train_model(tmp_path / name / "run/recipe.yaml", [data, *overrides]).finished


@pytest.mark.parametrize("damage", ["cut", "inside"])
def test_broken_images_may_be_mended(tmp_path, monkeypatch, damage):
    recipe = recipe_for(tmp_path, pictured(), "train.batch_size=1", "train.steps=4")
    broken = [prepare(recipe).dataset.step(step)[0].images[0].source.content for step in (3, 4)][
        : 1 + (damage == "cut")
    ]
    for path in broken:
        path.write_bytes(path.read_bytes()[:60])
    if damage == "inside":  # so that only decoding finds it
        monkeypatch.setattr("vlm.data.instructions.inspection.is_whole_png", lambda content: True)
    with pytest.raises(InputError, match="Step 2 is saved"):
        train_model(recipe)
    for path in broken:
        write_image(path, 7)
    assert train_model(recipe).finished


def write_deep(folder, *peaks):
    for number, peak in enumerate(peaks):
        Image.fromarray(np.full((8, 8), peak, np.uint16)).save(folder / f"{number}.png")


def shade(model, image):
    return int(open_model(model).processor.pixels(image).max())


def test_a_data_sets_bit_depth_is_settled_once_and_kept_with_the_model(tmp_path, monkeypatch):
    write_deep(tmp_path, 1023, 4095, 2048, 100)
    train_on(recipe := recipe_for(tmp_path, pictured()), "", until=1)
    older = shutil.copytree(tmp_path / "run", tmp_path / "older")
    run = train_model(recipe).output
    assert shade(run, tmp_path / "0.png") == shade(export_model(run, tmp_path / "exported"), tmp_path / "0.png") == 64

    seen, pixels = [], Processor.pixels
    monkeypatch.setattr(Processor, "pixels", lambda *given: seen.append(int((found := pixels(*given)).max())) or found)
    (tmp_path / "exported" / FILE).unlink()  # like a model from the hub
    chat(run, "Q", tmp_path / "0.png", max_new_tokens=1)
    chat(tmp_path / "exported", "Q", tmp_path / "0.png", max_new_tokens=1)
    evaluate_model(tmp_path / "exported", recipe.data.train, limit=2, max_new_tokens=1, out=tmp_path / "out")
    assert (seen[:2], sorted(seen[2:])) == ([64, 255], [64, 255])

    as_first_released(older)
    assert shade(older, tmp_path / "1.png") == 16
    assert shade(train_model(recipe, [f"output={older}"]).output, tmp_path / "1.png") == 16


@pytest.mark.parametrize(("answer", "listed"), [("<box>red</box>", []), ("<|close|>red", ["<|close|>"])])
def test_tokens_that_were_learned_come_out_again(tmp_path, answer, listed):
    tokenizer = small_tokenizer(template=TEMPLATES["chatml"])
    tokenizer.add_tokens(["<box>", "</box>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    keys = [
        "model.vision=null",
        f"model.tokenizer={tmp_path / 'tokenizer'}",
        f"data.special_tokens={listed}",
        "train.steps=30",
    ]
    run = train_model(recipe := recipe_for(tmp_path, [asked("Q", answer)], *keys)).output
    assert answer.partition("red")[0] in tokenizer.convert_ids_to_tokens(
        prepare(recipe).dataset.step(1)[0].ids.tolist()
    )
    assert chat(run, "Q") == chat(export_model(run, tmp_path / "exported"), "Q") == answer
    assert evaluate_model(run, recipe.data.train, out=tmp_path / "out").score == 100
    as_first_released(run)
    assert chat(run, "Q") == answer


def test_a_row_that_was_skipped_stays_out_once_it_is_mended(tmp_path):
    recipe = recipe_for(tmp_path, [*pictured(), asked("Q", image="late.png")], "data.on_error=skip")
    train_model(recipe, [f"output={tmp_path / 'unbroken'}"])
    train_on(recipe, "", until=1)
    write_image(tmp_path / "late.png")
    assert (
        train_model(recipe).finished and "left out when the run began" in (tmp_path / "run/skipped.jsonl").read_text()
    )
    np.testing.assert_array_equal(metrics(tmp_path / "run", "loss"), metrics(tmp_path / "unbroken", "loss"))
