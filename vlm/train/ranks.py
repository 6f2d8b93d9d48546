"""Runs a piece of work on the ranks that a recipe asks for, whoever starts them."""

import logging
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from vlm.console import log, quiet
from vlm.parallel.cluster import TIME_TO_START, launched_as, meet
from vlm.parallel.launch import launch, naming_rank
from vlm.parallel.relay import relayed
from vlm.parallel.signals import Stopped, interruptible
from vlm.parallel.world import joined
from vlm.recipe.functions import PREFIX
from vlm.recipe.schema import Recipe
from vlm.train.agreement import call_off_job, hardware_of_all, require_same_job
from vlm.train.job import prepare

T = TypeVar("T")
Hook = Callable[..., Any]


def run_on_ranks(work: Callable[..., T], recipe: Recipe, *hooks: Hook) -> T:
    """Calls `work(job, world, *hooks)`. A hook is for one rank to call, and always runs in this process.

    Raises Stopped if a stop signal comes before `work` handles it.
    """
    rank, launched = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else launched_as() or (0, None)
    if launched is not None and launched > 1:
        return _launched_rank(work, recipe, hooks, rank, launched)
    recipe = on_every_gpu(recipe) if launched is None else recipe
    with interruptible():
        job = prepare(recipe, launched)
    layout = job.recipe.parallel
    ranks = layout.ranks
    if ranks == 1:
        with joined(layout) as world:
            return work(job, world, *hooks)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as relays:
        stand_ins = [relays.enter_context(relayed(hook)) for hook in hooks]
        return launch(_own_rank, ranks, work, recipe, stand_ins, Path(folder) / "rendezvous")[0]


def on_every_gpu(recipe: Recipe) -> Recipe:
    """Gives a `dp` that the recipe leaves open the GPUs of this machine, as far as a step has samples for them."""
    layout, train = recipe.parallel, recipe.train
    dp = min(torch.cuda.device_count() // layout.model_ranks, train.batch_size) // layout.ep * layout.ep
    # A DeepSpeed file's batch size may follow dp, and a Python function lives in this process alone.
    functions = [*train.grpo.rewards, *(recipe.eval.metric.split(",") if recipe.eval else ())]
    is_bound = layout.deepspeed is not None or any(name.startswith(PREFIX) for name in functions)
    if layout.dp is not None or dp <= layout.ep or is_bound or not dist.is_nccl_available():
        return recipe
    log.info(f"Using {dp * layout.model_ranks} GPUs, with parallel.dp={dp}. Set that key to use fewer.")
    return recipe.replace(parallel=layout.replace(dp=dp))


def _launched_rank(work: Callable[..., T], recipe: Recipe, hooks: Sequence[Hook], rank: int, ranks: int) -> T:
    if rank:
        log.setLevel(logging.ERROR)
    store = None if dist.is_initialized() else meet()
    with naming_rank(rank):
        hardware = hardware_of_all(store)
        try:
            with interruptible():
                job = prepare(recipe, ranks, hardware)
        except Stopped as reason:
            call_off_job(reason, store)
            raise
        require_same_job(job, store)
        with joined(job.recipe.parallel, store) as world:
            return work(job, world, *hooks)


def _own_rank(work: Callable[..., T], recipe: Recipe, hooks: Sequence[Hook], rendezvous: Path) -> T:
    ranks = int(os.environ["WORLD_SIZE"])
    store = dist.FileStore(str(rendezvous), ranks)
    store.set_timeout(TIME_TO_START)  # NCCL meets through it in the first step, when other ranks may be compiling
    with quiet():  # the parent has filled the caches and said what there was to say
        job = prepare(recipe, ranks, hardware_of_all(store))
    with joined(job.recipe.parallel, store) as world:
        return work(job, world, *hooks)
