"""Recipes that train, but not as their authors may think."""

import re

import pytest

from vlm import Recipe, load_recipe
from vlm.console import log
from vlm.train.job import prepare

RECIPE = """
model: {language: {width: 16, layers: 2, heads: 2, mlp_width: 32}}
data: {train: a.txt, max_length: 16}
train: {steps: 10, lr: 0.1}
"""


@pytest.fixture
def warned(tmp_path, monkeypatch):
    """The warnings about a recipe, which is loaded twice as by the command."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("To be, or not to be. " * 200)
    (tmp_path / "mine.yaml").write_text(RECIPE)

    def warnings(*overrides, recipe="mine.yaml"):
        monkeypatch.setattr(log, "warning", (said := []).append)
        prepare(load_recipe(load_recipe(recipe, overrides)))
        return said

    return warnings


def ignored(warnings):
    (message,) = warnings
    return set(re.findall(r"(?:model|data|train)\.[\w.]+(?=[,:])", message))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("warmup_steps=10", "train.warmup_steps=10 .* 10 steps"),
        ("decay_start=10", "train.decay_start=10 .* never falls"),
        ("warmup_steps=5 decay_start=2", "train.decay_start=2 .* jumps"),
        ("warmup_fraction=0.5 decay_start=2", "train.decay_start=2 .* jumps"),
        ("warmup_steps=5 decay_start=5", None),
        ("warmup_steps=9", None),
    ],
)
def test_a_schedule_that_cannot_work(warned, settings, message):
    warnings = warned(*(f"train.{each}" for each in settings.split()))
    assert [bool(re.match(message, each)) for each in warnings] == ([True] if message else [])


@pytest.mark.parametrize(
    ("used", "idle"),
    [
        ("pattern=T dragon.tpa_rank=2", "kv_heads=1 qk_norm=true qkv_bias=true out_bias=true dragon.delta_heads=1"),
        ("mup=true unit_scaling.tau=0.3 kv_heads=1", "init_std=0.1"),
        ("init_std=0.1 rope_theta=100", "unit_scaling.tau=0.3 mamba.d_state=4 dragon.gate_offset=1 max_positions=8"),
        ("pattern=am mamba.d_state=4 positions=learned max_positions=16", "rope_theta=100"),
    ],
)
def test_keys_of_the_decoder_that_it_ignores(warned, used, idle):
    used, idle = ([f"model.language.{each}" for each in keys.split()] for keys in (used, idle))
    assert not warned(*used)
    assert ignored(warned(*used, *idle)) == {each.partition("=")[0] for each in idle}


def test_keys_of_the_data_that_it_ignores(warned):
    assert not warned("train.valid_every=2", "data.valid_fraction=0.1")
    warnings = warned("train.valid_every=2", "data.stages=[{start: 2, train: [{path: a.txt, split: a, subset: b}]}]")
    assert ignored(warnings) == {"train.valid_every", "data.stages.0.train.0.split", "data.stages.0.train.0.subset"}


def test_only_the_users_own_keys_are_reported(warned, tmp_path):
    shipped = ["data.train=a.txt", "data.valid_fraction=0", "model.language.mup=true", "train.lr=1"]
    shipped += ["train.weight_decay=0", "model.language.pattern=T"]
    assert not warned(*shipped, recipe="pretrain-llama")
    assert ignored(warned(*shipped, "train.valid_every=2", recipe="pretrain-llama")) == {"train.valid_every"}

    built = Recipe(model={"language": "llama-tiny"}, data={"train": "a.txt"}, train={"valid_every": 2})
    assert ignored(warned(recipe=built)) == {"train.valid_every"}
    for name in ("recipe.yaml", ".recipe.yaml"):
        prepare(load_recipe(built).replace(output=str(tmp_path / "run"))).recipe.save(tmp_path / "run" / name)
    assert not warned(recipe="run/recipe.yaml")
