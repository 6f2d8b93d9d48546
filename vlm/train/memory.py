"""Chooses the size of a micro-batch, and whether to recompute, from the memory at hand."""

import math
from dataclasses import dataclass

import psutil
import torch

from vlm.console import log
from vlm.model import Model
from vlm.parallel.parameters import declared
from vlm.parallel.world import World
from vlm.train.job import Job
from vlm.train.sharding import compute_dtype

GIB = 1 << 30
# Tokens beyond which a larger micro-batch is no faster.
ENOUGH_TOKENS = {"cpu": 2048, "cuda": 16384}
# Recomputing costs a third more time; micro-batches smaller than this cost more than that.
FEWEST_TOKENS = {"cpu": 1, "cuda": 2048}


@dataclass(frozen=True)
class MemoryPlan:
    token_budget: int
    recompute: bool


def plan_memory(job: Job, model: Model, world: World) -> MemoryPlan:
    """For this rank's model, before it has storage. All ranks get the plan that suits the tightest of them."""
    train, layout, kind = job.recipe.train, job.recipe.parallel, world.device.type
    free = capacity(world) - _state_bytes(job, model, world)
    # A pipeline stage holds the activations of several micro-batches at once.
    held = layout.pp * (2 if layout.pp > 1 and layout.schedule == "afab" else 1)

    def tokens_that_fit(recompute: bool) -> int:
        return min(world.gather(int(free / (held * _activation_bytes(job, model, recompute)))))

    recompute = train.recompute
    if recompute is None:
        recompute = tokens_that_fit(False) < max(job.dataset.longest, train.token_budget or FEWEST_TOKENS[kind])
    budget = train.token_budget or min(ENOUGH_TOKENS[kind], tokens_that_fit(recompute))
    if budget < job.dataset.longest and tokens_that_fit(recompute) < job.dataset.longest:
        log.warning(
            "The model may not fit in memory. These need less: train.lora, train.optimizer_state=bf16, "
            "parallel.zero=3 with more ranks, parallel.tp, a lower data.max_length."
        )
    if layout.pp > 1 and train.token_budget is None:
        # Micro-batches are padded to the budget, and it takes several to keep the stages busy.
        budget = min(budget, job.dataset.longest * math.ceil(train.batch_size / (world.dp * 4 * layout.pp)))
    return MemoryPlan(max(budget, job.dataset.longest), recompute)


def capacity(world: World) -> float:
    """The bytes that this rank may plan with."""
    if world.device.type == "cuda":
        return 0.9 * (torch.cuda.mem_get_info(world.device)[0] + torch.cuda.memory_reserved(world.device))
    return 0.7 * psutil.virtual_memory().total / world.size


def _state_bytes(job: Job, model: Model, world: World) -> float:
    train, layout = job.recipe.train, job.recipe.parallel
    working, state = compute_dtype(job.recipe).itemsize, 4 if train.optimizer_state == "fp32" else 2
    shards = [world.dp if layout.zero >= stage else 1 for stage in (1, 2, 3)]
    on_device = not (layout.offload and world.device.type == "cuda")
    has_copy = working != state or world.dp > 1
    trained = on_device * 3 * state / shards[0] + state / shards[1] + has_copy * working / shards[2]
    tensors = [each.tensor for each in declared(model).values()]
    return sum(tensor.numel() * (trained if tensor.requires_grad else working / shards[2]) for tensor in tensors)


def _activation_bytes(job: Job, model: Model, recompute: bool) -> float:
    """For one token, erring on the high side."""
    config, tp = job.blueprint.config, job.recipe.parallel.tp
    decoder = config.language
    mixer = 16 * decoder.width if set(decoder.mixers) != {"a"} else 4 * decoder.heads * decoder.head_width
    stacks = [(len(model.stage.blocks), decoder.width, 4 * decoder.width + (mixer + 3.5 * decoder.mlp_width) / tp, 1.0)]
    if model.vision is not None:
        tower = model.vision.config
        blocks = len(model.vision.blocks) if model.trains_tower else 0
        stacks.append(
            (blocks, tower.width, 8 * tower.width + 2 * tower.mlp_width, tower.grid**2 / config.tokens_per_tile)
        )
    values = sum(
        patches * (blocks * (width if recompute else per_block) + per_block)
        for blocks, width, per_block, patches in stacks
    )
    return values * compute_dtype(job.recipe).itemsize
