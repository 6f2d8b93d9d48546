"""The text encoding of a file, gzipped or not."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TextIO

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
_UTF8_ACCENT = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]")
# Other code pages, read as Windows-1252, give runs of accents, or symbols and capitals inside words.
_NOT_WESTERN = re.compile(
    r"[^\x00-\x7f\xa0«»‘’“”„–—…]{4,}|[À-ÿ]{3,}|(?<![A-Za-z])[À-Þ][¡-ÿ](?![A-Za-z])"
    r"|[a-z][ƒ†‡ˆ‰˜¡¢¤¥¦§¨¬¯¶¸¹³¼½¾¿‚‹›ŠŒŽŸÀ-ÖØ-Þ][a-z]"
)
_REMEDY = "Save it as UTF-8, or name its encoding with data.encoding, such as cp1252, cp1251, gb18030 or shift_jis."


class Encoding(NamedTuple):
    codec: str
    doubt: str = ""  # to be said after the file's name, each time that it is opened

    def accepted(self, name: Path) -> str:
        if self.doubt:
            warn_once(f"{name} {self.doubt}")
        return self.codec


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
    codec = detect_encoding(path, encoding).accepted(path)
    with reading(path), io.TextIOWrapper(open_bytes(path), codec) as stream:
        yield stream


def detect_encoding(path: Path, declared: str | None = None, name: Path | None = None) -> Encoding:
    """A byte-order mark decides, then `declared`, then all of the content. `name` stands for the file in messages.

    UTF-8 with some damaged bytes is still UTF-8, so that only the rows with those bytes fail.
    """
    name = name or path
    with reading(name):
        with open_bytes(path) as stream:
            head = stream.read(4096)
        for mark, encoding in _MARKS.items():
            if head.startswith(mark):
                return Encoding(encoding)
        if declared:
            return _unless_utf8(path, _codec_name(declared))
        even, odd = head[0::2].count(0), head[1::2].count(0)
        if max(even, odd) > len(head) / 16 and max(even, odd) > 4 * min(even, odd):
            return Encoding("utf-16-le" if odd > even else "utf-16-be")
        if _is_utf8(path):
            return Encoding("utf-8")
        is_western, example = _judge_as_western(path)
    if not is_western:
        raise InputError(f"{name} is not UTF-8, and as Windows-1252 it would read {example!r}. {_REMEDY}")
    doubt = f"is not UTF-8, so it is read as Windows-1252. If {example!r} looks wrong, set data.encoding."
    return Encoding("cp1252", doubt)


def _unless_utf8(path: Path, codec: str) -> Encoding:
    """One key serves all of a recipe's files, and a code page would garble those of them that are UTF-8."""
    if codec.startswith("utf"):
        return Encoding(codec)
    example = ""
    try:
        for text in codecs.iterdecode(_blocks(path), "utf-8"):
            example = example or _first_accent(text)
    except UnicodeDecodeError:
        return Encoding(codec)
    doubt = f"is valid UTF-8, so it is not read as {codec}. If {example!r} looks wrong, save it as UTF-8."
    return Encoding("utf-8", doubt) if example else Encoding(codec)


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
    """Whether the file is UTF-8, or was until some bytes were damaged or typed in another editor."""
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    size = good = plain = 0  # bytes: all, those that decode, and those that are ASCII
    has_accents = False
    for block in _blocks(path):
        text = decoder.decode(block)
        size, good, plain = size + len(block), good + len(text.encode()), plain + len(text.encode("ascii", "ignore"))
        has_accents = has_accents or (not text.isascii() and bool(_UTF8_ACCENT.search(block)))
    # Double-byte code pages spell some UTF-8 by chance, but Windows-1252 next to never spells an accented letter.
    return good - plain >= 2 * (size - good) or (has_accents and _judge_as_western(path)[0])


def _judge_as_western(path: Path) -> tuple[bool, str]:
    """Whether the file looks right as Windows-1252, and a passage that shows it."""
    accents = oddities = 0
    fair = odd = ""
    for block in _blocks(path):
        text = block.decode("cp1252", "replace")
        if unassigned := re.search("\ufffd", text):
            return False, _around(unassigned)
        accents += len(text) - len(text.encode("ascii", "ignore"))
        for match in _NOT_WESTERN.finditer(text):
            oddities, odd = oddities + len(match[0]), odd or _around(match)
        fair = fair or _first_accent(text)
    return (True, fair) if 2 * oddities <= accents else (False, odd)


def _first_accent(text: str) -> str:
    accent = re.search(r"[^\x00-\x7f]", text)
    return _around(accent) if accent else ""


def _around(match: re.Match[str]) -> str:
    return match.string[max(match.start() - 12, 0) : match.start() + 24]
