"""Learning from a better and a worse answer: DPO, ORPO and SimPO."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.batch import IGNORE_INDEX, Batch, Dataset, Head, evenly_spaced
from vlm.data.instructions import InstructionDataset
from vlm.data.loader import Loader, Step
from vlm.objectives.objective import Figures, Objective, Policy
from vlm.objectives.reference import Reference
from vlm.recipe.schema import Recipe, TrainSection


@dataclass(frozen=True)
class PairLoss:
    """Of one step with N pairs. In (N, 2), the chosen answer comes first. Both are in the same micro-batch."""

    train: TrainSection
    lengths: Tensor  # (N, 2) the answers' targets
    reference: Tensor  # (N, 2) their log-probabilities at step 0; only DPO reads them
    seen: dict[int, Tensor] = field(default_factory=dict)  # (N, 2) for each micro-batch, with 0 for others' answers

    def __call__(self, head: Head, hidden: Tensor, batch: Batch, index: int) -> Tensor:
        # A mask, since a GPU's `index_add` sums in no fixed order.
        answers = torch.arange(self.lengths.numel(), device=hidden.device).view(-1, 2, 1)
        is_own = (batch.owners == answers) & (batch.targets != IGNORE_INDEX)
        sums, is_here = (head.log_probabilities(hidden, batch.targets) * is_own).sum(2), is_own[:, 0].any(1)
        self.seen[index] = sums.detach()
        margins = self.margins(sums.where(is_here[:, None], -1.0))
        preference = -(F.logsigmoid(margins - self._wanted_margin) * is_here).sum() / len(margins)
        weight = self.train.orpo.beta if self.train.objective == "orpo" else 1.0
        return weight * preference - self.train.pairs.sft * sums[:, 0].sum() / self.lengths[:, 0].sum()

    def margins(self, sums: Tensor) -> Tensor:
        """(N,): by how much the model prefers each chosen answer, given the answers' log-probabilities."""
        if self.train.objective == "dpo":
            scores = self.train.dpo.beta * (sums - self.reference)
        elif self.train.objective == "simpo":
            scores = self.train.simpo.beta * sums / self.lengths
        else:
            means = (sums / self.lengths).clamp_max(-torch.finfo(sums.dtype).eps)  # certainty has no odds
            scores = means - (-means.expm1()).log()
        return scores[:, 0] - scores[:, 1]

    @property
    def _wanted_margin(self) -> float:
        return self.train.simpo.gamma if self.train.objective == "simpo" else 0.0


class Pairs(Objective):
    def __init__(self, recipe: Recipe, dataset: Dataset, policy: Policy) -> None:
        super().__init__(recipe, dataset, policy)
        self._dataset = cast(InstructionDataset, dataset)
        self.reference = Reference(recipe, self._dataset)

    def start(self, folder: Path | None, steps: int, is_stopped: Callable[[], bool]) -> bool:
        if self._train.objective != "dpo":
            return True
        dataset, loader, batch_size = self._dataset, self._policy.loader, self._train.batch_size

        def measure(rows: np.ndarray, number: int | None) -> np.ndarray:
            step = self._with_loss(loader.step(number) if number else loader.pack(dataset.examples(rows)), rows)
            self._policy.evaluate(step)
            return self._sums(step).cpu().numpy()

        validated = self._validated()
        parts = [(dataset.step(number).rows, number) for number in range(1, self.reference.steps_to_cover(steps) + 1)]
        parts += [(validated[at : at + batch_size], 0) for at in range(0, len(validated), batch_size)]
        try:
            return self.reference.complete(parts, measure, self._policy.world, folder, is_stopped)
        finally:
            loader.change_packing()  # forgets the steps that it has prepared ahead

    def step(self, number: int, loader: Loader | None = None) -> Step:
        return self._with_loss(super().step(number, loader), self._dataset.step(number).rows)

    def figures(self, step: Step) -> Figures:
        margins = cast(PairLoss, step.loss).margins(self._sums(step))
        return {"margin": margins.mean(), "accuracy": (margins > 0).float().mean()}

    def validate(self) -> dict[str, float]:
        rows, totals = self._validated(), dict[str, float]()
        for start in range(0, len(rows), self._train.batch_size):
            some = rows[start : start + self._train.batch_size]
            step = self._with_loss(self._policy.loader.pack(self._dataset.examples(some)), some)
            for name, value in ({"loss": self._policy.evaluate(step)} | self.figures(step)).items():
                totals[f"valid_{name}"] = totals.get(f"valid_{name}", 0) + float(value) * len(some) / len(rows)
        return totals

    def _validated(self) -> np.ndarray:
        rows = self._dataset.validation.rows
        return rows[evenly_spaced(len(rows), self._train.valid_samples)]

    def _with_loss(self, step: Step, rows: np.ndarray) -> Step:
        figures = self._dataset.row_index.rows[rows]
        lengths = np.stack([figures["targets"] - figures["rejected"], figures["rejected"]], axis=1)
        counts, reference = (
            torch.from_numpy(each).float().to(self._policy.world.device, non_blocking=True)
            for each in (lengths, np.nan_to_num(self.reference.values[rows]))
        )
        return replace(step, loss=PairLoss(self._train, counts, reference))

    def _sums(self, step: Step) -> Tensor:
        """(N, 2) on every rank, though only some have seen each."""
        loss, world = cast(PairLoss, step.loss), self._policy.world
        return world.sum_of_batches(sum(loss.seen.values(), torch.zeros_like(loss.lengths)))
