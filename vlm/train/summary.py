"""What is printed before training."""

from vlm.console import log
from vlm.train.job import Job, outline


def announce(job: Job, done: int) -> None:
    model = outline(job.recipe, job.blueprint)
    total, trained = model.count_parameters(), model.count_parameters(trainable=True)
    log.info(f"Parameters: {sum(total.values()):,}, of which {sum(trained.values()):,} train")
    for part in total if len(total) > 1 else ():
        log.info(f"  {part}: {total[part]:,}, of which {trained[part]:,} train")
    train, layout = job.recipe.train, job.recipe.parallel
    log.info(
        f"{job.steps:,} steps of {train.batch_size} samples in {train.precision}, "
        f"on dp={layout.dp} tp={layout.tp} pp={layout.pp}"
    )
    if done:
        log.info(f"Resuming from step {done}.")
