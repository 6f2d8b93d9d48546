"""Compares a layout with one plain process: the loss, the gradient's norm and every gradient, step by step."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from vlm.batch import Arrangement
from vlm.console import log
from vlm.data.loader import Loader, Packing
from vlm.errors import RunError
from vlm.models.processors import collator_for
from vlm.models.stock.model import StockModel
from vlm.nn.parameters import Shard, declared
from vlm.parallel.signals import Stopped
from vlm.parallel.world import World
from vlm.recipe.load import RecipeLike, load_recipe
from vlm.tools.against_transformers import both_losses, has_counterpart
from vlm.train.job import Job, outline
from vlm.train.memory import device_of
from vlm.train.optimizer import clip_scale, fill_missing_gradients
from vlm.train.ranks import run_on_ranks
from vlm.train.step_module import StepModule
from vlm.train.trainer import Trainer, without_engine

TOLERANCE = 1e-4
LEAST_GRPO_LOSS = 0.01  # that an error is relative to, since a group's advantages cancel
TRANSFORMERS = "transformers"
FLOOR = 1e-2  # of the global norm, for tensors whose true gradient is zero


@dataclass(frozen=True)
class Verdict:
    passed: bool
    steps: int  # compared
    layers: int  # fewer than the model's if one process could not hold it
    largest_error: float  # relative
    mismatch: str | None = None  # the first parameter that differs, else "loss", "grad_norm" or "transformers"

    def __str__(self) -> str:
        if self.passed:
            agreement = f"largest relative difference {self.largest_error:.1e}"
            return f"Passed: the loss and every gradient equal one process's over {self.steps} steps ({agreement})."
        if self.mismatch == TRANSFORMERS:
            return (
                f"Mismatch: a sample's loss differs from transformers' by {self.largest_error:.1e}. "
                "Set model.implementation=transformers, and please report this model."
            )
        return f"Mismatch in step {self.steps}: {self.mismatch} differs from one process's by {self.largest_error:.1e}."


def verify_layout(recipe: RecipeLike, overrides: Sequence[str] = (), *, steps: int = 3) -> Verdict:
    """Trains a few steps in fp32 on the recipe's layout and in one process. Nothing is written."""
    recipe = load_recipe(load_recipe(recipe, overrides), ["train.optimizer_state=fp32", "train.grpo.beta=0"])
    try:
        return run_on_ranks(partial(compare, steps=steps), recipe)
    except Stopped:
        raise RunError("A signal stopped the comparison before it had a verdict.") from None


def compare(job: Job, world: World, steps: int) -> Verdict:
    in_fp32 = job.recipe.replace(train=job.recipe.train.replace(precision="fp32"))  # whatever a DeepSpeed file says
    is_theirs_too = has_counterpart(job.source) and job.recipe.train.objective != "grpo"  # which has no answers
    job = _shrunk_to_fit(replace(job, recipe=in_fp32), world)
    layers, largest = job.source.config.language.layers, 0.0
    if is_theirs_too:
        largest = max(_relative(*pair) for pair in world.on_leader(lambda: both_losses(job, world.device)))
        if largest > TOLERANCE:
            return Verdict(False, 0, layers, largest, TRANSFORMERS)
        log.info(f"A few samples have the losses that transformers gives them (off by {largest:.1e}).")
    least_loss = LEAST_GRPO_LOSS if job.recipe.train.objective == "grpo" else 0.0
    trainer = Trainer(job, world)
    reference = _OneProcess(trainer) if world.is_leader else None
    shapes = {name: each.spec.shape for name, each in declared(outline(job.recipe.train, job.source)).items()}
    with closing(trainer.loader):
        trainer.objective.start(None, steps, lambda: False)
        for number in range(1, steps + 1):
            loss = float(trainer.engine.backward(trainer.objective.step(number)))
            trainer.release_graphs()
            gradients = reference.backward(number) if reference else {}
            own = reference and (reference.loss, reference.norm, list(gradients))
            wanted_loss, wanted_norm, names = world.gather(own)[0] or (0.0, 0.0, [])
            # Backward order, so that the first to differ is the nearest to the fault.
            wanted = ((name, _broadcast(gradients.get(name), shapes[name], world)) for name in reversed(names))
            shards = trainer.engine.gradients()
            own_errors = {name: _error(shards.get(name), whole, wanted_norm) for name, whole in wanted}
            # Adam turns rounding in a vanishing gradient into a whole step, and two right runs would drift apart. So
            # both update with the layout's gradients, and a wrong update shows in the next step.
            for name in names:
                layouts = _assemble(shards.get(name), shapes[name], world)
                if reference:
                    gradients[name].copy_(layouts)
            norm = float(trainer.engine.update(number, trainer.rate_factor(number)))
            if reference:
                reference.update(number, trainer.rate_factor(number), norm)

            ranks = world.gather(own_errors)
            errors = {name: max(each[name] for each in ranks) for name in own_errors}
            errors |= {"loss": _ratio(abs(loss - wanted_loss), max(abs(wanted_loss), least_loss))}
            errors |= {"grad_norm": _relative(norm, wanted_norm)}
            for name, error in errors.items():
                if error > TOLERANCE:
                    return Verdict(False, number, layers, error, name)
            largest = max(largest, *errors.values())
            log.info(f"Step {number}: loss {loss:.6f} and {wanted_loss:.6f}, norm {norm:.6f} and {wanted_norm:.6f}")
    return Verdict(True, steps, layers, largest)


class _OneProcess:
    """The whole model with no engine, no collective and no shared prefix."""

    def __init__(self, trainer: Trainer) -> None:
        job, device = trainer.job, trainer.world.device
        self._train = job.recipe.train
        model, self._optimizer = without_engine(job.source, self._train, device, trainer.projector_start)
        self._trained = {name: each for name, each in declared(model).items() if each.tensor.requires_grad}
        self._module = StepModule(model, device, self._train.label_smoothing)
        collator = collator_for(job.source.config, job.source.processor, torch.float32)
        is_pairs = self._train.learns_from == "pairs"
        arrangement: Arrangement = "single" if isinstance(model, StockModel) else "packed"
        packing = Packing(job.least_budget, arrangement=arrangement, pairs=is_pairs)
        self._loader, self._objective = Loader(job.dataset, collator, packing, 0, job.steps), trainer.objective
        self.loss = self.norm = 0.0

    def backward(self, number: int) -> dict[str, Tensor]:
        self._module.step = step = self._objective.step(number, self._loader)
        self.loss = 0.0
        for index in range(len(step.batches)):
            loss = self._module(index=index).sum()
            loss.backward()
            self.loss += loss.item()
        fill_missing_gradients(self._trained.values())
        gradients = {name: each.shard(each.tensor.grad).tensor for name, each in self._trained.items()}
        self.norm = math.hypot(*(_norm(gradient) for gradient in gradients.values()))
        return gradients

    def update(self, number: int, rate_factor: float, norm: float) -> None:
        self._optimizer.step(number, rate_factor, clip_scale(torch.tensor(norm), self._train.clip))


def _shrunk_to_fit(job: Job, world: World) -> Job:
    """Drops decoder layers until the leader can hold the whole model beside its own share."""
    room, config = min(world.gather(device_of(world.device, world.size).capacity)), job.source.config
    layers = config.language.layers
    while layers > job.recipe.parallel.pp:
        model = outline(job.recipe.train, job.source)
        state = 4 * sum(model.count_parameters().values()) + 12 * sum(model.count_parameters(trainable=True).values())
        if 3 * state < room:  # the reference, this rank's share, and as much again for activations
            break
        layers = max(job.recipe.parallel.pp, layers // 2)
        job = replace(job, source=replace(job.source, config=config.with_layers(layers)))
    if layers < config.language.layers:
        log.info(f"One process cannot hold the whole model, so both sides use its first {layers} layers.")
    return job


def _broadcast(gradient: Tensor | None, shape: tuple[int, ...], world: World) -> Tensor:
    whole = torch.empty(shape) if gradient is None else gradient.cpu().contiguous()
    dist.broadcast(whole, 0, group=world.hosts)
    return whole


def _assemble(shard: Shard | None, shape: tuple[int, ...], world: World) -> Tensor:
    """The whole, on the leader. A maximum counts the ranks' copies of one shard once."""
    whole = torch.full(shape, -math.inf)
    if shard is not None:
        whole[shard.region] = shard.tensor.cpu()
    dist.reduce(whole, 0, dist.ReduceOp.MAX, group=world.hosts)
    return whole


def _error(shard: Shard | None, whole: Tensor, global_norm: float) -> float:
    if shard is None:  # another stage's
        return 0.0
    return _ratio(_norm(shard.tensor.cpu() - whole[shard.region]), _norm(whole) + FLOOR * global_norm)


def _relative(value: float, wanted: float) -> float:
    return _ratio(abs(value - wanted), abs(wanted))


def _ratio(error: float, size: float) -> float:
    ratio = error / max(size, 1e-30)
    return math.inf if math.isnan(ratio) else ratio


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64))
