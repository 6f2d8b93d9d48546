"""Which settings fit a device: the size of a micro-batch, recomputation, and failing those a leaner recipe."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from vlm.batch import Outlined
from vlm.console import quiet
from vlm.data.packing import group_examples, group_outlines, spread
from vlm.errors import InputError
from vlm.models.config import ModelConfig
from vlm.parallel.context import ContextParallel
from vlm.parallel.group import Group
from vlm.parallel.tensor import TensorParallel
from vlm.recipe.load import load_recipe
from vlm.train.footprint import MARGIN, Device, Footprint, copied_for_answers, feature_cache_bytes, footprint
from vlm.train.job import Job, describe_start, outline, setting_checks
from vlm.train.pipeline import plan_stages

# Tokens beyond which a larger micro-batch is hardly faster.
ENOUGH_TOKENS = {"cpu": 2048, "cuda": 32768}
# On a GPU this many lose about 3% and halve the activations. It is the choice for finetuning on images in bf16;
# pretraining runs are long enough for 3% to matter, and float8 casts its weights anew for every micro-batch.
LEAN_TOKENS = 15360
# Recomputing costs a third more time; micro-batches smaller than this cost more than that.
FEWEST_TOKENS = {"cpu": 1, "cuda": 2048}
STEPS_LOOKED_AT = 64
RANKS_OF_A_MACHINE = 8  # tensor parallelism is slow between machines


@dataclass(frozen=True)
class MemoryPlan:
    token_budget: int
    recompute: bool

    def describe(self) -> str:
        recomputation = "with" if self.recompute else "without"
        return f"Micro-batches of up to {self.token_budget:,} tokens, {recomputation} recomputation"


class Fit(NamedTuple):
    job: Job  # with the overrides
    overrides: tuple[str, ...]
    plan: MemoryPlan
    fits: bool
    parts: dict[str, float]  # the bytes at the peak, on the fullest rank


def choose(job: Job, kind: str, tokens_that_fit: Callable[[bool], int]) -> MemoryPlan:
    """What the recipe leaves open. `tokens_that_fit` is told whether blocks recompute."""
    train, layout, longest = job.recipe.train, job.recipe.parallel, job.least_budget
    recompute = train.recompute
    if recompute is None:
        wanted = train.token_budget or FEWEST_TOKENS[kind] * layout.cp
        if layout.pp == 1:  # only a pipeline pads its micro-batches
            wanted = min(wanted, job.most_tokens)
        recompute = tokens_that_fit(False) < max(longest, wanted)
    is_lean = kind == "cuda" and job.source.config.has_tower and train.precision != "fp8"
    enough = (LEAN_TOKENS if is_lean else ENOUGH_TOKENS[kind]) * layout.cp
    budget = train.token_budget or min(enough, tokens_that_fit(recompute))
    if layout.pp > 1 and train.token_budget is None:
        # Micro-batches are padded to the budget, and it takes several to keep the stages busy.
        samples = min(budget // longest, math.ceil(train.batch_size / ((layout.dp or 1) * 4 * layout.pp)))
        budget = samples * longest
    return MemoryPlan(max(budget, longest), recompute)


def largest_batch(job: Job, plan: MemoryPlan) -> int:
    """The tokens that a micro-batch can ever have."""
    if job.recipe.parallel.pp > 1:
        return plan.token_budget
    return min(plan.token_budget, job.most_tokens)


def fit(job: Job, device: Device, overrides: Sequence[str] = ()) -> Fit:
    """What training would decide with these overrides. Raises InputError if it would refuse them."""
    if overrides:
        with quiet():
            recipe = load_recipe(job.recipe, overrides)
            job = replace(job, recipe=recipe)
            if any(each.startswith("model.") for each in overrides):
                job = replace(job, source=replace(describe_start(recipe), processor=job.source.processor))
            for check in setting_checks(recipe, job.source):
                check()
    stages = _footprints(job, device)

    def tokens_that_fit(recompute: bool) -> int:
        return min(each.tokens_that_fit(device.capacity, recompute) for each in stages)

    plan = choose(job, device.kind, tokens_that_fit)
    fits = all(each.peak(largest_batch(job, plan), plan.recompute, MARGIN) <= device.capacity for each in stages)
    if job.recipe.eval is not None and device.kind == "cuda":  # a card without bf16 scores in fp32
        size = 4 if job.recipe.train.precision == "fp16" else 2
        fits = fits and size * copied_for_answers(job) <= stages[0].spare(device.capacity)
    tokens, count = _usual_batches(job, plan)
    parts = max((each.parts(tokens, plan.recompute) for each in stages), key=lambda each: sum(each.values()))
    if count == 1:  # gradients then appear only as the activations go
        parts["gradients"] = max(0, parts["gradients"] - parts["activations"])
    return Fit(job, tuple(overrides), plan, fits, {name: size for name, size in parts.items() if size})


def fastest_fit(job: Job, device: Device) -> Fit:
    """The one that changes the training least, and of those the fastest. If none fits, the one that needs least."""
    tried = [fit(job, device)]
    if tried[0].fits and not tried[0].plan.recompute:
        return tried[0]
    layouts = [list[str](), *_layouts(job)]
    for changes in _leaner(job, device):
        fits = []
        for layout in layouts:
            with suppress(InputError):  # a layout that this model does not take
                fits.append(fit(job, device, [*changes, *layout]) if changes or layout else tried[0])
        if fitting := [each for each in fits if each.fits]:
            return min(fitting, key=_slowdown)
        tried += fits
    return min(tried, key=lambda each: sum(each.parts.values()))


def _footprints(job: Job, device: Device) -> list[Footprint]:
    """Of the first rank of each stage."""
    layout = job.recipe.parallel
    tp = TensorParallel(layout.tp, sequence=layout.sequence_parallel and layout.tp > 1)
    stages = plan_stages(job) if layout.pp > 1 else [None]
    return [
        footprint(job, job.share(tp, Group(layout.ep), ContextParallel(layout.cp), stage), device) for stage in stages
    ]


def _usual_batches(job: Job, plan: MemoryPlan) -> tuple[int, int]:
    """The most tokens in a micro-batch, and the most micro-batches on a rank, in the first steps."""
    train, layout = job.recipe.train, job.recipe.parallel
    if layout.pp > 1:
        return plan.token_budget, layout.pp
    if train.learns_from != "answers":
        return largest_batch(job, plan), 2
    config, tokens, count = job.source.config, job.least_budget, 1
    can_share = isinstance(config, ModelConfig) and config.has_tower and config.language.is_all_attention
    shares = train.share_prefix and can_share
    for number in range(1, min(STEPS_LOOKED_AT, job.steps) + 1):
        examples = job.dataset.step(number)
        outlines = examples.outlines() if isinstance(examples, Outlined) else None
        groups: Any = group_outlines(outlines, shares) if outlines else group_examples(examples, shares)
        for batches in spread(groups, plan.token_budget, layout.dp or 1):
            tokens = max(tokens, *(sum(group.size for group in batch) for batch in batches))
            count = max(count, len(batches))
        if not outlines:  # windows of text, which are alike
            break
    return tokens, count


def _leaner(job: Job, device: Device) -> Iterator[list[str]]:
    """Overrides, from those that leave the training as it is to those that change it most."""
    train, changes = job.recipe.train, list[str]()
    yield changes
    if chosen := [f"train.{key}=null" for key in ("token_budget", "recompute") if getattr(train, key) is not None]:
        yield (changes := chosen)
    if feature_cache_bytes(job, outline(train, job.source), device.kind):
        yield (changes := [*changes, "train.feature_cache_gib=0"])
    rounds = ["train.optimizer_state=bf16"] * (train.optimizer_state == "fp32" and train.precision in ("bf16", "fp8"))
    if rounds:
        yield [*changes, *rounds]
    if job.source.is_new("language"):  # adapters need something to adapt
        return
    if train.lora is None:
        yield (changes := [*changes, "train.lora.rank=16"])
    if rounds:
        yield [*changes, *rounds]
    if not job.source.is_quantized:
        yield (changes := [*changes, "model.quantize=nf4"])
        if rounds:
            yield [*changes, *rounds]


def _layouts(job: Job) -> Iterator[list[str]]:
    """Others for the same ranks."""
    layout = job.recipe.parallel
    ranks = (layout.dp or 1) * layout.tp
    for tp in (each for each in range(layout.tp, RANKS_OF_A_MACHINE + 1) if ranks % each == 0):
        split = [f"parallel.dp={ranks // tp}", f"parallel.tp={tp}", "parallel.sequence_parallel=true"]
        for zero in range(layout.zero, 4) if ranks > tp else [layout.zero]:
            if overrides := split * (tp != layout.tp) + [f"parallel.zero={zero}"] * (zero != layout.zero):
                yield overrides


def _slowdown(fit: Fit) -> float:
    """Only for ranking. Communication is a guess, since it depends on the network."""
    layout = fit.job.recipe.parallel
    return (1 + fit.plan.recompute / 3) * (1 + 0.03 * layout.zero) * (1 + 0.15 * math.log2(layout.tp))
