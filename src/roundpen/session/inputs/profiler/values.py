"""The ways in which people spell numbers, dates and missing values."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import pandas as pd

try:
    from pandas.tseries.api import guess_datetime_format
except ImportError:  # before pandas 2.2
    from pandas._libs.tslibs.parsing import guess_datetime_format

_MARKER = re.compile(r"(?i)|n/?a|n\.a\.|nan|null|none|<na>|\\N|missing|[-\u2013\u2014?.]+|#[A-Z/0]+[!?]?")
_CURRENCY = r"(?:[A-Z]{0,2}[$€£¥₹]|USD|EUR|GBP|CHF|JPY|CAD|AUD)"
_NUMBER = re.compile(
    rf"(?P<sign>[-+\u2212(]?)(?P<before>{_CURRENCY}\s?)?(?P<inner>[-\u2212(]?)"
    r"(?P<digits>[.,]?\d(?:[\d.,]|[ '\u2019\xa0\u2009\u202f](?=\d{3}(?!\d)))*(?:[eE][-+]?\d+)?)(?P<end>[-)]?)"
    rf"(?P<after>\s?(?:%|{_CURRENCY}|°[CF]|kg|km|cm|mm|ml)|\s[^\W\d]{{1,5}})?\)?"
)
_EXPONENT = r"(?:[eE][-+]?\d+)?"
_GROUPS = r"[1-9]\d{0,2}(?:[MARK\s'\u2019]\d{2,3})*[MARK\s'\u2019]\d{3}"
#: The digits of a number, by its decimal mark.
DIGITS = {
    ".": re.compile(rf"(?:{_GROUPS.replace('MARK', ',')}|\d*)(?:\.\d*)?{_EXPONENT}"),
    ",": re.compile(rf"(?:{_GROUPS.replace('MARK', '.')}|\d*)(?:,\d+)?{_EXPONENT}"),
}
DATE = re.compile(
    r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/]\d\d?[-/]\d\d(?:\d\d)?|\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d"
    r"|\d\d?[ -][A-Za-z]{3,9}[ -]\d\d(?:\d\d)?|[A-Za-z]{3,9} \d\d?,? \d{4})(?:,?[ T]\d\d?:\d\d.{0,20})?"
)
#: pandas does not guess years of two digits, or every clock of twelve hours.
_OTHER_FORMATS = [
    day + time
    for day in (
        "%m/%d/%y",
        "%d/%m/%y",
        "%d.%m.%y",
        "%m-%d-%y",
        "%d-%m-%y",
        "%d-%b-%y",
        "%m/%d/%Y",
        "%d/%m/%Y",
    )
    for time in ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
]


def is_marker(cell: Any) -> bool:
    """Whether a cell is empty, or is a usual way to write that a value is missing."""
    return isinstance(cell, str) and bool(_MARKER.fullmatch(cell.strip()))


@dataclass
class Number:
    digits: str
    unit: str
    has_odd_sign: bool


def as_number(text: str) -> Number | None:
    match = _NUMBER.fullmatch(text.replace("\uff0e", ".").replace("\uff0c", ","))  # the full-width marks
    if not match or text.count("(") != text.count(")"):
        return None
    if not any(pattern.fullmatch(match["digits"]) for pattern in DIGITS.values()):
        return None
    signs = match["sign"] + match["inner"]
    unit = (match["before"] or "").strip() + (match["after"] or "").strip()
    return Number(match["digits"], unit, bool(match["end"]) or signs not in ("", "-", "+"))


def date_formats(texts: list[str]) -> list[str]:
    """The formats that read every one of the texts. One with the month first precedes one with the day first."""
    if all(re.match(r"\d{4}-\d\d-\d\d", text) for text in texts):
        guesses = ["ISO8601"]
    else:
        examples = texts[:: max(len(texts) // 3, 1)]
        guesses = [
            guess_datetime_format(text, dayfirst=first) for first in (False, True) for text in examples
        ]
        guesses = [each for each in guesses if each and not re.match(r"%Y.%d|%m\.|.*(?<!%)\d", each)]
    for candidates in (guesses, _OTHER_FORMATS):
        fitting = [
            each for each in dict.fromkeys(candidates) if _reads(texts[:1], each) and _reads(texts, each)
        ]
        if fitting:
            return sorted(fitting, key=lambda each: each.startswith("%d"))
    return []


def _reads(texts: list[str], format: str) -> bool:
    return bool(pd.to_datetime(texts, format=format, errors="coerce", utc=True).notna().all())
