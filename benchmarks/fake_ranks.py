"""Traces one rank of a large job through a step, and sets its memory and traffic beside those of `vlm plan`.

    python -m benchmarks.fake_ranks

The trainer runs uncompiled on a CPU, in PyTorch's fake process group. Floats are allocated but never computed, so the
system gives them no memory. Routers choose their experts in turn.
"""

import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from docs.scaling_table import DECODERS, GPU, recipe_for
from vlm import load_recipe
from vlm.console import quiet
from vlm.kernels.loss import LOGITS_IN_A_CHUNK
from vlm.parallel.world import World
from vlm.recipe.schema import Recipe
from vlm.tools.plan import A_RECENT_GPU
from vlm.train.fitting import footprints, plan_for
from vlm.train.footprint import GIB
from vlm.train.job import prepare
from vlm.train.traffic import Load, traffic
from vlm.train.trainer import Trainer

RECOMPUTE = "train.recompute=true"
CASES = [
    ("7B", 4096, 128, "dp=64 zero=1 train.recompute=false"),
    ("70B", 4096, 128, f"dp=64 zero=3 {RECOMPUTE}"),
    ("70B", 4096, 16, f"dp=2 tp=8 pp=4 zero=1 sequence_parallel=true {RECOMPUTE}"),
    ("70B", 65536, 16, f"dp=8 cp=8 zero=3 {RECOMPUTE}"),
    ("235B", 4096, 128, f"dp=64 ep=8 zero=3 {RECOMPUTE}"),
    ("235B", 16384, 32, f"dp=16 cp=2 tp=2 ep=16 zero=3 {RECOMPUTE}"),
]
# What a rank sends in each collective: which argument counts, and how often, in a group of n.
SENT = {
    "allreduce_": (0, lambda n: 2 * (n - 1) / n),
    "all_reduce": (0, lambda n: 2 * (n - 1) / n),
    "allgather_": (1, lambda n: n - 1),
    "_allgather_base_": (1, lambda n: n - 1),
    "all_gather_into_tensor": (0, lambda n: n - 1),
    "_reduce_scatter_base_": (1, lambda n: (n - 1) / n),
    "reduce_scatter_tensor": (0, lambda n: (n - 1) / n),
    "all_to_all_single": (0, lambda n: (n - 1) / n),
    "send": (0, lambda n: 1),
    "recv_": (0, lambda n: 0),
}


class Figures(NamedTuple):
    """In bytes."""

    peak: float
    traffic: dict[str, float]

    def __str__(self) -> str:
        return ", ".join(f"{key} {size / GIB:,.1f}" for key, size in {"peak": self.peak, **self.traffic}.items())


class Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[int, int] = {}
        self.held = self.peak = 0
        self.sent: Counter[str] = Counter()  # by the group's name

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as its local tensor
        if any(kind not in (Tensor, torch.nn.Parameter) for kind in types):  # DTensor works out shapes on fake ones
            return operator(*args, **kwargs or {})
        run = self._collective if "c10d" in operator.namespace else _without_arithmetic
        result = run(operator, args, kwargs or {})
        for tensor in _tensors(result):
            if type(tensor) is Tensor and not tensor.is_meta:
                self.note(tensor.untyped_storage())
        return result

    def note(self, storage: UntypedStorage) -> None:
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._forget, id(storage))
        self.held += storage.nbytes() - self._sizes.get(id(storage), 0)
        self._sizes[id(storage)], self.peak = storage.nbytes(), max(self.peak, self.held)

    def _forget(self, key: int) -> None:
        self.held -= self._sizes.pop(key)

    def _collective(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (name := operator._opname) == "wait_tensor":
            return args[0]
        is_functional = operator.namespace != "c10d"
        boxed = (dist.ProcessGroup.unbox(each) for each in args if isinstance(each, torch.ScriptObject))
        group = _resolve_process_group(args[-1]) if is_functional else next(boxed)
        assert all(each.is_contiguous() for each in _tensors(args)), f"NCCL refuses the strides in {name}"
        at, share = SENT[name]
        self.sent["pp" if name == "send" else group.group_name] += sum(
            each.nbytes for each in _tensors(args[at])
        ) * share(group.size())
        if not is_functional:
            return operator(*tree_map_only(Tensor, lambda each: each.new_empty(0), args), **kwargs)
        return _without_arithmetic(operator, args, kwargs) if args[0].is_floating_point() else args[0].clone()


def _tensors(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _without_arithmetic(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors, schema = _tensors((args, kwargs)), operator._schema
    has_floats = any(each.is_floating_point() for each in (*tensors, torch.empty(0, dtype=kwargs.get("dtype") or int)))
    is_meta = any(each.is_meta for each in tensors) or kwargs.get("device") == torch.device("meta")
    makes_tensors = all("Tensor" in str(each.type) for each in schema.returns)
    if not has_floats or is_meta or operator.is_view or not makes_tensors:
        return operator(*args, **kwargs)
    if schema.name == "fsdp::all_gather_copy_in":
        _, whole, _, count, rank = args
        return whole.narrow(0, count * rank, count), whole
    if schema.is_mutable and torch.Tag.inplace_view not in operator.tags:
        return kwargs.get("out", args[0]) if schema.returns else None
    if schema.is_mutable or schema.name == "aten::_unsafe_view":
        return operator(*args, **kwargs)
    args, kwargs = tree_map_only(Tensor, lambda each: each.to("meta"), (args, kwargs))
    shapes = operator(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    result = tree_map_only(
        Tensor, lambda each: torch.empty_strided(each.shape, each.stride(), dtype=each.dtype), shapes
    )
    if schema.name == "aten::topk":
        result[1].copy_(torch.arange(result[1].numel()).view_as(result[1]) % args[0].shape[1])
    return result


@contextmanager
def _as_a_gpu_among(ranks: int, rank: int, tracer: Tracer) -> Iterator[None]:
    """The GPU's kernels are chosen, since they keep other tensors than the references, but none is launched."""
    resize = UntypedStorage.resize_
    stand_ins = {
        "triton.JITFunction.run": lambda *_, **__: None,
        "triton.runtime.interpreter.InterpretedFunction.run": lambda *_, **__: None,
        "torch.nn.functional.rms_norm": lambda x, _, gain, eps: x * gain,  # a CPU's keeps copies in fp32
        "torch.UntypedStorage.resize_": lambda storage, size: tracer.note(resize(storage, size)),
        "vlm.kernels.linear._takes_detour": lambda *_: False,
        "vlm.parallel.world.host_group": lambda: dist.group.WORLD,
        "vlm.parallel.world.World.gather": lambda world, value: [value] * world.size,
        "vlm.train.trainer.fill": lambda *_: None,
    }
    kernels = (name for name, module in sys.modules.items() if "vlm.kernels" in name and hasattr(module, "use_triton"))
    stand_ins |= {f"{name}.use_triton": lambda *_: True for name in kernels}
    with ExitStack() as stack:
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
        stack.callback(dist.destroy_process_group)
        stack.enter_context(patch.dict(LOGITS_IN_A_CHUNK, cpu=LOGITS_IN_A_CHUNK["cuda"]))
        for target, stand_in in stand_ins.items():
            stack.enter_context(patch(target, stand_in))
        yield


def traced_and_planned(recipe: Recipe, stage: int = 0) -> tuple[Figures, Figures]:
    """Of the first rank of a stage, with one sample in a micro-batch."""
    settings = ["data.workers=0", f"train.token_budget={recipe.data.max_length}"]
    job = prepare(load_recipe(recipe, settings), hardware=[A_RECENT_GPU])
    layout, tokens, tracer = job.recipe.parallel, job.step_tokens, Tracer()
    plan = plan_for(job, stages := footprints(job, GPU, tokens), GPU)
    load = Load.of(layout, tokens, job.samples, plan.token_budget, plan.recompute)
    planned = Figures(stages[stage].peak(plan.token_budget, plan.recompute), traffic(stages[stage], load))

    with _as_a_gpu_among(layout.ranks, stage * layout.ranks // layout.pp, tracer):
        world = World.form(layout, torch.device("cpu"))
        with tracer:
            trainer = Trainer(job, world, plan)
        with closing(trainer.loader):
            step = trainer.loader.step(1)
        with tracer:
            trainer.train(1, step)
    names = {"tp": world.tp.group_name, "cp": world.cp.group_name, "ep": world.ep.group_name, "pp": "pp"}
    own = {key: tracer.sent.pop(name, 0) for key, name in names.items()}
    sent = {"dp": tracer.sent.total()} | own
    return Figures(tracer.peak, {key: size for key, size in sent.items() if size}), planned


if __name__ == "__main__":
    for name, length, samples, layout in CASES:
        recipe = recipe_for(DECODERS[name], length, samples, layout)
        for stage in sorted({0, recipe.parallel.pp - 1}):
            with quiet():
                traced, planned = traced_and_planned(recipe, stage)
            print(f"{name}, {samples} × {length:,} tokens, {layout}, stage {stage}, in GiB")
            print(f"  traced:  {traced}\n  planned: {planned}", flush=True)
