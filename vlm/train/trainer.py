"""A job set up on this rank: its share of the model, an engine and a loader."""

import gc
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from textwrap import shorten
from typing import Any, cast

import torch
from torch import Tensor, nn

from vlm.console import log, warn_once
from vlm.data.loader import Loader, Packing, Step
from vlm.errors import RunError
from vlm.kernels.allocator import is_out_of_memory, tune_allocator
from vlm.kernels.gemm import has_kernel, suits_fusing
from vlm.kernels.support import forgo_triton, triton_lacks
from vlm.models.feature_cache import FeatureCache
from vlm.models.language.mup import shrink_readouts
from vlm.models.model import AnyModel, Model
from vlm.models.processors import collator_for
from vlm.models.stock.batches import StockCollator
from vlm.models.stock.model import StockModel
from vlm.models.stock.probe import NotFiniteError, Probe
from vlm.models.trainable import is_adapter
from vlm.nn.balance import Balance, balance_figures
from vlm.nn.block import Block
from vlm.nn.embedding import Embedding
from vlm.nn.frozen import fuse_frozen
from vlm.nn.fusion import fuse
from vlm.nn.linear import Linear
from vlm.nn.parameters import Shard, declared, local, materialize, shards
from vlm.objectives import new_objective
from vlm.objectives.reference import NoReference
from vlm.parallel.world import World
from vlm.recipe.schedule import rate_factor
from vlm.recipe.schema import TrainSection
from vlm.train.calibration import calibrated_projector
from vlm.train.compilation import compile_blocks, compiles_blocks, start_compile_workers
from vlm.train.engine import TorchEngine, start_engine
from vlm.train.fitting import MemoryPlan, largest_batch
from vlm.train.footprint import feature_cache_bytes
from vlm.train.job import Job, outline
from vlm.train.loss_scale import LossScale, OutOfRange
from vlm.train.memory import NEEDS_LESS, plan_memory, require_room_for_start, shrink, suits_replay
from vlm.train.optimizer import AdamW
from vlm.train.pipeline import plan_stages, tower_cost
from vlm.train.replay import Replay
from vlm.train.sharding import compute_dtype
from vlm.weights.source import ModelSource

GPU_TOKEN_MULTIPLE = 128
MOST_WORKERS = 15
NEW_BALANCE_LOSS = 0.01  # for routers that start from random weights
IMAGE_LANES = 3  # one process cannot move a step's pixels in the time that a GPU takes for it
ARRANGED = {"packed": "packed", "padded": "padded, in order of length", "single": "one at a time"}


class Trainer:
    plan: MemoryPlan

    def __init__(self, job: Job, world: World, plan: MemoryPlan | None = None, resuming: bool = False) -> None:
        self.job, self.world = job, world
        recipe = job.recipe
        tune_allocator(world.device)
        # On other kernels, copies of a weight would drift apart, and compiled blocks may reorder their collectives.
        if lack := world.first(triton_lacks(world.device)):
            forgo_triton(world.device, lack)
        # A stored plan may be older than the data, and a pipeline pads every micro-batch to its budget.
        self._stored_plan = plan if plan and plan.token_budget >= job.least_budget else None
        self._plan_model(job, self._stored_plan)
        may_use_gpu = world.device.type == "cuda" and recipe.parallel.cp == 1  # a stretch is cut from finished tiles
        self._collator = collator_for(job.source.config, job.source.processor, compute_dtype(recipe), may_use_gpu)
        lanes = IMAGE_LANES if job.source.config.has_tower else 1
        # It may fork, which is cheapest before there are weights.
        self.loader = Loader(job.dataset, self._collator, self._packing(), self._workers(), job.steps, lanes)

        self.projector_start: dict[str, Tensor] = {}
        if job.source.is_new("projector") and (not resuming or recipe.train.objective in ("dpo", "grpo")):
            self.projector_start = world.on_leader(lambda: calibrated_projector(job, world.device))
        try:
            self.objective = new_objective(recipe, job.dataset, self)
            self._start_engine(job)
        except BaseException:
            self.loader.close()
            raise

    @property
    def replay(self) -> Replay | None:
        return cast(Replay | None, self.model.language.replay) if isinstance(self.model, Model) else None

    @property
    def fp16_state(self) -> dict[str, Any]:
        """What a checkpoint keeps for `resume_fp16`. A run that has left fp16 has no scale."""
        scale = self.engine.loss_scale
        return {"loss_scale": scale and asdict(scale)} if self.job.recipe.train.precision == "fp16" else {}

    def resume_fp16(self, state: dict[str, Any]) -> None:
        """Before the weights are restored."""
        if self.engine.loss_scale is None or "loss_scale" not in state:
            return
        if state["loss_scale"] is None:
            self._leave_fp16(plan=self._stored_plan)
        else:
            self.engine.loss_scale = LossScale(**state["loss_scale"])

    def start_objective(self, folder: Path, is_stopped: Callable[[], bool]) -> bool:
        """Before the weights are restored. False if it was stopped."""
        if self.job.recipe.train.objective == "grpo" and self.job.recipe.train.grpo.beta:
            require_room_for_start(self.trained_weights(), self.world)
        with suppress(NoReference) if self.engine.loss_scale else nullcontext():
            return self.objective.start(folder, self.job.steps, is_stopped)
        self._leave_fp16()
        return self.start_objective(folder, is_stopped)

    def train(self, number: int, step: Step) -> Tensor:
        """One optimizer step. Returns (loss, gradient norm) on the device."""
        loss = self._backward(number, step)
        return torch.stack([loss, self.engine.update(number, self.rate_factor(number))])

    def expert_figures(self) -> dict[str, Tensor]:
        """Of the step that has just trained. All ranks call it together."""
        model = self.model
        if not (isinstance(model, Model) and model.balance and (experts := model.config.language.experts)):
            return {}
        return balance_figures(self.world.sum(model.balance.sums * (self.world.tp.rank == 0)), experts.top_k)

    def rate_factor(self, number: int) -> float:
        return rate_factor(self.job.recipe.train, number, self.job.steps)

    def validate(self) -> dict[str, float]:
        self.release_graphs()
        figures = self.objective.validate()
        if math.isfinite(figures["valid_loss"]) or self.engine.loss_scale is None:
            return figures
        self._leave_fp16(self._trained_so_far())
        return self.validate()

    def evaluate(self, step: Step) -> Tensor:
        return self.engine.evaluate(step)

    def trained_weights(self) -> list[Tensor]:
        return [local(each.tensor.detach()) for each in declared(self.model).values() if each.tensor.requires_grad]

    @contextmanager
    def for_inference(self, shares_features: bool = False) -> Iterator[AnyModel]:
        """A model on the very weights that train, for a layout without tp, pp and ep. Every rank must enter.

        Its modules are its own, so that training's mode, hooks and compiled graphs stay untouched.
        """
        model = self.job.source.new_model(self.job.recipe.train.lora)
        self.release_graphs()
        with self.engine.gathered():
            training = declared(self.model)
            for name, each in declared(model).items():
                tensor = training[name].tensor.detach()
                each.replace(tensor.to(self._dtype) if is_adapter(name) else tensor)
            if isinstance(model, StockModel) and isinstance(self.model, StockModel):
                model.stored_buffers = self.model.stored_buffers
            if shares_features and isinstance(self.model, Model) and (cache := self.model.feature_cache):
                cache.clear_if_full()
                model.feature_cache = cache
            yield model.eval().requires_grad_(False)

    def release_graphs(self) -> None:
        """Before other work needs their memory."""
        if self.replay is not None:
            self.replay.release()

    def _backward(self, number: int, step: Step) -> Tensor:
        if self.engine.loss_scale is not None:
            with suppress(OutOfRange):
                return self._backward_in_memory(number, step)
            self._leave_fp16(self._trained_so_far())
            step = self.objective.step(number)
        return self._backward_in_memory(number, step)

    def _backward_in_memory(self, number: int, step: Step) -> Tensor:
        """Out of memory, it tries the same step again in smaller micro-batches."""
        while True:
            if isinstance(self.model, Model) and self.model.balance:
                self.model.balance.sums.zero_()
            try:
                return self.engine.backward(step)
            except (RuntimeError, MemoryError) as error:
                if self.replay is not None:
                    cause = "they have no room." if is_out_of_memory(error) else shorten(str(error), 200)
                    log.warning(f"The run goes on without CUDA graphs: {cause}")
                    cast(TorchEngine, self.engine).discard_step()
                    cast(Model, self.model).language.replay = None
                    continue
                if not is_out_of_memory(error):
                    raise
                plan = shrink(self.plan, max(len(batch.ids) for batch in step.batches), self.job)
            if plan is None:
                raise RunError(f"Step {number} is out of memory, even with one sample at a time. {NEEDS_LESS}")
            settings = f"train.token_budget={plan.token_budget} train.recompute={str(plan.recompute).lower()}"
            if self.world.size > 1 or not isinstance(self.engine, TorchEngine):  # others may be inside a collective
                raise RunError(f"Step {number} is out of memory. Run the same command with {settings} to carry on.")
            log.warning(f"Step {number} ran out of memory, and is tried again with {settings}.")
            self.engine.discard_step()
            self.plan = plan
            self.model.set_recomputation(plan.recompute)
            self.loader.change_packing(token_budget=plan.token_budget)
            step = self.objective.step(number)

    def _plan_model(self, job: Job, plan: MemoryPlan | None) -> None:
        self.model = share_of_model(job, self.world)
        _set_balance(self.model, job.source, job.recipe.train, self.world.device)
        self.plan = plan or plan_memory(job, self.model, self.world)
        self._replays = suits_replay(job, self.model, self.plan, self.world)
        self._choose_fast_paths(job)

    def _start_engine(self, job: Job) -> None:
        self._dtype = compute_dtype(job.recipe)
        self.engine = start_engine(self.model, partial(fill, job.source, self.projector_start), job.recipe, self.world)
        if self._replays and isinstance(self.model, Model):
            most_tokens = GPU_TOKEN_MULTIPLE * math.ceil(largest_batch(job, self.plan) / GPU_TOKEN_MULTIPLE)
            self.model.language.replay = Replay(self.model.decoder_blocks()[:-1], most_tokens)
        if not isinstance(self.model, StockModel):
            return
        with suppress(NotFiniteError) if self.engine.loss_scale else nullcontext():
            self._arrange(self.model)
            return
        self._leave_fp16(plan=self._stored_plan)  # outside the handler, whose traceback would keep the model alive

    def _trained_so_far(self) -> dict[str, Tensor]:
        return {name: shard.tensor.to("cpu", copy=True) for name, shard in self.engine.state().items()}

    def _leave_fp16(self, state: dict[str, Tensor] | None = None, plan: MemoryPlan | None = None) -> None:
        """Sets the model up anew in fp32, with this rank's `state`. A scale cannot help activations that overflow."""
        log.warning(
            "This model's values overflow fp16, so the run goes on in fp32, which is slower and needs more memory."
        )
        recipe = self.job.recipe
        job = replace(self.job, recipe=recipe.replace(train=recipe.train.replace(precision="fp32")))
        del self.engine, self.model
        gc.collect()
        self._plan_model(job, plan)
        self.loader.change_packing(token_budget=self.plan.token_budget)
        self._start_engine(job)

        def load(shards: dict[str, Shard]) -> None:
            for name, tensor in (state or {}).items():
                shards[name].tensor.copy_(tensor)

        self.engine.restore(load, 0)

    def _arrange(self, model: StockModel) -> None:
        """Every rank runs the same probe, and so they keep in step."""
        job, collator = self.job, cast(StockCollator, self._collator)
        probe = Probe(model, job.source.processor, collator, lambda batch: self.engine.evaluate(Step([batch], 0, 0)))
        log.info("Trying the model on a few short samples.")
        arrangement = probe.best_arrangement(job.recipe.train.pack, self.loader.packing, self.world)
        arrangement = arrangement if job.longest <= model.config.longest_batched else "single"
        model.arrange(arrangement)
        self.loader.change_packing(arrangement=arrangement)
        log.info(f"On transformers' modules, {model.skeleton.name} gets its samples {ARRANGED[arrangement]}.")

    def _choose_fast_paths(self, job: Job) -> None:
        model, train = self.model, job.recipe.train
        model.set_recomputation(self.plan.recompute)
        device = self.world.device
        sums_in_place = device.type == "cuda" and self.job.recipe.parallel.engine == "torch"  # it owns the gradients
        for layer in (model.language if isinstance(model, Model) else nn.ModuleList(model.blocks())).modules():
            if isinstance(layer, Linear | Embedding):
                layer.float8 = train.precision == "fp8" and layer.suits_float8
                layer.sums_in_place = sums_in_place and not layer.float8
        if (
            isinstance(model, Model)
            and sums_in_place
            and train.precision in ("bf16", "fp8")
            and suits_fusing(model.config.language.width)
            and has_kernel(device)
        ):
            for block in model.language.blocks.values():
                fuse(cast(Block, block))
            if model.vision is not None and not model.trains_tower:
                fuse_frozen(model.vision)
        if compiles_blocks(self.job, self.world) and (train.compile or not self._is_all_fused()):
            compile_blocks(model)
            if device.type == "cuda":  # a CPU's kernels are built in threads
                start_compile_workers()
        if isinstance(model, Model) and (capacity := feature_cache_bytes(job, model, device.type)):
            model.feature_cache = FeatureCache(capacity)

    def _is_all_fused(self) -> bool:
        """Every rank is asked, since compiled blocks may order their collectives in another way."""
        return all(self.world.gather(isinstance(self.model, Model) and self.model.is_all_fused))

    def _packing(self) -> Packing:
        recipe, share_prefix, world = self.job.recipe, self.job.shares_prefixes, self.world
        if self.job.has_prefixes and not share_prefix:
            warn_once("This decoder's mixers cannot continue a shared prefix, so each sample computes its own.")
        on_gpu = world.device.type == "cuda"
        multiple = math.lcm(GPU_TOKEN_MULTIPLE if on_gpu else 1, world.tp.size if world.tp.sequence else 1)
        stages, cp = recipe.parallel.pp, world.cp.size
        budget, padded = self.plan.token_budget, stages > 1
        ranks, rank = world.dp // cp, world.dp_rank // cp
        packing = Packing(budget, share_prefix, ranks, rank, stages, multiple * cp, padded, for_gpu=on_gpu)
        cost = tower_cost(self.job) if ranks * stages > 1 else 0.0
        return replace(packing, tower_cost=cost, pairs=recipe.train.learns_from == "pairs")

    def _workers(self) -> int:
        if self.job.recipe.data.workers is not None:
            return self.job.recipe.data.workers
        if self.world.device.type == "cpu":
            return 1  # the cores are busy training
        return max(1, min(MOST_WORKERS, (os.cpu_count() or 1) // torch.cuda.device_count() - 1))


def share_of_model(job: Job, world: World) -> AnyModel:
    """This rank's, on the meta device."""
    stage = plan_stages(job)[world.rank_along("pp")] if job.recipe.parallel.pp > 1 else None
    return job.share(world.tp, world.ep, world.cp, stage)


def without_engine(
    source: ModelSource, train: TrainSection, device: torch.device, projector_start: dict[str, Tensor]
) -> tuple[AnyModel, AdamW]:
    """The whole model as training starts it, and its optimizer, for one plain process."""
    model = outline(train, source)
    _set_balance(model, source, train, device)
    materialize(model, device)
    fill(source, projector_start, model)
    return model, AdamW({name: each for name, each in declared(model).items() if each.tensor.requires_grad}, train)


def _set_balance(model: AnyModel, source: ModelSource, train: TrainSection, device: torch.device) -> None:
    if isinstance(model, Model) and (decoder := model.config.language).experts and decoder.sparse_blocks:
        default = NEW_BALANCE_LOSS if source.is_new("language") else 0.0
        weight = default if train.balance_loss is None else train.balance_loss
        model.balance = Balance(decoder.sparse_blocks, decoder.experts.count, weight, device)


@torch.no_grad()
def fill(source: ModelSource, projector_start: dict[str, Tensor], model: AnyModel) -> None:
    """Writes the values that training starts from."""
    source.fill(model)
    if isinstance(model, Model) and source.is_new("language"):
        shrink_readouts(model.language, model.config.language)
    for name, shard in shards(model).items():
        if name in projector_start:
            shard.tensor.copy_(projector_start[name][shard.region])
