import ctypes
import gc
import os
import platform
import shutil
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

# Ranks are forked, and a child cannot use the thread pools of its parent.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
# A child that collected one of its parent's process groups would wait for threads that it does not have.
os.register_at_fork(before=gc.freeze, after_in_parent=gc.unfreeze)
gc.set_threshold(10_000)  # as the command does
with suppress(AttributeError, OSError):  # ranks outnumber the cores, and each message would interrupt one of them
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
if platform.libc_ver()[0] == "glibc":
    # Large blocks go back to the system. In the heap, each later fork would map them, and copy them to clear them.
    M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**20)
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**26)
if not shutil.which("nvidia-smi"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or, once DeepSpeed is imported, each fake tensor looks for a driver
    os.environ["TRITON_INTERPRET"] = "1"  # Triton's kernels then run on the CPU; it reads this when first imported


def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that the quick ones even out the workers at the end."""
    slow = {item.path for item in items if item.get_closest_marker("slow") or item.get_closest_marker("hub")}
    items.sort(key=lambda item: item.path not in slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["VLM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def no_plot(request, monkeypatch):
    """Drawing loss.png would be the larger part of a tiny run. Tests with the mark `plots` draw it."""
    if (module := sys.modules.get("vlm.train.metrics_log")) and not request.node.get_closest_marker("plots"):
        monkeypatch.setattr(module, "plot_losses", lambda *_: None)


@pytest.fixture
def warnings(monkeypatch):
    """What is warned of, whatever earlier tests did to the log."""
    from vlm.console import log, warn_once

    warn_once.cache_clear()
    monkeypatch.setattr(log, "warning", (said := []).append)
    return said


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the public data sets are not beside the checkout")
    return SHARED_DATA


@pytest.fixture(scope="session")
def hub():
    """Gives the local folder of a hub model, or skips the test if the hub cannot be reached."""
    from tests.support.hub import download_or_skip

    return download_or_skip


@pytest.fixture(scope="session")
def stock(tmp_path_factory):
    """Gives the folder of a tiny model that transformers wrote. Tests must not change it."""
    from tests.support.stock import write_stock

    return cache(lambda name: write_stock(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny model of that type, with its real processor. Tests must not change it."""
    from tests.support.tiny import save_tiny

    return cache(lambda model_type: save_tiny(model_type, tmp_path_factory.mktemp(model_type)))


@pytest.fixture
def stock_copy(stock, tmp_path):
    return lambda name: shutil.copytree(stock(name), tmp_path / name)
