"""The words of a caption, as COCO's scorer gets them from Stanford's Penn Treebank tokenizer, which needs Java."""

import re
import unicodedata
from functools import lru_cache

# Scripts without spaces, of which Stanford's makes one word of a whole sentence, and so a score of 0.
_UNSPACED_ALPHABETS = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai and Lao, Burmese, Khmer
_UNSPACED = rf"\u3041-\u30fa\u30fc\u3400-\u9fff{_UNSPACED_ALPHABETS}"
_LETTERS_IN_A_WORD = 4  # of those alphabets, roughly
_MARKS = r"\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff"  # which `\w` leaves out
_LETTER = rf"(?:[^\W_{_UNSPACED}]|[{_MARKS}])"
_NUMBER = r"\d*+(?:[.,:]\d++)++"
_CLITIC = rf"(?:n't|'(?:s|m|d|re|ve|ll))(?!{_LETTER})"
_STEM = rf"(?:[dol]'(?={_LETTER}{{2}}))?(?:(?!{_CLITIC}){_LETTER})++"
_ABBREVIATION = "mr|mrs|ms|dr|prof|st|mt|ft|jr|sr|ave|blvd|rd|inc|co|corp|ltd|bros|etc|vs|jan|feb|aug|sept|oct|nov|dec"
_TOKEN = re.compile(
    rf"""
      https?://[^\s"<>()]*[^\s"<>().,!?-]
    | (?:[a-z]\.){{2,}}+(?!{_LETTER}) | (?:{_ABBREVIATION})\.(?!{_LETTER})
    | (?:can(?=not\b)|gon(?=na\b)|wan(?=na\b)|got(?=ta\b))
    | {_CLITIC} | 'n' | '\d0s
    | [-+]?{_NUMBER}(?:-{_STEM})*+ | [-+]\d++
    | {_STEM}(?:(?:[-/_]|\.(?=[a-z])|(?<=\b[a-z])&|&(?=[a-z]\b)){_STEM})*+
    | [#@][a-z]\w*+ | \.{{3,}} | [!?]++ | \*++ | \#++ | _++ | -++ | \S
    """,
    re.VERBOSE,
)
_PLAIN = str.maketrans({"’": "'", "‘": "'", "\xad": None})
_BRACKETS = dict(zip("()[]{}", ("-lrb-", "-rrb-", "-lsb-", "-rsb-", "-lcb-", "-rcb-"), strict=True))
_DROPPED = re.compile(
    r"""["'`“”«».?!,:;…–—。，、！？：；၊။។៕]|\.+|-{1,4}|[\u200b-\u200f\ufe0f\ufffd\U0001f000-\U0001faff]"""
)


@lru_cache(maxsize=1 << 16)
def caption_words(text: str) -> tuple[str, ...]:
    """In lower case and without punctuation and emoji. Brackets stay, since COCO's list of punctuation misses them."""
    tokens = _TOKEN.findall(unicodedata.normalize("NFC", text).lower().translate(_PLAIN))
    return tuple(_BRACKETS.get(token, token) for token in tokens if not _DROPPED.fullmatch(token))


def word_count(text: str) -> int:
    """An estimate where `caption_words` gives single letters."""
    words = caption_words(text)
    letters = len(re.findall(f"[{_UNSPACED_ALPHABETS}]", "".join(words)))
    return len(words) - letters + letters // _LETTERS_IN_A_WORD
