"""A job set up on this rank: its share of the model, an engine and a loader."""

import math
import os
from functools import partial

import torch
from torch import Tensor

from vlm.console import warn_once
from vlm.data.loader import Loader, Packing, Step
from vlm.model import Model
from vlm.parallel.layers import Linear
from vlm.parallel.parameters import pieces
from vlm.parallel.world import World
from vlm.train.calibration import calibrated_projector
from vlm.train.compilation import compile_blocks
from vlm.train.engine import Engine, TorchEngine
from vlm.train.job import Job
from vlm.train.memory import GIB, MemoryPlan, plan_memory
from vlm.train.schedule import rate_factor
from vlm.train.stages import plan_stages
from vlm.vision.feature_cache import FeatureCache

GPU_TOKEN_MULTIPLE = 128
MOST_WORKERS = 8


class Trainer:
    def __init__(self, job: Job, world: World, plan: MemoryPlan | None = None, resuming: bool = False) -> None:
        self.job, self.world = job, world
        recipe = job.recipe
        stage = plan_stages(job)[world.rank_along("pp")] if recipe.parallel.pp > 1 else None
        self.model = Model(job.blueprint.config, world.tp, stage, recipe.train.lora)
        self.model.freeze(recipe.train.freeze)
        self.plan = plan or plan_memory(job, self.model, world)
        self._choose_fast_paths()

        self.projector_start: dict[str, Tensor] = {}
        if job.blueprint.config.vision and job.blueprint.is_new("projector") and not resuming:
            self.projector_start = world.on_leader(lambda: calibrated_projector(job, world.device))
        self.engine: Engine = TorchEngine(self.model, partial(fill, job, self.projector_start), recipe, world)
        self.loader = Loader(job.dataset, job.blueprint.processor.pixels, self._packing(), self._workers(), job.steps)

    def train(self, number: int, step: Step) -> Tensor:
        """One optimizer step. Returns (loss, gradient norm) on the device."""
        loss = self.engine.backward(step)
        return torch.stack([loss, self.engine.update(number, self.rate_factor(number))])

    def rate_factor(self, number: int) -> float:
        return rate_factor(self.job.recipe.train, number, self.job.steps)

    def validation_loss(self) -> float:
        train = self.job.recipe.train
        steps = self.loader.validation(train.batch_size, train.valid_samples)
        results = [(self.engine.evaluate(step), step.targets) for step in steps]
        return sum(float(loss) * targets for loss, targets in results) / sum(targets for _, targets in results)

    def _choose_fast_paths(self) -> None:
        model, train, on_gpu = self.model, self.job.recipe.train, self.world.device.type == "cuda"
        for block in model.blocks():
            block.recompute = self.plan.recompute and (model.trains_tower or block in model.language.blocks.values())
        for layer in model.language.blocks.modules() if train.precision == "fp8" else ():
            if isinstance(layer, Linear):
                layer.float8 = all(size % 16 == 0 and size >= 256 for size in layer.weight.shape)
        if on_gpu if train.compile is None else train.compile:
            compile_blocks(model)
        # A GPU's memory is worth more than the few repeats within one epoch.
        repeats = not on_gpu or self.job.steps > self.job.dataset.steps_per_epoch
        if model.vision is not None and not model.trains_tower and repeats and train.feature_cache_gib:
            model.feature_cache = FeatureCache(int(train.feature_cache_gib * GIB))

    def _packing(self) -> Packing:
        recipe, config, world = self.job.recipe, self.job.blueprint.config, self.world
        share_prefix = recipe.train.share_prefix and config.vision is not None
        if share_prefix and not config.language.can_share_prefix:
            warn_once("This decoder's mixers cannot continue a shared prefix, so each sample computes its own.")
            share_prefix = False
        on_gpu = world.device.type == "cuda"
        multiple = math.lcm(GPU_TOKEN_MULTIPLE if on_gpu else 1, world.tp.size if world.tp.sequence else 1)
        stages = recipe.parallel.pp
        return Packing(self.plan.token_budget, share_prefix, world.dp, world.dp_rank, stages, multiple, stages > 1)

    def _workers(self) -> int:
        if self.job.recipe.data.workers is not None:
            return self.job.recipe.data.workers
        if self.world.device.type == "cpu":
            return 1  # the cores are busy training
        return max(1, min(MOST_WORKERS, (os.cpu_count() or 1) // torch.cuda.device_count() - 1))


@torch.no_grad()
def fill(job: Job, projector_start: dict[str, Tensor], model: Model) -> None:
    """Writes the values that training starts from."""
    job.blueprint.fill(model)
    for name, piece in pieces(model).items():
        if name in projector_start:
            piece.tensor.copy_(projector_start[name][piece.region])
