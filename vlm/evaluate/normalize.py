"""The forms in which answers are compared."""

import re
import unicodedata
from functools import lru_cache

ARTICLES = {"a", "an", "the"}
CLOSING_PUNCTUATION = ".!?,;:…。！？ "

_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_NUMBERS = {word: str(value) for value, word in enumerate(_NUMBER_WORDS)} | {"none": "0"}
_MARKS = ';/[]"{}()=+\\_-><@`!'
_PERIOD = re.compile(r"\.(?!\d)")
_MOST_PERIODS = 32  # the official scorer passes re.UNICODE, which is 32, where re.sub takes a count

_ENDINGS = {
    "n't": "ai are ca could did does do had has have is might must need ought sha should was were wo would",
    "n't've": "could had might should would",
    "'ve": "could might must not should they we what where who would you",
    "'d": "he how it somebody someone something there they where who you",
    "'d've": "he it she somebody someone something there they we who y'all you",
    "'ll": "how it somebody someone something they what who why y'all you",
    "'re": "there they what why you",
    "'s": "he how somebody someone that there what when where who why",
}
_SPELLINGS = [stem + ending for ending, stems in _ENDINGS.items() for stem in stems.split()]
_SPELLINGS += ["ma'am", "o'clock", "'twas", "y'all", "'ow's'at"]
# The official scorer restores one missing apostrophe in these words, and in no others.
_CONTRACTIONS = {
    word[:at] + word[at + 1 :]: word for word in _SPELLINGS for at, letter in enumerate(word) if letter == "'"
}


def plain_form(answer: str) -> str:
    """Without case, closing punctuation and articles. A last word is no article: "vitamin A" keeps its A."""
    spaced = " ".join(unicodedata.normalize("NFC", answer).casefold().split())
    words = (spaced.rstrip(CLOSING_PUNCTUATION) or spaced).split()
    return " ".join([word for word in words[:-1] if word not in ARTICLES] + words[-1:])


def label_form(label: str) -> str:
    """Equal for the ways in which people type one category."""
    return " ".join(unicodedata.normalize("NFKC", label).casefold().split()).removesuffix(".")


@lru_cache(maxsize=1 << 16)
def vqa_form(answer: str) -> str:
    """As the VQAv2 and TextVQA scorers see it (the M4C normalisation), with their quirks."""
    text = answer.lower().replace(",", "").replace("?", "").replace("'s", " 's")
    text = text.replace("\n", " ").replace("\t", " ").strip()
    # A mark that touches a space anywhere is deleted everywhere; any other mark separates words.
    text = text.translate({ord(mark): "" if f"{mark} " in text or f" {mark}" in text else " " for mark in _MARKS})
    words = [_NUMBERS.get(word, word) for word in _PERIOD.sub("", text, count=_MOST_PERIODS).split()]
    return " ".join(_CONTRACTIONS.get(word, word) for word in words if word not in ARTICLES)
