"""The wheel, away from the checkout. It takes its dependencies from this environment, which spares installing them."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import get_args

import pytest

from vlm.recipe.presets import Kind, preset_files

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
LIST_PRESETS = """
import json, typing
from vlm.recipe.presets import Kind, preset_files
print(json.dumps({kind: [str(path) for path in preset_files(kind).values()] for kind in typing.get_args(Kind)}))
"""


def test_the_wheel_has_every_preset_and_runs_the_demo(tmp_path):
    site = tmp_path / "site"

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(site)}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, *tmp_path.glob("*.whl"))

    found = json.loads(run(sys.executable, "-c", LIST_PRESETS))
    for kind in get_args(Kind):
        assert found[kind] == [str(site / "vlm/presets" / kind / path.name) for path in preset_files(kind).values()]
    sources = {path.relative_to(ROOT) for path in ROOT.glob("vlm/**/*") if "__pycache__" not in path.parts}
    assert not [path for path in sources if not (site / path).exists()]

    result = json.loads(run(site / "bin" / "vlm", "demo", "--offline", "--json"))
    assert result["last_loss"] < result["first_loss"] / 2
    assert result["before"] < 10 < 90 < result["after"]


def test_a_missing_extra_names_its_own_packages():
    """A wheel's user has no checkout for `.[extra]`, and `vlm` on PyPI is not this project."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    sources = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("vlm/**/*.py"))
    named = {each.strip("'") for line in re.findall(r'pip install ([^`"]+)', sources) for each in line.split()}
    assert "fastapi" in named
    assert named - {"{name}"} <= {each for extra in extras.values() for each in extra if not each.startswith("vlm")}
