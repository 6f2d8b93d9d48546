"""The training loop."""

import math
import signal
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from vlm.checkpoint.store import latest_checkpoint
from vlm.console import log, progress
from vlm.data.loader import Step
from vlm.errors import InputError
from vlm.parallel.signals import handling_stop_signals
from vlm.parallel.world import World
from vlm.train.job import Job
from vlm.train.journal import Journal
from vlm.train.reporter import Moment, Reporter
from vlm.train.run_folder import RunFolder
from vlm.train.saver import Saver, Scorer, stored_plan
from vlm.train.summary import announce
from vlm.train.trainer import Trainer

VALIDATIONS = 10


@dataclass(frozen=True)
class TrainResult:
    output: Path
    step: int
    finished: bool  # false if a signal stopped the run; the same call carries it on
    loss: float | None
    valid_loss: float | None


def run(job: Job, world: World) -> TrainResult:
    """Trains from the newest checkpoint, or from the start, to the last step or a stop signal."""
    folder, signals = RunFolder(Path(job.recipe.output)), list[int]()
    with ExitStack() as stack:
        stack.enter_context(handling_stop_signals(signals.append))
        world.on_leader(lambda: stack.enter_context(folder.claimed(job)))
        if finished := world.on_leader(lambda: folder.is_finished(job.steps)):
            log.info(f"{folder.path} has already trained its {job.steps} steps.")
        else:
            finished = _resume(job, world, folder, signals)
        last = world.on_leader(folder.last_row)
    return TrainResult(folder.path, last.get("step", 0), finished, last.get("loss"), last.get("valid_loss"))


def _resume(job: Job, world: World, folder: RunFolder, signals: list[int]) -> bool:
    checkpoint = latest_checkpoint(folder.checkpoints, world.hosts if world.size > 1 else None)
    done = checkpoint.step if checkpoint else 0
    if checkpoint is not None:
        checkpoint.require_base(job.blueprint)
    scorer = _scorer(job)
    announce(job, done)
    trainer = Trainer(job, world, stored_plan(checkpoint, job.recipe, world.device), resuming=checkpoint is not None)
    if checkpoint is not None:
        trainer.engine.restore(checkpoint.load, done)
    saver = Saver(trainer, folder, done)
    with closing(trainer.loader), closing(Journal(folder, job, done, world.is_leader)) as journal:
        try:
            finished = _train(trainer, journal, saver, scorer, done, signals)
        finally:
            saver.wait()
    if finished:
        saver.finish()
        log.info(f"Done. The model is in {folder.model}.")
    return finished


def _train(
    trainer: Trainer, journal: Journal, saver: Saver, scorer: Scorer | None, done: int, signals: list[int]
) -> bool:
    job, world = trainer.job, trainer.world
    train, last = job.recipe.train, job.steps
    valid_every = train.valid_every or math.ceil(last / VALIDATIONS)
    eval_every = (job.recipe.eval and job.recipe.eval.every) or train.checkpoint_every
    trainer.loader.prefetch(done + 1).exception()  # waits, so that start-up is not counted in the first step

    with progress("Training", last, done) as advance:
        reporter = Reporter(journal.write, advance)
        for number in range(done + 1, last + 1):
            start = Moment(world.device)
            step, fault = _load(trainer, number)
            if (reason := world.first(fault or next(iter(signals), None))) is not None:
                reporter.flush()
                journal.sync()
                saver.save(number - 1)
                return _stop(reason, number - 1)
            reporter.add(number, train.lr * trainer.rate_factor(number), step, trainer.train(number, step), start)

            validates, evaluates, saves = (
                number % every == 0 or number == last for every in (valid_every, eval_every, train.checkpoint_every)
            )
            if validates and job.dataset.validation:
                reporter.flush(trainer.validation_loss())
            if saves or (evaluates and scorer):
                reporter.flush()
                journal.sync()
                saver.save(number)
            if evaluates and scorer:
                saver.keep_if_best(scorer)
    return True


def _load(trainer: Trainer, number: int) -> tuple[Step, InputError | None]:
    """One rank's bad image must stop all ranks at the same step, so it is handed over and not raised."""
    try:
        return trainer.loader.step(number), None
    except InputError as fault:
        return Step([], 0, 0), fault


def _stop(reason: InputError | int, done: int) -> bool:
    saved = f"Step {done} is saved, and the same command carries on from it." if done else "Nothing was trained yet."
    if isinstance(reason, InputError):
        raise InputError(f"{reason}\n{saved} Mend the image, or see data.on_error; `vlm check` finds all such rows.")
    log.warning(f"Stopping for {signal.Signals(reason).name}. {saved}")
    return False


def _scorer(job: Job) -> Scorer | None:
    if job.recipe.eval is None:
        return None
    from vlm.evaluate import scorer_for_training

    return scorer_for_training(job.recipe.eval, job.recipe.data)
