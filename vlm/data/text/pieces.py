"""Cuts a long document into pieces that can be tokenized apart, and still give the ids of the whole.

Nothing is assumed of the tokenizer: each cut is tried on it first. A piece is tokenized behind the end of the one
before, whose ids are then dropped, so that what a tokenizer does at the start of a text happens only once.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

Encode = Callable[[list[str]], list[list[int]]]

PIECE_CHARACTERS = 1 << 15
# A multiple of the periods in which runs of digits or of one character are grouped, and too long for the cache of
# words that a BPE tokenizer keeps, which the trials would fill.
CONTEXT_CHARACTERS = 384
TRIES = 64
END_OF_WORD = re.compile(r"(?<=\w)\W")


class Piece(NamedTuple):
    context: str
    text: str
    is_last: bool


def cut_document(chunks: Iterable[str], encode: Encode) -> Iterator[Piece]:
    """`chunks` make up the document, divided anywhere."""
    context, text, size = "", "", PIECE_CHARACTERS
    for chunk in chunks:
        for start in range(0, len(chunk), PIECE_CHARACTERS):
            text += chunk[start : start + PIECE_CHARACTERS]
            while len(text) > size + PIECE_CHARACTERS:
                if cut := _find_cut(context, text, size, encode):
                    yield Piece(context, text[:cut], is_last=False)
                    context, text, size = text[cut - CONTEXT_CHARACTERS : cut], text[cut:], PIECE_CHARACTERS
                else:
                    size *= 2
    if text:
        yield Piece(context, text, is_last=True)


def encode_pieces(pieces: list[Piece], encode: Encode) -> list[list[int]]:
    encoded = encode([piece.context + piece.text for piece in pieces])
    return [
        ids[len(encode([piece.context])[0]) :] if piece.context else ids
        for piece, ids in zip(pieces, encoded, strict=True)
    ]


def with_special_tokens(encode: Encode, meant: dict[str, int]) -> Encode:
    """An encoder that reads these spellings as their ids, and each stretch between them as a text of its own."""
    if not meant:
        return encode
    spellings = re.compile(f"({'|'.join(map(re.escape, sorted(meant, key=len, reverse=True)))})")

    def encode_one(text: str) -> list[int]:
        parts = spellings.split(text)
        ids, *later = encode(parts[::2])
        for spelling, stretch in zip(parts[1::2], later, strict=True):
            ids += [meant[spelling], *stretch]
        return ids

    return lambda texts: [encode_one(text) for text in texts]


def _find_cut(context: str, text: str, size: int, encode: Encode) -> int | None:
    """A place soon after `size` where one token ends and the next begins."""

    def ids_after(cut: int, before: str) -> list[int] | None:
        alone, together = encode([before, before + text[cut : cut + CONTEXT_CHARACTERS]])
        return together[len(alone) :] if together[: len(alone)] == alone else None

    for match in islice(END_OF_WORD.finditer(text, size, len(text) - CONTEXT_CHARACTERS), TRIES):
        cut = match.start()
        if ids_after(cut, text[cut - CONTEXT_CHARACTERS : cut]) is not None:
            return cut
    # Inside one endless word, such as a genome or a run of digits, the tokens can depend on where it began.
    for cut in range(size, size + TRIES):
        nearby = ids_after(cut, text[cut - CONTEXT_CHARACTERS : cut])
        if nearby is not None and nearby == ids_after(cut, context + text[:cut]):
            return cut
    return None
