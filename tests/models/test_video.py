"""Training and answers with clips, against transformers alone."""

import json

import numpy as np
import pytest
import torch
import transformers
from packaging.version import Version
from torch.nn.functional import cross_entropy
from transformers.video_utils import VideoMetadata

from tests.models.stock.samples import first_step
from tests.support.clips import all_frames, write_clip
from tests.support.runs import assert_verified
from tests.support.tiny.reference import Reference, picture
from vlm import InputError, chat, check_data, evaluate_model, load_recipe, train_model
from vlm.recipe.schema import Recipe
from vlm.train.job import prepare

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        Version(transformers.__version__).release < (5, 27), reason="before 5.27, transformers misplaces Qwen's video"
    ),
]
ON_BOTH = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "smolvlm")
WITHOUT_VIDEO_PARTS = ("internvl",)  # in the template of its tiny model
FRAMES = [f"{index}.png" for index in range(3)]
ROWS = [
    {"video": "long.mp4", "question": "What happens?", "answer": "It turns."},
    {"video": FRAMES, "question": "And here?", "answer": "Nothing"},
    {"image": "0.png", "question": "Which colours?", "answer": "Many."},
]


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    write_clip(folder / "long.mp4", [np.asarray(picture(96, 64).rotate(7 * index)) for index in range(37)])
    for index, name in enumerate(FRAMES):
        picture(70, 100).rotate(40 * index).save(folder / name)
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    return folder


def recipe_for(model, media, folder, *overrides):
    train = {"steps": 1, "batch_size": 3, "precision": "fp32", "freeze": []}
    sections = {"model": {"pretrained": str(model)}, "data": {"train": str(media / "rows.jsonl")}, "train": train}
    return load_recipe(Recipe(**sections, output=str(folder / "run")), overrides)


def their_prompt(reference, media, row):
    if "image" in row:
        return reference.inputs([picture(70, 100)], row["question"])
    if row["video"] == FRAMES:
        frames, metadata = [picture(70, 100).rotate(40 * n) for n in range(3)], VideoMetadata(3, 2.0, duration=1.5)
        frames, metadata.frames_indices = np.stack(frames), [0, 1, 2]
    else:
        metadata = VideoMetadata(37, 10.0, duration=3.7, frames_indices=[0, 7, 14, 22, 29, 36])
        frames = all_frames(media / row["video"])[metadata.frames_indices]
    turns = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": row["question"]}]}]
    if reference.model.config.model_type in WITHOUT_VIDEO_PARTS:
        turns[0]["content"][0] = {"type": "text", "text": reference.processor.video_token}
    text = reference.processor.apply_chat_template(turns, add_generation_prompt=True, enable_thinking=False)
    options = {"video_metadata": [metadata], "do_sample_frames": False, "return_tensors": "pt"}
    return reference.processor(text=[text], videos=[[frames]], **options)


def their_losses(reference, prompt, targets):
    ids, length = torch.cat([prompt["input_ids"], targets[None]], 1), prompt["input_ids"].shape[1]
    columns = torch.arange(ids.shape[1]).clamp_max(length - 1)
    inputs = {key: each[:, columns] if each.shape == (1, length) else each for key, each in prompt.items()}
    return cross_entropy(
        reference.model(**inputs | {"input_ids": ids}).logits[0, length - 1 : -1], targets, reduction="none"
    )


@pytest.mark.parametrize(
    ("family", "implementation"),
    [
        *((family, each) for family in ON_BOTH for each in ("native", "transformers")),
        *((family, "auto") for family in WITHOUT_VIDEO_PARTS),
    ],
)
def test_the_loss_the_gradient_and_the_answers_equal_transformers(tiny, media, tmp_path, family, implementation):
    reference = Reference(tiny(family))
    recipe = recipe_for(tiny(family), media, tmp_path, f"model.implementation={implementation}")
    examples = sorted(prepare(recipe).dataset.step(1), key=lambda example: example.origin)
    prompts = [their_prompt(reference, media, row) for row in ROWS]
    targets = [torch.tensor(each.targets[each.targets >= 0]) for each in examples]
    wanted = torch.cat([their_losses(reference, *pair) for pair in zip(prompts, targets, strict=True)]).mean()
    wanted.backward()
    loss, gradients, _ = first_step(recipe, name=str)
    assert loss == pytest.approx(wanted.item(), rel=1e-5)
    theirs = [each.grad for each in reference.model.parameters() if each.grad is not None]
    norms = [float(torch.nn.utils.get_total_norm(each)) for each in (list(gradients.values()), theirs)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)

    run = train_model(load_recipe(recipe, ["train.lr=1e-12"])).output
    ids = reference.model.generate(**prompts[0], max_new_tokens=6, do_sample=False)[0, -6:]
    answer = reference.processor.tokenizer.decode(ids, skip_special_tokens=True).strip()
    assert chat(run, ROWS[0]["question"], videos=media / "long.mp4", max_new_tokens=6) == answer


@pytest.mark.parametrize("layout", ["model.implementation=native pp=2 cp=2", "dp=2 zero=3"])
def test_a_layout_equals_one_process(tiny, media, tmp_path, layout):
    assert_verified(recipe_for(tiny("qwen3_vl"), media, tmp_path), layout)


def test_a_model_keeps_its_sampling_for_check_and_eval(tiny, media, tmp_path):
    settings = ["model.video={fps: 1, max_frames: 2}", "train.steps=60", "train.lr=0.01"]
    recipe = recipe_for(tiny("qwen3_vl"), media, tmp_path, *settings)
    assert [len(each.images[0]) for each in check_data(recipe, samples=3).samples] == [2, 2, 1]
    run = train_model(recipe).output
    assert [len(each.images[0]) for each in check_data(recipe_for(run, media, tmp_path), samples=1).samples] == [2]
    assert evaluate_model(run, media / "rows.jsonl", metric="exact", out=tmp_path / "eval").score == 100
    assert (tmp_path / "eval" / "report.html").read_text().count("data:image/") == 3


def test_a_model_without_video_and_a_transformers_that_misplaces_it_are_refused(tiny, media, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="row 1: there is a video, but the model takes none"):
        prepare(recipe_for(tiny("gemma3"), media, tmp_path))
    monkeypatch.setattr("vlm.models.stock.media.transformers.__version__", "5.17.0")
    with pytest.raises(InputError, match="places Qwen's video wrongly"):
        prepare(
            recipe_for(tiny("qwen2_vl"), media, tmp_path, "data.max_length=999", "model.implementation=transformers")
        )
