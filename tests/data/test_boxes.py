"""Boxes, from a row to each model's notation and back. Pillow and transformers say where they must end up."""

import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps
from transformers import AutoProcessor

from tests.support.tiny import save_tiny
from vlm import check_data, evaluate_model, load_recipe, score_predictions, train_model
from vlm.batch import IGNORE_INDEX
from vlm.data.boxes.notation import in_pixels
from vlm.data.conversation import Conversation
from vlm.data.formats.entry import read_conversation
from vlm.errors import InputError, RowError
from vlm.recipe.schema import Recipe
from vlm.weights.source import open_model

DOG = [40, 60, 200, 180]
ROW = {"image": "park.png", "question": "Where is <ref-object>?", "answer": "<bbox>"}
ROW["objects"] = {"ref": ["the dog"], "bbox": [DOG]}


def listed(*boxes, key="bbox_2d", label="the dog"):
    return json.dumps([{key: box, "label": label} for box in boxes])


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    Image.new("RGB", (400, 300), "blue").save(folder / "park.png")
    Image.new("RGB", (100, 200), "green").save(folder / "tall.png")
    return folder


def recipe_for(model, folder, photos, rows, *overrides):
    (folder / "rows.json").write_text(json.dumps(rows))
    data = {"train": str(folder / "rows.json"), "images": str(photos)}
    model = model if isinstance(model, dict) else {"pretrained": str(model)}
    return load_recipe(Recipe(model=model, data=data, output=str(folder / "run")), overrides)


def changed(row=ROW, **objects):
    return row | {"objects": row["objects"] | objects}


@pytest.mark.parametrize(
    ("family", "answer"),
    [
        ("qwen2_vl", "<|object_ref_start|>the dog<|object_ref_end|><|box_start|>(100,200),(500,600)<|box_end|>"),
        ("qwen3_vl", listed([100, 200, 500, 600])),
        ("internvl", "<ref>the dog</ref><box>[[100, 200, 500, 600]]</box>"),
        ("paligemma", "<loc0205><loc0102><loc0614><loc0512> the dog"),
        ("gemma4", listed([200, 100, 600, 500], key="box_2d")),
    ],
)
def test_a_model_is_taught_its_own_notation_and_is_read_back(tiny, tmp_path, photos, family, answer):
    (sample,) = check_data(recipe_for(tiny(family), tmp_path, photos, [ROW]), samples=1).samples
    assert sample.learned == [answer]
    whole = read_conversation(ROW, photos)
    asked = Conversation(whole.turns[:1], objects=whole.objects)
    assert open_model(tiny(family)).processor.in_pixels(answer, asked) == listed(DOG)


@pytest.mark.parametrize("cap", [60, 12])
def test_qwen2_5_counts_in_the_pixels_that_its_processor_makes(tiny, tmp_path, photos, cap):
    recipe = recipe_for(tiny("qwen2_5_vl"), tmp_path, photos, [ROW], f"model.max_image_tokens={cap}")
    resizer = AutoProcessor.from_pretrained(tiny("qwen2_5_vl")).image_processor
    size = {"shortest_edge": 784, "longest_edge": cap * 28**2}
    _, height, width = resizer(Image.open(photos / "park.png"), size=size)["image_grid_thw"][0].tolist()
    wanted = [round(14 * side * share) for side, share in zip((width, height) * 2, (0.1, 0.2, 0.5, 0.6), strict=True)]
    assert check_data(recipe, samples=1).samples[0].learned == [listed(wanted)]


def test_the_notations_tokens_are_tokens_in_the_question_too(tmp_path, photos):
    folder, tags = save_tiny("internvl", tmp_path), ["<ref>", "</ref>", "<box>", "</box>"]
    stock = AutoProcessor.from_pretrained(folder)
    stock.tokenizer.add_tokens(tags, special_tokens=True)
    stock.save_pretrained(folder)
    processor, ids = open_model(folder).processor, stock.tokenizer.convert_tokens_to_ids(tags)
    example = processor.encode(read_conversation(ROW, photos), None)
    assert [each for each in example.ids if each in ids] == ids[:2] + ids
    assert [each for each in example.targets[example.targets != IGNORE_INDEX] if each in ids] == ids


@pytest.mark.parametrize(
    ("answer", "names", "wanted"),
    [
        ("<ref-object><bbox><bbox>", ["a"], listed(DOG, [1, 2, 3, 4], label="a")),
        (
            "```json\n[\n\t" + ",\n\t".join(['{"bbox_2d": <bbox>, "label": "<ref-object>"}'] * 2) + "\n]\n```",
            ['6" nail'] * 2,
            listed(DOG, [1, 2, 3, 4], label='6" nail'),
        ),
        ("<ref-object> is at <bbox>, not <bbox>.", ["<bbox>"], f"<bbox> is at {DOG}, not [1, 2, 3, 4]."),
        ('{"what": "<ref-object>", "at": [<bbox>, <bbox>]}', ['"'], f'{{"what": "\\"", "at": [{DOG}, [1, 2, 3, 4]]}}'),
    ],
)
def test_marks_are_filled_in_order(photos, answer, names, wanted):
    row = changed(ROW | {"question": "Find.", "answer": answer}, ref=names, bbox=[DOG, [1, 2, 3, 4]])
    assert in_pixels(read_conversation(row, photos)).turns[-1].text == wanted


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(5, 8), st.lists(st.integers(0, 59), min_size=4, max_size=4), st.booleans())
def test_boxes_from_before_a_rotation_turn_with_their_photo(photos, orientation, numbers, is_stored):
    (x1, x2), (y1, y2) = sorted(numbers[:2]), sorted(numbers[2:])
    photo, exif = Image.new("L", (90, 60)), Image.Exif()
    photo.paste(255, box := (x1, y1, x2 + 1, y2 + 1))
    exif[ExifTags.Base.Orientation] = orientation
    photo.save(photos / "turned.png", exif=exif)
    upright = list(ImageOps.exif_transpose(Image.open(photos / "turned.png")).getbbox())
    objects = {"bbox": [list(box)], "width": 90, "height": 60} if is_stored else {"bbox": [upright]}
    row = changed(ROW | {"image": "turned.png"}, **objects)
    assert in_pixels(read_conversation(row, photos)).turns[-1].text == listed(upright)


def test_boxes_find_their_own_image_in_pixels_or_fractions(tiny, photos):
    row = ROW | {"image": ["park.png", "tall.png"], "answer": "<bbox><bbox>"}
    processor = open_model(tiny("qwen3_vl")).processor
    for objects in ({"bbox": [[10, 40, 50, 120], DOG]}, {"bbox": [[0.1, 0.2, 0.5, 0.6]] * 2, "bbox_type": "norm1"}):
        whole = read_conversation(changed(row, image_id=[1, 0], **objects), photos)
        assert (answer := processor.filled(whole).turns[-1].text) == listed(*[[100, 200, 500, 600]] * 2)
        asked = Conversation(whole.turns[:1], objects=whole.objects)
        assert processor.in_pixels(answer, asked) == listed([10, 40, 50, 120], DOG)


@pytest.mark.parametrize("fit", ["stretch", "crop", "pad"])
def test_the_box_that_is_taught_is_the_one_that_check_draws(tmp_path, photos, fit):
    vision = {"base": "vit-tiny", "image_size": 200, "patch_size": 50}
    model = {"vision": vision, "language": "llama-tiny", "projector": "llava", "image_fit": fit}
    rows = [changed(bbox=[[80, 60, 200, 180]])]
    (sample,) = check_data(recipe_for(model, tmp_path, photos, rows), samples=1).samples
    pixels = np.asarray(sample.images[0][0]).astype(int)
    drawn = Image.fromarray((pixels[..., 0] > 170) & (pixels[..., 1] < 120)).getbbox()
    assert json.loads(sample.learned[0])[0]["bbox_2d"] == pytest.approx([5 * each for each in drawn], abs=8)


@pytest.mark.parametrize(
    ("objects", "reason"),
    [
        ({"bbox": [[40, 60, 200, 302]]}, "lies outside its image of 400 × 300"),
        ({"bbox": [[200, 180, 40, 60]]}, "ends with a width and a height"),
        ({"bbox": [DOG, DOG]}, "has 1 of <bbox>, and objects.bbox has 2"),
        ({"ref": []}, "objects.ref has 0"),
        ({"bbox": [[1, 2, "wide", 4]]}, "where numbers belong"),
        ({"bbox_type": "norm1"}, "spans 0 to 1"),
        ({"image_id": [1]}, "one of the row's 1 images"),
        ({"width": [300], "height": [400]}, "for an image of 300 × 400 pixels"),
    ],
)
def test_a_bad_box_names_its_row(tiny, tmp_path, photos, objects, reason):
    (problem,) = check_data(recipe_for(tiny("qwen3_vl"), tmp_path, photos, [ROW, changed(**objects)])).problems
    assert problem.row == 2
    assert reason in problem.reason


def test_a_box_that_is_cropped_off_is_refused(stock, photos):
    with pytest.raises(RowError, match="crops off"):
        open_model(stock("llava")).processor.encode(read_conversation(changed(bbox=[[0, 0, 30, 30]]), photos), None)


@pytest.mark.slow
def test_a_coco_file_trains_and_is_scored_in_its_own_pixels(tiny, tmp_path, photos):
    images = [{"id": 7, "file_name": "park.png", "width": 400, "height": 300}, {"id": 9, "file_name": "tall.png"}]
    annotations = [
        {"id": 1, "image_id": 7, "category_id": 18, "bbox": [40.0, 60, 160, 120], "segmentation": [[1, 2]]},
        {"id": 2, "image_id": 7, "category_id": 18, "bbox": [0, 0, 9, 9], "iscrowd": 1},
    ]
    coco = {"images": images, "annotations": annotations, "categories": [{"id": 18, "name": "the dog"}]}
    settings = ["train.steps=100", "train.lr=0.01", "train.batch_size=2", "data.questions_per_image=1"]
    recipe = recipe_for(tiny("qwen2_vl"), tmp_path, photos, coco, *settings)
    run, file = train_model(recipe).output, tmp_path / "rows.json"
    result = evaluate_model(run, file, metric="exact", images=photos, out=tmp_path / "eval", wrong_images=True)
    rows = [json.loads(line) for line in (tmp_path / "eval" / "predictions.jsonl").read_text().splitlines()]
    assert [(row["question_id"], row["prediction"]) for row in rows] == [(7, listed(DOG)), (9, "None.")]
    assert result.score == 100
    assert re.search(r"\[10, 40, 50, 120\]", (tmp_path / "eval" / "wrong-images.jsonl").read_text())
    (bare := tmp_path / "bare.json").write_text(json.dumps([{"id": 7, "prediction": listed(DOG)}]))
    assert score_predictions(bare, "exact", answers=file, images=photos).score == 50


def test_rows_with_marks_are_paired_with_those_that_an_evaluation_wrote(photos):
    predicted = [ROW | {"prediction": listed(DOG)}]
    evaluated = [
        {"image": "park.png", "question": "Where is the dog?", "prediction": "None.", "answers": [listed(DOG)]}
    ]
    assert score_predictions(predicted, against=evaluated, images=photos).against.difference == 100
    assert score_predictions([evaluated[0] | {"prediction": listed(DOG)}], answers=[ROW], images=photos).score == 100


@pytest.mark.parametrize("answers", [None, [ROW]])
def test_boxes_that_are_scored_without_their_images_say_so(tmp_path, answers):
    with pytest.raises(InputError, match=r"row 1: the image .*park\.png is missing"):
        score_predictions([ROW | {"prediction": listed(DOG)}], answers=answers, images=tmp_path)
