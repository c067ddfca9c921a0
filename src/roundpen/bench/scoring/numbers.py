"""Reads numbers whole. A notation that is not understood has no value, so that no piece of it can match."""

import re
import unicodedata
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from fractions import Fraction

from roundpen.core.errors import SetupError

LONGEST = 1000
POWERS = {"k": 3, "thousand": 3, "m": 6, "million": 6, "b": 9, "bn": 9, "billion": 9, "trillion": 12}

#: Each pattern is replaced in turn, so that `_NOTATION` has to know only one way to write each thing.
_SPELLINGS = [
    (re.compile(pattern), plain)
    for pattern, plain in (
        ("[\u2010-\u2015\u2212\ufe63\uff0d]", "-"),
        (r"\b(?:[Mm]inus|[Nn]egative) (?=[$€£¥]?\d)", "-"),
        (r"\\!", ""),
        (r"\\(?:text|mathrm)\{([^{}]*)\}", r"\1"),
        (r"\b(?:USD|EUR|GBP|CHF|INR|Rs\.?)(?=\d)", "$"),
        (r"\\[,;: ]|[\u00a0\u2009\u202f]", " "),
        (r"\\(?=[$%])", ""),
        (r"\{,\}", ","),
        (r"(?<=\d)(?=[¼-¾⅐-⅞]|\\[dt]?frac)", " "),
        (r"\\[dt]?frac(\d)(\d)", r"\1/\2"),
        (r"\\[dt]?frac\{((?:[^{}]|\{[^{}]*\})*+)\}\{([^{}]*)\}", r"\1/\2"),
        ("[¼-¾⅐-⅞]", lambda match: unicodedata.normalize("NFKC", match[0])),
        ("[⁻⁰¹²³⁴-⁹]+", lambda match: "^" + unicodedata.normalize("NFKC", match[0]).replace("\u2212", "-")),
        (r"\^ ?(?:\{?\\circ\}?|\{([-+]?\d+)\})", r"^\1"),
        ("[\u2044\u2215÷]", "/"),
        (r"\\times|\\cdot|[\u00d7·]", "*"),
        (r"(?<=\d) ?[x*] ?10\^(?=[-+]?\d)", "e"),
        (r"\\?sqrt ?[({]?|√ ?[({]?", "√"),
        (r"(?<=\d) ?(?:\\pi\b|π)", "π"),
    )
]
#: Digits, with everything that joins them to further digits. It is wider than what `_value` understands.
_NOTATION = re.compile(
    r"""
    (?P<name> [A-Za-z](?:[._]|\^-?)? )?  # as in Q4 and m^2, which hold no number
    (?P<sign> (?<![A-Za-z\d_)])[-+][$€£¥]? )?
    (?P<digits>
        [√/^]?
        (?: \d{1,3}(?:\ \d{3}(?!\d))++ | \d++\ {1,2}(?=\d+/\d) \d++ | (?<!\.)\.\d++ | \d++ )
        (?: (?: [.,:'\u2019_-] | [eE][-+]? | \ ?(?:\+/-|\*\*(?=\S)|[/^*x+±])\ ?[-(]?√? | √ ) \.?\d++ )*+
        π?
    )
    (?: (?P<scale> (?:[kKMB]|bn) | \ ?(?i:thousand|[mb]illion|trillion) ) \b )?
    """,
    re.VERBOSE,
)
#: The ways to write a decimal number, each with the marks that group its digits and its decimal mark.
_DECIMALS = [
    (re.compile(pattern), grouping, point)
    for pattern, grouping, point in (
        (r"\d*\.?\d+", "", "."),
        (r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?|[1-9]\d?(,\d\d)+,\d{3}(\.\d+)?", ",", "."),
        (r"\d+,\d+", "", ","),
        (r"[1-9]\d{0,2}(\.\d{3})+(,\d+)?", ".", ","),
        (r"[1-9]\d{0,2}([ '\u2019_]\d{3})+([.,]\d+)?", " '\u2019_", ","),
    )
]
_FRACTION = re.compile(r"(?:(\d+) +)?([^/ ]+) ?/ ?([^/ ]+)")
_LIST_OF_SMALL_NUMBERS = re.compile(r"\d\d?(,\d\d?){2,}")


def numbers_in(text: str) -> list[Fraction | None]:
    """Return the numbers of a text in order, with None for each that is written in a way not understood."""
    found: list[Fraction | None] = []
    for match in _NOTATION.finditer(_plain(text)):
        if _LIST_OF_SMALL_NUMBERS.fullmatch(match["digits"]):
            found += map(Fraction, match["digits"].split(","))
        elif not match["name"]:
            found.append(_value(match))
    return found


def as_number(text: str) -> Fraction | None:
    """Return the value of a text that is one number and nothing else, apart from a currency or percent sign."""
    with suppress(InvalidOperation):
        if (number := Decimal(text)).is_finite() and abs(number.adjusted()) < LONGEST:
            return Fraction(number)
    match = _NOTATION.fullmatch(_plain(text).strip("$€£¥% \t\n"))
    return _value(match) if match and not match["name"] else None


def setting_as_number(name: str, text: str) -> Fraction:
    if (number := as_number(text)) is None:
        raise SetupError(f"the {name} {text!r:.100} is not a plain number. Write it like 1234.5.")
    return number


def _plain(text: str) -> str:
    for pattern, plain in _SPELLINGS:
        text = pattern.sub(plain, text)
    return text


def _value(match: re.Match[str]) -> Fraction | None:
    if len(digits := match["digits"]) > LONGEST:
        return None
    if fraction := _FRACTION.fullmatch(digits):
        above, below = _decimal(fraction[2]), _decimal(fraction[3])
        value = int(fraction[1] or 0) + above / below if above is not None and below else None
    else:
        value = _decimal(digits)
    if value is None:
        return None
    value *= Fraction(10) ** POWERS.get((match["scale"] or "").strip().lower(), 0)
    return -value if (match["sign"] or "").startswith("-") else value


def _decimal(text: str) -> Fraction | None:
    digits, _, exponent = text.lower().partition("e")
    if re.fullmatch(r"([-+]?\d{1,3})?", exponent):
        for pattern, grouping, point in _DECIMALS:
            if pattern.fullmatch(digits):
                plain = "".join(each for each in digits if each not in grouping).replace(point, ".")
                return Fraction(Decimal(f"{plain}e{exponent or 0}"))
    return None
