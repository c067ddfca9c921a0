"""Whether an answer is the expected one."""

import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal, InvalidOperation

from roundpen.core.errors import SetupError

Matcher = Callable[[str], bool]

BUILT_IN = ("exact", "numeric", "regex", "dabench")
DEFAULT_TOLERANCE = "1e-6"
# A sign counts only where it cannot be a hyphen, and commas only where they group thousands.
NUMBER = re.compile(
    r"(?:(?<!\w)[-+][$€£]?)?(?<![\w.])(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:e[-+]?\d{1,3})?",
    re.IGNORECASE | re.ASCII,
)
NAMED_VALUE = re.compile(r"@(\w+)\[([^\]\n]{0,10000})\]")


def matcher(scorer: str, expected: str, tolerance: str | None) -> Matcher:
    """The test for answers. What is wrong with `expected` is raised now, before anything has run."""
    if not expected.strip():
        raise SetupError("'answer' is missing or empty.")
    if scorer == "numeric":
        return _numeric(expected, tolerance or DEFAULT_TOLERANCE)
    if scorer not in BUILT_IN:
        raise SetupError(f"there is no scorer {scorer!r}. Use {', '.join(BUILT_IN)} or FILE.py:FUNCTION.")
    if tolerance:
        raise SetupError(f"the {scorer} scorer takes no tolerance. Leave it out, or use numeric.")
    return {"exact": _exact, "regex": _regex, "dabench": _named_values}[scorer](expected)


def _exact(expected: str) -> Matcher:
    def words(text: str) -> list[str]:
        return unicodedata.normalize("NFC", text).split()

    return lambda answer: words(answer) == words(expected)


def _numeric(expected: str, tolerance: str) -> Matcher:
    target = _plain_number("answer", expected)
    margin = _plain_number("tolerance", tolerance.removesuffix("%"))
    if margin < 0:
        raise SetupError(f"the tolerance {tolerance!r} is below 0.")
    if tolerance.endswith("%"):
        margin *= abs(target) / 100

    def matches(answer: str) -> bool:
        numbers = NUMBER.findall(answer.replace("\N{MINUS SIGN}", "-"))
        return (
            bool(numbers) and target - margin <= Decimal(re.sub("[,$€£]", "", numbers[-1])) <= target + margin
        )

    return matches


def _regex(expected: str) -> Matcher:
    try:
        pattern = re.compile(expected)
    except re.error as error:
        raise SetupError(f"{expected!r} is not a regular expression: {error}.") from None
    return lambda answer: pattern.search(answer) is not None


def _named_values(expected: str) -> Matcher:
    if not (parts := dict(NAMED_VALUE.findall(expected))):
        raise SetupError(f"the answer {expected!r} has no @name[value].")

    def matches(answer: str) -> bool:
        given = dict(NAMED_VALUE.findall(answer))
        return all(name in given and _same_value(given[name], value) for name, value in parts.items())

    return matches


def _same_value(given: str, expected: str) -> bool:
    try:
        return given == expected or abs(float(given) - float(expected)) < 1e-6
    except ValueError:
        return False


def _plain_number(name: str, text: str) -> Decimal:
    with suppress(InvalidOperation):
        number = Decimal(text.replace("\N{MINUS SIGN}", "-"))
        if number.is_finite() and abs(number.adjusted()) < 999:
            return number
    raise SetupError(f"the {name} {text!r} is not a plain number. Write it like 1234.5.")
