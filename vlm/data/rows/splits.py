"""A downloaded data set keeps all its splits in one folder, and training on the others would spoil them."""

import os
import re
from pathlib import Path

from vlm.config.recipe import Source
from vlm.console import warn_once
from vlm.errors import InputError
from vlm.files import user_path

ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)\b", re.IGNORECASE)
ALSO_TRAINS = (
    "is in data.valid and also trains, which flatters the validation loss. "
    "Name other files there, or use data.valid_fraction."
)

_SPLIT = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing)?)|(?P<validation>val(?:id|idation)?)|(?P<test>test))(?![a-z])", re.IGNORECASE
)
_DEV = re.compile(r"(?<![a-z])(dev|eval)(?=[-_]?\d|[./]|$)", re.IGNORECASE)  # but not in web-dev-notes.txt
_DEFAULTS = ("train", "validation", "test")  # of data.train, data.valid and `vlm eval`


def in_split(source: Source, paths: list[Path]) -> list[Path]:
    """The files of the source's split and those of none. All of them, if no file is of that split."""
    splits, wanted = _splits(source, paths), _split_of(source.split or "")
    if wanted is None or wanted not in splits.values():
        return paths
    return [path for path in paths if splits[path] in (wanted, None)]


def select_split(source: Source, paths: list[Path]) -> list[Path]:
    """`in_split` for files that are about to be read: tells what it leaves out, and refuses a split that is absent."""
    if not source.split:
        return paths
    if re.search(r"\[.*:.*]", source.split):
        raise InputError(
            f"{source.path}: the split {source.split} is a slice, which only hub data sets have. Remove the slice, and "
            "set the source's `fraction`, or in a nanotron config hf_dataset_or_datasets: {PATH: FRACTION}."
        )
    kept = in_split(source, paths)
    splits = {split for path, split in _splits(source, paths).items() if not ABOUT_THE_DATA.match(path.name)}
    if _split_of(source.split) not in splits - {None}:
        _report_absence(source, splits)
    elif others := sorted(set(paths) - set(kept)):
        named = ", ".join(os.path.relpath(path, user_path(source.path)) for path in others[:3])
        more = f" and {len(others) - 3:,} more" if len(others) > 3 else ""
        warn_once(f"{source.path}: files of other splits than {source.split} are left out: {named}{more}.")
    return kept


def _report_absence(source: Source, splits: set[str | None]) -> None:
    found = sorted(filter(None, splits))
    # A book may be called The Test, and a folder of nothing but test files may be meant for validation.
    is_divided = len(found) > 1 and None not in splits
    lacks = f"{source.path} has no split {source.split!r}" + (f", only {', '.join(found)}" if found else "")
    remedy = "Choose one of those as `split`, or name the files themselves."
    if found and (is_divided or source.split not in _DEFAULTS):
        raise InputError(f"{lacks}. {remedy}")
    if found:
        warn_once(f"{lacks}, so it is read whole. {remedy}")
    elif splits and source.split not in _DEFAULTS:
        warn_once(f"{lacks}, nor any other, so it is read whole. Name no `split`.")


def _splits(source: Source, paths: list[Path]) -> dict[Path, str | None]:
    folder = user_path(source.path).absolute()
    return {path: _split_of_path(path.relative_to(folder)) for path in paths} if folder.is_dir() else {}


def _split_of_path(path: Path) -> str | None:
    """A folder that is called just `test` decides. Else the file's name comes before one such as `val2014`."""
    names = [*filter(_SPLIT.fullmatch, path.parent.parts), *reversed(path.parts)]
    return next(filter(None, map(_split_of, names)), None)


def _split_of(name: str) -> str | None:
    if match := _SPLIT.search(name):
        return match.lastgroup
    return "validation" if _DEV.search(name) else None
