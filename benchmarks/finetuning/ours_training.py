"""Our side: the `vlm train` command, with a stopwatch on its steps."""

import json
import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from torch import Tensor

from benchmarks.finetuning import card, reward
from benchmarks.finetuning.cases import GROUP, METHODS
from benchmarks.finetuning.trial import Trial
from benchmarks.profiling import profiled
from benchmarks.results import Result
from vlm import cli, plan_training
from vlm.data.loader import Step
from vlm.train.compilation import is_worth_compiling
from vlm.train.job import Job
from vlm.train.reporter import Moment
from vlm.train.trainer import Trainer

LONGEST_PROFILED = 8  # seconds. The profile of a longer step takes minutes to read
train_step = Trainer.train


class Stopwatch:
    """From the end of one step to the end of the next: all waiting counts, and the host may still run ahead."""

    def __init__(self, trial: Trial, recipe: Path) -> None:
        self.trial, self.recipe, self.overrides = (
            trial,
            recipe,
            [*METHODS[trial.case.method].overrides, *trial.overrides],
        )
        self.warm_up, self.last = trial.case.pace.warm_up, trial.case.pace.warm_up + trial.case.pace.timed
        self.ends: list[Moment] = []
        self.tokens: list[int] = []
        self.result: Result = {}

    def _plan(self, job: Job) -> float:
        """For the steps that are run. One of the file's spare steps may have fuller micro-batches."""
        as_the_run = f"train.compile={is_worth_compiling(job)}"
        return plan_training(self.recipe, [as_the_run, *self.overrides, f"train.steps={self.last}"]).peak_gib

    def train(self, trainer: Trainer, number: int, step: Step) -> Tensor:
        if number == 1:
            self.first_plan = trainer.plan
            results = self._rehearse(trainer) if self.trial.wait_for_turn else self._step(trainer, number, step)
            card.synchronize()
            self.result |= self.trial.first_step()
            self.planned_gib = self._plan(trainer.job)
            print(f"`vlm plan` expects a peak of {self.planned_gib} GiB.")
            card.take_turn(self.trial)
            if self.trial.wait_for_turn:  # only now, since steps prepared while waiting would hide a slow loader
                trainer.loader.change_packing(token_budget=trainer.plan.token_budget)
        else:
            results = self._step(trainer, number, step)
        self.ends.append(Moment(trainer.world.device))
        self.tokens.append(self._count(step))
        if number == self.last:
            self.result |= self._figures(trainer) | {"loss": round(float(results[0]), 3)}
            if self.trial.profile and self.result["seconds"][-1] <= LONGEST_PROFILED:
                self._print_profile(trainer, number + 1)
            raise SystemExit  # nobody needs the model
        return results

    def _step(self, trainer: Trainer, number: int, step: Step) -> Tensor:
        if self.trial.workload.pairs:  # the run has scored the reference before its first step, and that must count
            trainer.evaluate(step)
        return train_step(trainer, number, step)

    def _rehearse(self, trainer: Trainer) -> Tensor:
        """Two small micro-batches compile what the steps need, in little memory."""
        budget = max(min(card.REHEARSAL_TOKENS, trainer.plan.token_budget), trainer.job.least_budget)
        trainer.loader.change_packing(token_budget=budget)
        step = trainer.objective.step(1)
        results = self._step(trainer, 1, replace(step, batches=step.batches[:2]))
        if trainer.plan != self.first_plan:
            raise RuntimeError("It ran out of memory in rehearsal, so its steps would not be the planned ones.")
        trainer.release_graphs()
        return results

    def _count(self, step: Step) -> int:
        if (new_tokens := self.trial.workload.new_tokens) is None:
            return step.tokens
        answers = GROUP * self.trial.workload.samples
        assert step.targets == answers * new_tokens[1], f"{answers} answers have {step.targets} tokens"
        return step.tokens + answers  # an answer's last token is only a target

    def _figures(self, trainer: Trainer) -> Result:
        seconds = self.ends[-1].seconds_since(self.ends[self.warm_up - 1])
        return {
            "tokens_per_s": round(sum(self.tokens[self.warm_up :]) / seconds),
            "peak_gib": card.peak_gib(),
            "planned_gib": self.planned_gib,
            "device": card.name(),
            "trained": sum(weight.numel() for weight in trainer.model.parameters() if weight.requires_grad),
            **vars(trainer.plan),
            "cuda_graphs": trainer.replay is not None,
            **({} if trainer.plan == self.first_plan else {"ran_out_of_memory": True}),
            "seconds": [round(end.seconds_since(start), 3) for start, end in pairwise(self.ends)],  # from step 2
            "tokens": self.tokens[1:],
        }

    def _print_profile(self, trainer: Trainer, number: int) -> None:
        steps = []

        def work() -> None:
            steps.append(trainer.objective.step(number))  # under grpo, with its rollouts
            self._step(trainer, number, steps[0])

        print(f"{self.result}\nProfiling the next step.")
        trainer.objective.wait_for(number)
        table, busy, seconds = profiled(work, trainer.world.device)
        tokens = self._count(steps[0])
        usual = tokens / self.result["tokens_per_s"]  # the profiler slows the host, and sees no wait for data
        print(
            f"{table}\nStep {number} had {tokens:,} tokens in {len(steps[0].batches)} micro-batches. The device was "
            f"idle for {1 - busy / seconds:.0%} of it, or {1 - busy / usual:.0%} at the rate of the timed steps."
        )


def recipe_for(trial: Trial) -> dict[str, Any]:
    workload = trial.workload
    train = {"batch_size": workload.samples, "lr": 1e-5, "precision": trial.case.precision}
    if workload.new_tokens:
        rewards = {f"{reward.__file__}:lottery": 1.0}
        train["grpo"] = {"group": GROUP, "max_new_tokens": workload.new_tokens[1], "rewards": rewards}
    data = {"train": str(trial.rows), "max_length": workload.length or 4096}
    return {"model": {"pretrained": str(trial.model)}, "data": data, "train": train, "parallel": {"dp": 1}}


def measure(trial: Trial) -> Result:
    card.claim(trial)
    with TemporaryDirectory() as scratch, patch.object(Trainer, "train", lambda *given: stopwatch.train(*given)):
        stopwatch = Stopwatch(trial, Path(scratch, "recipe.yaml"))
        stopwatch.recipe.write_text(json.dumps(recipe_for(trial) | {"output": f"{scratch}/run"}))
        sys.argv = ["vlm", "train", str(stopwatch.recipe), *stopwatch.overrides]
        try:
            cli.main()
        except SystemExit:
            if "tokens_per_s" not in stopwatch.result:
                raise RuntimeError(f"vlm train ended after {len(stopwatch.ends)} of {stopwatch.last} steps.") from None
    return stopwatch.result
