"""The features together, as docs/combinations.md lists them: from rows to a resumed, exported and served model."""

import json

import numpy as np
import pytest

import vlm
from tests.serve.servers import serving
from tests.support.clips import counting, write_clip
from tests.support.recipes import metrics
from tests.support.tiny.reference import Reference, picture
from vlm.serve.models import load_models
from vlm.weights.source import ModelSource

pytestmark = pytest.mark.slow
WEIGHTS = {"whole": [], "lora": ["train.lora.rank=2"], "nf4": ["train.lora.rank=2", "model.quantize=nf4"]}
QUESTION, LENGTH = "What is it?", 4


def write_rows(folder, objective, media):
    picture(60, 40).save(folder / "a.png")
    write_clip(folder / "a.mp4", counting(8))
    shown = {"video": "a.mp4"} if media == "video" else {"image": "a.png"}
    rows = []
    for at, word in enumerate(["red", "a dog", "two", "no"]):
        boxes = {"objects": {"ref": [word], "bbox": [[at, 2, 30, 20]]}} if media == "boxes" else {}
        answer = "<bbox>" if boxes else word
        answers = {"answer": answer} if objective in ("sft", "grpo") else {"chosen": answer, "rejected": "None."}
        if boxes and "chosen" in answers:
            answers = {"answer": answer, "rejected_objects": {"ref": [word], "bbox": [[40, 9, 55, 33]]}}
        rows.append(shown | boxes | answers | {"question": "Where is <ref-object>?" if boxes else f"Is it {word}?"})
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "rewards.py").write_text("def odd(prediction, row):\n    return float(sum(prediction.encode()) % 2)")
    return str(folder / "rows.jsonl")


def recipe_for(folder, model, implementation, objective, weights, media):
    rows = write_rows(folder, objective, media)
    train = {"objective": objective, "steps": 2, "batch_size": 2, "lr": 1e-2, "valid_every": 2, "shown_samples": 1}
    if objective == "grpo":
        train["grpo"] = {"group": 4, "max_new_tokens": LENGTH, "rewards": {f"{folder}/rewards.py:odd": 1}, "beta": 0.1}
    model = {"pretrained": str(model), "implementation": implementation}
    values = {"model": model, "data": {"train": rows, "valid": rows}, "train": train, "output": str(folder / "run")}
    return vlm.load_recipe(values, WEIGHTS[weights])


@pytest.mark.plots
@pytest.mark.parametrize(
    ("model_type", "implementation", "objective", "weights", "media"),
    [
        ("qwen3_vl", "native", "dpo", "nf4", "video"),
        ("qwen2_5_vl", "native", "simpo", "whole", "boxes"),
        ("internvl", "transformers", "grpo", "lora", "image"),
    ],
)
def test_a_run_resumes_exports_and_serves(tiny, tmp_path, model_type, implementation, objective, weights, media):
    recipe = recipe_for(tmp_path, tiny(model_type), implementation, objective, weights, media)
    unbroken = vlm.train_model(recipe.replace(output=str(tmp_path / "unbroken"))).output
    assert not vlm.train_model(recipe, callbacks=[lambda row: True]).finished
    run = vlm.train_model(recipe).output
    np.testing.assert_array_equal(metrics(run, "loss", "grad_norm"), metrics(unbroken, "loss", "grad_norm"))
    assert metrics(run, "grad_norm").any()

    image = picture(60, 40)
    answer = vlm.chat(run, QUESTION, [image], max_new_tokens=LENGTH)
    with serving(load_models(str(run))) as server:
        assert server.ask(image, QUESTION, max_tokens=LENGTH).strip() == answer.strip()

    exported = vlm.export_model(run, tmp_path / "exported")
    if weights == "nf4":  # an export has the original weights in their place
        answer = vlm.chat(exported, QUESTION, [image], max_new_tokens=LENGTH)
    assert Reference(exported).answer([image], QUESTION, LENGTH).strip() == answer.strip()


@pytest.mark.parametrize(
    ("implementation", "objective", "weights", "override", "named"),
    [
        ("transformers", "sft", "whole", "parallel.tp=2", "parallel.tp"),
        ("transformers", "dpo", "lora", "parallel.cp=2", "parallel.cp"),
        ("native", "grpo", "lora", "parallel.pp=2", "parallel.pp"),
        ("native", "grpo", "lora", "parallel.engine=deepspeed", "train.grpo.beta"),
        ("native", "dpo", "nf4", "parallel.tp=2", "parallel.tp"),
        ("native", "simpo", "nf4", "train.lora=null", "train.lora"),
    ],
)
def test_the_others_are_refused_before_any_weight_is_read(
    tiny, tmp_path, monkeypatch, implementation, objective, weights, override, named
):
    monkeypatch.delattr(ModelSource, "fill")
    recipe = recipe_for(tmp_path, tiny("qwen3_vl"), implementation, objective, weights, "image")
    with pytest.raises(vlm.InputError, match=named):
        vlm.train_model(recipe, [override])
