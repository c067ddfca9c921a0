"""The figures that a text states, and the values that each of them can stand for.

A figure is a quantity, such as "41.5%" or "$1.2 million". Dates, years, list numbers, names and identifiers are not
figures. `runs/numbers.py` finds a figure among the numbers of a program's output.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, zip_longest

#: A match on fewer significant digits than this is often chance.
STRONG_DIGITS = 3
#: How many characters on each side of a figure are read for words about it.
NEARBY = 80

SCALES = {
    **dict.fromkeys(["%", "％", "percent", "per cent", "percentage point", "pct", "pp", "prozent"], -2),  # noqa: RUF001
    **dict.fromkeys(["‰", "per mille"], -3),
    **dict.fromkeys(["bp", "basis point"], -4),
    **dict.fromkeys(["k", "thousand", "tsd"], 3),
    **dict.fromkeys(["lakh"], 5),
    **dict.fromkeys(["m", "mm", "mn", "mln", "mio", "million", "millionen"], 6),
    **dict.fromkeys(["crore"], 7),
    **dict.fromkeys(["b", "bn", "mrd", "billion", "milliard", "milliarden"], 9),
    **dict.fromkeys(["t", "tn", "trillion"], 12),
}
SCALE = "(?i:{})".format("|".join(map(re.escape, sorted(SCALES, key=len, reverse=True))))
CURRENCY = "[$€£¥₹]"
#: Digits in groups, as in 1,234.5 or 12,34,567 or 1'234.5, and with a decimal comma, as in 1.234,5 or 41,5.
GROUPED = (
    r"[1-9]\d{0,2}(?:(?:,\d\d){0,6},\d{3}(?:,\d{3}){0,9}|(?:['\u2019\xa0\u2009\u202f ]\d{3}){1,9})(?:\.\d+)?"
)
WITH_COMMA = r"(?:[1-9]\d{0,2}(?:[.'\u2019\xa0\u2009\u202f ]\d{3}){1,9}(?:,\d+)?|\d+,\d+)"
DATE_OR_TIME = (
    r"\d{4}-\d\d?-\d\d?(?:T[\d:.+-]{1,30}Z?)?|\d{4}/\d\d?/\d\d?|\d\d?[-/]\d\d?[-/]\d{2,4}"
    r"|(?:19|20)\d\d[-/\u2013]\d\d(?![.,]?\d)|\d\d?/(?:19|20)\d\d|\d\d?(?::[0-5]\d){1,2}(?:\.\d+)?(?!\d)"
)

_MONTH = (
    r"(?:Jan(?:uary?)?|Feb(?:ruary?)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?|Sep(?:t|tember)?"
    r"|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?)\b"
)
_WHOLE = r"\d++(?![.,]\d|\s?%)"
_DAY = r"(?:[12]\d|3[01]|0?[1-9])(?![.,]?\d|\s?%)"
_NOT_FIGURES = re.compile(
    "|".join(
        [
            r"^ {0,8}```(?i:py|python|sql|r|sh|bash|shell|js)\n(?s:.*?)(?:```|\Z)",
            r"^[ \t>#*_-]{0,20}\d{1,3}[.)][*_]{0,2}(?=[ \t]+\S)|^#{1,6} \d\d?(?:\.\d\d?)+(?= [A-Z])",
            r"(?<!\S)\(?\d\)(?= [^\W\d])(?<![\w,] \d\))|\[\^\d+\]|\]\([^()\s]{1,2000}\)|&#?\w{1,8};",
            r"\b(?:https?://|www\.)\S+",
            r"(?<![\w./@-])[\w./@-]{1,200}\.(?:[a-z]{2,7}|h5)\b",  # files and addresses
            r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|(?<![\d.])\d+(?:-\d+){2,}",
            rf"(?<![\d.])(?:{DATE_OR_TIME})|\b\d\d?\s?(?i:[ap]\.?m)\b",
            rf"\b{_MONTH}\.? {_DAY}(?:\s?[-\u2013]\s?{_DAY})?|(?<![\d.,]){_DAY}\.?[ -](?:of )?{_MONTH}(?:-\d\d\b)?",
            r"\b\d+(?:\.\d+)?(?:st|nd|rd|th)\b|\b\d{3}0'?s\b|'\d\d\b(?![.,']\d|')|\b[23]D\b|#\d+",
            r"(?<![\d.,])\d\d?-(?:hour|day|week|month|year|fold|sigma)\b",
            r"(?<!per )(?<!each )(?<!by )(?<!age )"
            r"\b(?i:step|figure|fig\.|table|chart|section|page|part|appendix|question|option|row|line|column|sheet"
            r"|turn|phase|stage|level|tier|grade|type|class|group|cluster|category|segment|model|fold|week|quarter"
            r"|day|rank|top|bottom|no\.|order|invoice|ticket|customer|user|patient|passenger|store|product|item|zone"
            rf"|region|district|station|sensor|site|room|route|batch|iso|s&p)[ \xa0-]{_WHOLE}",
            r"(?i:\b(?:id|zip|postcode|sku|isbn|version|python|seed)|_id|random_state)\b[\"'*:= \[]{1,5}\d[\d.-]*",
            # The levels that statistics chooses by convention.
            r"\b(?:90|95|99)\s?%[ -](?i:confidence|credible|prediction|CI\b)|\b(?:1|5|10)\s?% (?:significance|level)",
            r"(?i:\bp(?:-value)?\s?[<>≤≥]|(?:\balpha|\u03b1)\s?=)\s?0?\.(?:05|01|001)(?!\d)",
        ]
    ),
    re.MULTILINE,
)
_FIGURE = re.compile(
    rf"""
    (?:(?<![\w%)\]-])(?P<sign>[-+\u2212\u2013]))?
    (?: {CURRENCY}[ \xa0]?(?P<late_sign>[-\u2212])? | \b(?:USD|EUR|GBP|CHF|INR|Rs\.?)
      | (?<![A-Za-z\d^])(?<![A-Za-z\d][_.])(?<![A-Z]-)(?<![a-z][a-z]-) )
    (?P<digits>
        (?<!\d,)(?:{GROUPED}|{WITH_COMMA})(?![.,]?\d)
      | (?:\d++(?:\.\d++)?|(?<!\.)\.\d++)(?!\.\d)
    )
    (?:[eE](?P<power>[-+\u2212]?\d{{1,3}})(?!\d)
      | \s?(?:[x\xd7*\xb7]|\\times)\s?10(?P<raised>(?:\^|\*\*)[{{(]?[-+\u2212]?\d{{1,3}}[}})]?|⁻?[⁰¹²³⁴-⁹]{{1,3}}))?
    (?:[ \xa0\u202f\\-]?(?P<scale>{SCALE})(?:(?<=[a-z]{{2}})s)?(?:(?<!\w)|(?!\w))(?!(?<![a-z]{{3}})(?<=\w)-[a-z]))?
    (?![A-Za-z]{{1,40}}\d|_[A-Za-z\d])
    """,
    re.VERBOSE,
)
_EXPONENT = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻\u2212", "0123456789--", "^*{}()")
_DECIMAL_POINT = re.compile(r"(?<![\d.])\d+\.(?:\d\d?|\d{4,})(?![.\d])|\b0\.\d")
_RANGE = re.compile(r"\s?(?:[-\u2013±]|to|and|or|\+/-|vs\.?)\s?")
_HEDGE = re.compile(
    r"(?:(?P<about>about|around|roughly|approx\w*\.?|circa|some|close to|~|≈)|(?P<over>over|more than|at least)"
    r"|(?P<under>nearly|almost|under|less than|fewer than))[ *_]{0,4}$",
    re.IGNORECASE,
)
#: Words that give a figure's sign, or say that it has none.
_SIGN_WORDS = re.compile(
    r"[▼▽↓↘]|\b(?:minus|negativ|f[ae]ll|drop|declin|decreas|reduc|down|los[set]|lower|less|fewer|below|behind|under"
    r"|shr[aiu]nk|short|deficit|dip|slip|slid|s[au]nk|plung|contract|cut|cheaper|smaller|younger|slower|worse"
    r"|weaker|earlier|invers|differ|gap|absolute|magnitude|refund|ow[ei]|outflow|sav[ei]|trail|west|south\b)",
    re.IGNORECASE,
)
#: There are too many verbs for a fall to list, so "tumbled 5%" and "eased by 5" count unless they speak of a rise.
_MOVED = re.compile(r"(?:[a-z]ed|\bby) (?:about |around |roughly )?[*_]{0,3}$")
_NO_FALL = re.compile(
    r"\b(?:r[io]se|gr[eo]w|increas|climb|gain|improv|jump|surg|soar|expand|up\b|higher|exceed|reach|averag|total)",
    re.IGNORECASE,
)
_LABEL_SCALE = re.compile(
    r"(?<![\d\s])\s?(%)|^\s*(%)|(?<![a-z])(?<!\d )(percent|pct|thousand|million|billion)|[($€£]([kmb]|bn)\b",
    re.I,
)
_NAMING_LABEL = re.compile(
    r"(?:^|[^\w/]|_)(?<!per )(?:#|id|no|rank|year|date|code|zip|index|step)\W*$", re.IGNORECASE
)
_YEAR_WORD = re.compile(r"\b(?:in|since|until|year|during)\W{1,4}$", re.IGNORECASE)
_COUNTED = re.compile(
    r"[a-z]|\W{1,3}(?:rows|records|observations|entries|samples|values|units|items|people|times)\b"
)
_AMOUNT = re.compile(
    r"(?:\bn|count|total|sum|mean|median|average|value|rows)(?:_(?!year)[a-z]+)?(?: is| was)?[\"*:= \[]{0,5}$",
    re.I,
)
_JSON_TEXT_OR_COMMA = re.compile(r'"(?:[^"\\]|\\.)*+"?|,')


@dataclass(frozen=True)
class Figure:
    """A figure as written, at `start` in its text. `ranges` hold the values that round to it.

    The zeros at the end of "4,800" may stand for any digits. `rough` is the figure read in that way.
    """

    text: str
    start: int
    digits: int
    ranges: tuple[tuple[float, float], ...]
    rough: "Figure | None" = None

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def is_weak(self) -> bool:
        return self.digits < STRONG_DIGITS

    def matches(self, value: float) -> bool:
        return any(low <= value <= high for low, high in self.ranges)


def figures_in(text: str, limit: int | None = None) -> list[Figure]:
    """The figures of a text that was written for people, such as an answer, in order, up to `limit`."""
    if re.match(r'\s*[\[{]+\s*["\d-]', text):  # in JSON, [120,450] is two numbers
        text = _JSON_TEXT_OR_COMMA.sub(lambda match: ";" if match[0] == "," else match[0], text)
    prose = _NOT_FIGURES.sub(lambda match: "\0" * len(match[0]), text)
    has_points, headings = bool(_DECIMAL_POINT.search(prose)), _column_headings(text)
    figures, matches = [], list(_FIGURE.finditer(prose))
    for match, following in zip_longest(matches, matches[1:]):
        before = text[max(0, match.start() - NEARBY) : match.start()].rpartition("\n")[2]
        after = text[match.end() : match.end() + NEARBY].partition("\n")[0]
        heading = headings.get(match.start(), "")
        if _is_a_name(match[0], before, after, heading):
            continue
        # In "1.2 to 1.5 million", and in a column of percentages, the scale is written elsewhere.
        is_range = following and _RANGE.fullmatch(prose, match.end(), following.start())
        scale = match["scale"] or (following["scale"] if is_range else None) or _scale_in(heading or before)
        # A text that has a decimal point has no decimal comma.
        decimals = list(readings(match["digits"]))[: 1 if has_points else None]
        hedge = _HEDGE.search(before[-20:])
        signs = _signs(match, before, after, heading)
        figures.append(_figure(match, decimals, scale or "", signs, hedge.lastgroup if hedge else None))
        if len(figures) == limit:
            break
    return figures


def readings(digits: str) -> Iterator[str]:
    """The plain decimals that some digits with separators can mean, the usual one first."""
    if re.fullmatch(rf"{GROUPED}|\d*\.?\d+", digits):
        yield re.sub(r"[^\d.]", "", digits)
    if re.fullmatch(WITH_COMMA, digits):
        yield re.sub(r"[^\d,]", "", digits).replace(",", ".")


def rounding_range(
    decimal: str, power: int = 0, below: float = 0.5, above: float = 0.5
) -> tuple[float, float]:
    """The values within half a unit of a decimal's last digit, or within another part of that unit."""
    value, unit = float(f"{decimal}e{power}"), float(f"1e{power - len(decimal.partition('.')[2])}")
    slack = value * 1e-15  # a half is not exact in binary
    return value - below * unit - slack, value + above * unit + slack


def significant_digits(decimal: str) -> int:
    return len(decimal.replace(".", "").lstrip("0"))


def _figure(
    match: re.Match[str], decimals: list[str], scale: str, signs: tuple[int, ...], hedge: str | None
) -> Figure:
    text = re.sub(r"[ -](?:[mbtk]|mm)$", "", match[0])  # "5 m" may be metres
    exponent = int((match["power"] or match["raised"] or "0").translate(_EXPONENT))
    below, above = (1 if hedge == "under" else 0.5), (1 if hedge == "over" else 0.5)

    def with_digits(least: int, rough: Figure | None = None) -> Figure:
        """The figure if the zeros at its end, after at least so many digits, come from rounding."""
        kept = [each if "." in each else each[: max(len(each.rstrip("0")), least)] for each in decimals]
        # Code may have scaled the number already, so 41.5% is 0.415 or 41.5.
        sizes = [
            rounding_range(short, exponent + power + len(decimal) - len(short), below, above)
            for decimal, short in zip(decimals, kept, strict=True)
            for power in sorted({0, SCALES.get(scale.lower(), 0)})
        ]
        ranges = [(low, high) if sign > 0 else (-high, -low) for low, high in sizes for sign in signs]
        finite = tuple(each for each in ranges if math.isfinite(sum(each)))
        return Figure(text, match.start(), significant_digits(kept[0]), finite, rough)

    may_be_rough = decimals[0].isdigit() and decimals[0].endswith("0") and (hedge or len(decimals[0]) > 3)
    return with_digits(STRONG_DIGITS, with_digits(1 if hedge else 2) if may_be_rough else None)


def _signs(match: re.Match[str], before: str, after: str, heading: str) -> tuple[int, ...]:
    sign = match["sign"] or match["late_sign"]
    if sign and sign != "\u2013":  # which is also a dash
        return (1,) if sign == "+" else (-1,)
    is_bracketed = re.search(rf"\({CURRENCY}?$", before) and after.startswith(")")
    sentence = f"{heading} {before.rpartition('. ')[2]} {after.partition('. ')[0]}".replace("_", " ")
    may_have_fallen = _MOVED.search(before) and not _NO_FALL.search(before[-30:])
    return (1, -1) if sign or is_bracketed or may_have_fallen or _SIGN_WORDS.search(sentence) else (1,)


def _is_a_name(digits: str, before: str, after: str, heading: str) -> bool:
    """Whether a bare whole number is a year, a code or a row's label."""
    if not digits.isdigit():
        return False
    if _NAMING_LABEL.search(heading) or (len(digits) > 1 and digits.startswith("0")):
        return True
    if len(digits) != 4 or _COUNTED.match(after) or _AMOUNT.search(heading or before):
        return False
    return "1900" <= digits < "2100" or (digits < "1900" and bool(_YEAR_WORD.search(before)))


def _scale_in(label: str) -> str | None:
    found = _LABEL_SCALE.search(label)
    return found[found.lastindex or 0] if found else None


def _column_headings(text: str) -> dict[int, str]:
    """The heading above each place in the cells of Markdown tables where a figure may start."""
    headings: dict[int, str] = {}
    names: list[str] = []
    for above, line in pairwise(re.finditer(r"^.*", text, re.MULTILINE)):
        if "|" not in line[0]:
            names = []
        elif not line[0].strip("|-: \r"):
            names = above[0].split("|")
        else:
            for name, cell in zip(names, re.finditer(r"(?:^|(?<=\|))[^|]*", line[0]), strict=False):
                start = line.start() + cell.start()
                headings.update(dict.fromkeys(range(start, start + len(cell[0])), name[:NEARBY]))
    return headings
