"""Data sets on the Hugging Face hub, downloaded and kept by `datasets`."""

import json
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any
from zipfile import BadZipFile, ZipFile

from huggingface_hub import get_hf_file_metadata, hf_hub_url
from huggingface_hub.errors import EntryNotFoundError

from vlm.data.rows.arrow import BATCH_ROWS, ArrowRows, Restore, restorer, row_of, rows_of
from vlm.data.rows.file import Row, RowFile
from vlm.errors import InputError, RowError
from vlm.files import cache_folder, write_text
from vlm.hub.faults import hub_fault, is_network_error, transfer_fault
from vlm.hub.models import PATIENCE
from vlm.hub.sharing import once_per_machine
from vlm.recipe.schema import Source

_IN_ZIP = re.compile(r"zip://(.+?)::(.+)")


class HubRows(RowFile):
    def __init__(self, name: str, dataset: Any) -> None:
        self.name, self.folder, self.fingerprint = name, Path.cwd(), dataset._fingerprint
        self._dataset = dataset.with_format("arrow")  # which leaves images as bytes, for our own policy to decode
        self._restore = partial(_restored, restorer(dataset.features.arrow_schema))

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Row:
        return row_of(self._dataset[int(index)], 0, self._restore)

    def scan(self) -> Iterator[Row | RowError]:
        for table in self._dataset.iter(BATCH_ROWS):
            yield from rows_of(table, self._restore)


class DatasetRows(ArrowRows):
    """A copy of a `datasets.Dataset`."""

    @cached_property
    def _restore(self) -> Restore:
        return partial(_restored, restorer(next(self._stream()).schema))


def _restored(meaning: Restore, row: Row) -> Row:
    return {name: _unzipped(value) for name, value in meaning(row).items()}


def _unzipped(value: Any) -> Any:
    """`datasets` leaves an image in the archive that it downloaded, and names it zip://MEMBER::ARCHIVE."""
    if isinstance(value, list):
        return [_unzipped(item) for item in value]
    if not isinstance(value, dict) or value.get("bytes") or not (found := _IN_ZIP.fullmatch(str(value.get("path")))):
        return value
    try:
        return value | {"bytes": _archive(found[2], os.getpid()).read(found[1])}
    except (OSError, KeyError, BadZipFile, RuntimeError, zlib.error) as error:
        raise RowError(f"the image {found[0]} cannot be read ({error}). Download the data set again.") from None


@lru_cache(maxsize=64)
def _archive(path: str, process: int) -> ZipFile:
    """One for each process, since a forked one would share its parent's position in the file."""
    return ZipFile(path)


def open_hub(source: Source) -> RowFile:
    try:
        import datasets
    except ImportError:
        remedy = "To read it from the hub, run: pip install datasets"
        raise InputError(f"{source.path} is not a file or folder here. {remedy}") from None
    loaded = []

    def ask() -> tuple[list[str], str]:
        try:
            loaded.append(dataset := _load(datasets, source))
        except InputError:
            raise
        except Exception as error:  # from the network, the hub or the data set's own files
            raise _fault(source.path, error) from None
        return [file["filename"] for file in dataset.cache_files], dataset._fingerprint

    files, fingerprint = once_per_machine(["dataset", source.path, source.subset, source.split], ask)
    if not loaded and not files:  # `datasets` was told to keep it in memory
        ask()
    dataset = loaded[0] if loaded else _reopen(datasets, Path(files[0]).parent, source.split, fingerprint)
    return HubRows(f"{source.path} ({source.split})", dataset)


def _reopen(datasets: ModuleType, folder: Path, split: str | None, fingerprint: str) -> Any:
    """Rows that were loaded before, from the folder that `datasets` prepared them in."""
    info = datasets.DatasetInfo.from_directory(str(folder))
    reader = datasets.arrow_reader.ArrowReader(str(folder), info)
    wanted = "+".join(info.splits) if split == "all" else split
    return datasets.Dataset(fingerprint=fingerprint, **reader.read(info.dataset_name, wanted, info.splits.values()))


def _fault(name: str, error: Exception) -> InputError:
    if (fault := hub_fault(name, error)) is not None:
        return fault
    if is_network_error(error):
        return transfer_fault(name, error)
    if isinstance(error, OSError):  # `datasets` drops the hub's answer to its first request, so that is made again
        try:
            get_hf_file_metadata(hf_hub_url(name, "README.md", repo_type="dataset"), timeout=PATIENCE)
        except EntryNotFoundError:
            pass
        except Exception as answer:
            return transfer_fault(name, answer)
    remedy = "Check the name, and the source's `subset` and `split`."
    return InputError(f"{name} is not a file or folder here, and the hub did not give it: {error}\n{remedy}")


def _load(datasets: ModuleType, source: Source) -> Any:
    load = partial(datasets.load_dataset, source.path, source.subset, split=source.split)
    dataset = load()
    if dataset.info.builder_name not in ("csv", "imagefolder"):
        return dataset
    # Without the hub, `datasets` finds its cache only under the plain settings, so where the text lies is noted.
    note = cache_folder("hub") / f"{dataset._fingerprint}.json"
    with suppress(OSError, ValueError):
        folder, fingerprint = json.loads(note.read_bytes())
        return _reopen(datasets, Path(folder), source.split, fingerprint)
    as_text = _as_text(datasets, source, dataset, load)
    if as_text.cache_files != dataset.cache_files:
        write_text(note, json.dumps([str(Path(as_text.cache_files[0]["filename"]).parent), as_text._fingerprint]))
    elif dataset.info.builder_name == "csv":
        for name, cells in zip(dataset.column_names, dataset.data.columns, strict=True):
            if cells.null_count or "string" not in str(cells.type):
                raise InputError(
                    f"{source.path} comes from a cache in which `{name}` may have 7 for `007`, or nothing for `NA`. "
                    "Run this once with the hub in reach, or name its CSV file."
                )
    return as_text


def _as_text(datasets: ModuleType, source: Source, dataset: Any, load: Callable[..., Any]) -> Any:
    """`datasets` guesses the types of a CSV file's columns, and `007` becomes 7. So that is read again, as text."""
    cells = {name: datasets.Value("string") for name, kind in dataset.features.items() if type(kind) is datasets.Value}
    features = datasets.Features(dataset.features | cells)
    if dataset.info.builder_name == "csv":
        with suppress(ValueError):  # which is how it says that its cache lacks these settings
            return load(features=features, na_filter=False)
        return dataset
    splits = datasets.load_dataset_builder(source.path, source.subset).config.data_files or {}  # none offline
    tables = [file for files in splits.values() for file in files if file.endswith(".csv")]
    for table in tables if any(cells.null_count for cells in dataset.data.columns) else ():
        _require_no_lost_words(table, source.path)
    return load(features=features) if tables else dataset


def _require_no_lost_words(table: str, name: str) -> None:
    """Beside images, `datasets` reads `None` and `NA` as empty cells, and has no setting against that."""
    import pandas

    lost = pandas.read_csv(table, dtype=str).isna().to_numpy()
    if words := set(pandas.read_csv(table, dtype=str, na_filter=False).to_numpy()[lost]) - {"", "nan", "NaN"}:
        raise InputError(
            f"{name} has cells with `{min(words)}`, which `datasets` would read as empty. Fetch it with "
            f"`hf download {name} --repo-type dataset --local-dir FOLDER`, and name that folder."
        )
