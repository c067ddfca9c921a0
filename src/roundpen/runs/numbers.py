"""The numbers in what a program printed, or in its code, and finding a figure among them."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from os.path import commonprefix
from typing import NamedTuple

from roundpen.runs.figures import (
    CURRENCY,
    DATE_OR_TIME,
    GROUPED,
    SCALES,
    Figure,
    readings,
    rounding_range,
    significant_digits,
)

_END = r"(?:[eE][-+]?\d{1,3}(?!\d))?+(?![A-Za-z]{1,40}\d|_\w)"
_PLAIN = rf"(?:\d++(?:\.\d++)?+|\.\d++){_END}"
_NUMBER = re.compile(
    rf"""
    (?=[-\u2212\d.])
    (?:(?<![\w%)\]-])(?P<minus>[-\u2212]){CURRENCY}?)?
    (?<![A-Za-z\d_])(?<!\d\.)
    (?: (?:{DATE_OR_TIME})
      | (?P<digits>{_PLAIN}(?:[,.'\u2019\xa0\u2009\u202f]\d++{_END})*+)
        (?P<scale>[ ]?(?:%|thousand|million|billion|trillion)|(?:[kKMB]|bn)\b)?
    )
    """,
    re.VERBOSE,
)
_FIELD = re.compile(rf"(?:^|(?<=,)){_PLAIN}(?=,|$)")


class Number(NamedTuple):
    """A number at `start` in its text. `decimal` is its size in plain digits, and `power` that of its scale word."""

    value: float
    start: int
    decimal: str
    power: int = 0

    @property
    def digits(self) -> int:
        return significant_digits(self.decimal.lower().partition("e")[0])

    @property
    def rounding(self) -> tuple[float, float]:
        """The least and the greatest size that would be written like this."""
        mantissa, _, exponent = self.decimal.lower().partition("e")
        return rounding_range(mantissa, int(exponent or 0) + self.power)


def numbers_in(text: str, *, is_csv: bool = False) -> Iterator[Number]:
    """Each number in an output or in code. One that can be read in two ways, as "12%" can, comes once for each."""
    before_a_field = (",", "[", "\n") if is_csv else (",", "[")
    for match in _NUMBER.finditer(text):
        minus, digits, scale = match.groups()
        if digits is None:
            continue
        start, end = match.span("digits")
        decimals = [(0, digits)]
        if not digits.replace(".", "", 1).isdecimal():
            is_field = text[start - 1 : start] in before_a_field or re.fullmatch(r",\S", text[end : end + 2])
            decimals = _decimals(digits, bool(is_field))
        for offset, decimal in decimals:
            value = -float(decimal) if minus and not offset else float(decimal)
            yield Number(value, start + offset, decimal)
            if scale:
                power = SCALES[scale.strip().lower()]
                yield Number(value * 10.0**power, start + offset, decimal, power)


def has_csv_header(text: str) -> bool:
    """Under one, a line such as "1,234.5" may be two fields."""
    return bool(re.search(r'^[\w "]*+,[A-Za-z_"]', text, re.MULTILINE))


def leading_digits(figures: Iterable[Figure]) -> re.Pattern[str]:
    """A pattern that any text with one of the figures matches. It is far quicker than reading all the numbers."""
    starts = set()
    for low, high in (each for figure in figures for each in figure.ranges):
        (first, _, power), (last, _, same) = (f"{abs(end):.15e}".partition("e") for end in (low, high))
        is_narrow = power == same and low * high > 0
        shared = commonprefix([first, last]) if is_narrow else ""  # noqa: RUF071
        starts.add(shared.replace(".", "")[:5].rstrip("0"))
    return re.compile("|".join(r"\W?".join(start) or r"\d" for start in sorted(starts)))


def _decimals(digits: str, is_field: bool) -> list[tuple[int, str]]:
    """Commas may group digits, mark decimals, or separate the fields of a CSV file or the items of a list."""
    whole = [(0, decimal) for decimal in readings(digits)][:1]
    if whole and not is_field and re.fullmatch(GROUPED, digits):
        return whole
    return whole + [(field.start(), field[0]) for field in _FIELD.finditer(digits)]


def literals_in(code: str) -> list[Figure]:
    """The numbers in code, each as a figure that stands for the values which round to it."""
    literals = []
    for number in numbers_in(code):
        low, high = number.rounding
        ranges = ((low, high), (-high, -low))  # a minus in code may be a subtraction
        literals.append(Figure(number.decimal, number.start, number.digits, ranges))
    return literals


class NumberIndex:
    """Numbers in order of value, so that each figure is looked up without reading the text again."""

    def __init__(self, numbers: Iterable[Number]) -> None:
        self._first: dict[float, Number] = {}
        for number in numbers:
            self._first.setdefault(number.value, number)
        self._values = sorted(self._first)

    def find(self, figure: Figure) -> Number | None:
        """The number that is nearest to the figure, among those that round to it."""
        found = []
        for low, high in figure.ranges:
            first, last = bisect_left(self._values, low), bisect_right(self._values, high)
            middle = bisect_left(self._values, centre := (low + high) / 2, first, last)
            nearest = self._values[max(first, middle - 1) : min(last, middle + 1)]
            found += [(abs(value - centre) / (high - low or 1), value) for value in nearest]
        return self._first[min(found)[1]] if found else None
