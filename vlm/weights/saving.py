"""Writes a run's checkpoints while training goes on, and finds them again."""

import shutil
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from vlm.errors import RunError
from vlm.files import sync, write_json
from vlm.models.processors import save_processor
from vlm.models.trainable import is_adapter, part_of
from vlm.nn.parameters import Shard
from vlm.recipe.schema import Lora
from vlm.weights.base_files import write_files
from vlm.weights.checkpoint import (
    BASE,
    DESCRIPTION,
    FORMAT_VERSION,
    MANIFEST,
    PROCESSOR,
    STATE,
    Checkpoint,
    Checksums,
    Description,
    crc32_of,
    first_whole,
    gather,
    step_folders,
)
from vlm.weights.four_bit import to_stored
from vlm.weights.pretrained import Trained
from vlm.weights.sharded import divide, write_shards
from vlm.weights.source import ModelSource
from vlm.weights.tensor_files import write_weights


class CheckpointWriter:
    """Saves into `folder`/step-NNNNNN. Every rank makes the same calls.

    `group` is a gloo group of all ranks that nothing else uses, or None for one process.
    """

    def __init__(self, folder: Path, keep: int, group: dist.ProcessGroup | None) -> None:
        self.folder, self.keep, self.group = folder, keep, group
        self.is_first = group is None or group.rank() == 0
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None

    def save(
        self,
        step: int,
        shards: Mapping[str, Shard],
        source: ModelSource,
        lora: Lora | None,
        state: dict[str, Any],
        target: Path | None = None,
    ) -> None:
        """Returns once this rank's share is copied to the host. `state` is JSON, and the first rank's is stored.

        A `target` stands in for the step's own folder, and is never pruned.
        """
        self.wait()
        target = target or self.folder / f"step-{step:06d}"
        if self.is_first:  # what a killed job left; `divide` keeps the others from writing until it is gone
            for leftover in (*self.folder.glob(".step-*.partial"), _scratch(target)):
                shutil.rmtree(leftover, ignore_errors=True)
        mine, shapes = divide(shards, self.group)
        copies = {name: replace(shards[name], tensor=_host_copy(shards[name].tensor)) for name in mine}
        description = Description(
            config=source.config,
            lora=lora,
            origin=source.origin,
            conventions=source.conventions,
            trained_parts=sorted({part_of(name) for name in shapes if not is_adapter(name)}),
            shapes=shapes,
            quantize=source.quantize,
        )
        self._pending = self._thread.submit(self._write, step, target, copies, description, source, deepcopy(state))

    def wait(self) -> None:
        """Waits for the last save. If it failed on any rank, every rank raises RunError."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def _write(
        self,
        step: int,
        target: Path,
        shards: dict[str, Shard],
        description: Description,
        source: ModelSource,
        state: dict[str, Any],
    ) -> None:
        scratch = _scratch(target)

        def finish(checksums: Checksums) -> None:
            if unseen := [name for name in checksums if not (scratch / name).is_file()]:
                raise OSError(f"the first rank cannot see {unseen[0]}, so the folder is not shared by all nodes")
            write_json(scratch / DESCRIPTION, description.model_dump(mode="json"))
            write_json(scratch / STATE, state)
            save_processor(source.processor, scratch / PROCESSOR, description.conventions.sampling)
            write_files(scratch / BASE, source.base_files)
            publish(scratch, target, step, checksums)
            if target.parent == self.folder:
                for old in [path for number, path in step_folders(self.folder).items() if number <= step][self.keep :]:
                    remove(old)

        try:
            shares = self._together(lambda: seal(scratch, write_shards(shards, scratch, self.group)))
            checksums = {name: entry for share in shares for name, entry in share.items()}
            self._together(lambda: finish(checksums) if self.is_first else None)
        except RunError as error:
            if self.is_first:
                shutil.rmtree(scratch, ignore_errors=True)
            raise RunError(
                f"{target} could not be written: {error}. Earlier checkpoints are untouched. "
                "Make room or mend the folder, then run the same command to resume."
            ) from None

    def _together(self, work: Callable[[], Any]) -> list[Any]:
        """Every rank's result. A rank that fails still meets the others, so that none waits for it."""
        result = failure = None
        try:
            result = work()
        except Exception as error:
            failure = str(error) or type(error).__name__
        results, failures = zip(*gather((result, failure), self.group), strict=True)
        if any(failures):
            raise RunError(next(filter(None, failures)))
        return list(results)


def latest_checkpoint(folder: Path, group: dist.ProcessGroup | None = None) -> Checkpoint | None:
    """The newest whole checkpoint that a writer left in `folder`. The ranks of a `group` share the checking."""
    names = gather([path.name for path in step_folders(folder).values()], group)[0]  # nodes may list it differently
    return first_whole([folder / name for name in names], group)


def consolidate(checkpoint: Checkpoint, folder: Path) -> None:
    """Streams a checkpoint and its frozen weights into `folder`, which then needs nothing else. For one rank."""
    trained = Trained(str(checkpoint.folder), checkpoint)
    weights = to_stored(trained.whole_weights, checkpoint.description.quantize is not None)
    description = checkpoint.description.replace(shapes={name: tensor.shape for name, tensor in weights.items()})
    scratch = _scratch(folder)
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        shutil.copytree(checkpoint.folder / PROCESSOR, scratch / PROCESSOR)
        write_files(scratch / BASE, trained.base_files)
        write_json(scratch / DESCRIPTION, description.model_dump(mode="json"))
        write_json(scratch / STATE, checkpoint.state)
        write_weights(scratch, weights)
        publish(scratch, folder, checkpoint.step, seal(scratch, scratch.glob("*.safetensors")))
    except OSError as error:
        raise RunError(
            f"{folder} could not be written: {error}. {checkpoint.folder} has the trained weights. "
            "Make room, then run the same command again."
        ) from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def seal(folder: Path, files: Iterable[Path]) -> Checksums:
    """Forces files to the disk, and returns their entries of the manifest."""
    checksums = {}
    for file in files:
        sync(file)
        checksums[file.relative_to(folder).as_posix()] = {"bytes": file.stat().st_size, "crc32": crc32_of(file)}
    return checksums


def publish(scratch: Path, target: Path, step: int, checksums: Checksums) -> None:
    """Completes a folder with its manifest and renames it, in place of whatever had that name."""
    described = [path for path in scratch.rglob("*") if path.is_file() and path.suffix != ".safetensors"]
    files = dict(sorted((checksums | seal(scratch, described)).items()))
    write_json(scratch / MANIFEST, {"format_version": FORMAT_VERSION, "step": step, "files": files})
    for path in (scratch / MANIFEST, *filter(Path.is_dir, scratch.iterdir()), scratch):
        sync(path)
    old = _set_aside(target) if target.exists() else None
    scratch.rename(target)
    sync(target.parent)
    if old is not None:
        shutil.rmtree(old, ignore_errors=True)


def undo_half_replacement(folder: Path) -> None:
    """A job that was killed between the two renames of `publish` left the old folder under a hidden name."""
    if not folder.exists() and _aside(folder).exists():
        _aside(folder).rename(folder)


def remove(folder: Path) -> None:
    """Renames first, so that nobody sees half a checkpoint."""
    shutil.rmtree(_set_aside(folder), ignore_errors=True)


def _aside(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.old.partial")


def _set_aside(folder: Path) -> Path:
    shutil.rmtree(_aside(folder), ignore_errors=True)
    return folder.rename(_aside(folder))


def _scratch(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


def _host_copy(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
