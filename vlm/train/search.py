"""The fastest settings that fit: another layout of the same ranks, and failing that a leaner recipe."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product

from vlm.console import quiet
from vlm.errors import InputError
from vlm.recipe.schema import ParallelSection
from vlm.train.fitting import Fit, changed, fit, footprints, needed, plan_for
from vlm.train.footprint import Device, feature_cache_bytes, is_split
from vlm.train.job import Job, check_layout, outline
from vlm.train.traffic import RANKS_OF_A_MACHINE, Load, seconds

MOST_STAGES = 16


def fastest_fit(job: Job, device: Device) -> Fit:
    """The one that changes the training least, and of those the fastest. If none fits, the one that needs least."""
    as_written = fit(job, device)
    has_idle_ranks = (job.recipe.parallel.dp or 1) > job.samples
    if as_written.fits and not as_written.plan.recompute and not has_idle_ranks:
        return as_written
    leanest = [as_written]
    for changes in _leaner(job, device):
        for could_fit, layout in _ranked(job, changes, device):
            with suppress(InputError):  # a combination that this job does not take
                found = fit(job, device, [*changes, *layout]) if changes or layout else as_written
                if found.fits:
                    return found
                leanest.append(found)
                if not could_fit:
                    break
    return min(leanest, key=lambda each: sum(each.parts.values()))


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


def _ranked(job: Job, changes: list[str], device: Device) -> list[tuple[bool, list[str]]]:
    """The overrides of each layout: those that could fit by their time, and then the others by their peak."""
    written, ranked = job.recipe.parallel, []
    if written.ranks == 1:
        return [(False, [])]
    tokens = job.step_tokens
    scored = sum(outline(job.recipe.train, job.source).count_parameters().values()) if job.recipe.eval else 0
    for tp, pp in _model_splits(written):
        split = written.replace(
            tp=tp, pp=pp, cp=1, ep=1, sequence_parallel=written.sequence_parallel or tp > written.tp
        )
        try:
            base = changed(job, [*changes, *_overrides(written, split.replace(dp=written.ranks // (tp * pp)))])
        except InputError:
            continue
        shapes = footprints(base, device, tokens)
        for layout in _data_splits(written, split):
            with suppress(InputError), quiet():
                check_layout(layout, base.source.config)
                trial = replace(base, recipe=base.recipe.replace(parallel=layout))
                stages = [replace(each, layout=layout) for each in shapes]
                plan = plan_for(trial, stages, device)
                peak = needed(trial, stages, plan, is_split(layout) * scored)
                cost = peak
                if peak <= device.capacity:
                    load = Load.of(layout, tokens, job.samples, plan.token_budget, plan.recompute)
                    cost = max(seconds(each, load) for each in stages)
                overrides = _overrides(written, layout)
                ranked.append((peak > device.capacity, cost, len(overrides), overrides))
    return [(not is_too_large, overrides) for is_too_large, *_, overrides in sorted(ranked)]


def _model_splits(written: ParallelSection) -> Iterator[tuple[int, int]]:
    """Each (tp, pp). Here and below, a size that the recipe has set may only grow."""
    most_stages = MOST_STAGES if written.ranks > RANKS_OF_A_MACHINE else 1  # inside one, ZeRO does better
    for tp in _divisors(written.ranks, written.tp, RANKS_OF_A_MACHINE):
        yield from ((tp, pp) for pp in _divisors(written.ranks // tp, written.pp, most_stages))


def _data_splits(written: ParallelSection, split: ParallelSection) -> Iterator[ParallelSection]:
    replicas = written.ranks // split.model_ranks
    most_zero = 1 if split.pp > 1 else 3  # which is all that saves a pipeline memory
    zeros = range(written.zero, 1 + max(written.zero, most_zero * (replicas > 1)))
    for cp, zero in product(_divisors(replicas, written.cp), zeros):
        dp = replicas // cp
        yield from (split.replace(dp=dp, cp=cp, ep=ep, zero=zero) for ep in _divisors(dp, written.ep))


def _divisors(whole: int, step: int, most: float = math.inf) -> list[int]:
    return [each for each in range(step, whole + 1, step) if not whole % each and each <= max(most, step)]


def _overrides(written: ParallelSection, layout: ParallelSection) -> list[str]:
    return [f"parallel.{key}={str(value).lower()}" for key, value in layout if value != getattr(written, key)]
