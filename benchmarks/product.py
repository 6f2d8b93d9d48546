"""Our side of the comparison: the trainer, loader and engine of `vlm train`, fed a workload's random samples."""

from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import torch

from benchmarks.profiling import profiled
from benchmarks.workloads import IMAGE_SIZE, IMAGE_TOKENS, TOWER, Sample, Workload
from vlm.batch import IGNORE_INDEX, Example, ImageSlot, ImageSource
from vlm.nn.parameters import shards
from vlm.parallel.world import World
from vlm.recipe.paths import RANDOM_TOKENS
from vlm.recipe.schema import Recipe
from vlm.train.job import prepare
from vlm.train.reporter import Moment
from vlm.train.trainer import Trainer
from vlm.weights.source import ModelSource

SMALL = {"layers": 2, "vocab_size": 32064}
SETTINGS = {
    "bf16": {"precision": "bf16", "optimizer_state": "bf16"},  # the peer's state is bf16 too
    "fp8": {"precision": "fp8", "optimizer_state": "bf16"},
    "default": {},
}


def recipe_for(workload: Workload, setting: str, small: bool = False) -> Recipe:
    """A `small` model has few blocks of the real shape, so it compiles the real model's code."""
    model: dict[str, object] = {"language": {"base": workload.decoder} | (SMALL if small else {})}
    if workload.images:
        model |= {"vision": {"base": TOWER} | ({"layers": 2} if small else {}), "projector": "llava"}
    freeze = ["vision"] if workload.trains_decoder else ["vision", "language"]
    train = {"steps": 1000, "batch_size": workload.samples, "lr": 1e-5, "freeze": freeze, **SETTINGS[setting]}
    return Recipe(model=model, data={"train": RANDOM_TOKENS}, train=train)


@dataclass(frozen=True)
class RandomSamples:
    """A `Dataset` in which no image ever comes back in a later step."""

    workload: Workload
    vocabulary: int
    steps_per_epoch = 2**31
    validation = ()
    fingerprint = ""

    @property
    def longest(self) -> int:
        return int(self.workload.lengths().max()) + IMAGE_TOKENS * bool(self.workload.images)

    def step(self, step: int) -> list[Example]:
        return [_example(sample, step) for sample in self.workload.step(step, self.vocabulary)]


def _example(sample: Sample, step: int) -> Example:
    targets = np.full(len(sample.ids), IGNORE_INDEX)
    answer = min(sample.answer, len(sample.ids) - 1)
    targets[-answer - 1 : -1] = sample.ids[-answer:]
    if sample.image is None:
        return Example(sample.ids, targets)
    seed = ImageSource(np.array([step, sample.image]).tobytes())
    return Example(sample.ids, targets, (ImageSlot(seed, np.arange(IMAGE_TOKENS)),))


def _random_pixels(seed: ImageSource) -> torch.Tensor:
    random = np.random.default_rng(list(seed.content))
    return torch.from_numpy(random.integers(256, size=(1, 3, IMAGE_SIZE, IMAGE_SIZE), dtype=np.uint8))


class DrawnOnDevice(ModelSource):
    """The usual initial distributions, without the wait for a CPU to draw billions of numbers."""

    def fill(self, model: torch.nn.Module) -> None:
        generator = torch.Generator(next(model.parameters()).device)
        for shard in shards(model).values():
            shard.tensor.copy_(shard.spec.init(torch.empty(shard.shape, device=generator.device), generator))


def build(workload: Workload, recipe: Recipe, world: World) -> Trainer:
    job = prepare(recipe)
    processor = SimpleNamespace(pixels=_random_pixels, pixels_for_gpu=_random_pixels)
    source = DrawnOnDevice(job.source.config, processor, job.source.bases, job.source.seed)
    dataset = RandomSamples(workload, source.config.language.vocabulary)
    return Trainer(replace(job, source=source, dataset=dataset), world)


def rehearse(workload: Workload, setting: str, world: World) -> float:
    """The seconds of a small model's first step, which compiles."""
    trainer = build(workload, recipe_for(workload, setting, small=True), world)
    with closing(trainer.loader):
        return time_steps(trainer, steps=1)[0]


def time_steps(trainer: Trainer, steps: int) -> list[float]:
    """From the end of one optimizer step to the end of the next. As in `vlm train`, the host may run ahead."""
    ends, results = [Moment(trainer.world.device)], []
    for number in range(1, steps + 1):
        results.append(trainer.train(number, trainer.loader.step(number)))
        ends.append(Moment(trainer.world.device))
    assert torch.stack(results).isfinite().all(), f"the losses and gradient norms are {results}"
    return [end.seconds_since(start) for start, end in pairwise(ends)]


def profile_step(trainer: Trainer, number: int) -> str:
    step = trainer.loader.step(number)
    return profiled(lambda: trainer.train(number, step), trainer.world.device).table
