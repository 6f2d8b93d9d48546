"""Experts divided among data-parallel ranks."""

from functools import partial

import pytest
import torch

from tests.models.test_experts import pretraining
from tests.models.test_qwen_vl import native
from tests.support.runs import assert_verified, with_layout
from vlm import InputError
from vlm.nn.experts import Gate
from vlm.train import trainer
from vlm.train.job import prepare

pytestmark = pytest.mark.slow


def mixture(folder, *overrides):
    return pretraining(
        folder, "train.lr=0.01", *overrides, layers=2, experts={"count": 6, "width": 7, "shared_width": 5}
    )


@pytest.mark.parametrize(
    "layout",
    [
        "dp=4 ep=2 zero=3 train.recompute=true",  # three experts on two shards, which split another dimension
        "ep=2 tp=2 sequence_parallel=true",
    ],
)
def test_a_layout_equals_one_process(tmp_path, layout):
    assert_verified(mixture(tmp_path), layout)


def test_adapters_of_a_published_mixture_train_in_a_pipeline(tiny, tmp_path):
    recipe = native(tiny("qwen3_vl_moe"), tmp_path, "train.token_budget=90", "train.lora.rank=2", "train.lr=0.02")
    assert_verified(recipe, "ep=2 pp=2 zero=3 train.balance_loss=0.5")


def test_ranks_with_no_sample_or_no_chosen_expert_keep_in_step_when_compiled(tmp_path, monkeypatch):
    scores = Gate.forward
    monkeypatch.setattr(Gate, "forward", lambda *args: (y := scores(*args)) - 9.0 * (torch.arange(y.shape[1]) > 2))
    monkeypatch.setattr(trainer, "compile_blocks", partial(trainer.compile_blocks, backend="aot_eager"))
    assert_verified(mixture(tmp_path, "train.batch_size=1", "model.language.layers=1"), "ep=2 train.compile=true", 1)


@pytest.mark.parametrize(
    ("layout", "named"),
    [
        ("ep=4", "does not divide a block's 6 experts"),
        ("ep=2 dp=3", "does not divide parallel.dp=3"),
        ("ep=2 engine=deepspeed", "Remove parallel.ep=2"),
        ("ep=2 model.language=llama-tiny", "this one has none"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, layout, named):
    with pytest.raises(InputError, match=named):
        prepare(with_layout(mixture(tmp_path), layout))


@pytest.mark.parametrize("key", ["ep", "cp"])
def test_transformers_modules_are_refused(tiny, tmp_path, key):
    with pytest.raises(InputError, match=f"parallel.{key} needs a native model"):
        prepare(with_layout(native(tiny("qwen3_vl_moe"), tmp_path), f"{key}=2 model.implementation=transformers"))
