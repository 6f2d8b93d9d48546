"""Runs a step's micro-batches through the stages, on PyTorch's schedules."""

from functools import lru_cache
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.pipelining.schedules import PipelineScheduleSingle

from vlm.batch import IGNORE_INDEX
from vlm.models.families import EMBEDDING
from vlm.models.model import Model
from vlm.nn.experts import active_share
from vlm.parallel.stage import Stage, balanced_stages
from vlm.parallel.world import PIPELINE_PATIENCE, World
from vlm.recipe.schema import Recipe
from vlm.train.job import Job, outline
from vlm.train.optimizer import local_gradient
from vlm.train.sharding import compute_dtype
from vlm.train.step_module import StepModule


class Pipeline:
    def __init__(self, module: StepModule, recipe: Recipe, world: World) -> None:
        self._module, self._world = module, world
        module.register_forward_pre_hook(_index_as_number, prepend=True, with_kwargs=True)
        self._kind = {"1f1b": Schedule1F1B, "afab": ScheduleGPipe}[recipe.parallel.schedule]
        self._model = cast(Model, module.model)  # no other has stages
        config = self._model.config.language
        self._dtype = torch.float32 if config.residual_in_fp32 else compute_dtype(recipe)
        # A schedule is built for one number and length of micro-batches, and owns buffers for them all. So only one
        # is kept, which is what the memory plan counts.
        self._schedule = lru_cache(maxsize=1)(self._build_schedule)
        ranks = world.mesh.mesh.flatten(1)
        self._stages = _group_along_columns(ranks)
        self._ends = _group_along_columns(ranks[[0, -1]]) if config.tied else None

    def run(self) -> Tensor:
        """The loss of the module's step on the last stage, and 0 on the others; with backward if grad is on."""
        batches, device = self._module.step.batches, self._world.device
        schedule = self._schedule(len(batches), len(batches[0].ids), torch.is_grad_enabled())
        unused = torch.zeros(len(batches), device=device)  # the schedule insists on an input and a target
        inputs = [unused] if self._model.stage.first else []
        losses = schedule.step(*inputs, target=unused, index=torch.arange(len(batches)))
        return torch.zeros((), device=device) if losses is None else losses.detach().sum()

    def sum_tied_gradients(self) -> None:
        """The first and the last stage each hold a tied embedding. Equal gradients keep the two equal."""
        weight = dict(self._model.named_parameters()).get(EMBEDDING)
        if self._ends is not None and weight is not None and weight.requires_grad:
            dist.all_reduce(local_gradient(weight), group=self._ends)

    def _build_schedule(self, count: int, length: int, backward: bool) -> PipelineScheduleSingle:
        world, model = self._world, self._model
        tokens = length // world.cp.size // (world.tp.size if world.tp.sequence else 1)
        received, sent = (
            torch.empty(tokens, width, dtype=self._dtype, device="meta", requires_grad=backward)
            for width in map(model.config.stream_width, (model.stage.blocks.start, model.stage.blocks.stop))
        )
        stage = PipelineStage(
            self._module,
            world.rank_along("pp"),
            world.ranks_along("pp"),
            world.device,
            # Given the shapes, a stage need not find them by an extra forward pass.
            input_args=torch.empty(1, device="meta") if model.stage.first else received,
            output_args=torch.empty(1, device="meta", requires_grad=backward) if model.stage.last else sent,
            group=self._stages,
        )
        if not backward:
            return ScheduleGPipe(stage, count)
        return self._kind(stage, count, loss_fn=lambda loss, _: loss.sum(), scale_grads=False)


def _group_along_columns(ranks: Tensor) -> Any:
    """This rank's, if it is in one."""
    return dist.new_subgroups_by_enumeration(ranks.T.tolist(), timeout=PIPELINE_PATIENCE)[0]


def _index_as_number(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """FSDP would move a tensor to the GPU, and reading it there would wait for all that is queued."""
    return args, {**kwargs, "index": int(kwargs["index"])}


def plan_stages(job: Job) -> list[Stage]:
    """Costs are multiplications in the first step."""
    model, examples = cast(Model, outline(job.recipe.train, job.source)), [*job.dataset.step(1)]
    tokens = sum(len(example) for example in examples)
    targets = sum(int((example.targets != IGNORE_INDEX).sum()) for example in examples)
    slots = {slot.source.key: len(slot.positions) for example in examples for slot in example.images}
    tower = sum(slots.values()) * tower_cost(job) * multiplications(model.language.blocks)
    block_costs = [tokens * multiplications(block) for block in model.language.blocks.values()]
    return balanced_stages(block_costs, tower, targets * multiplications(model.language.output), job.recipe.parallel.pp)


def tower_cost(job: Job) -> float:
    """The tower's multiplications for a token of an image, over the decoder's for any token."""
    model = outline(job.recipe.train, job.source)
    if not isinstance(model, Model) or model.vision is None:
        return 0.0
    patches = model.vision.config.grid**2 / model.config.tokens_per_tile
    return patches * multiplications(model.vision, backward=model.trains_tower) / multiplications(model.language.blocks)


def multiplications(module: nn.Module, backward: bool = True) -> float:
    """For one token: each weight is used once forward, once for its input's gradient and once for its own."""
    return sum(
        active_share(layer) * weight.numel() * (1 + backward + weight.requires_grad)
        for layer in module.modules()
        for weight in layer.parameters(recurse=False)
    )
