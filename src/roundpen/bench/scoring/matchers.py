"""The scorers that compare an answer with an expected text.

Each takes the expected text, and returns a test for answers. It raises `SetupError` if it cannot use the text.
"""

import re
import unicodedata
from collections.abc import Callable, Sequence
from fractions import Fraction
from itertools import chain

from roundpen.bench.scoring.choices import LETTERS, picked
from roundpen.bench.scoring.numbers import as_number, numbers_in, setting_as_number
from roundpen.core.errors import SetupError

#: Returns whether an answer has the right value, or None if it is not in the form that the scorer reads.
Matcher = Callable[[str], bool | None]

DEFAULT_TOLERANCE = "1e-6"
DABSTEP_TOLERANCE = Fraction(1, 10_000)
NAMED_VALUE = re.compile(r"@(\w+)\[([^\]\n]{0,10000})\]")


def exact(expected: str) -> Matcher:
    def words(text: str) -> list[str]:
        return unicodedata.normalize("NFC", text).split()

    return lambda answer: words(answer) == words(expected) or _miss(answer, expected)


def numeric(expected: str, tolerance: str = DEFAULT_TOLERANCE) -> Matcher:
    target, margin = setting_as_number("answer", expected), setting_as_number("tolerance", tolerance)
    if margin < 0:
        raise SetupError(f"the tolerance {tolerance!r} is below 0.")
    if tolerance.endswith("%"):
        margin *= abs(target) / 100

    def matches(answer: str) -> bool | None:
        *_, last = None, *numbers_in(answer)
        return None if last is None else abs(last - target) <= margin

    return matches


def regex(expected: str) -> Matcher:
    try:
        pattern = re.compile(expected)
    except re.error as error:
        raise SetupError(f"{expected!r} is not a regular expression: {error}.") from None
    return lambda answer: pattern.search(answer) is not None


def choice(expected: str, choices: Sequence[str] = ()) -> Matcher:
    letters = list(LETTERS[: len(choices) or None])
    if (right := expected.strip().upper()) not in letters:
        raise SetupError(f"the answer {expected!r:.100} is not a letter from A to {letters[-1]}.")
    return lambda answer: None if (letter := picked(answer, choices)) is None else letter == right


def dabench(expected: str) -> Matcher:
    if not (parts := dict(NAMED_VALUE.findall(expected))):
        raise SetupError(f"the answer {expected!r} has no @name[value].")

    def same(given: str, value: str) -> bool:
        try:
            return given == value or abs(float(given) - float(value)) < 1e-6
        except ValueError:
            return False

    def matches(answer: str) -> bool | None:
        given = dict(NAMED_VALUE.findall(answer))
        return all(same(given[name], parts[name]) for name in parts) if parts.keys() <= given.keys() else None

    return matches


def dabstep(expected: str) -> Matcher:
    target, wanted = as_number(expected), _items(expected)

    def matches(answer: str) -> bool | None:
        given = _items(answer)
        if [*map(len, given)] == [*map(len, wanted)] and all(map(_agree, chain(*given), chain(*wanted))):
            return True
        if target is None:
            return _miss(answer, expected)
        numbers = numbers_in(answer)
        return _agree(numbers[0], target) if len(numbers) == 1 and numbers[0] is not None else None

    return matches


MATCHERS: dict[str, Callable[[str], Matcher]] = {
    each.__name__: each for each in (exact, numeric, regex, choice, dabench, dabstep)
}


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", unicodedata.normalize("NFC", text).casefold()))


def _miss(answer: str, expected: str) -> bool | None:
    """Tell why an answer is wrong. If it has the expected words among others, or in another case, it is the form."""
    if None not in (numbers := {as_number(answer), as_number(expected)}):
        return None if len(numbers) == 1 else False
    return None if f" {_words(expected)} " in f" {_words(answer)} " else False


def _items(text: str) -> list[list[Fraction | str]]:
    """Split a DABstep answer into the items of its list, in sorted order, and each `name:value` into its parts."""

    def value(part: str) -> Fraction | str:
        number = as_number(part.strip("[]'\"` \t\n").removesuffix("."))
        return _words(part).replace(" ", "") if number is None else number

    items = [[*map(value, item.split(":"))] for item in re.split("[,;]", text) if item.strip("[] \t\n")]
    return sorted(items, key=lambda item: [(isinstance(part, str), part) for part in item])


def _agree(given: Fraction | str, expected: Fraction | str) -> bool:
    if isinstance(given, str) or isinstance(expected, str):
        return given == expected
    # Round to the shorter number's decimals, but not so far that a guess such as 0 would often pass.
    fewest = 1 if abs(expected) >= 1 else 2
    places = next(
        (n for n in range(fewest, 4) if given == round(given, n) or expected == round(expected, n)), 4
    )
    return abs(given - expected) <= max(
        DABSTEP_TOLERANCE * max(Fraction(1), abs(expected)), Fraction(1, 2 * 10**places)
    )
