"""A number as a spreadsheet shows it. Excel stores a typed `$12.50` as 12.5, with the rest in the cell's format."""

import re
from decimal import ROUND_HALF_UP, Decimal, localcontext

# Text in quotes, an escaped character, a currency with its locale, a colour, padding, or a bare symbol.
_AFFIX = r"""(?:"([^"]*)"|\\(.)|\[\$([^]-]*+)[^]]*]|\[[A-Za-z]+\d*]|[_*].|([^\w#?.,;%@/"\\[*]))"""
_DIGITS = r"(?P<grouped>#,##)?(?P<whole>0+)(\.(?P<decimals>0+))?"
_FORMAT = re.compile(rf"(?P<before>{_AFFIX}*){_DIGITS}(?P<after>{_AFFIX}*((?P<percent>%){_AFFIX}*)?)")
_SECTION = re.compile(r'(?:^|;)((?:"[^"]*"|[\\_*].|[^;])*)')


def formatted(value: int | float, number_format: str) -> str:
    """A format that does more than round and add symbols, such as one for fractions, leaves the number as it is."""
    sections = [*_SECTION.findall(number_format), "", ""][:3]
    positive, negative, zero = (_in_section(abs(value), each) for each in sections)
    if positive is None:
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    if value < 0:
        return negative if negative and negative != positive else f"-{positive}"  # text has no red to show a sign
    return zero if zero and not value else positive


def _in_section(size: int | float, section: str) -> str | None:
    if (form := _FORMAT.fullmatch(section)) is None:
        return None
    number, decimals = Decimal(f"{size:.15g}") * (100 if form["percent"] else 1), len(form["decimals"] or "")
    width = len(form["whole"]) + (decimals and decimals + 1)
    with localcontext(rounding=ROUND_HALF_UP):  # as Excel rounds: 2.5 shows as 3
        digits = f"{number:0{width}{',' if form['grouped'] else ''}.{decimals}f}"
    before, after = (re.sub(_AFFIX, r"\1\2\3\4", form[side]) for side in ("before", "after"))
    return f"{before}{digits}{after}".strip()
