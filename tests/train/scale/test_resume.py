"""A run that is stopped, killed or damaged, and carried on, against one that never was."""

import os
import random
import resource
import signal
import threading

import numpy as np
import pytest

from tests.support.compare import assert_same_tensors
from tests.support.jobs import Job
from tests.support.recipes import metrics, shallow_recipe, write_conversations
from tests.support.runs import KEYS, train_on
from vlm import load_recipe, train_model
from vlm.weights import saving
from vlm.weights.saving import latest_checkpoint

pytestmark = pytest.mark.slow


def unbroken_run(recipe, layout="dp=1"):
    return train_on(recipe, f"{layout} output={recipe.output}-unbroken").output


def final_state(run):
    """Weights and moments."""
    tensors = latest_checkpoint(run / "checkpoints").tensors
    return {name: each.read(tuple(slice(0, size) for size in each.shape)) for name, each in tensors.items()}


def test_stopping_twice_across_epochs_changes_nothing(tmp_path):
    data = write_conversations(tmp_path / "ten", [1, 0, 1, 2, 1, 1, 0, 1, 1, 1])
    recipe = load_recipe(shallow_recipe(tmp_path), [f"data.train={data}", "train.batch_size=2", "train.steps=12"])
    results = [train_on(recipe, "dp=1", until) for until in (7, 9, None)]
    assert [(each.step, each.finished) for each in results] == [(7, False), (9, False), (12, True)]
    np.testing.assert_array_equal(metrics(tmp_path / "run", *KEYS), metrics(unbroken_run(recipe), *KEYS))


def test_tied_embeddings_and_their_moments_move_from_tp_to_dp(tmp_path):
    recipe = load_recipe(shallow_recipe(tmp_path, "llama"), ["train.steps=5"])
    train_on(recipe, "tp=2", until=2)
    moved, unbroken = train_on(recipe, "dp=2").output, unbroken_run(recipe)
    np.testing.assert_allclose(metrics(moved, *KEYS), metrics(unbroken, *KEYS), rtol=1e-4)
    found, wanted = final_state(moved), final_state(unbroken)
    for kind in (".weight", ".exp_avg", ".exp_avg_sq"):  # each on its own scale
        names = [name for name in wanted if name.endswith(kind)]
        assert_same_tensors({name: found[name] for name in names}, {name: wanted[name] for name in names})


def kill_job():
    os.killpg(0, signal.SIGKILL)


def killed_soon_after(step, seconds):
    return lambda number, rank: threading.Timer(seconds, kill_job).start() if (number, rank) == (step, 0) else None


def killed_inside(function, step):
    """In the first save from `step` on: before the shards are on disk, or before they are published."""
    return lambda number, rank: setattr(saving, function, lambda *_: kill_job()) if number == step else None


@pytest.mark.parametrize(
    ("layouts", "tolerance"),
    [
        (["dp=2 zero=3"] * 6, 0),
        (["dp=2", "tp=2 sequence_parallel=true", "pp=2", "dp=3 zero=2", "dp=1", "dp=2 pp=2 zero=1"], 1e-4),
    ],
    ids=["one layout", "changing layouts"],
)
def test_kill_9_at_any_moment_costs_only_time(tmp_path, layouts, tolerance):
    settings = ["train.freeze=[]", "train.steps=12", "train.batch_size=3", "train.checkpoint_every=2"]
    recipe = load_recipe(shallow_recipe(tmp_path), settings)
    delay = random.Random(len(set(layouts)))
    kills = [
        killed_soon_after(1, delay.uniform(0, 0.1)),
        killed_inside("seal", 4),
        killed_soon_after(6, delay.uniform(0, 0.1)),
        killed_inside("publish", 9),
        killed_inside("remove", 10),
    ]
    for layout, kill in zip(layouts, kills, strict=False):
        job = Job(recipe, layout, kill)
        assert job.exit_code() == -signal.SIGKILL, job.output
    job = Job(recipe, layouts[-1])
    assert job.exit_code() == 0, job.output
    assert "Resuming from step" in job.output

    unbroken = unbroken_run(recipe, "dp=1" if tolerance else layouts[0])
    np.testing.assert_allclose(metrics(job.run, *KEYS), metrics(unbroken, *KEYS), rtol=tolerance)
    assert_same_tensors(final_state(job.run), final_state(unbroken), rtol=10 * tolerance)
    assert not list(job.run.glob("checkpoints/.*"))


@pytest.mark.parametrize(("damage", "reason"), [("delete", "is missing"), ("flip", "fails its checksum")])
def test_a_damaged_newest_checkpoint_is_passed_over_with_a_reason(tmp_path, damage, reason):
    recipe = load_recipe(shallow_recipe(tmp_path, "llama"), ["train.steps=6", "train.checkpoint_every=2"])
    run = train_on(recipe, "dp=1", until=4).output
    file = next(run.glob("checkpoints/step-000004/*.safetensors"))
    content = file.read_bytes()
    file.unlink()
    if damage == "flip":
        file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    job = Job(recipe, "dp=2")
    assert job.exit_code() == 0, job.output
    assert job.output.count(f"step-000004, which is damaged: {file.name} {reason}") == 1
    assert "Resuming from step 2" in job.output
    np.testing.assert_allclose(metrics(run, *KEYS), metrics(unbroken_run(recipe), *KEYS), rtol=1e-4)


@pytest.mark.parametrize(
    ("rank", "largest_file", "message"), [(1, 10_000, "step-000004 could not be written"), (0, 500, "Cannot write to")]
)
def test_a_full_disk_costs_the_steps_since_the_last_checkpoint(tmp_path, rank, largest_file, message):
    recipe = load_recipe(shallow_recipe(tmp_path, "llama"), ["train.steps=6", "train.checkpoint_every=2"])
    train_on(recipe, "dp=1", until=2)

    def fill_disk(number, own_rank):
        if own_rank == rank:
            resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))

    job = Job(recipe, "dp=2", fill_disk)
    assert job.exit_code() == 1
    assert (job.output.count(message), "Make room" in job.output, "Traceback" in job.output) == (1, True, False)
    assert [path.name for path in job.run.glob("checkpoints/*")] == ["step-000002"]
    assert train_model(recipe).finished
    np.testing.assert_allclose(metrics(job.run, *KEYS), metrics(unbroken_run(recipe), *KEYS), rtol=1e-4)
