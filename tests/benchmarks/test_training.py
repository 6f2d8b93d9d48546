"""The training benchmark needs a GPU, so its parts run here on small models, and nothing is timed."""

import json
from contextlib import closing
from dataclasses import replace

import pytest

from benchmarks import product
from benchmarks.results import save
from benchmarks.training import Case, table
from benchmarks.workloads import WORKLOADS
from vlm import load_recipe
from vlm.models.processors import collator_for
from vlm.parallel.world import joined
from vlm.recipe.schema import ParallelSection

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("name", "setting"), [("vqa-1b", "bf16"), ("llava-7b-align", "fp8"), ("llama-1b", "default")])
def test_the_trainer_counts_the_tokens_that_the_benchmark_does(monkeypatch, name, setting):
    monkeypatch.setattr("vlm.train.trainer.collator_for", lambda *given: collator_for(*given[:3], may_use_gpu=True))
    workload = replace(WORKLOADS[name], decoder="llama-tiny", samples=2, text=(24, 0.4, 8, 32))
    recipe = product.recipe_for(workload, setting, small=True)
    if workload.images:
        recipe = load_recipe(recipe, [f"model.vision.{key}=32" for key in ("width", "mlp_width")])
    with joined(ParallelSection()) as world:
        trainer = product.build(workload, recipe, world)
        with closing(trainer.loader):
            assert len(product.time_steps(trainer, steps=1)) == 1
            assert "ms in all" in product.profile_step(trainer, 2)
            steps = [trainer.loader.step(number) for number in (3, 4)]
    assert [step.tokens for step in steps] == [workload.tokens] * 2
    images = [key for step in steps for batch in step.batches if batch.images for key in batch.images.keys]
    assert len(set(images)) == 2 * workload.images


def test_rows_have_their_peer_and_keep_other_workloads(tmp_path):
    def result(rate, micro_batch=None):
        return {"tokens_per_s": rate, "peak_gib": 1.0, "micro_batch": micro_batch, "precision": "bf16"}

    path = tmp_path / "results.json"
    path.write_text(json.dumps([{"workload": name, "precision": "bf16"} for name in ("vqa-1b", "llava-7b")]))
    results = {
        Case("vqa-1b", "bf16"): result(50),  # its peer failed
        Case("llava-7b", "peer"): result(12, micro_batch=3),
        Case("llava-7b", "bf16"): result(14),
        Case("llava-7b", "default"): result(13),
    }
    save(table(results), path)
    kept, row = json.loads(path.read_text())
    assert kept == {"workload": "vqa-1b", "precision": "bf16"}
    assert (row["tokens_per_s"], row["peer_tokens_per_s"], row["peer_micro_batch"]) == (14, 12, 3)
    assert row["fp32_state_tokens_per_s"] == 13
