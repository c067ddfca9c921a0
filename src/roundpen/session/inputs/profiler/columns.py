"""Decides how each column should be read, from its cells as they are stored."""

from __future__ import annotations

import datetime
import re
import sys
import unicodedata
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import Any

import pandas as pd

from .tables import Note, quoted
from .values import DATE, DIGITS, as_number, date_formats, is_marker

#: The share of a column's cells that must be numbers, or dates, for the rest to count as mistakes.
MAJORITY = 0.95
MAX_LISTED = 5
_PLAIN = re.compile(r"-?(?:0|[1-9]\d{0,14})(?:\.\d+)?(?:[eE][-+]?\d+)?|-?(?i:inf|infinity)", re.ASCII)
_IDENTIFIER = re.compile(r"0\d+|\d{16,}|\+\d{8,}")
_MONTH = re.compile(r"(?:0?[1-9]|1[0-2])\.(?:19|20)\d\d|(?:19|20)\d\d\.(?:0[1-9]|1[0-2])")
#: How a CSV file makes a spreadsheet keep a value as text.
_TEXT_FORMULA = r'^="(.*)"$'
_MISSING_CODE = r"-9{3,}(\.[09]*)?"
_DATE_NAME = re.compile(r"(?i:(?<![a-z])(?:date|datum|fecha|day)(?![a-z]))|[a-z]Date|_at$")


@dataclass
class Habits:
    """What the table's unambiguous columns show, which settles the ambiguous ones."""

    decimal_marks: set[str] = field(default_factory=set)
    day_first: set[bool] = field(default_factory=set)
    has_semicolons: bool = False


class Column:
    """One column. After `decide`, `code` is an expression that turns its cells, `s`, into its `values`."""

    def __init__(self, name: str, cells: pd.Series, habits: Habits, shows_values: bool) -> None:
        self.name, self.cells, self._habits, self._shows_values = name, cells, habits, shows_values
        self.kind, self.code, self.keeps_markers = "other", "s", False
        self.values = cells
        self.notes: list[Note] = []
        self.decimal_mark = ""  # set if the cells are spelled with thousands marks or decimal commas
        self.has_thousands = self.has_numbers_as_text = False
        present = cells.dropna().tolist()
        self.missing = len(cells) - len(present)  # how many values `code` should leave missing
        self._others = [cell for cell in present if not isinstance(cell, str)]
        self._counts = Counter(
            [cell for cell in present if isinstance(cell, str)] if self._others else present
        )
        # A plain number is no marker, and most cells are plain numbers.
        self._unusual = list(filterfalse(_PLAIN.fullmatch, self._counts))
        self._markers = [text for text in self._unusual if len(text) < 12 and is_marker(text)]
        self._texts = [text for text in self._counts if text not in self._markers]
        self._strays: list[str] = []
        self._results: dict[str, pd.Series] = {}  # of each code that has been run
        self._options: list[str] = []  # the decimal marks, or the date formats, that fit
        if cells.dtype != object and not self._counts and cells.dtype.kind not in "if":
            return  # the file states its type
        if not (self._examine_numbers() or self._examine_dates()) and self._texts:
            self.kind = "text"

    def decide(self) -> None:
        """Call this once every column of the table has been made, and has added to the habits."""
        readers = {"number": self._read_numbers, "date": self._read_dates, "text": self._read_text}
        with suppress(ValueError, TypeError, OverflowError):
            if self.kind in readers:
                readers[self.kind]()
            self.values = self._converted()
            if self.kind == "text" or self.values.isna().sum() == self.missing:
                return
        self.notes, self.decimal_mark, self.has_thousands = [], "", False
        self._note(f"CHECK: it looks like {self.kind}s, but cannot be converted, and is left as it is")
        self.kind, self.code, self.values = "text", "s", self.cells

    def _converted(self) -> pd.Series:
        if self.code not in self._results:
            self._results[self.code] = eval(self.code, {"pd": pd, "s": self.cells})
        return self._results[self.code]

    def _note(self, text: str, examples: Any = ()) -> None:
        self.notes.append(Note(text, quoted(examples), self.name))

    def _count(self, texts: list[str]) -> int:
        return sum(map(self._counts.__getitem__, texts))

    def _is_mostly(self, strays: list[str]) -> bool:
        """Whether the cells that do not fit are a few words. With a digit, such as C1042 or <5, one is a value."""
        if len(strays) > MAX_LISTED or any(re.search(r"\d", text) for text in strays):
            return False
        total, odd = self._count(self._texts) + len(self._others), self._count(strays)
        return total > odd and (odd <= total * (1 - MAJORITY) or (odd == 1 and total > 3))

    def _examine_numbers(self) -> bool:
        if any(isinstance(cell, bool) or not pd.api.types.is_number(cell) for cell in self._others):
            return False
        unusual = [text for text in self._unusual if text not in self._markers]
        if len(unusual) > 200 and not any(as_number(text.strip()) for text in unusual[:200]):
            return False
        parsed = {text: as_number(text.strip()) for text in unusual}
        strays = [text for text, number in parsed.items() if not number]
        if not self._is_mostly(strays):
            if self._count(strays) < self._count(self._texts) / 2 + len(self._others) / 2:
                self._note("CHECK: numbers are mixed with text, and all are left as text", strays)
            return False
        self._numbers = {text: number for text, number in parsed.items() if number}
        if not self._others and all(_MONTH.fullmatch(t.strip()) for t in self._texts if t not in strays):
            self._note("AMBIGUOUS: these could be months or decimals, and are kept as text", self._texts[:2])
            return False
        if identifiers := [text for text in unusual if _IDENTIFIER.fullmatch(text.strip())]:
            self._note("leading zeros or long identifiers, kept as text", identifiers[:1])
            return False
        if len({number.unit for number in self._numbers.values()} - {""}) > 1:
            self._note("CHECK: numbers with different units, left as text", self._numbers)
            return False
        digits = [
            self._numbers[t].digits if t in self._numbers else t.lstrip("-")
            for t in self._texts
            if t not in strays
        ]
        marked = [each for each in digits if "." in each or "," in each]
        self._options = [mark for mark, pattern in DIGITS.items() if all(map(pattern.fullmatch, marked))]
        if not self._options:
            self._note("CHECK: decimal points and commas are mixed, so it is left as text", self._numbers)
            return False
        if len(self._options) == 1:
            self._habits.decimal_marks.update(self._options)
        self.kind, self._strays, self._marked = "number", strays, marked
        return True

    def _read_numbers(self) -> None:
        mark, numbers = self._decimal_mark(), self._numbers.values()
        self.has_numbers_as_text = len(self._texts) > len(self._strays)
        code = self._without_strays()
        if any(re.search(r"[^\D0-9]", number.digits) for number in numbers):  # such as full-width digits
            code += ".astype(str).str.normalize('NFKC').astype(object)"
        if units := {number.unit for number in numbers} - {""}:
            code += _replace(r"^[A-Z]*[$€£¥₹]|[$€£¥₹%°]|(?<![\d.,])[^\W\d]+|[^\W\d]+$", "")
            self._note("a unit or a currency is removed from the numbers", units)
        thousands = "," if mark == "." else "."
        if any(re.search(r"[\s'\u2019]", text) for text in self._numbers):
            code += _replace("[\\s'\u2019\xa0\u2009\u202f]", "")
        if any(re.search(r"[\s'\u2019]", number.digits) for number in numbers):
            self._note("spaces or apostrophes separate thousands")
        if any(thousands in digits for digits in self._marked):
            code += _replace(f"[{thousands}]", "")
            self.decimal_mark, self.has_thousands = mark, True
            self._note(f"{thousands!r} separates thousands")
        if mark == "," and any("," in digits for digits in self._marked):
            code += _replace(",", ".")
            self.decimal_mark = mark
            self._note("decimal commas")
        if odd := [text for text, number in self._numbers.items() if number.has_odd_sign]:
            code += _replace("\u2212", "-") + _replace(r"^\(?([^(]+)[-)]$", r"-\1")
            self._note("negative numbers have brackets or an unusual minus sign", odd[:1])
        self.code = f"pd.to_numeric({code}{self._on_errors()})"
        values = self._converted().dropna()
        self._read_missing_codes(values)
        if values.dtype.kind == "f" and values.abs().between(2.0**53, sys.float_info.max).any():
            self._note(
                "CHECK: numbers above 2**53 are read as floats, so an integer may lose its last digits"
            )
        if _DATE_NAME.search(self.name) and len(values) and values.between(20_000, 60_000).all():
            self.kind, self.code = "date", f"pd.to_datetime({self.code}, unit='D', origin='1899-12-30')"
            self._note("CHECK: these numbers are taken for a spreadsheet's serial dates")

    def _decimal_mark(self) -> str:
        if len(self._options) == 1 or not self._marked:
            return self._options[0]
        known = self._habits.decimal_marks
        has_commas = any("," in digits for digits in self._marked)
        guess = "," if has_commas and self._habits.has_semicolons else "."
        mark = next(iter(known)) if len(known) == 1 else guess
        if known != {"."} or self._habits.has_semicolons:
            sign = "," if has_commas else "."
            taken = "a decimal mark" if sign == mark else "a thousands mark"
            self._note(
                f"AMBIGUOUS: {sign!r} could mark decimals or thousands, and is read as {taken}",
                self._marked[:1],
            )
        return mark

    def _read_missing_codes(self, values: pd.Series) -> None:
        lowest = values.min() if len(values) else 0
        if lowest not in (-99, -99.9) and not re.fullmatch(_MISSING_CODE, str(lowest)):
            return
        rest = values[values != lowest]
        if lowest > -100 or (len(rest) and rest.min() < lowest / 5):
            self._note("CHECK: the lowest value may be a code for missing, and is kept", [lowest])
            return
        test = f"x == {lowest}" if self._shows_values else f"x.astype(str).str.fullmatch(r'{_MISSING_CODE}')"
        self.code += f".mask(lambda x: {test})"
        self.missing += len(values) - len(rest)
        self._note("the lowest value is taken for a code for missing, and is masked", [lowest])

    def _examine_dates(self) -> bool:
        if not all(isinstance(cell, datetime.date) for cell in self._others):
            if any(isinstance(cell, datetime.date) for cell in self._others):
                self._note("CHECK: dates are mixed with other values")
            return False
        if len(self._texts) > 200 and not any(DATE.fullmatch(text.strip()) for text in self._texts[:200]):
            return False
        strays = [text for text in self._texts if not DATE.fullmatch(text.strip())]
        if not self._is_mostly(strays):
            if self._count(strays) < self._count(self._texts) / 2 + len(self._others) / 2:
                self._note("CHECK: dates are mixed with other text, and all are left as they are", strays)
            return False
        self._dates = [text.strip() for text in self._texts if text not in strays]
        self._options = date_formats(self._dates)
        if not self._options:
            self._note("CHECK: dates in several formats, or impossible ones, left as text", self._dates)
            return False
        if len(self._options) == 1 and re.match("%[dm].%[dm]", self._options[0]):
            self._habits.day_first.add(self._options[0].startswith("%d"))
        self.kind, self._strays = "date", strays
        return True

    def _read_dates(self) -> None:
        format, known = self._options[0], self._habits.day_first
        if format.startswith("%m") and self._options[-1].startswith("%d"):
            is_european = self._habits.has_semicolons or "," in self._habits.decimal_marks
            is_day_first = next(iter(known)) if len(known) == 1 else is_european
            format = self._options[-1] if is_day_first else format
            order = "day" if is_day_first else "month"
            self._note(f"AMBIGUOUS: day or month could be first, and the {order} is taken", self._dates[:2])
        elif re.match("%d.%m", format):
            self._note("the day comes first")
        if "%y" in format:
            self._note("CHECK: years have two digits, and are read as 1969 to 2068")
        if self._others and self._dates:
            self._note(
                "CHECK: only some dates are stored as text, so the others may have day and month swapped"
            )
        code = self._without_strays()
        if any(text != text.strip() for text in self._texts):
            code += _replace(r"^\s+|\s+$", "")
        zones = {"".join(re.findall(r":\d\d.*?(Z|[-+]\d\d:?\d\d)$", text)) for text in self._dates}
        if len(zones) > 1:
            self._note("the times have different offsets, and are converted to UTC")
        options = f", format={format!r}" * bool(self._dates) + ", utc=True" * (len(zones) > 1)
        self.code = f"pd.to_datetime({code}{options}{self._on_errors()})"

    def _lists_strays(self) -> bool:
        """Naming the odd values keeps the conversion strict, so that it fails on any that the sample lacked."""
        return self._shows_values and len(self._markers + self._strays) <= MAX_LISTED

    def _on_errors(self) -> str:
        is_needed = self._strays or any(text.strip() for text in self._markers)
        return ", errors='coerce'" if is_needed and not self._lists_strays() else ""

    def _without_strays(self) -> str:
        self.missing += self._count(self._markers + self._strays)
        if markers := [text for text in self._markers if text.strip()]:
            self._note("markers are read as missing", markers)
        if self._strays:
            text = (
                f"CHECK: {self._count(self._strays)} value(s) are not {self.kind}s, and are read as missing"
            )
            self._note(text, self._strays)
        blanks = [text for text in self._markers if not text.strip()]
        return self._without(self._markers + self._strays if self._lists_strays() else blanks)

    @staticmethod
    def _without(texts: list[str]) -> str:
        odd = [text for text in texts if text]
        return f"s.mask(s.isin({odd!r}))" if odd else "s"

    def _read_text(self) -> None:
        words = {text.strip().lower() for text in self._texts}
        if words <= {"true", "false"} and all(isinstance(cell, bool) for cell in self._others):
            self.kind, self.code = (
                "bool",
                "s.astype(str).str.strip().str.lower().map({'true': True, 'false': False})",
            )
            self.missing += self._count(self._markers)
            return
        is_codes = all(re.fullmatch("[A-Z]{2,4}", text) for text in self._texts) and any(
            len(t) == 2 for t in words
        )
        if kept := [text for text in self._markers if text == "None" or (text == "NA" and is_codes)]:
            self.keeps_markers = True
            self._note("CHECK: a word that pandas would read as missing is kept as text", kept)
        if markers := [text for text in self._markers if text.strip() and text not in kept]:
            self._note("some values look like markers for missing", markers)
        if formulas := [text for text in self._texts if re.match(_TEXT_FORMULA, text)]:
            self.code += _replace(_TEXT_FORMULA, r"\1")
            self._note('the ="..." around values is removed, and they are kept as text', formulas[:1])
        if self._others:
            return
        if any(text != text.strip() for text in self._texts):
            self.code += ".str.strip()"
            self._note("spaces around values are removed")
        if any("\xa0" in text.strip() for text in self._texts):
            self.code += r".str.replace('\xa0', ' ')"
        if not all(unicodedata.is_normalized("NFC", text) for text in self._texts):
            self.code += ".str.normalize('NFC')"
        if len(self._texts) <= 500:
            self._note_spellings()

    def _note_spellings(self) -> None:
        spellings: dict[str, set[str]] = {}
        for text in self._texts:
            key = " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".")
            spellings.setdefault(key, set()).add(unicodedata.normalize("NFC", text.strip()))
        if alike := [text for texts in spellings.values() if len(texts) > 1 for text in sorted(texts)]:
            self._note(
                "CHECK: some values differ only in letter case or punctuation, and are not merged", alike
            )


def is_plain(cells: list[Any]) -> bool:
    """Whether a column holds only numbers that every reader gets right."""
    return all(
        cell == "" or (_PLAIN.fullmatch(str(cell)) and not str(cell).startswith("-999")) for cell in cells
    )


def _replace(pattern: str, new: str) -> str:
    """Code that edits the cells that are text. Unlike `.str`, it leaves numbers and dates as they are."""
    return f".replace({pattern!r}, {new!r}, regex=True)"
