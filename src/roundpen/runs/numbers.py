"""The numbers in what a program printed, or in its code, and finding a figure among them."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from roundpen.runs.figures import (
    CURRENCY,
    DATE_OR_TIME,
    SCALES,
    Figure,
    readings,
    rounding_range,
    significant_digits,
)

_PLAIN = r"(?:\d++(?:\.\d++)?|\.\d++)(?:[eE][-+]?\d{1,3}(?!\d))?"
_NUMBER = re.compile(
    rf"""
    (?=[-\u2212\d.])
    (?:(?<![\w%)\]-])(?P<minus>[-\u2212]){CURRENCY}?)?
    (?<![A-Za-z\d_])(?<!\d\.)
    (?: (?:{DATE_OR_TIME})
      | (?P<digits>{_PLAIN}(?:[,.'\u2019\xa0\u2009\u202f]\d++(?:[eE][-+]?\d{{1,3}}(?!\d))?)*+)
        (?![A-Za-z]{{1,40}}\d|_\w)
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


def numbers_in(text: str) -> Iterator[Number]:
    """Each number in an output or in code. One that can be read in two ways, as "12%" can, comes once for each."""
    for match in _NUMBER.finditer(text):
        minus, digits, scale = match.groups()
        if digits is None:
            continue
        start = match.start("digits")
        for offset, decimal in _decimals(
            digits, text[start - 1 : start], text[match.end() : match.end() + 2]
        ):
            value = -float(decimal) if minus and not offset else float(decimal)
            yield Number(value, start + offset, decimal)
            if scale:
                power = SCALES[scale.strip().lower()]
                yield Number(value * 10.0**power, start + offset, decimal, power)


def _decimals(digits: str, before: str, after: str) -> list[tuple[int, str]]:
    """Commas may group digits, mark decimals, or separate the fields of a CSV file or the items of a list."""
    if digits.replace(".", "", 1).isdecimal() or re.fullmatch(_PLAIN, digits):
        return [(0, digits)]
    whole = [(0, decimal) for decimal in readings(digits)][:1]
    is_field = before in (",", "[") or re.fullmatch(r",\S", after)
    if whole and not is_field and not re.fullmatch(r"\d+,(?:\d\d?|\d{4,})|\d{4,},\d+", digits):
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
