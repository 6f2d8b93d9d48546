"""The figures of the progress line."""

import re
from contextlib import closing

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.support.recipes import tiny_recipe
from vlm import load_recipe, train_model
from vlm.train.hardware import peak_rate
from vlm.train.ranks import run_on_ranks
from vlm.train.trainer import Trainer
from vlm.train.usage import FlopCounter, describe_usage


def counted(job, world):
    trainer = Trainer(job, world)
    with closing(trainer.loader), FlopCounterMode(display=False) as theirs:
        ours = FlopCounter(trainer.model, world.tp)
        ours.start(step := trainer.loader.step(1))
        trainer.engine.backward(step)
    products = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_)
    return ours.flops, sum(theirs.get_flop_counts()["Global"].get(each, 0) for each in products)


@pytest.mark.parametrize("setting", ["train.freeze=[]", "train.lora.rank=2", "stock"])
def test_the_count_is_near_pytorchs_own(tmp_path, tiny, setting):
    recipe = load_recipe(tiny_recipe(tmp_path), ["model.language.layers=8", "train.token_budget=null"])
    recipe = (
        recipe.replace(model={"pretrained": tiny("gemma3")}) if setting == "stock" else load_recipe(recipe, [setting])
    )
    ours, theirs = run_on_ranks(counted, recipe)
    assert ours == pytest.approx(theirs, rel=0.05)


def test_weights_in_four_bits_count_like_any_others(tmp_path, stock):
    recipe = load_recipe(
        tiny_recipe(tmp_path, "llama").replace(model={"pretrained": stock("llama")}), ["train.lora.rank=2"]
    )
    assert run_on_ranks(counted, load_recipe(recipe, ["model.quantize=nf4"]))[0] == run_on_ranks(counted, recipe)[0]


@pytest.mark.parametrize(
    ("gpu", "precision", "rate"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16", 989e12),
        ("NVIDIA H100 PCIe", "fp8", 1512e12),
        ("NVIDIA A100-SXM4-80GB", "bf16", 312e12),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bf16", None),
        ("NVIDIA RTX A4000", "bf16", None),
        ("NVIDIA H200", "fp32", None),
    ],
)
def test_a_gpu_is_known_by_its_name(monkeypatch, gpu, precision, rate):
    assert peak_rate(gpu, precision) == rate
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: gpu)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 3 << 29)
    expected = "1.5 GiB  40% of peak" if rate else "1.5 GiB  2.0 TFLOP/s"
    assert describe_usage(torch.device("cuda"), precision, 0.4 * rate if rate else 2e12) == expected


def test_a_log_gets_the_last_progress_line_with_the_memory(tmp_path, caplog):
    with caplog.at_level("INFO", "vlm"):
        train_model(tiny_recipe(tmp_path, "llama"), ["train.steps=1"])
    assert re.search(r"Training 1/1  loss [\d.]+  [\d,]+ tokens/s  [\d.]+ GiB\n", caplog.text)
