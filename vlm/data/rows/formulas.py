"""The apostrophe that keeps a spreadsheet from running a cell of `vlm predict`'s CSV, put on and taken off."""

import re

RESULTS = ("prediction", "cut", "error")  # the columns by which such a file is known

# A formula that has apostrophes of its own gets one more, so that taking one off always gives it back.
_FORMULA = re.compile(r"'*+\s*+(?:=|[-+@](?!(?:\d++\.?+\d*+(?:[eE][-+]?\d++)?|\.\d++)?\s*+\Z))")


def guarded(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def unguarded(text: str) -> str:
    return text.removeprefix("'") if _FORMULA.match(text) else text
