"""Which files a path, a folder or a glob means."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path

from vlm.config.paths import RUN_MARK
from vlm.console import warn_once
from vlm.errors import InputError
from vlm.files import ROW_SUFFIXES, user_path

# What `datasets` and other trainers keep beside the rows.
_BOOKKEEPING = re.compile(r"(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow")
_HIDDEN = (".", "~$", "__MACOSX")
# What a run and an evaluation write, for when their folder is the data's own.
_OF_A_RUN = {"data.json", "metrics.jsonl", "scores.jsonl", "skipped.jsonl", "checkpoints", "model", "best", "wandb"}
_OF_AN_EVALUATION = {
    *("predictions.jsonl", "wrong-images.jsonl", "summary.json", "submission.json", "submission.xlsx"),
    *("journal", "earlier"),
}


def is_hub_id(name: str) -> bool:
    """Whether the name has the form owner/name and is nothing on disk."""
    looks_like_file = suffix_of(Path(name)) in (*ROW_SUFFIXES, ".txt")
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not looks_like_file and not Path(name).exists()


def suffix_of(path: Path) -> str:
    """The extension in lower case, not counting `.gz`."""
    return Path(path.name.lower().strip().removesuffix(".gz")).suffix


def list_files(name: str | Path, suffixes: Collection[str] = ROW_SUFFIXES) -> list[Path]:
    """The file itself, the files with these suffixes below a folder, or a glob's matches, in a fixed order."""
    path = user_path(name).absolute()
    if path.is_file():
        return [path]
    if path.is_dir():
        files = sorted(_without_results(_below(path, suffixes), path))
        if not files:
            raise InputError(f"The folder {path} holds no data files ({', '.join(suffixes)}). Name the file itself.")
        return files
    # The folders that exist are taken as they are, even with brackets in their names.
    root = next(parent for parent in path.parents if parent.is_dir())
    pattern = str(path.relative_to(root))
    if not re.search(r"[*?[]", pattern):
        raise InputError(f"The data file {path} does not exist. Correct the path.")
    matches = [root / match for match in glob.glob(pattern, root_dir=root, recursive=True)]  # noqa: PTH207
    found = {file for match in matches for file in (_below(match, suffixes) if match.is_dir() else [match])}
    found = _without_results(found, root) or found  # a pattern that matches only results means them
    # `data/*` also matches images and notes, while `data/part-*` may match files with no extension.
    files = sorted(file for file in found if _is_data(file.name, suffixes)) or sorted(found)
    if not files:
        raise InputError(f"No file matches {path}. Correct the pattern.")
    return files


def _below(folder: Path, suffixes: Collection[str]) -> Iterator[Path]:
    """Links to folders are not followed: most lead to someone else's images, with annotations among them."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(_HIDDEN)]
        for link in filter(Path.is_symlink, (Path(parent, name) for name in folders)):
            if any(_is_data(file.name, suffixes) for file in link.glob("*")):
                warn_once(f"{link} is a link, so the data files in it are left out. To read them, name it as a source.")
        yield from (Path(parent, name) for name in names if _is_data(name, suffixes))


def _without_results(files: Iterable[Path], root: Path) -> set[Path]:
    """Leaves out what runs and evaluations wrote, in `root` or below it. Data may lie right beside that."""
    results_in = cache(_results_in)

    def is_result(path: Path) -> bool:
        return path != root and (path.name in results_in(path.parent) or is_result(path.parent))

    return {file for file in files if not is_result(file)}


def _results_in(folder: Path) -> set[str]:
    """The names that a run or an evaluation has taken here, if one has."""
    is_scored = all((folder / name).is_file() for name in ("predictions.jsonl", "summary.json"))
    is_evaluation = is_scored or any(folder.glob(f"journal/{'[0-9a-f]' * 12}.jsonl"))
    return (_OF_A_RUN if (folder / RUN_MARK).is_file() else set()) | (_OF_AN_EVALUATION if is_evaluation else set())


def _is_data(name: str, suffixes: Collection[str]) -> bool:
    return suffix_of(Path(name)) in suffixes and not name.startswith(_HIDDEN) and not _BOOKKEEPING.fullmatch(name)
