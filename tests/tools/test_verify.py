"""Every layout against one process, in loss, gradient norm and every gradient, over several steps."""

from functools import partial

import pytest
import torch

from tests.support.ranks import run_ranks
from tests.support.recipes import shallow_recipe, tiny_recipe, write_conversations
from tests.support.runs import world_size
from vlm import load_recipe, verify_layout
from vlm.nn.parameters import local
from vlm.parallel.tensor import TensorParallel
from vlm.parallel.world import joined
from vlm.train.engine import TorchEngine
from vlm.train.job import prepare
from vlm.train.trainer import Trainer

pytestmark = pytest.mark.slow
TOWER = "train.freeze=[]"
LORA = "train.lora={rank: 3, parts: [language, vision]}"


def overrides(layout):
    """`dp=2 zero=3` as the recipe's keys."""
    return [word if "." in word.partition("=")[0] else f"parallel.{word}" for word in layout.split()]


def verdict_of(recipe, layout, *more, steps=3):
    recipe = load_recipe(recipe, [*overrides(layout), *more])
    prepare(recipe)  # so that the ranks find modules imported and caches filled
    return run_ranks(partial(verify_layout, steps=steps), world_size(recipe), recipe)[0]


@pytest.mark.parametrize(
    ("kind", "layout", "more"),
    [
        ("vlm", "dp=1", [TOWER]),
        ("vlm", "tp=2", [TOWER, "train.label_smoothing=0.1"]),
        ("vlm", "dp=2", [TOWER, "model.projector=llava"]),
        ("vlm", "dp=3 zero=1", [TOWER]),
        ("vlm", "dp=2 zero=2 offload=true", []),
        ("vlm", "dp=3 zero=3", []),
        ("vlm", "dp=2 tp=2 zero=3 sequence_parallel=true", [TOWER, "train.recompute=true"]),
        ("vlm", "pp=3", ["train.freeze=[vision, language]"]),
        ("vlm", "dp=2 pp=2 tp=2 zero=1 schedule=1f1b", [TOWER]),
        ("vlm", "dp=2 pp=2 zero=3 schedule=afab", []),
        ("vlm", "tp=2", [LORA]),
        ("vlm", "dp=2 pp=2 tp=2 zero=3 sequence_parallel=true", [LORA, "model.language.layers=2"]),
        ("llama", "tp=4", ["model.language.qk_norm=true", "model.language.tied=false"]),
        ("llama", "cp=2 pp=2 tp=2 zero=2 sequence_parallel=true", []),
        ("gpt2", "tp=2 pp=2 sequence_parallel=true", []),
        ("mamba", "dp=3 zero=3", []),
        ("mamba", "pp=2 tp=2", []),
    ],
)
def test_a_layout_trains_like_one_process(tmp_path, kind, layout, more):
    layers = load_recipe(recipe := tiny_recipe(tmp_path, kind), overrides(layout)).parallel.pp + 1
    verdict = verdict_of(recipe, layout, f"model.language.layers={layers}", *more)
    assert verdict.passed, str(verdict)
    assert verdict.largest_error < 1e-4


@pytest.mark.parametrize("layout", ["dp=2 zero=3", "dp=2 pp=2 zero=2"])
@pytest.mark.parametrize("image_counts", [(0, 2), (0, 0), (1,)], ids=["uneven images", "no image", "an idle rank"])
def test_ranks_without_images_or_targets_keep_in_step(tmp_path, layout, image_counts):
    data = write_conversations(tmp_path / "few", image_counts)
    verdict = verdict_of(shallow_recipe(tmp_path), layout, TOWER, f"data.train={data}", steps=2)
    assert verdict.passed, str(verdict)


def test_verify_names_the_parameter_when_an_all_reduce_is_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(TensorParallel, "on_stream", lambda self, weight: weight)
    verdict = verdict_of(tiny_recipe(tmp_path, "llama"), "tp=2 sequence_parallel=true")
    assert (verdict.passed, verdict.steps, verdict.mismatch) == (False, 1, "language.norm.weight")


def test_verify_notices_a_wrong_update_in_the_next_step(tmp_path, monkeypatch):
    update = TorchEngine.update
    monkeypatch.setattr(TorchEngine, "update", lambda self, number, factor: update(self, number, 1.01 * factor))
    verdict = verdict_of(tiny_recipe(tmp_path, "llama"), "tp=2")
    assert (verdict.passed, verdict.steps) == (False, 2)


def test_verify_drops_layers_that_one_process_cannot_hold(tmp_path, monkeypatch):
    monkeypatch.setattr("vlm.train.memory.host_memory", lambda: 2 * 3_000_000 / 0.7)
    verdict = verdict_of(tiny_recipe(tmp_path, "llama"), "tp=2")
    assert (verdict.passed, verdict.layers) == (True, 2)


def held_bytes(recipe):
    job = prepare(recipe, world_size(recipe))
    with joined(job.recipe.parallel) as world:
        trainer = Trainer(job, world)
        trainer.train(1, trainer.loader.step(1))
        moments = [shard.tensor for name, shard in trainer.engine.state().items() if ".exp_avg" in name]
        weights = [local(parameter) for parameter in trainer.model.parameters()]
        return torch.tensor([sum(each.untyped_storage().nbytes() for each in held) for held in (weights, moments)])


def test_parameter_and_optimizer_bytes_fall_with_the_layout(tmp_path):
    def largest(layout):
        sizes = ["model.language={base: llama-tiny, vocab_size: 512}"]
        recipe = load_recipe(tiny_recipe(tmp_path, "llama"), sizes + overrides(layout))
        return torch.stack(run_ranks(held_bytes, world_size(recipe), recipe)).amax(0)

    whole = largest("dp=1")
    for layout, share in {"dp=2": 1, "dp=2 zero=1": 1 / 2, "dp=2 tp=2 pp=2 zero=3": 1 / 8}.items():
        assert (largest(layout) / whole).tolist() == pytest.approx([share, share], rel=0.02), layout
