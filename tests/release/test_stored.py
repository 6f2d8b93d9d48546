"""Runs that earlier versions wrote. They lay in /srv/example, and are never written again.

In each folder, `whole` trained on two tensor-parallel ranks and was stopped after two of its four steps. `lora`
finished, and has only its final model. expected.json has the losses of `whole` unbroken, and for both runs the logits
that transformers gave on their export for the question below.

v1-kinds has a run of each further kind, with its base, also stopped after two of four steps. Its expected.json has the
losses and the logits of each run unbroken.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import vlm
from tests.support.recipes import metrics
from tests.support.tiny.reference import Reference
from tests.support.tokenizers import conversation, stock_inputs
from vlm.weights.checkpoint import FORMAT_VERSION


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), ids="v{}".format)
def stored(request, tmp_path):
    return shutil.copytree(Path(__file__).with_name(f"v{request.param}"), tmp_path / "stored")


def expected(stored):
    return json.loads((stored / "expected.json").read_text())


@torch.no_grad()
def logits(exported, image):
    inputs = stock_inputs(AutoProcessor.from_pretrained(exported), conversation((image, "Which?")), prompting=True)
    return AutoModelForImageTextToText.from_pretrained(exported)(**inputs).logits[0, -1, 97:113].tolist()


def test_a_stored_run_resumes_as_if_unbroken(stored):
    before = (stored / "whole" / "metrics.jsonl").read_text()
    assert vlm.train_model(stored / "whole.yaml").step == 4
    assert (stored / "whole" / "metrics.jsonl").read_text().startswith(before)
    np.testing.assert_allclose(metrics(stored / "whole", "loss")[:, 0], expected(stored)["losses"], rtol=1e-4)


def test_a_finished_run_is_known_as_finished(stored):
    before = (stored / "lora" / "metrics.jsonl").read_text()
    assert vlm.train_model(stored / "lora.yaml").finished
    assert (stored / "lora" / "metrics.jsonl").read_text() == before


@pytest.mark.parametrize("run", ["whole", "lora"])
def test_a_stored_run_exports_the_same_model(stored, run):
    exported = vlm.export_model(stored / run, stored / "exported")
    np.testing.assert_allclose(logits(exported, stored / "0.png"), expected(stored)["logits"][run], atol=1e-4)


@torch.no_grad()
def next_logits(exported, image):
    reference = Reference(exported)
    return reference.model(**reference.inputs([vlm.load_image(image)], "Which?")).logits[0, -1, 97:113].tolist()


@pytest.mark.parametrize("kind", ["qwen", "transformers", "nf4", "pairs"])
def test_a_stored_run_of_each_kind_resumes_and_exports(tmp_path, kind):
    stored = shutil.copytree(Path(__file__).with_name("v1-kinds"), tmp_path / "stored")
    before, wanted = (stored / kind / "metrics.jsonl").read_text(), expected(stored)[kind]
    assert before.count("\n") == 2 and vlm.train_model(stored / f"{kind}.yaml").step == 4
    assert (stored / kind / "metrics.jsonl").read_text().startswith(before)
    np.testing.assert_allclose(metrics(stored / kind, "loss")[:, 0], wanted["losses"], rtol=1e-4)
    exported = vlm.export_model(stored / kind, stored / "exported")
    np.testing.assert_allclose(next_logits(exported, stored / "0.png"), wanted["logits"], atol=1e-4)
