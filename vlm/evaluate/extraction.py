"""From a model's text to the answer that is compared: its normal forms, what follows its reasoning, and its option.

Nothing is guessed, and every search is linear in the text.
"""

import re
import unicodedata
from collections.abc import Mapping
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


def _tags(*names: str) -> dict[str, str]:
    return {f"<{each}>": f"</{each}>" for name in names for each in (name, name.upper(), name.capitalize())}


# Each opening tag with its closing one, in the spellings of the model families.
REASONING_TAGS = _tags("think", "thinking", "thought", "reasoning", "seed:think") | {
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
}
ANSWER_TAGS = _tags("answer", "final_answer") | {
    "<CONCLUSION>": "</CONCLUSION>",
    "<|begin_of_solution|>": "<|end_of_solution|>",
    "<|begin_of_box|>": "<|end_of_box|>",
}

_OPENS_REASONING, _CLOSES_REASONING, _OPENS_ANSWER, _CLOSES_ANSWER = (
    re.compile("|".join(map(re.escape, tags)))
    for tags in (REASONING_TAGS, REASONING_TAGS.values(), ANSWER_TAGS, ANSWER_TAGS.values())
)
_LABEL = re.compile(r"(?:^[#* ]*+|\bfinal )answer\**+[:：]|\bthe final answer is\b:?", re.IGNORECASE | re.MULTILINE)
_EMPHASIS = re.compile(r"^(\$|)([^*$]*+)(?:\*\*|(?<=.)\$)\.?$")  # what is left of it around a labelled answer
_FIELD = re.compile(r"(?!reason|thought|think|explan|analy|step|rationale|option|answer)\w[\w ]{0,30}:", re.IGNORECASE)
_LAST_BOX = re.compile(r"((?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+)\}(?:[\s$.*]|\\[])])*+(?:[A-Z][^\\${}]*+)?")
_LATEX_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*+)\}")


def opening_tag(text: str) -> str:
    """The first tag with which the text opens reasoning, or nothing."""
    found = _OPENS_REASONING.search(text)
    return found[0] if found else ""


def tag_left_open(text: str) -> str:
    """The tag of reasoning that has not closed by the end of the text, or nothing."""
    return opening_tag(_CLOSES_REASONING.split(text)[-1])


def after_reasoning(text: str) -> str:
    """What follows tagged reasoning, and of that only what answer tags hold. Reasoning that never closed is no answer.

    A closing tag is enough, since the prompt may have opened the block.
    """
    answer = _OPENS_REASONING.split(_CLOSES_REASONING.split(text)[-1])[0]
    if not answer.strip() and opening_tag(first := _CLOSES_REASONING.split(text)[0]):  # the answer may have come first
        answer = _OPENS_REASONING.split(first)[0]
    return _CLOSES_ANSWER.split(_OPENS_ANSWER.split(answer)[-1])[0].strip()


def _is_form(text: str) -> bool:
    """Whether each line has a label, as in a transcribed form, of which `Answer:` is just one more."""
    lines = list(filter(str.strip, text.splitlines()))
    return bool(lines) and all(map(_FIELD.match, lines))


def final_answer(text: str) -> str:
    r"""Reasoning in prose goes too, where the text ends in `Answer: ...` or in `\boxed{...}`."""
    answer = after_reasoning(text)
    *reasoning, labelled = _LABEL.split(answer)
    if reasoning and (line := labelled.strip("* \t\r\n")) and "\n" not in line and not _is_form(reasoning[0]):
        answer = _EMPHASIS.sub(lambda found: found[2], line)
    _, box, rest = answer.rpartition("\\boxed{")
    if box and (boxed := _LAST_BOX.fullmatch(rest)):
        answer = _LATEX_TEXT.sub(r"\1", boxed[1]).replace("\\%", "%").strip()
    return answer


Options = Mapping[str, str]  # each letter with its text, which is empty where the file does not give it

_BOX = re.compile(r"\\(?:boxed|fbox)\b")
_MARKUP = re.compile(
    r"(?i:^assistant:)|</?(?:s|b|i|em|strong)>|<\|\w+\|>|\\(?= )"
    r"|\\(?:text|math)[a-z]*+|\\[][(),;!]|[*$`\"“”{}]|(?<!\w)_++|(?<!_)_++(?!\w)"
)
_WIDE_MARKS = str.maketrans("：（）。．，", ":()..,")

_BARE_LETTER = re.compile(r"[(\['\s]*+([A-Za-z])[)\]'.\s]*+")
_LETTER_AND_TEXT = re.compile(r"\(?([A-Za-z])[.),:] (.+)")
_PREFIX = r"(?i:(?:option|choice|letter|answer) ++)?[(\[']?"
_REASON = r",?(?= (?:because|since|as|which)\b)"
# A letter must close its phrase, or "A dog" and "I think" would be options.
_CLOSED_LETTER = re.compile(rf"{_PREFIX}([A-Z])(?:[)\]']++[.:,]?|[.:]|{_REASON}| [-–—(]|$)(?!(?<! \()\S)")
# Where an answer is announced, only the letters that are also words must do so.
_NO_WORD = r"(?![AI] (?!(?:or|and) [A-Z]\b)[a-z])"
_ANNOUNCED_LETTER = re.compile(rf"{_PREFIX}{_NO_WORD}([A-Z])(?![A-Za-z0-9_-]|'[a-z]| ?=)")
_ANOTHER_LETTER = re.compile(rf"[)\]' ]*+(?:,? ?(?:or|and)\b|[,/&]) *+{_PREFIX}{_NO_WORD}[A-Z]\b(?! is\b)")

_FAVOURED = r"(?:correct|right|best|closest|final|most \w++)"
_ANNOUNCEMENT = re.compile(
    rf"(?<!wrong )(?<!incorrect )(?<!if the )\b(?:answer|{_FAVOURED} (?:option|choice|match))"
    r"(?: *+:|(?: (?:to|for) (?:the|this) question)? (?:is|should be|must be|would be)\b:?| *+\n)"
    r"|\b(?:therefore|thus|hence),(?= \(?(?-i:[A-Z])\)?\.?$)|\b(?:no|wait|actually), it(?: is|'s)\b"
    r"|\bI(?:'ll| will| would)? (?:choose|select|pick|go with)\b:?"
    r"|(?:答案|故选)[是为:]*+",
    re.IGNORECASE | re.MULTILINE,
)
# The letter comes first in these, so they are announcements that end before it.
_ENDORSEMENT = re.compile(
    rf"(?<![^\s(])(?=[A-Z](?:\)[^.;\n()]{{0,60}}?)? is "
    rf"(?:the (?:{_FAVOURED} )?answer|the {_FAVOURED} (?:option|choice)|correct|right)\b)"
)
_MENTION = re.compile(
    r"(?<!not )(?i:\b(?:option|choice|answer)(?: is| would be)?:? )\(?([A-Z])"
    rf"(?:\)(?! is (?:not|wrong|incorrect))|[.,]|{_REASON}| *+$)",
    re.MULTILINE,
)


def named_option(text: str, options: Options) -> str | None:
    """The letter of the last answer that the text announces; else of the one that it opens with, or alone names."""
    if whole := _nothing_but(text, options):
        return whole
    text, options = _unmarked(text), {letter: _unmarked(option) for letter, option in options.items()}
    lines = [line for each in text.splitlines() if (line := each.strip(" \t#>"))]
    if not lines:
        return None
    marked = _ENDORSEMENT.sub("\0", _ANNOUNCEMENT.sub("\0", text))
    for announced in dict.fromkeys(reversed(marked.split("\0")[1:])):  # a model that loops says one many times
        line = announced.lstrip().partition("\n")[0].strip()
        if letter := _nothing_but(line, options):
            return letter
        if found := _CLOSED_LETTER.match(line) or _ANNOUNCED_LETTER.match(line):
            return found[1] if found[1] in options and not _ANOTHER_LETTER.match(line, found.end(1)) else None
        if letter := _nothing_but(line.partition(". ")[0], options):
            return letter
    return _opening(lines, options) or _closing(lines, options) or _only_mention(text, options)


def _unmarked(text: str) -> str:
    """Without Markdown and LaTeX. A box announces an answer."""
    return _MARKUP.sub("", _BOX.sub(" Answer: ", text)).translate(_WIDE_MARKS)


def _nothing_but(text: str, options: Options) -> str | None:
    """The option whose letter or text is all of this text."""
    if (found := _BARE_LETTER.fullmatch(text)) and found[1].upper() in options:
        return found[1].upper()
    if (found := _LETTER_AND_TEXT.fullmatch(text)) and plain_form(found[2]) == plain_form(
        options.get(found[1].upper(), "\0")
    ):
        return found[1].upper()
    for form in (str.strip, plain_form):  # options can differ in nothing but case or punctuation
        said = form(text)
        named = [letter for letter, option in options.items() if option and form(option) == said]
        if len(named) == 1:
            return named[0]
    return None


def _label(line: str, options: Options) -> tuple[str | None, bool]:
    """The letter that a line starts with, and whether the line says more than that option's own text."""
    found = _CLOSED_LETTER.match(line)
    if not found or found[1] not in options or _ANOTHER_LETTER.match(line, found.end(1)):
        return None, False
    return found[1], plain_form(line[found.end() :]) not in ("", plain_form(options[found[1]]))


def _opening(lines: list[str], options: Options) -> str | None:
    """The option of the first line, unless the text only begins to go through them all."""
    letter, remarks = _label(lines[0], options)
    if letter == "A" and len(lines) > 1:
        seconds = (line for line in lines[1:] if line.startswith(lines[0].partition("A")[0] + "B"))
        if any(_label(line, options) == ("B", remarks) for line in seconds):
            return None
    return letter or (_nothing_but(lines[0], options) if len(lines) == 1 else None)


def _closing(lines: list[str], options: Options) -> str | None:
    """The option that stands alone on the last line, unless it ends a list of them."""
    letter, remarks = _label(lines[-1], options)
    if letter is None or remarks or len(lines) == 1:
        return None
    return None if _label(lines[-2].lstrip("- "), options)[0] == chr(ord(letter) - 1) else letter


def _only_mention(text: str, options: Options) -> str | None:
    """As in "It matches option B." and "The tile is (B) green", if no other option is named so."""
    named = {found[1] for found in _MENTION.finditer(text) if found[1] in options}
    for letter, option in options.items():
        if option and re.search(rf"(?<!not )(?<!not \()\b{letter}[.):] {re.escape(option)}(?!\w)", text):
            named.add(letter)
    return named.pop() if len(named) == 1 else None
