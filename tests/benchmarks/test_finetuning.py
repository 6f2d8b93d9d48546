"""The finetuning benchmark on tiny shapes. On a CPU the peer runs without Liger's kernels, and no speed is judged."""

import gc
import sys
from dataclasses import replace

import pytest
import torch
import transformers

from benchmarks.finetuning import ours_predicting, ours_training, with_liger, with_transformers, with_trl
from benchmarks.finetuning.__main__ import row_of
from benchmarks.finetuning.batches import first_step
from benchmarks.finetuning.cases import CASES, WORKLOADS, Pace
from benchmarks.finetuning.files import trial_in
from benchmarks.finetuning.models import FAMILIES, write_model
from benchmarks.finetuning.samples import TOKEN_SIDE, shapes, write_samples

pytestmark = pytest.mark.slow
BY_NAME = {f"{case.workload}:{case.method}": case for case in CASES if case.precision == "bf16"}


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """Makes a case's trial. Its one step of samples is repeated, so that all steps have the same tokens."""
    monkeypatch.setattr(sys, "argv", [])

    def make(name, steps=1):
        case = BY_NAME[name]._replace(micro_batches=(8,), pace=Pace(1, 1, 1))
        trial = trial_in(tmp_path, case, case.work.tiny())
        write_model(trial.workload, trial.model)
        write_samples(trial.workload, steps, trial.rows.parent)
        return replace(trial, overrides=("train.steps=4",) * (case.method != "predict"), wait_for_turn=lambda: None)

    gc.freeze()  # each side collects garbage, which would walk all that earlier tests have imported
    yield make
    gc.unfreeze()


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("qwen-2b", 2_127_532_032),
        ("qwen-8b", 8_767_123_696),
        ("gemma-4b", 4_300_079_472),
        ("llava-7b", 7_063_427_072),
        ("smolvlm", 256_484_928),
    ],
)
def test_models_have_their_real_size(name, size):
    config, _ = FAMILIES[WORKLOADS[name].family](WORKLOADS[name])
    with torch.device("meta"):
        assert transformers.AutoModelForImageTextToText.from_config(config).num_parameters() == size


def test_images_of_any_size_stay_within_the_workloads_limits():
    tokens = [width * height / TOKEN_SIDE**2 for _, (width, height) in shapes(WORKLOADS["qwen-2b"])]
    assert all(count.is_integer() and 64 <= count <= 1280 for count in tokens)


def test_samples_of_a_set_length_have_just_that_and_no_photo_comes_twice(tiny):
    trial = tiny("qwen-8b:qlora-2k", steps=2)
    samples = first_step(trial, transformers.AutoProcessor.from_pretrained(trial.model))
    assert {sample["input_ids"].numel() for sample in samples} == {trial.workload.length}
    assert len({photo.read_bytes() for photo in trial.rows.parent.glob("*.jpg")}) == 2 * trial.workload.samples


def test_a_peer_tries_smaller_micro_batches_if_none_of_its_own_fits(tiny):
    tried = []

    class Cramped(with_liger.Liger):
        def seconds_a_step(self, size):
            tried.append(size)
            if size > 2:
                raise torch.OutOfMemoryError
            return super().seconds_a_step(size)

    assert Cramped(tiny("smolvlm:lora")).measure()["micro_batch"] == 2
    assert tried == [8, 4, 2]


@pytest.mark.parametrize(
    "name", ["smolvlm:lora", "llava-7b:lora", "gemma-4b:lora", "qwen3.5-2b:full", "qwen-2b:dpo", "qwen-2b:grpo"]
)
def test_both_sides_train_as_many_weights_on_the_same_tokens(tiny, name):
    trial = tiny(name)
    ours = ours_training.measure(replace(trial, profile=name == "qwen-2b:grpo"))
    theirs = (with_trl if trial.case.peer == "trl" else with_liger).measure(trial)
    assert (ours["trained"], ours["tokens"]) == (theirs["trained"], [theirs["tokens"]])
    if name != "qwen-2b:grpo":  # whose rewards are random
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=0.02)
    row = row_of(trial.case, ours, theirs)
    assert {"workload", "method", "precision", "peer", "peer_tokens_per_s", "peer_peak_gib"} < row.keys()


def test_both_sides_predict_as_many_tokens(tiny):
    """Each side also checks that it has written them."""
    trial = tiny("qwen-2b:predict")
    assert ours_predicting.measure(replace(trial, profile=True))["tokens"] == with_transformers.measure(trial)["tokens"]
