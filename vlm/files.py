"""Names of data files, the cache folder, and writes that appear whole or not at all."""

import glob
import json
import os
import shutil
import socket
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from vlm.errors import InputError

ROW_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".xlsx", ".xlsm", ".parquet", ".arrow", ".feather")
COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4")
ARCHIVE_SUFFIXES = (".tar", ".tgz", ".zip")
CACHE_VERSION = 8  # raise it when the same file would be read, tokenized or indexed differently

_FILLING, _MOVING = ".filling", ".moving"


def user_path(name: str | Path) -> Path:
    """With `~` expanded. Unlike `Path.expanduser`, it leaves a name such as `~draft` alone and does not raise."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"{name!r:.60} stands where a path belongs. Give the name of a file or a folder.")
    return Path(os.path.expanduser(name))  # noqa: PTH111


def cache_folder(kind: str) -> Path:
    """Where indexes and caches of one kind go, since data folders may be read-only."""
    return lasting_cache_folder(f"v{CACHE_VERSION}/{kind}")


def lasting_cache_folder(kind: str) -> Path:
    """The same in every version, for files that a run's recipe names."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("VLM_CACHE") or user_cache / "vlm") / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make {folder} ({error.strerror}). Set VLM_CACHE to a writable folder.") from None
    return folder


@contextmanager
def publishing(target: Path) -> Iterator[Path]:
    """Yields a scratch path beside `target`. The file or folder made there is renamed to it on success."""
    target.parent.mkdir(parents=True, exist_ok=True)
    # The name says who writes, so that what a killed process left can be told from another's work in progress.
    stem = f".{target.name}.{zlib.crc32(socket.gethostname().encode()):08x}-"
    for left in target.parent.glob(f"{glob.escape(stem)}*-*.partial"):
        if not psutil.pid_exists(int(left.name.removeprefix(stem).partition("-")[0])):
            _remove(left)
    scratch = target.with_name(f"{stem}{os.getpid()}-{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        scratch.replace(target)
    finally:
        _remove(scratch)


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder, whose files are in `folder` on success. That is new or empty, and has one writer."""
    # One that exists may be a mounted volume or someone's working folder, which a rename cannot or must not replace.
    in_place = folder.is_dir()
    stem = folder / _FILLING if in_place else folder.with_name(f".{folder.name}{_FILLING}")
    scratch = Path(f"{stem}.partial")
    stem.parent.mkdir(parents=True, exist_ok=True)
    with _only_writer(folder, Path(f"{stem}.lock")):
        require_empty(folder)
        for left in _leftovers(folder) if in_place else [scratch]:
            _remove(left)
        scratch.mkdir()
        try:
            yield scratch
            for path in filter(Path.is_file, scratch.rglob("*")):
                sync(path)
            require_empty(folder)
            if in_place:
                _move_up(scratch)
            else:
                scratch.rename(folder)
        finally:
            for left in _leftovers(folder) if in_place else [scratch]:
                _remove(left)


def require_empty(folder: Path) -> None:
    """Refuses a folder that holds anything but what an unfinished `filling` put there."""
    if folder.is_dir():
        if not (found := set(folder.iterdir()) - {*_leftovers(folder), folder / f"{_FILLING}.lock"}):
            return
        raise InputError(f"{folder} is not an empty folder: it has {min(found).name}. Name a new one, or empty it.")
    if folder.exists():
        raise InputError(f"{folder} is a file, and not an empty folder. Name a new one, or remove it first.")


@contextmanager
def _only_writer(folder: Path, lock: Path) -> Iterator[None]:
    """The system frees the lock of a process that is killed."""
    try:
        held = FileLock(lock).acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another command is writing {folder}. Wait for it, or name another folder.") from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):  # on Windows, releasing it removes it
                lock.unlink()


def _move_up(scratch: Path) -> None:
    """This takes several renames, so their list is written first. The largest go last: no model loads without them."""
    paths = sorted(scratch.iterdir(), key=lambda path: path.stat().st_size)
    (scratch / _MOVING).write_text("\n".join(path.name for path in paths), encoding="utf-8")
    for path in paths:
        path.rename(scratch.parent / path.name)


def _leftovers(folder: Path) -> list[Path]:
    """Scratch folders, after the files that an unfinished move took out of one."""
    scratch = folder / f"{_FILLING}.partial"
    names = (scratch / _MOVING).read_text(encoding="utf-8").splitlines() if (scratch / _MOVING).is_file() else []
    moved = [folder / name for name in names if not (scratch / name).exists()]
    return [*(moved if len(moved) < len(names) else ()), *folder.glob(".*.partial")]


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def write_text(target: Path, text: str) -> None:
    with publishing(target) as scratch:
        scratch.write_text(text, encoding="utf-8")


def sync(path: Path) -> None:
    """Forces a file or a folder to the disk. Windows opens no folder, and flushes only what is open for writing."""
    is_folder = path.is_dir()
    try:
        descriptor = os.open(path, os.O_RDWR if not is_folder and os.access(path, os.W_OK) else os.O_RDONLY)
    except PermissionError:
        if is_folder:
            return
        raise
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}. Restore the file.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object. Restore the file.")
    return content


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
