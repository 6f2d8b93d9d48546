"""Whether a job fits a device, and with which size of micro-batch and which recomputation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from vlm.batch import Outlined
from vlm.console import quiet
from vlm.data.loader import Packing, plan_pairs
from vlm.data.packing import group_examples, group_outlines, spread
from vlm.parallel.context import ContextParallel
from vlm.parallel.group import Group
from vlm.parallel.tensor import TensorParallel
from vlm.recipe.load import load_recipe
from vlm.train.footprint import MARGIN, Device, Footprint, copied_for_answers, footprint, tokens_that_fit
from vlm.train.job import Job, describe_start, setting_checks
from vlm.train.pipeline import plan_stages
from vlm.train.traffic import Load, traffic

# Tokens beyond which a larger micro-batch is hardly faster.
ENOUGH_TOKENS = {"cpu": 2048, "cuda": 32768}
# On a GPU this many lose up to 3% and nearly halve the activations. It is the choice for finetuning on images in bf16;
# pretraining runs are long enough for 3% to matter, and float8 casts its weights anew for every micro-batch.
LEAN_TOKENS = 18432
LEAN_FROM_WIDTH = 1024  # a narrower decoder has few activations, and would wait for the host
# Recomputing costs a third more time; micro-batches smaller than this cost more than that.
FEWEST_TOKENS = {"cpu": 1, "cuda": 2048}
STEPS_LOOKED_AT = 64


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
    traffic: dict[str, float]  # the most bytes that a rank sends in a step, by the key that causes them


def choose(job: Job, kind: str, most_tokens: Callable[[bool], int]) -> MemoryPlan:
    """What the recipe leaves open. `most_tokens` gives those that fit, and is told whether blocks recompute."""
    train, layout, longest = job.recipe.train, job.recipe.parallel, job.least_budget
    recompute = train.recompute
    if recompute is None:
        wanted = train.token_budget or FEWEST_TOKENS[kind] * layout.cp
        if layout.pp == 1:  # only a pipeline pads its micro-batches
            wanted = min(wanted, job.most_tokens)
        recompute = most_tokens(False) < max(longest, wanted)
    is_lean = kind == "cuda" and job.source.config.has_tower and train.precision != "fp8"
    is_lean = is_lean and job.source.config.language.width >= LEAN_FROM_WIDTH
    enough = (LEAN_TOKENS if is_lean else ENOUGH_TOKENS[kind]) * layout.cp
    budget = train.token_budget or min(enough, most_tokens(recompute))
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


def changed(job: Job, overrides: Sequence[str]) -> Job:
    """Raises InputError if training would refuse these overrides."""
    if not overrides:
        return job
    with quiet():
        recipe = load_recipe(job.recipe, overrides)
        job = replace(job, recipe=recipe)
        if any(each.startswith("model.") for each in overrides):
            job = replace(job, source=replace(describe_start(recipe), processor=job.source.processor))
        for check in setting_checks(recipe, job.source):
            check()
    return job


def footprints(job: Job, device: Device, tokens: int | None) -> list[Footprint]:
    """Of the first rank of each stage."""
    layout = job.recipe.parallel
    tp = TensorParallel(layout.tp, sequence=layout.sequence_parallel and layout.tp > 1)
    stages = plan_stages(job) if layout.pp > 1 else [None]
    models = (job.share(tp, Group(layout.ep), ContextParallel(layout.cp), stage) for stage in stages)
    return [footprint(job, model, device, tokens) for model in models]


def plan_for(job: Job, stages: list[Footprint], device: Device) -> MemoryPlan:
    return choose(job, device.kind, lambda recompute: tokens_that_fit(stages, device.capacity, recompute))


def needed(job: Job, stages: list[Footprint], plan: MemoryPlan, copied: int) -> float:
    """The most bytes that a rank must have room for, while it trains or scores with `copied` parameters."""
    size = 4 if job.recipe.train.precision == "fp16" else 2  # a card without bf16 scores in fp32
    scoring = stages[0].is_gpu * size * copied - stages[0].spare(0)
    return max(scoring, *(each.peak(largest_batch(job, plan), plan.recompute, MARGIN) for each in stages))


def fit(job: Job, device: Device, overrides: Sequence[str] = ()) -> Fit:
    """What training would decide with these overrides. Raises InputError if it would refuse them."""
    job = changed(job, overrides)
    layout = job.recipe.parallel
    in_a_step = job.step_tokens if layout.ranks > 1 else None
    stages = footprints(job, device, in_a_step)
    plan = plan_for(job, stages, device)
    fits = needed(job, stages, plan, copied_for_answers(job) if job.recipe.eval else 0) <= device.capacity
    tokens, count = _usual_batches(job, plan)
    parts = max((each.parts(tokens, plan.recompute) for each in stages), key=lambda each: sum(each.values()))
    if count == 1:  # gradients then appear only as the activations go
        parts["gradients"] = max(0, parts["gradients"] - parts.get("activations", 0))
    sent: dict[str, float] = {}
    if in_a_step:
        load = Load.of(layout, in_a_step, job.samples, plan.token_budget, plan.recompute)
        for key, size in (pair for each in stages for pair in traffic(each, load).items()):
            sent[key] = max(size, sent.get(key, 0))
    return Fit(job, tuple(overrides), plan, fits, {name: size for name, size in parts.items() if size}, sent)


def _usual_batches(job: Job, plan: MemoryPlan) -> tuple[int, int]:
    """The most tokens in a micro-batch, and the most micro-batches on a rank, in the first steps."""
    train, layout = job.recipe.train, job.recipe.parallel
    if layout.pp > 1:
        return plan.token_budget, layout.pp
    steps = range(1, min(STEPS_LOOKED_AT, job.steps) + 1)
    if train.learns_from == "prompts":
        return min(largest_batch(job, plan), max(_with_answers(job, number) for number in steps)), 2
    shares, tokens, count, is_pairs = job.shares_prefixes, job.least_budget, 1, train.learns_from == "pairs"
    for number in steps:
        examples = job.dataset.step(number)
        outlines = examples.outlines() if isinstance(examples, Outlined) else None
        if is_pairs:
            ranks: Any = [plan_pairs(examples, Packing(plan.token_budget, shares, layout.dp or 1))[0]]
        else:
            groups: Any = group_outlines(outlines, shares) if outlines else group_examples(examples, shares)
            ranks = spread(groups, plan.token_budget, layout.dp or 1)
        for batches in ranks:
            tokens = max(tokens, *(sum(group.size for group in batch) for batch in batches))
            count = max(count, len(batches))
        if not outlines:  # windows of text, which are alike
            break
    return tokens, count


def _with_answers(job: Job, number: int) -> int:
    """The tokens of a step of prompts, if every answer takes all its room."""
    settings, prompts = job.recipe.train.grpo, cast(Outlined, job.dataset.step(number)).outlines()
    copies = 1 if job.shares_prefixes else settings.group
    return sum(copies * (each.length - 1) + settings.group * settings.max_new_tokens for each in prompts)
