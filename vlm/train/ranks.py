"""Runs a piece of work on the ranks that a recipe asks for, whoever starts them."""

import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch.distributed as dist

from vlm.config.recipe import Recipe
from vlm.console import log, quiet
from vlm.parallel.launch import launch
from vlm.parallel.world import World, joined
from vlm.train.job import Job, prepare

T = TypeVar("T")


def run_on_ranks(work: Callable[[Job, World], T], recipe: Recipe) -> T:
    launched = _launched_ranks()
    job = prepare(recipe, launched)
    layout = job.recipe.parallel
    ranks = (layout.dp or 1) * layout.tp * layout.pp
    if launched is not None or ranks == 1:
        with joined(layout) as world:
            return work(job, world)
    with tempfile.TemporaryDirectory() as folder:
        return launch(_own_rank, ranks, work, job.recipe, Path(folder) / "rendezvous")[0]


def _launched_ranks() -> int | None:
    """The size of the world that a launcher made this process part of, if one did."""
    if dist.is_initialized():
        rank, size = dist.get_rank(), dist.get_world_size()
    elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    else:
        return None
    if rank:
        log.setLevel(logging.ERROR)
    return size


def _own_rank(work: Callable[[Job, World], T], recipe: Recipe, rendezvous: Path) -> T:
    with quiet():  # the parent has filled the caches and said what there was to say
        job = prepare(recipe)
    with joined(recipe.parallel, dist.FileStore(str(rendezvous), int(os.environ["WORLD_SIZE"]))) as world:
        return work(job, world)
