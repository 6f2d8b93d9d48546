"""Where a run's rows of metrics go. Only the leader writes."""

from vlm.console import log
from vlm.errors import RunError
from vlm.train.job import Job
from vlm.train.metrics import Row, append_row, forget_after, plot_losses, read_rows, sync
from vlm.train.run_folder import RunFolder


class Journal:
    def __init__(self, folder: RunFolder, job: Job, done: int, is_leader: bool) -> None:
        self._folder, self._is_leader = folder, is_leader
        if is_leader:
            forget_after(folder.metrics, done)
            if folder.scores.exists():
                forget_after(folder.scores, done)

    def write(self, row: Row) -> None:
        if not self._is_leader:
            return
        try:
            append_row(self._folder.metrics, row)
        except OSError as error:
            raise RunError(
                f"Cannot write {self._folder.metrics} ({error.strerror}). Make room and run the same command: "
                "it carries on from the last checkpoint."
            ) from None
        if "valid_loss" in row:
            log.info(
                f"Step {row['step']}: validation loss {row['valid_loss']:.4f}, perplexity {row['valid_perplexity']:.2f}"
            )

    def sync(self) -> None:
        """A checkpoint must never reach the disk before the rows that lead up to it."""
        if self._is_leader:
            sync(self._folder.metrics)

    def close(self) -> None:
        if self._is_leader and (rows := read_rows(self._folder.metrics)):
            try:
                plot_losses(rows, self._folder.path / "loss.png")
            except OSError as error:
                log.warning(f"The loss plot cannot be written ({error.strerror}).")
