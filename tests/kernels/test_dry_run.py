"""The GPU's path, with the meta device in the GPU's place. There, reading a value fails, and nothing is computed."""

import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.generate.test_native import DECODERS, pixels, prompt
from tests.models.test_packing import CONFIG
from tests.models.test_qwen_vl import QWENS, native
from tests.support.tiny import save_tiny
from vlm.data.packing import group_examples, pack
from vlm.generate.runner import Prompt, Runner
from vlm.models.model import new_model
from vlm.train.job import prepare

triton = pytest.importorskip("triton")
META = torch.device("meta")


class OneDevice(TorchDispatchMode):
    """Collects the operators that a GPU would refuse, and with `in_a_graph` those that a CUDA graph would."""

    def __init__(self, in_a_graph=False):
        super().__init__()
        self.in_a_graph, self.refused = in_a_graph, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs, result)) if isinstance(each, torch.Tensor)]
        is_mixed = any(each.is_meta for each in tensors) and any(each.is_cpu and each.dim() for each in tensors)
        may_mix = operator.namespace == "vlm" or ("copy" in operator.name() and "index" not in operator.name())
        if is_mixed and (self.in_a_graph or not may_mix):
            self.refused.append(operator.name())
        return result


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    from vlm.kernels import paged_attention  # noqa: F401

    def launch(kernel, *args, **keys):
        assert all(each.is_meta for each in tree_leaves((args, keys)) if isinstance(each, torch.Tensor))
        names.append(kernel.fn.__name__)

    names = []
    for name, module in list(sys.modules.items()):
        if name.startswith("vlm.") and hasattr(module, "use_triton"):
            monkeypatch.setattr(module, "use_triton", lambda _, device, dtype, obstacle=None: not obstacle)
    monkeypatch.setattr(triton.JITFunction, "run", launch)
    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", launch)
    return names


def assert_a_graph_can_hold_a_step(model, examples, pixels):
    runner = Runner(model.eval().requires_grad_(False), seats=4)
    runner.reserve(pages=1024, longest=512)
    prompts = [Prompt(each, 0, [*range(1, len(each) + 1)], seat) for seat, each in enumerate(examples, 1)]
    with torch.no_grad(), OneDevice() as prefill:
        runner.prefill(prompts, pixels)
    with torch.no_grad(), OneDevice(in_a_graph=True) as step:
        assert len(runner._step(torch.ones(5, 4, dtype=torch.long, device=META))) == 4
    assert prefill.refused == step.refused == []


@pytest.mark.parametrize("family", QWENS)
def test_qwen_trains_and_decodes_without_reading_from_the_device(family, tmp_path, launches):
    save_tiny(family, tmp_path / "model")
    job = prepare(native(tmp_path / "model", tmp_path, "train.freeze=[]"))
    model, examples = new_model(job.source.config).bfloat16(), [*job.dataset.step(1)]
    groups = group_examples(examples, model.config.language.is_all_attention)
    with OneDevice() as training:
        model(pack(groups, job.source.processor.pixels, 128).to(META)).backward()
    assert training.refused == [] and all(each.grad is not None for each in model.parameters())
    assert_a_graph_can_hold_a_step(model, examples[:3], job.source.processor.pixels)
    assert {"_attend_split", "_products"} <= set(launches)


@pytest.mark.parametrize("decoder", DECODERS)
def test_other_decoders_decode_without_the_host(decoder):
    model = new_model(CONFIG.replace(language=DECODERS[decoder])).bfloat16()
    assert_a_graph_can_hold_a_step(model, [prompt("1a2"), prompt("4")], pixels)
