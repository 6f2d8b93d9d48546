"""The text encoding of a file, gzipped or not."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from vlm.console import warn_once
from vlm.errors import InputError

BLOCK = 1 << 20

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_UTF8_LATIN = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]")
# Other code pages, read as Windows-1252, give unassigned bytes, runs of accents, or symbols inside words.
_NOT_WESTERN = re.compile(
    r"\ufffd|[^\x00-\x7f\xa0«»‘’“”„–—…]{4}|[À-ÿ]{3}|[a-z][ƒ†‡ˆ‰˜¡¢¤¥¦§¨¬¯¶¸¹³¼½¾¿‚‹›ŠŒŽŸÀ-ÖØ-Þ][a-z]"
)
_REMEDY = "Save it as UTF-8, or name its encoding with data.encoding, such as cp1252, cp1251, gb18030 or shift_jis."


@contextmanager
def reading(name: Path) -> Iterator[None]:
    """Words what can go wrong with a file as a whole."""
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{name} is a damaged gzip file ({error}). Copy or download it again.") from None
    except UnicodeError as error:
        raise InputError(f"{name} cannot be decoded ({error}). {_REMEDY}") from None
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error}.") from None


def is_gzip(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(2) == b"\x1f\x8b"


def open_bytes(path: Path) -> gzip.GzipFile | io.BufferedReader:
    return gzip.open(path) if is_gzip(path) else path.open("rb")


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Yields the file as text, with no byte-order mark and every line end as `\\n`."""
    with reading(path), io.TextIOWrapper(open_bytes(path), detect_encoding(path, encoding)) as stream:
        yield stream


def detect_encoding(path: Path, declared: str | None = None, name: Path | None = None) -> str:
    """A byte-order mark decides, then `declared`, then all of the content. `name` stands for the file in messages.

    UTF-8 with some damaged bytes is still UTF-8, so that only the rows with those bytes fail.
    """
    name = name or path
    with reading(name):
        with open_bytes(path) as stream:
            head = stream.read(4096)
        for mark, encoding in _MARKS.items():
            if head.startswith(mark):
                return encoding
        if declared:
            return _codec_name(declared)
        even, odd = head[0::2].count(0), head[1::2].count(0)
        if max(even, odd) > len(head) / 16 and max(even, odd) > 4 * min(even, odd):
            return "utf-16-le" if odd > even else "utf-16-be"
        if _is_utf8(path):
            return "utf-8"
        example = _western_example(path, name)
    warn_once(f"{name} is not UTF-8, so it is read as Windows-1252. If {example!r} looks wrong, set data.encoding.")
    return "cp1252"


def _codec_name(declared: str) -> str:
    try:
        "".encode(declared)  # refuses codecs that are not for text
    except LookupError:
        raise InputError(f"data.encoding: {declared!r} is unknown. Use a name such as utf-8 or cp1252.") from None
    return codecs.lookup(declared).name


def _blocks(path: Path) -> Iterator[bytes]:
    with open_bytes(path) as stream:
        yield from iter(lambda: stream.read(BLOCK), b"")


def _is_utf8(path: Path) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    good = bad = latin = 0  # bytes outside ASCII that are UTF-8, and that are not; sequences typical of UTF-8
    for block in _blocks(path):
        held = len(decoder.getstate()[0])
        text = decoder.decode(block)
        decoded = len(text.encode())
        bad += held + len(block) - decoded - len(decoder.getstate()[0])
        good += decoded - len(text.encode("ascii", "ignore"))
        latin = latin or (not text.isascii() and bool(_UTF8_LATIN.search(block)))
    bad += len(decoder.getstate()[0])
    # Double-byte code pages spell some UTF-8 by chance, and Windows-1252 next to never spells an accented letter.
    return good >= 2 * bad or (bool(latin) and not any(_NOT_WESTERN.search(text) for text in _as_western(path, True)))


def _as_western(path: Path, without_utf8: bool = False) -> Iterator[str]:
    for block in _blocks(path):
        yield (_UTF8_LATIN.sub(b" ", block) if without_utf8 else block).decode("cp1252", "replace")


def _western_example(path: Path, name: Path) -> str:
    """A passage outside ASCII as Windows-1252 reads it. Refuses a file that does not look like Western text."""
    example = ""
    for text in _as_western(path):
        if odd := _NOT_WESTERN.search(text):
            raise InputError(f"{name} is not UTF-8, and as Windows-1252 it would read {_around(odd)!r}. {_REMEDY}")
        if not example and (accent := re.search(r"[^\x00-\x7f]", text)):
            example = _around(accent)
    return example


def _around(match: re.Match[str]) -> str:
    return match.string[max(match.start() - 12, 0) : match.end() + 12]
