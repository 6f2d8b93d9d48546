"""Sends every row through the path that training takes, and keeps a few numbers about each.

The work is cached in chunks. A chunk is done again when its file, the processor, the settings or one of its images
has changed, so mending one image does not cost another pass over the rest.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from vlm.batch import IGNORE_INDEX, ImageSource
from vlm.console import progress
from vlm.data.formats import unread_columns
from vlm.data.images import edition, require_file
from vlm.data.instructions.corpus import Corpus
from vlm.data.rows.store import key_of
from vlm.data.workers import cores, in_processes
from vlm.errors import RowError
from vlm.files import cache_folder, write_text

CHUNK_ROWS = 1024
ROWS_PER_PROCESS = 2048  # fewer are not worth starting one

NO_TOWER = "the row has an image, but the model reads text only. Set model.vision, or remove the images."

# Tokens before the cut (0 in a faulty row); after it the tokens (0 in any unusable row), targets and largest id.
ROW = np.dtype([("whole", np.int32), ("length", np.int32), ("targets", np.int32), ("largest", np.int32)])
# One use of an image: its row, and hashes of its name, its file's state and, once decoded, its bytes.
IMAGE = np.dtype([("row", np.int64), ("id", np.int64), ("stamp", np.int64), ("content", np.int64)])


@dataclass
class Survey:
    rows: np.ndarray  # (N,) ROW
    images: np.ndarray  # (M,) IMAGE, in the order of rows
    reasons: dict[int, str]  # why each unusable row is so
    unread: dict[str, int]  # columns that look like a part of the prompt but are not, each with its first such row
    spelled: dict[str, int]  # special tokens that answers spell as text, likewise


class _Chunk(NamedTuple):
    start: int
    stop: int
    cache: Path


def survey_rows(corpus: Corpus) -> Survey:
    chunks = list(_chunks(corpus))
    with ThreadPoolExecutor(min(cores(), 8)) as pool:  # looking at files is slow on a network
        found = dict(zip(chunks, pool.map(_load, chunks), strict=True))
    if stale := [chunk for chunk in chunks if found[chunk] is None]:
        # One rank does the work on all cores, and the others find it done.
        with FileLock(chunks[0].cache.with_suffix(".lock")):
            found.update({chunk: _load(chunk) for chunk in stale})
            found.update(_survey_chunks(corpus, [chunk for chunk in stale if found[chunk] is None]))
    parts = [part for part in found.values() if part is not None]
    return Survey(
        np.concatenate([part.rows for part in parts]),
        np.concatenate([part.images for part in parts]),
        {row: reason for part in parts for row, reason in part.reasons.items()},
        {name: row for part in reversed(parts) for name, row in part.unread.items()},
        {token: row for part in reversed(parts) for token, row in part.spelled.items()},
    )


def short_hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)


def _chunks(corpus: Corpus) -> Iterator[_Chunk]:
    data, folder = corpus.data, cache_folder("surveys")
    settings = (corpus.processor.fingerprint, data.max_length, data.template, data.special_tokens)
    for file, first in zip(corpus.files, corpus.starts, strict=False):
        for start in range(0, file.count, CHUNK_ROWS):
            stop = min(start + CHUNK_ROWS, file.count)
            key = key_of(file.rows.fingerprint, str(file.images), start, stop, settings)
            yield _Chunk(first + start, first + stop, folder / f"{key}.json")


def _survey_chunks(corpus: Corpus, chunks: list[_Chunk]) -> Iterator[tuple[_Chunk, Survey]]:
    total = sum(chunk.stop - chunk.start for chunk in chunks)
    processes = min(cores(), total // ROWS_PER_PROCESS)
    with in_processes(_survey_chunk, corpus, chunks, processes) as parts, progress("Reading rows", total) as advance:
        for chunk, part in zip(chunks, parts, strict=True):
            advance(chunk.stop - chunk.start)
            yield chunk, part


def _survey_chunk(corpus: Corpus, chunk: _Chunk) -> Survey:
    rows, images, files, reasons, unread = [], [], [], [], dict[str, int]()
    spelled: dict[str, int] = {}
    for index, row in enumerate(range(chunk.start, chunk.stop)):
        whole = length = targets = largest = 0
        try:
            fields, conversation = corpus.read(row)
            for source in conversation.images:
                files.append(str(source.content) if isinstance(source.content, Path) else "")
                images.append((index, _identity(source), _stamp(files[-1])))
            _require_images(conversation.images, has_tower=corpus.processor.image_token_id is not None)
            example = corpus.encode(conversation, None)
            whole = len(example)
            if whole > corpus.data.max_length:
                example = corpus.encode(conversation, corpus.data.max_length)
            length, targets = len(example), int((example.targets != IGNORE_INDEX).sum())
            largest = int(example.ids.max())
            unread = dict.fromkeys(unread_columns(fields, conversation), index) | unread
            for token in corpus.processor.spelled_tokens(conversation, corpus.data.special_tokens):
                spelled.setdefault(token, index)
        except RowError as error:
            reasons.append((index, str(error)))
        rows.append((whole, length, targets, largest))
    found = {"rows": rows, "images": images, "files": files, "reasons": reasons, "unread": unread, "spelled": spelled}
    write_text(chunk.cache, json.dumps(found))
    return _placed(chunk, found)


def _load(chunk: _Chunk) -> Survey | None:
    """The cached survey of a chunk, unless one of its images has come, gone or changed since."""
    try:
        kept = json.loads(chunk.cache.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    stamps = {file: stamp for file, (_, _, stamp) in zip(kept["files"], kept["images"], strict=True)}
    if any(_stamp(file) != stamp for file, stamp in stamps.items()):
        return None
    return _placed(chunk, kept)


def _placed(chunk: _Chunk, found: dict[str, Any]) -> Survey:
    """Renumbers a chunk's rows for the corpus."""
    return Survey(
        np.array([tuple(row) for row in found["rows"]], ROW),
        np.array([(chunk.start + index, identity, stamp, 0) for index, identity, stamp in found["images"]], IMAGE),
        {chunk.start + index: reason for index, reason in found["reasons"]},
        {name: chunk.start + index for name, index in found["unread"].items()},
        {token: chunk.start + index for token, index in found["spelled"].items()},
    )


def _require_images(sources: list[ImageSource], has_tower: bool) -> None:
    if sources and not has_tower:
        raise RowError(NO_TOWER)
    faults = []
    for path in dict.fromkeys(source.content for source in sources if isinstance(source.content, Path)):
        try:
            require_file(path)
        except RowError as error:
            faults.append(str(error))
    if faults:
        raise RowError(" Also, ".join(faults))


def _identity(source: ImageSource) -> int:
    return short_hash(os.path.normpath(source.key).encode(errors="replace"))


def _stamp(file: str) -> int:
    """It is 0 for a missing file, and for an image inside the row."""
    state = edition(Path(file)) if file else b""
    return short_hash(state) if state else 0
