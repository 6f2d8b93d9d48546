"""One sitting at a run: claim its folder, take up the newest checkpoint, train, and leave the final model."""

from contextlib import ExitStack, closing
from pathlib import Path

from vlm.console import log
from vlm.errors import InputError
from vlm.evaluate import Scorer
from vlm.models.stock.model import StockModel
from vlm.parallel.signals import handling_stop_signals
from vlm.parallel.world import World
from vlm.train.best import BestByLoss, BestByScore
from vlm.train.callbacks import Callback
from vlm.train.job import Job, outline, scorer_for
from vlm.train.loop import Watchers, train_steps
from vlm.train.memory import scoring_fault
from vlm.train.metrics_log import MetricsLog
from vlm.train.patience import check_patience
from vlm.train.result import TrainResult
from vlm.train.run_folder import RunFolder
from vlm.train.samples import Samples
from vlm.train.saver import Saver, stored_plan
from vlm.train.trainer import Trainer, share_of_model
from vlm.weights.saving import latest_checkpoint


def run(job: Job, world: World, callback: Callback | None = None) -> TrainResult:
    """Trains from the newest checkpoint, or from the start, to the run's end or until it is stopped."""
    check_patience(job)
    folder, signals, scorer = RunFolder(Path(job.recipe.output)), list[int](), scorer_for(job)
    with handling_stop_signals(signals.append), ExitStack() as claim:
        world.on_leader(lambda: claim.enter_context(folder.claimed(job)))
        if finished := world.on_leader(lambda: folder.is_finished(job)):
            if step := world.on_leader(lambda: folder.early_end(job)):
                log.info(f"{folder.path} ran out of patience at step {step}. With a higher train.patience it goes on.")
            else:
                log.info(f"{folder.path} has already trained its {job.steps} steps.")
            log.info(f"The model is in {folder.model}. To train it further, name it as model.pretrained of a new run.")
        else:
            finished = _carry_on(job, world, folder, scorer, signals, callback)
        return world.on_leader(lambda: TrainResult.of(folder.path, finished, job.steps))


def _carry_on(
    job: Job, world: World, folder: RunFolder, scorer: Scorer | None, signals: list[int], callback: Callback | None
) -> bool:
    _announce(job, world)
    checkpoint = latest_checkpoint(folder.checkpoints, world.hosts if world.size > 1 else None)
    done = checkpoint.step if checkpoint else 0
    if checkpoint is None:
        world.on_leader(folder.refuse_restart)
        if folder.last_row():
            log.warning(f"{folder.path} has no whole checkpoint, so the run starts again from its first step.")
    else:
        job.source.require_start_of(checkpoint)
        log.info(f"Resuming from step {done}.")

    with ExitStack() as stack:
        metrics_log = stack.enter_context(closing(MetricsLog(folder, job, done, world.is_leader)))
        best: BestByLoss | BestByScore | None = None
        if scorer is None and job.dataset.validation:
            best = BestByLoss(job, world, folder)
        elif scorer is not None and _has_room_to_score(job, world, resuming=bool(done)):
            best = BestByScore(job, world, folder, scorer, signals.append)
        watchers = Watchers(metrics_log, best, Samples(job, world, folder, metrics_log), callback)

        plan = stored_plan(checkpoint, job.recipe, world) if checkpoint else None
        trainer = Trainer(job, world, plan, resuming=bool(done))
        stack.callback(trainer.loader.close)
        log.info(trainer.plan.describe())
        saver = Saver(trainer, folder, done)
        stack.callback(saver.wait)
        if not trainer.start_objective(folder.path, lambda: bool(world.first(next(iter(signals), None)))):
            log.warning("Stopping for a signal, before the first step of this job. The same command carries on.")
            return False
        if checkpoint is not None:
            if isinstance(best, BestByLoss):
                best.offer_earlier(trainer, saver, done)
            trainer.engine.restore(checkpoint.load, done)
        world.on_leader(folder.reopen)
        finished = train_steps(trainer, folder, saver, watchers, done, signals)
    if finished:
        if best is not None:
            world.on_leader(best.finish)
        saver.write_final_model()
        log.info(f"Done. The model is in {folder.model}.")
    return finished


def _has_room_to_score(job: Job, world: World, resuming: bool) -> bool:
    """A new run is refused if it has not. One that is under way goes on."""
    if (fault := scoring_fault(job, share_of_model(job, world), world)) is None:
        return True
    if not resuming:
        raise InputError(fault)
    log.warning(f"The run goes on without scoring. {fault}")
    return False


def _announce(job: Job, world: World) -> None:
    model = outline(job.recipe.train, job.source)
    total, trained = model.count_parameters(), model.count_parameters(trainable=True)
    log.info(f"Parameters: {sum(total.values()):,}, of which {sum(trained.values()):,} train")
    for part in total if len(total) > 1 else ():
        log.info(f"  {part}: {total[part]:,}, of which {trained[part]:,} train")
    train, layout = job.recipe.train, job.recipe.parallel
    log.info(f"Implementation: {'transformers' if isinstance(model, StockModel) else 'native'}")
    log.info(f"Device: {world.hardware}")
    log.info(f"{job.steps:,} steps of {train.batch_size} samples in {train.precision}, on {layout.describe()}")
