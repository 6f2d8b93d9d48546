"""Decodes each distinct image in full, since only that finds a file that was cut short."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from vlm.console import progress
from vlm.data.images import load_image
from vlm.data.instructions.corpus import Corpus
from vlm.data.instructions.survey import Survey, short_hash
from vlm.data.rows.store import key_of
from vlm.data.workers import cores
from vlm.errors import RowError
from vlm.files import cache_folder, write_text

CHUNK_IMAGES = 512


def decode_images(corpus: Corpus, survey: Survey, only: np.ndarray | None = None) -> None:
    """Marks the rows with a bad image as unusable, and adds each image's `content` hash to the survey.

    With `only`, the images of other rows are left alone.
    """
    rows = survey.images["row"]
    slots = np.arange(len(rows)) - np.searchsorted(rows, rows)  # each image's place in its row
    wanted = np.flatnonzero((survey.rows["length"][rows] > 0) & (only is None or np.isin(rows, only)))
    _, first, distinct = np.unique(survey.images["id"][wanted], return_index=True, return_inverse=True)
    in_order = np.argsort(first)  # of rows, which is kind to disks
    contents, faults = np.zeros(len(first), np.int64), {}

    with ThreadPoolExecutor(cores()) as pool, progress("Decoding images", len(first)) as advance:
        for start in range(0, len(first), CHUNK_IMAGES):
            chunk = in_order[start : start + CHUNK_IMAGES]
            uses = wanted[first[chunk]]
            key = key_of(survey.images["id"][uses].tobytes(), survey.images["stamp"][uses].tobytes())
            cache = cache_folder("images") / f"{key}.json"
            with FileLock(cache.with_suffix(".lock")):
                if not cache.exists():
                    write_text(cache, json.dumps(list(pool.map(partial(_decode, corpus), rows[uses], slots[uses]))))
            for image, outcome in zip(chunk.tolist(), json.loads(cache.read_bytes()), strict=True):
                if isinstance(outcome, str):
                    faults[image] = outcome
                else:
                    contents[image] = outcome
            advance(len(chunk))

    survey.images["content"][wanted] = contents[distinct]
    spoiled = np.isin(distinct, list(faults))
    for row, image in dict.fromkeys(zip(rows[wanted][spoiled].tolist(), distinct[spoiled].tolist(), strict=True)):
        survey.rows[row] = 0
        survey.reasons[row] = " Also, ".join(filter(None, [survey.reasons.get(row), faults[image]]))


def _decode(corpus: Corpus, row: int, slot: int) -> int | str:
    """A hash of the image's bytes, or what is wrong with it."""
    try:
        source = corpus.conversation(row).images[slot]
        load_image(source)
    except RowError as error:
        return str(error)
    return short_hash(source.content.read_bytes() if isinstance(source.content, Path) else source.content)
