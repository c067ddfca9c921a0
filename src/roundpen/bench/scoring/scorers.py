"""The scorers: built-in ones that compare an answer with the expected text, and the user's own functions."""

import inspect
import math
import re
import runpy
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from roundpen.bench.base import TrialError
from roundpen.core.errors import SetupError, describe
from roundpen.tools.base import call_either

Matcher = Callable[[str], bool]

SCORER_TIME = 600.0
DEFAULT_TOLERANCE = "1e-6"
# A minus is a sign only where it cannot be a hyphen. Commas belong to a number only if they group thousands.
NUMBER = re.compile(
    r"(?:(?<!\w)[-+][$€£]?)?(?<![\w.])(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:e[-+]?\d{1,3})?",
    re.IGNORECASE | re.ASCII,
)
NAMED_VALUE = re.compile(r"@(\w+)\[([^\]\n]{0,10000})\]")


@dataclass(frozen=True)
class ScorerFile:
    """A scorer in a Python file. It is loaded for each call, so a worker can load its own copy of the file."""

    path: Path
    name: str

    def load(self) -> Callable[..., Any]:
        try:
            function: Callable[..., Any] | None = runpy.run_path(str(self.path)).get(self.name)
        except Exception as error:
            raise SetupError(f"cannot load the scorer in {self.path}: {describe(error)}") from error
        if not callable(function):
            raise SetupError(f"{self.path} has no function {self.name!r}.")
        return function


#: The name of a built-in scorer, or a function of the given and the expected answer.
Scorer = str | Callable[..., Any] | ScorerFile


async def score(
    scorer: Scorer, answer: str, expected: str, *, tolerance: float | str | None, outputs: Path
) -> float:
    """Return the reward for an answer. `outputs` is the folder of the solver's files."""
    if isinstance(scorer, str):
        return float(bool(answer.strip()) and matcher(scorer, expected, tolerance)(answer))
    function = await anyio.to_thread.run_sync(scorer.load) if isinstance(scorer, ScorerFile) else scorer
    extra = {"outputs": outputs} if "outputs" in inspect.signature(function).parameters else {}
    # A scorer might raise on an empty answer. That would be an error, which is left out of the score.
    if not (answer.strip() or extra):
        return 0.0
    try:
        with anyio.fail_after(SCORER_TIME):
            value = await call_either(partial(function, answer, expected, **extra))
    except Exception as error:
        raise TrialError(f"The scorer failed: {describe(error)}") from error
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise TrialError(f"The scorer returned {value!r:.100}, not a bool or a finite number.")
    return float(value)


def describe_scorer(scorer: Scorer) -> object:
    """Return what stands for a scorer in its question's digest: a function's source if it has one, or a name."""
    if not callable(scorer):
        return getattr(scorer, "name", scorer)
    try:
        return inspect.getsource(scorer)
    except (OSError, TypeError):
        return getattr(scorer, "__qualname__", type(scorer).__qualname__)


def matcher(scorer: str, expected: str, tolerance: float | str | None) -> Matcher:
    """Make a built-in scorer's test for answers, or raise `SetupError` if it cannot use these arguments."""
    margin = "" if tolerance is None else str(tolerance)
    if not expected.strip():
        raise SetupError("'answer' is missing or empty.")
    if scorer not in BUILT_IN:
        raise SetupError(f"there is no scorer {scorer!r}. Use {', '.join(BUILT_IN)} or FILE.py:FUNCTION.")
    if margin and scorer != "numeric":
        raise SetupError(f"the {scorer} scorer takes no tolerance. Leave it out, or use numeric.")
    return _numeric(expected, margin) if margin else BUILT_IN[scorer](expected)


def _exact(expected: str) -> Matcher:
    def words(text: str) -> list[str]:
        return unicodedata.normalize("NFC", text).split()

    return lambda answer: words(answer) == words(expected)


def _numeric(expected: str, tolerance: str = DEFAULT_TOLERANCE) -> Matcher:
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


#: Each takes the expected answer, and returns a test for answers.
BUILT_IN: dict[str, Callable[[str], Matcher]] = {
    "exact": _exact,
    "numeric": _numeric,
    "regex": _regex,
    "dabench": _named_values,
}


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
