"""What a run leaves behind: checkpoints, the best model and the final one."""

from dataclasses import asdict
from typing import Any

import torch

from vlm.checkpoint import load_model
from vlm.checkpoint.saved import first_whole
from vlm.checkpoint.store import Checkpoint, CheckpointWriter, consolidate, latest_checkpoint
from vlm.config.recipe import Recipe
from vlm.console import log, quiet
from vlm.errors import RunError
from vlm.evaluate import Scorer
from vlm.parallel.world import host_group
from vlm.train.memory import MemoryPlan
from vlm.train.metrics import append_row, read_rows
from vlm.train.reporter import AFTER_DIVERGING
from vlm.train.run_folder import RunFolder
from vlm.train.trainer import Trainer


class Saver:
    def __init__(self, trainer: Trainer, folder: RunFolder, saved_step: int, scorer: Scorer | None) -> None:
        self._trainer, self._folder, self._saved_step, self._scorer = trainer, folder, saved_step, scorer
        # Writing goes on beside training, so its collectives need a group of their own.
        group = host_group() if trainer.world.size > 1 else None
        self._writer = CheckpointWriter(folder.checkpoints, trainer.job.recipe.train.keep_checkpoints, group)

    def save(self, step: int) -> None:
        """Starts writing the state after `step`, unless it is on disk already."""
        if step == self._saved_step:
            return
        trainer, job = self._trainer, self._trainer.job
        pieces = trainer.engine.state()
        broken = next((name for name, piece in pieces.items() if not torch.isfinite(piece.tensor).all()), None)
        if broken := trainer.world.first(broken):
            raise RunError(f"After step {step}, {broken} is not finite, so it is not saved. {AFTER_DIVERGING}")
        planned_for = _planned_for(job.recipe, trainer.world.device)
        state = {"plan": asdict(trainer.plan), "planned_for": planned_for, "template": job.recipe.data.template}
        self._writer.save(step, pieces, job.blueprint, job.recipe.train.lora, state)
        self._saved_step = step

    def close(self) -> None:
        """Waits for the checkpoint that is being written."""
        self._writer.wait()

    def keep_if_best(self) -> None:
        """Scores the checkpoint just saved. The leader loads it whole, so that the layout plays no part."""

        def judge() -> None:
            # After a change of the questions, the best model so far must earn its place again.
            if not self._scores() and self._folder.best.exists() and (best := first_whole([self._folder.best])):
                self._score(best)
            if self._saved_step not in self._scores():
                self._score(self._newest())

        self._writer.wait()
        self._trainer.world.on_leader(judge)

    def write_final_model(self) -> None:
        self._trainer.world.on_leader(lambda: consolidate(self._newest(), self._folder.model))

    def _scores(self) -> dict[int, float]:
        """By step, on the present questions."""
        assert self._scorer is not None
        rows = read_rows(self._folder.scores)
        return {row["step"]: row["score"] for row in rows if row.get("questions") == self._scorer.fingerprint}

    def _score(self, checkpoint: Checkpoint) -> None:
        assert self._scorer is not None
        with quiet():
            score = self._scorer(*load_model(str(checkpoint.folder), device=self._trainer.world.device))
        is_best = all(score > earlier for earlier in self._scores().values())
        if is_best and checkpoint.folder != self._folder.best.absolute():
            consolidate(checkpoint, self._folder.best)
        row = {"step": checkpoint.step, "score": score, "questions": self._scorer.fingerprint}
        with self._folder.writing():
            append_row(self._folder.scores, row)
        log.info(f"Step {checkpoint.step} scores {score:.2f}{', the best so far' if is_best else ''}.")

    def _newest(self) -> Checkpoint:
        checkpoint = latest_checkpoint(self._folder.checkpoints)
        if checkpoint is None or checkpoint.step != self._saved_step:
            raise RunError(f"The checkpoint of step {self._saved_step} cannot be read back. Check the disk.")
        return checkpoint


def stored_plan(checkpoint: Checkpoint | None, recipe: Recipe, device: torch.device) -> MemoryPlan | None:
    """On the same layout a run keeps its micro-batches, and so its order of summation."""
    if checkpoint is None or checkpoint.state["planned_for"] != _planned_for(recipe, device):
        return None
    return MemoryPlan(**checkpoint.state["plan"])


def _planned_for(recipe: Recipe, device: torch.device) -> dict[str, Any]:
    keys = {"token_budget", "recompute", "precision", "optimizer_state", "batch_size"}
    settings = recipe.model_dump(mode="json", include={"parallel": True, "data": True, "train": keys})
    return settings | {"device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"}
