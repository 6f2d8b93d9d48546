"""macOS and Windows, as far as Linux can imitate them."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from tests.support.ranks import PATIENCE
from tests.support.recipes import tiny_recipe
from vlm import train_model

pytestmark = pytest.mark.slow
SPAWNING_SCRIPT = """
import multiprocessing
import vlm
import vlm.data.workers

print("started", flush=True)
get_context, asked = multiprocessing.get_context, []
multiprocessing.get_context = lambda method: asked.append(method) or get_context("spawn")
vlm.data.workers.cores = lambda: 2
recipe = vlm.Recipe(model={"language": "llama-tiny"}, data={"train": "rows.json"}, train={"steps": 1})
print(vlm.train_model(recipe).finished, bool(asked))
"""


def test_a_script_needs_no_main_guard_where_workers_are_spawned(tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps([{"question": f"{n}?", "answer": "So."} for n in range(4200)]))
    (tmp_path / "script.py").write_text(SPAWNING_SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE)
    assert done.stdout.split() == ["started", "True", "True"], done.stderr


def test_a_run_needs_nothing_that_windows_lacks(tmp_path, monkeypatch):
    read_only = set()

    def open_no_folder(path, flags, *args, **options):
        if Path(path).is_dir():
            raise PermissionError(path)
        descriptor = os.open(path, flags, *args, **options)
        (read_only.discard if flags & (os.O_WRONLY | os.O_RDWR) else read_only.add)(descriptor)
        return descriptor

    def sync_if_writable(descriptor):
        os.fsync(-1 if descriptor in read_only else descriptor)

    windows = SimpleNamespace(**vars(os) | {"open": open_no_folder, "fsync": sync_if_writable})
    monkeypatch.setattr("vlm.files.os", windows)
    monkeypatch.delattr(dist, "HashStore")
    assert train_model(tiny_recipe(tmp_path, "llama")).finished


def test_a_run_names_its_device(tmp_path, caplog):
    caplog.set_level("INFO", "vlm")
    train_model(tiny_recipe(tmp_path, "llama"), ["train.steps=1"])
    assert "Device: cpu" in caplog.messages


@pytest.mark.parametrize(
    ("overrides", "dp"),
    [
        ({}, 6),
        ({"parallel.tp": 2}, 3),
        ({"parallel.ep": 2, "train.batch_size": 5}, 4),
        ({"parallel.dp": 1}, 1),
        ({"train.batch_size": 2}, 2),
        ({"train.grpo.rewards": {len: 1}}, None),
    ],
)
def test_a_recipe_without_dp_gets_every_gpu(tmp_path, monkeypatch, overrides, dp):
    def prepare(recipe, _):
        raise LookupError(recipe.parallel.dp)

    monkeypatch.setattr("torch.cuda.device_count", lambda: 6)
    monkeypatch.setattr("torch.distributed.is_nccl_available", lambda: True)
    monkeypatch.setattr("vlm.train.ranks.prepare", prepare)
    with pytest.raises(LookupError, match=f"^{dp}$"):
        train_model(tiny_recipe(tmp_path, "llama"), overrides)
