"""Compiles blocks one by one, once for all lengths."""

from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch

from vlm import kernels
from vlm.console import log
from vlm.kernels.support import missing_build_tool, use_triton
from vlm.models.model import AnyModel
from vlm.parallel.children import blocking_stop_signals
from vlm.parallel.world import World
from vlm.train.job import Job, outline

# There is a graph for each mixer, for the last block, for validation, for recomputation and for a tower's single
# image. Past its own limit of 8, the compiler would give up and run blocks as they are.
MOST_GRAPHS = 64
# Inductor would otherwise choose a norm's backward kernel by the number of tokens, and compile again when it changes.
INDUCTOR_OPTIONS = {"triton.mix_order_reduction_non_strict_mode": True}
# Below both, a run gains less than the 15 to 30 s that compiling takes, even at 50 TFLOP/s or on a slow host.
FEW_STEPS, FEW_OPERATIONS = 200, 4e15


def is_worth_compiling(job: Job) -> bool:
    """On a GPU. The operations are counted as if every weight trained."""
    train = job.recipe.train
    if train.compile is not None or (job.steps >= FEW_STEPS and not job.may_replay):
        return train.compile is not False
    few_tokens = FEW_OPERATIONS / (6 * sum(outline(train, job.source).count_parameters().values()) * job.steps)
    return job.most_tokens >= few_tokens and job.step_tokens >= few_tokens  # the first is quicker to find


def compiles_blocks(job: Job, world: World) -> bool:
    """The compiler writes Triton on a GPU and C++ on a CPU. Without their tools it cannot run, whatever is asked."""
    if world.device.type == "cuda":
        return is_worth_compiling(job) and use_triton("blocks", world.device, torch.float32)
    train = job.recipe.train
    if train.compile and (lack := world.first(missing_build_tool("CXX", "g++", "clang++"))):
        log.warning(f"train.compile does not work with {lack}. Blocks run as they are.")
        return False
    return bool(train.compile)


def compile_blocks(model: AnyModel, backend: str = "inductor") -> None:
    """Equal blocks share their code. FSDP's hooks stay outside, since they hang on the module and not on `forward`."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, MOST_GRAPHS)
    _keep_traces()
    _skip_unread_descriptions()
    options: Any = INDUCTOR_OPTIONS if backend == "inductor" else None
    model.compile_blocks(partial(torch.compile, backend=backend, options=options))


def start_compile_workers() -> None:
    """A scheduler signals all of a job's processes. If these died of it, the run would wait for them for ever."""
    from torch._inductor.async_compile import AsyncCompile

    with blocking_stop_signals():
        AsyncCompile.warm_pool()


def _keep_traces() -> None:
    """Lets later runs skip the tracing of gradients. PyTorch's key leaves out how our operators are differentiated."""
    sources = sorted(Path(kernels.__file__).parent.rglob("*.py"))
    digest, config = sha256(b"".join(map(Path.read_bytes, sources))).hexdigest(), torch.compiler.config
    config.cache_key_tag = config.cache_key_tag.removesuffix(digest) + digest
    torch._functorch.config.autograd_cache_allow_custom_autograd_functions = True


def _skip_unread_descriptions() -> None:
    """On first meeting an operator of ours, torch 2.11 describes all that its inputs come from, for a log that is off.

    It writes that graph out as a tree, which takes minutes for a block in 4 bits.
    """
    from torch._inductor.exc import MissingOperatorWithoutDecomp as Missing

    Missing.operator_str = staticmethod(lambda target, args, kwargs: str(target))  # type: ignore[method-assign]
