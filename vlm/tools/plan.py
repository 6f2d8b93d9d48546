"""Whether a recipe fits a card, without the card or the weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from vlm.errors import InputError
from vlm.recipe.load import RecipeLike, load_recipe
from vlm.train.fitting import Fit, MemoryPlan, choose, largest_batch
from vlm.train.footprint import GIB, Device
from vlm.train.hardware import Hardware
from vlm.train.job import prepare
from vlm.train.memory import device_of
from vlm.train.ranks import on_every_gpu
from vlm.train.search import fastest_fit

CUDA_CONTEXT = 0.6 * GIB
A_RECENT_GPU = Hardware("a recent GPU", is_gpu=True, has_bf16=True, has_float8=True)
# The overrides that leave a step's result as it is.
SAME_TRAINING = ("parallel.", "train.token_budget", "train.recompute", "train.feature_cache_gib")


@dataclass(frozen=True)
class Plan:
    fits: bool  # with the overrides; if not, they are those that need least
    peak_gib: float  # allocated, on the fullest rank
    overrides: list[str]
    same_training: bool  # whether they leave the result as it is
    parts_gib: dict[str, float]
    token_budget: int
    recompute: bool
    device: str
    memory_gib: float  # of each rank
    traffic_gib: dict[str, float]  # the most that a rank sends in a step, by the key of `parallel` that causes it

    def __str__(self) -> str:
        lines = [f"{name:<18}{size:8.2f} GiB" for name, size in (*self.parts_gib.items(), ("peak", self.peak_gib))]
        lines += [f"{MemoryPlan(self.token_budget, self.recompute).describe()}."]
        if self.traffic_gib:
            sent = ", ".join(f"{size:,.1f} GiB for {key}" for key, size in self.traffic_gib.items())
            lines += [f"In a step a rank sends {sent}."]
        lines += [""]
        place, words = f"{self.memory_gib:.3g} GiB of {self.device}", " ".join(self.overrides)
        if not self.fits:
            lines += [f"Nothing fits {place}{f', not even {words}' if words else ''}."]
            lines += ["Use more GPUs, a smaller model or a lower data.max_length."]
        elif self.same_training:
            lines += [f"It fits {place}" + (f", with: {words}" if words else ".")]
        else:
            lines += [f"As it is written, it does not fit {place}. These change the training, and fit: {words}"]
        return "\n".join(lines)


def plan_training(
    recipe: RecipeLike, overrides: Sequence[str] = (), *, gpu_memory: float | None = None, gpus: int | None = None
) -> Plan:
    """The peak of memory, and the fastest settings that fit. `gpu_memory` is one card's in GiB; by default the plan
    is for this machine. `gpus` is by default as many as training would take there, or with `gpu_memory`
    what the recipe's layout needs."""
    if not ((gpu_memory is None or 0 < gpu_memory < 1e6) and (gpus is None or gpus > 0)):
        raise InputError("Give a card's memory in GiB, and the number of GPUs, as numbers above 0.")
    loaded = load_recipe(recipe, overrides)
    loaded = on_every_gpu(loaded) if gpus is None and gpu_memory is None else loaded
    layout, for_gpus = loaded.parallel, list[str]()
    if gpus is not None and gpus != layout.ranks:
        if gpus % layout.model_ranks:
            raise InputError(f"{gpus} GPU(s) do not divide by {layout.factors()}. Change one of them.")
        loaded = load_recipe(loaded, for_gpus := [f"parallel.dp={gpus // layout.model_ranks}"])
    hardware = Hardware.current() if gpu_memory is None else A_RECENT_GPU
    job = prepare(loaded, hardware=[hardware], with_weights=False)
    if gpu_memory is None:
        device = device_of(torch.device("cuda" if hardware.is_gpu else "cpu"), job.recipe.parallel.ranks)
    else:  # the cards that need fp16 are too old for Triton
        device = Device("cuda", job.recipe.train.precision != "fp16", gpu_memory * GIB - CUDA_CONTEXT)
    found = fastest_fit(job, device)
    words = dict(each.split("=") for each in (*for_gpus, *found.overrides, *_decisions(found, device)))
    return Plan(
        found.fits,
        round(sum(found.parts.values()) / GIB, 2),
        [f"{key}={value}" for key, value in words.items()],
        all(key.startswith(SAME_TRAINING) for key in words),
        {name: round(size / GIB, 2) for name, size in found.parts.items()},
        found.plan.token_budget,
        found.plan.recompute,
        hardware.name if gpu_memory is None else "a GPU",
        gpu_memory or round(device.memory / GIB, 2),
        {key: round(size / GIB, 2) for key, size in found.traffic.items()},
    )


def _decisions(found: Fit, device: Device) -> list[str]:
    """Those that the memory forced. Training takes them by itself on such a card."""
    roomy, plan = choose(found.job, device.kind, lambda _: 1 << 30), found.plan
    is_forced = largest_batch(found.job, plan) != largest_batch(found.job, roomy)
    budget = [f"train.token_budget={plan.token_budget}"] * is_forced
    return budget + ["train.recompute=true"] * (plan.recompute != roomy.recompute)
