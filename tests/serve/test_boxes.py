import pytest

from tests.serve.servers import user
from tests.support.tiny.reference import picture
from vlm.models.boxes import notation_of

DOG = {"image": 0, "corners": [40, 60, 200, 180], "label": "the dog"}


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        ("qwen3_vl", '```json\n[{"bbox_2d": [100, 200, 500, 600], "label": "the dog"}]\n```', [DOG]),
        ("qwen3_vl", "It is at [100, 200, 500, 600], of [1, 2].", [DOG | {"label": None}]),
        ("qwen3_vl", '{"label": "the dog", "point_2d": [100, 200]}', [DOG | {"corners": [40, 60]}]),
        ("qwen2_vl", "<|object_ref_start|>the dog<|object_ref_end|><|box_start|>(100,200),(500,600)<|box_end|>", [DOG]),
        ("internvl", "<ref>the dog</ref><box>[[100, 200, 500, 600]]</box>", [DOG]),
        ("internvl", "<ref>the dog</ref><box>[[100, 200, 500, 600], [100, 200, 500, 600]]</box>", [DOG, DOG]),
        ("qwen3_vl", "[-4, 200, 500, 600]", [DOG | {"corners": [0, 60, 200, 180], "label": None}]),
        ("paligemma", "<loc0205><loc0102><loc0614><loc0512> the dog", [DOG]),
        ("gemma4", '[{"box_2d": [200, 100, 600, 500], "label": "the dog"}]', [DOG]),
        ("gemma4", "<bbox>[200, 100, 600, 500]", [DOG | {"label": None}]),
        ("qwen2_vl", "[100, 200, 500, 600]", []),
    ],
)
def test_the_manuals_notations_come_back_in_pixels(stage, qwen, monkeypatch, family, text, expected):
    monkeypatch.setattr(qwen[0].processor.media, "notation", notation_of(family))
    stage.script.text = text
    (choice,) = stage.create(picture(400, 300), "Where?", extra_body={"boxes": True}).choices
    assert (choice.message.content, choice.boxes) == (text, expected)


def test_boxes_lie_in_the_first_of_the_latest_images(stage):
    stage.script.text, done = "<|box_start|>(100,200),(500,600)<|box_end|>", {"role": "assistant", "content": "Yes."}
    messages = [user(picture(60, 60)), done, user(picture(400, 300), picture(90, 60)), done, user("Where?")]
    assert stage.create(messages=messages, extra_body={"boxes": True}).choices[0].boxes == [
        DOG | {"image": 1, "label": None}
    ]
    assert stage.create("Where?", extra_body={"boxes": True}).choices[0].boxes == []
