"""The training loop."""

import signal
from dataclasses import dataclass

from vlm.console import log, progress
from vlm.data.loader import Step
from vlm.errors import InputError
from vlm.objectives.rewards import RewardError
from vlm.recipe.schedule import scored_every, validated_every
from vlm.train.best import BestByLoss, BestByScore
from vlm.train.callbacks import Callback
from vlm.train.metrics_log import MetricsLog
from vlm.train.patience import is_out_of_patience
from vlm.train.reporter import Moment, Reporter
from vlm.train.run_folder import RunFolder
from vlm.train.samples import Samples
from vlm.train.saver import Saver
from vlm.train.trainer import Trainer
from vlm.train.usage import Usage


@dataclass(frozen=True)
class Watchers:
    """All that follows a run without changing its steps."""

    metrics_log: MetricsLog
    best: BestByLoss | BestByScore | None
    samples: Samples
    callback: Callback | None  # only the leader's is called


def train_steps(
    trainer: Trainer, folder: RunFolder, saver: Saver, watchers: Watchers, done: int, signals: list[int]
) -> bool:
    """Trains the steps after `done`, until the last or the end of patience. Returns false if it was stopped first."""
    job, world, metrics_log, best = trainer.job, trainer.world, watchers.metrics_log, watchers.best
    train, last = job.recipe.train, job.steps
    valid_every = validated_every(job.recipe, last) if job.dataset.validation else None
    usage, callback = Usage(trainer), watchers.callback
    calls_back = world.on_leader(lambda: callback is not None)
    trainer.objective.wait_for(done + 1)  # so that start-up is not counted in the first step

    def is_due(number: int, every: int | None) -> bool:
        return every is not None and (number % every == 0 or number == last)

    def is_signalled() -> bool:
        return bool(world.first(next(iter(signals), None)))

    def save(number: int) -> None:
        reporter.flush()  # refuses a step that is not finite
        metrics_log.sync()
        saver.save(number)

    def judge(number: int) -> None:
        """Validates, saves and scores the step, as far as each is due."""
        if validates := is_due(number, valid_every):
            try:
                figures = trainer.validate()
            except InputError:
                save(number)
                raise
            reporter.flush(figures)
            if isinstance(best, BestByLoss):
                metrics_log.sync()
                best.offer(number, figures["valid_loss"], saver)
        if is_due(number, train.checkpoint_every):
            save(number)
        if isinstance(best, BestByScore) and is_due(number, scored_every(job.recipe)):
            save(number)
            with metrics_log.scoring(number):
                best.offer(number, trainer, saver)
        if validates and (number == last or not is_signalled()):  # or the next job answers them
            watchers.samples.answer(number, trainer, saver)

    def ends_early(number: int) -> bool:
        if train.patience is None or number == last or not is_due(number, scored_every(job.recipe) or valid_every):
            return False
        saver.wait()
        if not world.on_leader(lambda: is_out_of_patience(job, folder)):
            return False
        save(number)
        world.on_leader(lambda: folder.end_early(job, number))
        log.info(f"The run ends at step {number} of {last}, since train.patience={train.patience} has run out.")
        return True

    def is_called_off() -> bool:
        reporter.flush()  # waits for the device, so that the step that a callback sees is the one that is saved
        return world.on_leader(lambda: bool(callback and callback(metrics_log.last_row)))

    with progress("Training", last, done) as advance:
        reporter = Reporter(metrics_log.write, advance, usage.describe)
        if done and not is_signalled():  # the last job may have ended between saving a step and judging it
            judge(done)
            if ends_early(done):
                return True
        for number in range(done + 1, last + 1):
            start = Moment(world.device)
            step, fault = _load(trainer, number)
            if reason_to_stop := world.first(fault or next(iter(signals), None)):
                save(number - 1)
                _explain_stop(reason_to_stop, number - 1)
                return False

            usage.counter.start(step)
            results = trainer.train(number, step)
            figures = {"loss": results[0], "grad_norm": results[1], **trainer.objective.figures(step)}
            figures |= trainer.expert_figures()
            reporter.add(number, train.lr * trainer.rate_factor(number), step, usage.counter.flops, figures, start)
            if number == 1 or is_due(number, validated_every(job.recipe, last)):
                metrics_log.write_rollouts(trainer.objective.rollouts())

            judge(number)
            if number == done + 1:  # the user waits for this one, and the next may have to compile
                reporter.flush()
            called_off = calls_back and is_called_off()
            if ends_early(number):
                return True
            if called_off and number < last:
                save(number)
                log.warning(f"Stopping for a callback. Step {number} is saved, and the same call carries on from it.")
                return False
    return True


def _load(trainer: Trainer, number: int) -> tuple[Step, InputError | None]:
    """One rank's bad image must stop all ranks at the same step, so it is handed over and not raised."""
    try:
        return trainer.objective.step(number), None
    except InputError as fault:
        return Step([], 0, 0), fault


def _explain_stop(reason: InputError | int, done: int) -> None:
    saved = f"Step {done} is saved, and the same command carries on from it." if done else "Nothing was trained yet."
    if isinstance(reason, InputError):
        remedy = " `vlm check` finds all such rows, and `data.on_error=skip train.allow_changes=true` drops them."
        raise InputError(f"{reason}\n{saved}{'' if isinstance(reason, RewardError) else remedy}")
    log.warning(f"Stopping for {signal.Signals(reason).name}. {saved}")
