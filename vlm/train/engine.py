"""What the loop asks of an engine, and PyTorch's own: FSDP2 and its pipeline schedules."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, fully_shard

from vlm.data.loader import Step
from vlm.models.families import EMBEDDING
from vlm.models.model import AnyModel
from vlm.nn.parameters import Declared, Shard, declared
from vlm.parallel.world import FSDP_DIMENSION, World
from vlm.recipe.schema import Recipe
from vlm.train.loss_scale import LossScale, OutOfRange
from vlm.train.optimizer import AdamW, clip_scale, fill_missing_gradients, local_gradient
from vlm.train.pipeline import Pipeline
from vlm.train.sharding import mesh_of, parallelize
from vlm.train.step_module import StepModule


class Engine(Protocol):
    """Results are the whole step's, equal on all ranks, and stay on the device so that nothing waits for them."""

    loss_scale: LossScale | None  # while it computes in fp16

    def backward(self, step: Step) -> Tensor:
        """Computes the step's gradients and returns its loss."""

    def gradients(self) -> dict[str, Shard]:
        """Between `backward` and `update`, before clipping."""

    def update(self, number: int, rate_factor: float) -> Tensor:
        """Clips and applies the gradients, and returns the norm that they had."""

    def evaluate(self, step: Step) -> Tensor:
        """The step's loss."""

    def gathered(self) -> AbstractContextManager[None]:
        """Inside, the model's tensors are the plain ones that it computes with, whatever ZeRO shards."""

    def state(self) -> dict[str, Shard]:
        """All that a resume needs: what trains, its moments, and buffers."""

    def restore(self, load: Callable[[dict[str, Shard]], None], step: int) -> None:
        """Takes over the state that `load` writes into shards, as it was after `step`."""


def start_engine(model: AnyModel, fill: Callable[[AnyModel], None], recipe: Recipe, world: World) -> Engine:
    """Gives the model storage, into which `fill` writes the values that it starts from."""
    if recipe.parallel.engine == "torch":
        return TorchEngine(model, fill, recipe, world)
    from vlm.train.deepspeed.engine import DeepSpeedEngine

    return DeepSpeedEngine(model, fill, recipe, world)


class TorchEngine:
    def __init__(self, model: AnyModel, fill: Callable[[AnyModel], None], recipe: Recipe, world: World) -> None:
        self._recipe, self._world, self._model = recipe, world, model
        self._module = StepModule(model, world.device, recipe.train.label_smoothing)
        parallelize(self._module, recipe, world)
        fill(model)
        self._units = [module for module in self._module.modules() if isinstance(module, FSDPModule)]
        self._trained = {name: each for name, each in declared(model).items() if each.tensor.requires_grad}
        self._counted = [each for name, each in self._trained.items() if self._is_first_copy(name, each)]
        self._outside_fsdp = [each for each in self._trained.values() if not each.is_fsdp_sharded]
        self._optimizer = AdamW(self._trained, recipe.train)
        self._pipeline = Pipeline(self._module, recipe, world) if recipe.parallel.pp > 1 else None
        self.loss_scale = LossScale() if recipe.train.precision == "fp16" else None

    def backward(self, step: Step) -> Tensor:
        """In fp16 it waits for the device, to see whether the step has overflowed."""
        if (scale := self.loss_scale) is None:
            return self._backward(step)
        while True:
            if not (loss := self._backward(step, scale.value)).isfinite():
                raise OutOfRange
            if gradients := [local_gradient(each.tensor) for each in self._trained.values()]:
                torch._foreach_div_(gradients, scale.value)
            if self._norm().isfinite():
                scale.count_step()
                return loss
            self._module.zero_grad()
            scale.lower()

    def gradients(self) -> dict[str, Shard]:
        return {name: each.shard(each.tensor.grad) for name, each in self._trained.items()}

    def update(self, number: int, rate_factor: float) -> Tensor:
        norm = self._norm()
        self._optimizer.step(number, rate_factor, clip_scale(norm, self._recipe.train.clip))
        return norm

    @torch.no_grad()
    def evaluate(self, step: Step) -> Tensor:
        return self._run(step)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        for unit in self._units:
            unit.unshard()
        try:
            yield
        finally:
            self._reshard()

    def state(self) -> dict[str, Shard]:
        buffers = {name: each for name, each in declared(self._model).items() if each.is_buffer}
        return {name: each.shard() for name, each in (self._trained | buffers).items()} | self._optimizer.shards()

    def restore(self, load: Callable[[dict[str, Shard]], None], step: int) -> None:
        load(self.state())

    def discard_step(self) -> None:
        """Forgets a `backward` that an exception cut short. Only for a single rank, which nobody waits for."""
        module = self._module
        if isinstance(module, FSDPModule):
            # Ending the pass as autograd would have puts FSDP at rest; torch 2.11 has no public way to.
            module.set_requires_gradient_sync(True)
            module.set_reshard_after_backward(True)
            for _ in range(2):  # the first time passes over the blocks that had finished
                fully_shard.state(module)._root_post_backward_final_callback()  # type: ignore[attr-defined]
        module.zero_grad()

    def _backward(self, step: Step, scale: float = 1.0) -> Tensor:
        loss = self._run(step, scale)
        fill_missing_gradients(self._trained.values())
        for each in self._outside_fsdp if self._world.dp > 1 else ():
            dist.all_reduce(local_gradient(each.tensor), group=self._world.dp_group)
        if self._pipeline is not None:
            self._pipeline.sum_tied_gradients()
        return loss

    def _norm(self) -> Tensor:
        own_share = _sum_of_squares([local_gradient(each.tensor) for each in self._counted], self._world)
        return self._world.sum(own_share).sqrt()

    def _run(self, step: Step, scale: float = 1.0) -> Tensor:
        """The gradients are times `scale`, and the loss that it returns is not."""
        self._module.step, self._module.scale = step, scale
        loss = self._run_in_turn(len(step.batches)) if self._pipeline is None else self._pipeline.run()
        self._reshard()
        return self._world.sum_of_batches(loss / scale)

    def _reshard(self) -> None:
        """Without a backward pass, weights would stay gathered and go stale."""
        for unit in self._units:
            unit.reshard()

    def _run_in_turn(self, count: int) -> Tensor:
        module, zero = self._module, self._recipe.parallel.zero
        total = torch.zeros((), device=self._world.device)
        for index in range(count):
            if isinstance(module, FSDPModule):
                is_last = index == count - 1
                module.set_requires_gradient_sync(is_last or zero >= 2)
                module.set_reshard_after_backward(is_last or zero == 3)
            loss = module(index=index).sum()
            if torch.is_grad_enabled():
                loss.backward()
            total += loss.detach()
            del loss  # a compiled graph holds on to some activations for as long as it lives
        return total

    def _is_first_copy(self, name: str, each: Declared) -> bool:
        """Whether this rank counts the tensor towards the gradient's norm, which takes every entry once."""
        copies_along = ["replicate"]
        copies_along += [] if each.is_fsdp_sharded else [FSDP_DIMENSION]
        copies_along += ["tp"] if each.spec.split is None else []
        copies_along += ["pp"] if name == EMBEDDING else []
        return not any(mesh_of(each, self._world).get_local_rank(dimension) for dimension in copies_along)


def _sum_of_squares(tensors: list[Tensor], world: World) -> Tensor:
    # A CPU adds up a large tensor's squares one by one, which in fp32 is off in the fourth digit.
    dtype = torch.float64 if any(tensor.is_cpu for tensor in tensors) else torch.float32
    norms = torch._foreach_norm(tensors, 2, dtype) if tensors else [torch.zeros(())]
    return torch.stack([norm.to(world.device) for norm in norms]).square().sum().float()
