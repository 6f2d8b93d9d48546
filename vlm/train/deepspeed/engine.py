"""The engine on DeepSpeed. It cuts flat buffers among the ranks, and checkpoints hold rows, so this translates."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from vlm.data.loader import Step
from vlm.models.model import AnyModel
from vlm.nn.parameters import Declared, Shard, declared
from vlm.parallel.world import World
from vlm.recipe.schema import Recipe
from vlm.train.deepspeed.library import deepspeed
from vlm.train.deepspeed.sharding import initialize, starting_values
from vlm.train.loss_scale import LossScale
from vlm.train.step_module import StepModule
from vlm.weights.checkpoint import MOMENTS


class DeepSpeedEngine:
    loss_scale: LossScale | None = None

    def __init__(self, model: AnyModel, fill: Callable[[AnyModel], None], recipe: Recipe, world: World) -> None:
        self._world, self._is_zero3 = world, recipe.parallel.zero == 3
        self._module = StepModule(model, world.device, recipe.train.label_smoothing)
        start = starting_values(model, fill, world)
        self._engine = initialize(self._module, start, recipe, world)
        self._trained = {name: each for name, each in declared(model).items() if each.tensor.requires_grad}
        self._buffers = {name: each for name, each in declared(model).items() if each.is_buffer}
        self._create_moments()
        for name, each in self._trained.items() if recipe.train.precision != "fp32" else ():
            self._set_weight(each.tensor, start(name))  # DeepSpeed made its fp32 copy from the rounded one

    def backward(self, step: Step) -> Tensor:
        return self._run(step)

    def gradients(self) -> dict[str, Shard]:
        gradient = deepspeed.utils.safe_get_full_grad
        return {name: self._copy_of_share(each, gradient(each.tensor)) for name, each in self._trained.items()}

    def update(self, number: int, rate_factor: float) -> Tensor:
        for group in self._engine.optimizer.param_groups:
            group["lr"] = group["peak"] * rate_factor
        self._engine.step()
        return torch.as_tensor(self._engine.get_global_grad_norm(), dtype=torch.float32, device=self._world.device)

    @torch.no_grad()
    def evaluate(self, step: Step) -> Tensor:
        return self._run(step)

    def gathered(self) -> AbstractContextManager[None]:
        return deepspeed.zero.GatheredParameters(list(self._module.parameters()), enabled=self._is_zero3)

    def state(self) -> dict[str, Shard]:
        shards = {name: each.shard() for name, each in self._buffers.items()}
        for name, each in self._trained.items():
            shards[name] = self._copy_of_share(each, deepspeed.utils.safe_get_full_fp32_param(each.tensor))
            for moment in MOMENTS:
                whole = deepspeed.utils.safe_get_full_optimizer_state(each.tensor, moment)
                shards[f"{name}.{moment}"] = self._copy_of_share(each, whole)
        return shards

    def restore(self, load: Callable[[dict[str, Shard]], None], step: int) -> None:
        def read(name: str, each: Declared) -> Tensor:
            whole = torch.zeros(each.spec.local_shape(each.tp), device=self._world.device)
            load({name: self._share(each, whole)})
            dist.all_reduce(whole, group=self._world.dp_group)
            return whole

        load({name: each.shard() for name, each in self._buffers.items()})
        for state in self._engine.basic_optimizer.state.values():
            state["step"].fill_(step)
        for name, each in self._trained.items():
            self._set_weight(each.tensor, read(name, each))
            for moment in MOMENTS:
                self._set_moment(each.tensor, read(f"{name}.{moment}", each), moment)

    def _run(self, step: Step) -> Tensor:
        self._module.step = step
        total = torch.zeros((), device=self._world.device)
        for index in range(len(step.batches)):
            self._engine.set_gradient_accumulation_boundary(index == len(step.batches) - 1)
            loss = self._engine(index)
            if torch.is_grad_enabled():
                self._engine.backward(loss * self._world.dp)  # it averages over the ranks, and the step is their sum
            total += loss.detach()
        return self._world.sum_of_batches(total)

    def _share(self, each: Declared, whole: Tensor) -> Shard:
        """The rows that this rank reads and writes, of a tensor that all data-parallel ranks have."""
        shard, world = each.shard(whole), self._world
        start, stop = (len(shard.tensor) * rank // world.dp for rank in (world.dp_rank, world.dp_rank + 1))
        first = shard.region[0].start
        return Shard(shard.tensor[start:stop], (slice(first + start, first + stop), *shard.region[1:]), shard.spec)

    def _copy_of_share(self, each: Declared, whole: Tensor) -> Shard:
        share = self._share(each, whole)
        return Shard(share.tensor.to("cpu", copy=True), share.region, share.spec)

    def _create_moments(self) -> None:
        """AdamW would make them in its first update, and DeepSpeed then only finds those of the first group."""
        zero, adamw = self._engine.optimizer, self._engine.basic_optimizer
        buffers = [buffer for group in adamw.param_groups for buffer in group["params"]]
        for buffer in zero.fp32_partitioned_groups_flat if self._is_zero3 else buffers:
            adamw.state[buffer] = {moment: torch.zeros_like(buffer) for moment in MOMENTS}
            adamw.state[buffer]["step"] = torch.zeros((), device=buffer.device)
        if not self._is_zero3:
            zero._lazy_init_hp_params_optimizer_state()

    @torch.no_grad()
    def _set_weight(self, parameter: Tensor, whole: Tensor) -> None:
        with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
            parameter.copy_(whole)
        if self._is_zero3:
            deepspeed.utils.safe_set_local_fp32_param(parameter, self._partition(whole))
        else:
            deepspeed.utils.safe_set_full_fp32_param(parameter, whole)

    def _set_moment(self, parameter: Tensor, whole: Tensor, moment: str) -> None:
        if self._is_zero3:
            deepspeed.utils.safe_set_local_optimizer_state(parameter, self._partition(whole), moment)
        else:
            deepspeed.utils.safe_set_full_optimizer_state(parameter, whole, moment)

    def _partition(self, whole: Tensor) -> Tensor:
        """ZeRO 3's own setters for whole tensors fail on a size that does not divide by the ranks."""
        dp = self._world.dp
        return F.pad(whole.flatten(), (0, -whole.numel() % dp)).chunk(dp)[self._world.dp_rank]
