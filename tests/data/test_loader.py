"""Work in forked processes: steps, as they are prepared for a GPU, and row indexes."""

import gc
import os
import signal
import weakref
from contextlib import closing
from dataclasses import asdict

import pytest
import torch

from tests.support.recipes import tiny_recipe
from vlm.data.forked import Forked
from vlm.data.loader import Loader, Packing, TileCollator
from vlm.data.workers import in_processes
from vlm.errors import InputError, RunError
from vlm.train.job import prepare


def tensors_of(step):
    return [[batch.ids, batch.rows, batch.targets, *batch.boundaries] for batch in step.batches]


def test_a_forked_loader_gives_the_same_steps_and_errors(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    job = prepare(tiny_recipe(tmp_path))
    here, forked = (
        Loader(
            job.dataset, TileCollator(job.source.processor.pixels), Packing(300, True, for_gpu=for_gpu), 2, last_step=1
        )
        for for_gpu in (False, True)
    )
    with closing(here), closing(forked):
        for budget in (300, 120):
            here.change_packing(token_budget=budget), forked.change_packing(token_budget=budget)
            actual, expected = forked.step(1), here.step(1)
            torch.testing.assert_close(tensors_of(actual), tensors_of(expected))
            for one, other in zip(actual.batches, expected.batches, strict=True):
                assert repr(one.images and asdict(one.images)) == repr(other.images and asdict(other.images))
        for image in tmp_path.glob("*.png"):
            image.write_bytes(image.read_bytes()[:100])
        with pytest.raises(InputError, match=r"train\.json, row \d+"):
            forked.step(2)


def test_lanes_hand_over_the_steps_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    job = prepare(tiny_recipe(tmp_path))
    collator = TileCollator(job.source.processor.pixels)
    one, three = (Loader(job.dataset, collator, Packing(300, for_gpu=n > 1), 3, last_step=5, lanes=n) for n in (1, 3))
    with closing(one), closing(three):
        for number in range(1, 6):
            torch.testing.assert_close(tensors_of(three.step(number)), tensors_of(one.step(number)))


def test_the_copy_outlives_stop_signals_and_its_death_is_an_error():
    with closing(Forked(lambda size: (os.getpid(), torch.arange(size)))) as forked:
        process, large = forked(10**6)
        assert process != os.getpid()
        assert torch.equal(large, torch.arange(10**6))
        os.kill(process, signal.SIGTERM)
        assert forked(1)[0] == process
        os.kill(process, signal.SIGKILL)
        with pytest.raises(RunError, match="has died"):
            forked(1)


def test_the_copy_returns_any_tensor_and_says_what_it_cannot_send():
    odd = [torch.arange(3.0)[None, :][:, 2], torch.empty(0, 2), torch.tensor(True), torch.rand(2, 3).bfloat16().T]
    with closing(Forked(lambda sendable: odd if sendable else (each for each in odd))) as forked:
        with pytest.raises(TypeError, match="generator"):
            forked(False)
        torch.testing.assert_close(forked(True), odd)


def test_the_copy_ends_when_its_parent_is_gone():
    forked = Forked(os.getpid)
    process = forked()
    del forked  # closes the socket, as the parent's death would
    assert os.waitpid(process, 0) == (process, 0)


def test_workers_do_not_collect_their_parents_garbage():
    class Group:
        """Stands for an ended run's process group, whose destructor hangs in a copy of the process."""

    def collect(*_):
        gc.collect()
        return collectors

    group, collectors = Group(), []
    group.cycle = group
    weakref.finalize(group, lambda: collectors.append(os.getpid()))
    gc.collect()  # makes it old, so that no routine collection finds it
    del group
    with in_processes(collect, None, [0, 1], 2) as results:
        assert {process for result in results for process in result} <= {os.getpid()}
