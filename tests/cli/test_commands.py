"""The commands as a user meets them."""

import json
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from tests.support.recipes import write_conversations
from vlm.cli import main
from vlm.console import log
from vlm.errors import HubError
from vlm.tools.demo.tasks import shapes
from vlm.weights.source import resolve_model

pytestmark = pytest.mark.slow


@pytest.fixture
def vlm(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, and gives its exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    for name, value in {"handlers": [], "level": log.level, "propagate": True}.items():
        monkeypatch.setattr(log, name, value)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["vlm", *arguments])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.yaml"], "no such recipe"),
        (["recipe.yaml", "data.train=absent.json"], "absent.json"),
        (["recipe.yaml", "train.epoch=2"], "Did you mean epochs?"),
        (["recipe.yaml", "model.language=./bert"], "bert"),
        (["recipe.yaml", "parallel.tp=64"], "parallel.tp=64"),
        (["recipe.yaml", "parallel"], "key=value"),
    ],
)
def test_bad_input_gets_one_message_and_exit_2(vlm, tmp_path, arguments, message):
    write_conversations(tmp_path)
    recipe = {"model": {"vision": "vit-tiny", "language": "llama-tiny"}, "data": {"train": "train.json"}}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    (tmp_path / "bert").mkdir()
    (tmp_path / "bert" / "config.json").write_text('{"model_type": "bert"}')
    code, out, err = vlm("train", *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not (tmp_path / "runs").exists()


def test_the_version_is_the_projects(vlm):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert vlm("--version") == (0, f"vlm {project['version']}\n", "")


def test_the_demo_falls_back_to_drawn_shapes(vlm, monkeypatch):
    def presets_only(model, *seed):
        if "/" in model.language:
            raise HubError("no hub")
        return resolve_model(model, *seed)

    monkeypatch.setattr("vlm.tools.demo.resolve_model", presets_only)
    task = shapes()
    monkeypatch.setattr("vlm.tools.demo.shapes", lambda: replace(task, samples=task.samples[:40], held_out=8))
    code, out, err = vlm("demo", "--json", "--out", "demo")
    result = json.loads(out)
    assert (code, result["offline"]) == (0, True)
    assert "This is the offline demo instead" in err
    assert result["last_loss"] < result["first_loss"]


@pytest.mark.parametrize("room", [0, 100], ids=["for no temporary folder", "for no temporary file"])
def test_a_disk_without_room_gets_one_message_and_exit_1(tmp_path, room):
    write_conversations(tmp_path)
    recipe = {"model": {"vision": "vit-tiny", "language": "llama-tiny"}, "data": {"train": "train.json"}}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    program = f"import resource as r; r.setrlimit(r.RLIMIT_FSIZE, ({room}, {room})); from vlm.cli import main; main()"
    command = [sys.executable, "-B", "-c", program, "check", "recipe.yaml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr, "Make room" in done.stderr) == (1, False, True), done.stderr
