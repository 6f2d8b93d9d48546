"""A number as a spreadsheet shows it. Excel stores a typed `$12.50` as 12.5, with the rest in the cell's format."""

import re
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import lru_cache
from typing import NamedTuple

# Text in quotes, an escaped character, a currency with its locale, a colour, padding, or a bare symbol.
_AFFIX = r"""(?:"([^"]*)"|\\(.)|\[\$([^]-]*+)[^]]*]|\[[A-Za-z]+\d*]|[_*].|([^\w#?.,;%@/"\\[*]))"""
_DIGITS = r"(?P<grouped>#,##)?(?P<whole>0+)(\.(?P<decimals>0+))?"
_FORMAT = re.compile(rf"(?P<before>{_AFFIX}*){_DIGITS}(?P<after>{_AFFIX}*((?P<percent>%){_AFFIX}*)?)")
_SECTION = re.compile(r'(?:^|;)((?:"[^"]*"|[\\_*].|[^;])*)')


class _Section(NamedTuple):
    """A format's part for positive numbers, for negative ones or for zero."""

    before: str
    factor: int
    digits: str  # in Python's notation
    after: str

    def show(self, value: int | float) -> str:
        """Without its sign."""
        number = Decimal(f"{abs(value):.15g}") * self.factor
        with localcontext(rounding=ROUND_HALF_UP):  # as Excel rounds: 2.5 shows as 3
            return f"{self.before}{number:{self.digits}}{self.after}".strip()


def formatted(value: int | float, number_format: str) -> str:
    """A format that does more than round and add symbols, such as one for fractions, leaves the number as it is."""
    positive, negative, zero = _sections(number_format)
    if positive is None:
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    if value < 0:
        own, unsigned = (negative or positive).show(value), positive.show(value)
        return own if own != unsigned else f"-{unsigned}"  # text has no red to show a sign
    return (zero if zero and not value else positive).show(value)


@lru_cache
def _sections(number_format: str) -> tuple[_Section | None, ...]:
    return tuple(map(_parsed, [*_SECTION.findall(number_format), "", ""][:3]))


def _parsed(section: str) -> _Section | None:
    if (form := _FORMAT.fullmatch(section)) is None:
        return None
    decimals = len(form["decimals"] or "")
    width = len(form["whole"]) + (decimals and decimals + 1)
    before, after = (re.sub(_AFFIX, r"\1\2\3\4", form[side]) for side in ("before", "after"))
    return _Section(
        before, 100 if form["percent"] else 1, f"0{width}{',' if form['grouped'] else ''}.{decimals}f", after
    )
