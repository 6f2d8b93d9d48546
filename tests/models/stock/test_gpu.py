"""Compiled blocks and our attention inside transformers' modules, against its plain ones on the same GPU."""

import pytest
import torch

from tests.models.stock.samples import SAMPLES, first_step, recipe_for
from tests.support.compare import assert_same_tensors
from tests.support.tiny.reference import Reference
from vlm import chat, load_recipe
from vlm.models.stock import probe

pytestmark = pytest.mark.gpu
PICTURED = [each for each in SAMPLES if each[0]]


@pytest.mark.parametrize(
    ("family", "setting", "arrangement"),
    [
        ("qwen3_vl", "train.freeze=[]", "packed"),
        ("qwen3_vl_moe", "train.lora.rank=4", "packed"),
        ("gemma3", "train.lora.rank=4", "packed"),
        ("gemma4", "train.recompute=true", "packed"),
        ("lfm2_vl", "train.lora.rank=4", "padded"),
    ],
)
def test_a_compiled_step_is_close_to_transformers(tiny, tmp_path, monkeypatch, family, setting, arrangement):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    recipe = recipe_for(tiny(family), tmp_path, setting, samples=PICTURED)
    plain = first_step(load_recipe(recipe, ["train.optimizer_state=fp32", "train.compile=false", "train.pack=false"]))
    # The tiny Gemma 4 attends so sharply that bf16 scrambles its gradients, in transformers too.
    precision, tolerance = ("fp32", 0.01) if family == "gemma4" else ("bf16", 0.4)
    monkeypatch.setitem(probe.ROUNDING, torch.float32, 2e-3)  # and a GPU's fp32 would not pass even for padding
    fast = first_step(load_recipe(recipe, [f"train.precision={precision}", "train.compile=true"]))
    reference = Reference(tiny(family))
    assert plain[0] == pytest.approx(reference.loss(PICTURED), rel=1e-4)
    assert fast[0] == pytest.approx(plain[0], rel=2e-2)
    assert_same_tensors(fast[1], plain[1], rtol=tolerance)
    assert fast[2] == arrangement
    images, question, _ = PICTURED[0]
    answer = chat(tiny(family), question, images, max_new_tokens=4, precision="fp32")
    assert answer == reference.answer(images, question, 4).strip()
    chat(tiny(family), question, images, max_new_tokens=4, precision="bf16")
