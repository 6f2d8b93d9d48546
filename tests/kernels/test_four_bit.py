"""Weights are quantized in several threads, of which the first imports bitsandbytes."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from vlm.kernels.four_bit import packed_bytes, quantize

# As in the real package, the kernels are registered long after the functions exist.
PACKAGE = "import time\nfrom . import functional\ntime.sleep(0.3)\nfunctional.kernels = 'registered'\n"
FUNCTIONAL = """
import torch, types
def quantize_4bit(x, **_):
    assert kernels
    return torch.zeros(len(x) // 2, dtype=torch.uint8), types.SimpleNamespace(absmax=torch.ones(len(x) // 64))
"""


def test_a_thread_waits_for_the_whole_import(tmp_path, monkeypatch):
    (tmp_path / "bitsandbytes").mkdir()
    (tmp_path / "bitsandbytes/__init__.py").write_text(PACKAGE)
    (tmp_path / "bitsandbytes/functional.py").write_text(FUNCTIONAL)
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("bitsandbytes", "bitsandbytes.functional"):
        monkeypatch.setitem(sys.modules, name, None)  # so that what was there comes back, and the mock goes
        del sys.modules[name]

    def packed(delay):
        time.sleep(delay)
        return len(quantize(torch.ones(2, 64), torch.device("cpu")))

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(packed, [0, 0.1])) == [packed_bytes(128)] * 2
