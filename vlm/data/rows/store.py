"""What is kept about a data file in the cache folder. Entries are named after content, so none is ever stale."""

import hashlib
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from vlm.data.rows.encoding import BLOCK, Encoding, detect_encoding, is_gzip, open_bytes
from vlm.files import cache_folder, publishing

SMALL = 4 << 20  # bytes; hashing these every time is quick, and does not trust a coarse clock


def key_of(*parts: object) -> str:
    """Runs store such a key as their data's fingerprint, so it must stay the same in later versions."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def cached(name: str, build: Callable[[Path], object]) -> Path:
    """The cache's file of this name. The first process to ask has `build` write it, while the others wait."""
    target = cache_folder("rows") / name
    if not target.exists():
        with FileLock(f"{target}.lock"):
            if not target.exists():
                with publishing(target) as scratch:
                    build(scratch)
    return target


def content_digest(path: Path) -> str:
    """A hash of all of a file. A large one is read again only after it was touched."""

    def digest() -> str:
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()[:32]

    status = path.stat()
    if status.st_size <= SMALL:
        return digest()
    stamp = key_of(path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return cached(f"{stamp}.digest", lambda target: target.write_text(digest())).read_text()


@dataclass(frozen=True)
class Stored:
    """A user's file at some stage of conversion."""

    origin: Path  # the file that the user named
    path: Path  # its content in the present form: `origin`, or a file in the cache
    key: str  # follows from the content and the settings that it was converted with

    def converted(self, form: str, build: Callable[[Path], object], *settings: object) -> "Stored":
        key = key_of(self.key, form, *settings)
        return Stored(self.origin, cached(f"{key}.{form}", build), key)

    def in_utf8(self, declared: str | None) -> "Stored":
        def detect(target: Path) -> None:
            target.write_text(json.dumps(detect_encoding(self.path, declared, self.origin)))

        def transcode(target: Path) -> None:
            with self.path.open(encoding=encoding) as text, target.open("w", encoding="utf-8") as copy:
                shutil.copyfileobj(text, copy, BLOCK)

        found = self.converted("encoding.json", detect, declared).path.read_text()
        encoding = Encoding(*json.loads(found)).accepted(self.origin)
        return self if encoding.startswith("utf-8") else self.converted("utf8", transcode, encoding)


def unzipped(stored: Stored) -> Stored:
    def unzip(target: Path) -> None:
        with open_bytes(stored.path) as stream, target.open("wb") as copy:
            shutil.copyfileobj(stream, copy, BLOCK)

    return stored.converted("unzipped", unzip) if is_gzip(stored.path) else stored
