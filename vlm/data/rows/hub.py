"""Data sets on the Hugging Face hub, downloaded and kept by `datasets`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlm.config.recipe import Source
from vlm.data.rows.arrow import BATCH_ROWS, row_of, rows_of
from vlm.data.rows.file import Row, RowFile
from vlm.errors import InputError, RowError


class HubRows(RowFile):
    def __init__(self, name: str, dataset: Any) -> None:
        self.name, self.folder, self.fingerprint = name, Path.cwd(), dataset._fingerprint
        self._dataset = dataset.with_format("arrow")  # which leaves images as bytes, for our own policy to decode

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Row:
        return row_of(self._dataset[int(index)], 0)

    def scan(self) -> Iterator[Row | RowError]:
        for table in self._dataset.iter(BATCH_ROWS):
            yield from rows_of(table)


def open_hub(source: Source) -> RowFile:
    not_local = f"{source.path} is not a file or folder here"
    try:
        import datasets
    except ImportError:
        raise InputError(f"{not_local}. To read it from the hub, run: pip install datasets") from None
    try:
        dataset = datasets.load_dataset(source.path, source.subset, split=source.split)
    except Exception as error:  # from the network, the hub or the data set's own files
        remedy = "Check the name, and the source's `subset` and `split`."
        raise InputError(f"{not_local}, and the hub did not give it: {error}\n{remedy}") from None
    return HubRows(f"{source.path} ({source.split})", dataset)
