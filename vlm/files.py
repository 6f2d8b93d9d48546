"""Names of data files, the cache folder, and writes that appear whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from vlm.errors import InputError

ROW_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".xlsx", ".xlsm", ".parquet", ".arrow", ".feather")
CACHE_VERSION = 4  # raise it when the same file would be read, tokenized or indexed differently


def user_path(name: str | Path) -> Path:
    """With `~` expanded. Unlike `Path.expanduser`, it leaves a name such as `~draft` alone and does not raise."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def cache_folder(kind: str) -> Path:
    """Where indexes and caches of one kind go, since data folders may be read-only."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("VLM_CACHE") or user_cache / "vlm") / f"v{CACHE_VERSION}" / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make {folder} ({error.strerror}). Set VLM_CACHE to a writable folder.") from None
    return folder


@contextmanager
def publishing(target: Path) -> Iterator[Path]:
    """Yields a scratch path beside `target`. The file or folder made there is renamed to it on success."""
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        scratch.replace(target)
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch, ignore_errors=True)
        else:
            scratch.unlink(missing_ok=True)


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder, whose files are in `folder` on success. That is new or empty."""
    if not folder.exists():
        with publishing(folder) as scratch:
            scratch.mkdir()
            yield scratch
        return
    # It may be a mounted volume or someone's working folder, which a rename cannot or must not replace.
    with TemporaryDirectory(prefix=".", suffix=".partial", dir=folder) as name:
        yield Path(name)
        for path in list(Path(name).iterdir()):
            path.rename(folder / path.name)


def write_text(target: Path, text: str) -> None:
    with publishing(target) as scratch:
        scratch.write_text(text, encoding="utf-8")


def sync(path: Path) -> None:
    """Forces a file or a folder to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
