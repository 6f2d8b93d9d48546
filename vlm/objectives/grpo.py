"""Learning from rewards: each prompt gets a group of answers, and those above the group's mean become likelier."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from vlm.batch import IGNORE_INDEX, Batch, Dataset, Head, evenly_spaced, short_hash
from vlm.data.instructions import InstructionDataset
from vlm.data.loader import Loader, Step
from vlm.errors import without_secrets
from vlm.generate.sampling import GREEDY, Sampling
from vlm.objectives.objective import Figures, Objective, Policy
from vlm.objectives.rewards import Rewards, record_at
from vlm.objectives.rollouts import Rollout, roll_out
from vlm.recipe.schema import GrpoSection, Recipe

LEAST_SPREAD = 1e-4  # added to a group's standard deviation, as in TRL


@dataclass(frozen=True)
class GroupLoss:
    """Of one step. Its answers come from these very weights, so every ratio is 1, and none needs clipping."""

    settings: GrpoSection
    advantages: Tensor  # (answers,)
    targets: int  # of all answers, also of those that are left out since they have no advantage
    reference: dict[int, Tensor] = field(default_factory=dict)  # (R,) for each micro-batch, at step 0
    seen: dict[int, Tensor] = field(default_factory=dict)  # the same at the weights that it last ran on

    def __call__(self, head: Head, hidden: Tensor, batch: Batch, index: int) -> Tensor:
        own = head.log_probabilities(hidden, batch.targets, self.settings.temperature)
        self.seen[index] = own.detach()
        gains = self.advantages[batch.owners]
        if self.reference:
            gap = self.reference[index] - own
            gains = gains - self.settings.beta * (gap.exp() - gap - 1)
        return -((own - own.detach()).exp() * gains * (batch.targets != IGNORE_INDEX)).sum() / max(self.targets, 1)


def advantages_of(rewards: np.ndarray) -> np.ndarray:
    """(prompts, group). Equal rewards give exact zeros, whatever their mean rounds to."""
    scaled = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + LEAST_SPREAD)
    return scaled * (np.ptp(rewards, axis=1, keepdims=True) > 0)


def _has_overflowed(groups: list[list[Rollout]]) -> bool:
    return not np.isfinite([each.surprise for group in groups for each in group]).all()


class Grpo(Objective):
    def __init__(self, recipe: Recipe, dataset: Dataset, policy: Policy) -> None:
        super().__init__(recipe, dataset, policy)
        self._settings, self._dataset = recipe.train.grpo, cast(InstructionDataset, dataset)
        self._rewards = Rewards(self._settings.rewards, self._dataset.corpus, self._dataset.train_rows.tolist())
        self._start: list[Tensor] = []  # of the weights that train, on the host
        self._number, self.groups = 0, list[list[Rollout]]()  # of the last step, which may be asked for again

    def start(self, folder: Path | None, steps: int, is_stopped: Callable[[], bool]) -> bool:
        if self._settings.beta:
            self._start = [each.to("cpu", copy=True) for each in self._policy.trained_weights()]
        return True

    def wait_for(self, number: int) -> None:
        pass

    def step(self, number: int, loader: Loader | None = None) -> Step:
        settings, prompts = self._settings, self._dataset.step(number)
        if number != self._number or _has_overflowed(self.groups):
            asked = [(row, self._samplings(number, at)) for at, row in enumerate(prompts.rows.tolist())]
            self.groups, self._number = self._roll_out(asked), number
        advantages, answers, targets = advantages_of(self._totals(self.groups)), [], 0
        if _has_overflowed(self.groups):  # so the loss is not finite either, on which a run stops or leaves fp16
            advantages.fill(np.nan)
        for at, group in enumerate(self.groups):
            counted = [(k, each) for k, each in enumerate(group) if not (each.cut and settings.mask_cut)]
            targets += sum(len(each.tokens) for _, each in counted)
            if counted := [(k, each) for k, each in counted if advantages[at, k] or settings.beta]:
                prompt = prompts[at]
                answers.append([replace(each.after(prompt), index=at * len(group) + k) for k, each in counted])
        gains = torch.from_numpy(advantages).flatten().float().to(self._policy.world.device)
        loss = GroupLoss(settings, gains, targets)
        step = replace((loader or self._policy.loader).pack_answers(answers), targets=targets, loss=loss)
        if settings.beta:
            with self._at_start():
                self._policy.evaluate(step)
            loss.reference.update(loss.seen)
        return step

    def figures(self, step: Step) -> Figures:
        rollouts, totals = [each for group in self.groups for each in group], self._totals(self.groups)
        tokens = sum(len(each.tokens) for each in rollouts)
        return self._reward_figures(self.groups) | {
            "length": tokens / len(rollouts),
            "longest": max(len(each.tokens) for each in rollouts),
            "cut": fmean(each.cut for each in rollouts),
            "entropy": sum(each.surprise for each in rollouts) / tokens,
            "equal_groups": float((np.ptp(totals, axis=1) == 0).mean()),
        }

    def rollouts(self) -> list[dict[str, Any]]:
        """The group whose rewards differ most."""
        totals = self._totals(self.groups)
        at = int(np.ptp(totals, axis=1).argmax())
        record = record_at(self._dataset.corpus, self._dataset.step(self._number).rows[at])
        asked = {"step": self._number, "file": without_secrets(record.file), "row": record.row}
        asked |= {"prompt": record.question, "reference": without_secrets(next(iter(record.answers), ""))}
        return [
            asked | {"answer": without_secrets(each.text), "cut": each.cut, "reward": total}
            for each, total in zip(self.groups[at], totals[at].tolist(), strict=True)
        ]

    def validate(self) -> dict[str, float]:
        """On one greedy answer for each prompt. The loss is minus the reward."""
        rows = self._dataset.validation.rows
        groups = self._roll_out([(rows[at], [GREEDY]) for at in evenly_spaced(len(rows), self._train.valid_samples)])
        figures = {f"valid_{name}": float(value) for name, value in self._reward_figures(groups).items()}
        return {"valid_loss": np.nan if _has_overflowed(groups) else -figures["valid_reward"]} | figures

    def _roll_out(self, asked: list[tuple[int, list[Sampling]]]) -> list[list[Rollout]]:
        return roll_out(self._policy, self._dataset.corpus, self._rewards, asked, self._settings.max_new_tokens)

    def _samplings(self, number: int, at: int) -> list[Sampling]:
        seeds = (short_hash(f"{self._train.seed} {number} {at} {k}".encode()) for k in range(self._settings.group))
        return [Sampling(self._settings.temperature, seed=seed) for seed in seeds]

    def _totals(self, groups: list[list[Rollout]]) -> np.ndarray:
        return np.array([[each.rewards for each in group] for group in groups]) @ self._rewards.weights

    def _reward_figures(self, groups: list[list[Rollout]]) -> Figures:
        means = np.mean([each.rewards for group in groups for each in group], axis=0).tolist()
        each = {f"reward/{name}": mean for name, mean in zip(self._rewards.names, means, strict=True)}
        return {"reward": float(self._totals(groups).mean()), **each}

    @contextmanager
    def _at_start(self) -> Iterator[None]:
        self._swap_weights()
        try:
            yield
        finally:
            self._swap_weights()

    def _swap_weights(self) -> None:
        """One at a time, so that neither the device nor the host holds a further copy."""
        if (device := self._policy.world.device).type == "cuda":
            torch.cuda.synchronize(device)  # offloaded weights may still be on their way there
        for at, weight in enumerate(self._policy.trained_weights()):
            other, self._start[at] = self._start[at], weight.to("cpu", copy=True)
            weight.copy_(other)
