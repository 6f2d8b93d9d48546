"""The interpreter accepts code that a GPU's compiler refuses, and knows no limit on shared memory."""

import json
import os
import subprocess
import sys

import pytest

from vlm.recipe.presets import ROOT

pytestmark = pytest.mark.slow
pytest.importorskip("triton")

CARDS = {  # compute capability, the KiB of shared memory that NVIDIA allows a block, and the cases
    "Hopper": (
        90,
        227,
        [
            "attention:64",
            "attention:128:bfloat16:30",
            "loss",
            "norm:8192",
            "rope",
            "adamw",
            "float8",
            "scan:16",
            "low_rank:16",
            "low_rank:32",
        ],
    ),
    # No supported card has less.
    "Ada": (
        89,
        99,
        [
            "attention:128",
            "attention:256:float32",
            "float8",
            "paged:128",
            "paged:256:float32:30",
            "grouped:bfloat16",
            "thin:1:0",
            "sampling",
            "delta:128",
        ],
    ),
}


@pytest.mark.parametrize("card", CARDS)
def test_kernels_compile_and_fit(card):
    capability, kib, cases = CARDS[card]
    command = [sys.executable, "-m", "tests.support.offline_gpu", str(capability), *cases]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for case, needs in json.loads(done.stdout).items():
        assert max(needs.values()) <= kib * 1024, (case, needs)
