"""A micro-batch's tokens and images divided among ranks. test_video.py has a clip."""

import numpy as np
import pytest
import torch

from tests.models.test_qwen_vl import native
from tests.objectives.support import recipe_for
from tests.support.recipes import metrics, tiny_recipe
from tests.support.runs import KEYS, assert_verified, train_on, with_layout
from vlm import InputError, load_recipe
from vlm.data.packing import group_examples, pack
from vlm.parallel.context import ContextParallel
from vlm.train.job import prepare
from vlm.train.metrics import read_rows
from vlm.train.stretch import own_stretch

pytestmark = pytest.mark.slow
TWO_BLOCKS = "model.language.layers=2"


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        # Packed, with shared prefixes. Three key heads are repeated, and some ranks get no image or no target.
        ("vlm", f"cp=2 zero=3 train.freeze=[] train.recompute=true {TWO_BLOCKS}"),
        ("gpt2", f"cp=2 {TWO_BLOCKS}"),  # three heads, and so a blank one
        ("mamba", "cp=4 data.max_length=7 train.token_budget=7 train.batch_size=2"),  # two tokens each, and four taps
        ("llama", "cp=2 model.language=dragon-tiny model.language.pattern=gT model.language.width=32"),
    ],
)
def test_a_layout_equals_one_process(tmp_path, kind, layout):
    assert_verified(tiny_recipe(tmp_path, kind), layout, steps=1)


def test_delta_net_and_divided_experts_balance_as_in_one_process(tiny, tmp_path):
    recipe = native(tiny("qwen3_5_moe"), tmp_path, "train.freeze=[]", "train.balance_loss=0.5")
    assert_verified(recipe, "cp=2 ep=2", steps=1)


@pytest.mark.parametrize("objective", ["dpo", "grpo"])
def test_an_answer_may_lie_on_several_ranks(tmp_path, objective):
    assert_verified(recipe_for(tmp_path, objective), "cp=2", steps=1)


def test_each_image_goes_through_the_tower_on_one_rank(tmp_path):
    job = prepare(tiny_recipe(tmp_path))
    batch = pack(group_examples([*job.dataset.step(1)], True), job.source.processor.pixels, 3)
    ranks = [ContextParallel(3, rank) for rank in range(3)]
    shares = [own_stretch(batch, None, cp, job.source.config, torch.device("cpu"))[0].images.pixels for cp in ranks]
    assert torch.equal(torch.cat(shares), batch.images.pixels)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_a_run_moves_between_layouts_with_its_validation_and_answers(tmp_path):
    decoder = "model.language={base: moe-tiny, width: 32, layers: 1, experts: {count: 6, width: 8}}"
    settings = ["train.steps=3", "train.valid_every=1", "data.valid_fraction=0.2", "train.shown_samples=1"]
    recipe = tiny_recipe(tmp_path)
    recipe = load_recipe(load_recipe(recipe, ["model.language=moe-tiny"]), [decoder, *settings])
    for layout, until in (("dp=4 ep=2 zero=1", 1), ("cp=2 zero=3", 2), ("ep=3", None)):
        moved = train_on(recipe, layout, until).output
    unbroken = train_on(recipe, f"dp=1 output={tmp_path}/unbroken").output
    keys = *KEYS, "valid_loss", "balance_loss", "expert_load"
    np.testing.assert_allclose(metrics(moved, *keys), metrics(unbroken, *keys), rtol=1e-4)
    assert read_rows(moved / "samples.jsonl") == read_rows(unbroken / "samples.jsonl") != []


def test_more_ranks_than_heads_are_refused(tmp_path):
    with pytest.raises(InputError, match="cp=4 × tp=2 is more than the decoder's 6 heads"):
        prepare(with_layout(tiny_recipe(tmp_path), "cp=4 tp=2"))
