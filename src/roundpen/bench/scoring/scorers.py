"""What the kinds of scorer have in common, and the user's own functions as scorers."""

import inspect
import math
import runpy
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from roundpen.bench.base import Grade, TrialError
from roundpen.bench.scoring.code_tests import CodeTests
from roundpen.bench.scoring.judge import Judge
from roundpen.bench.scoring.matchers import MATCHERS, Matcher, choice, numeric
from roundpen.core.errors import SetupError, describe
from roundpen.tools.base import call_either

SCORER_TIME = 600.0
NO_ANSWER = Grade(0.0, "host", cause="no_answer")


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


#: The name of a matcher, a function of the given and the expected answer, a judge, or tests.
Scorer = str | Callable[..., Any] | ScorerFile | Judge | CodeTests


def matcher(
    scorer: str, expected: str, tolerance: float | str | None, choices: Sequence[str] = ()
) -> Matcher:
    """Make a built-in scorer's test for answers, or raise `SetupError` if it cannot use these arguments."""
    margin = "" if tolerance is None else str(tolerance)
    if scorer not in MATCHERS:
        raise SetupError(
            f"there is no scorer {scorer!r}. Use {', '.join(MATCHERS)}, or in a question set judge, tests or "
            "FILE.py:FUNCTION. In Python, those are a Judge, a CodeTests and a function."
        )
    if not expected.strip():
        raise SetupError("'answer' is missing or empty.")
    if margin and scorer != "numeric":
        raise SetupError(f"the {scorer} scorer takes no tolerance. Leave it out, or use numeric.")
    if scorer == "choice":
        return choice(expected, choices)
    return numeric(expected, margin) if margin else MATCHERS[scorer](expected)


def grade_with_matchers(matchers: Sequence[Matcher], answer: str) -> Grade:
    """Grade an answer that is right if any of the matchers says so."""
    results = [matches(answer) for matches in matchers]
    if any(results):
        return Grade(1.0, "host")
    return Grade(0.0, "host", cause="wrong_form" if None in results else "wrong_value")


async def grade_with_function(
    scorer: Callable[..., Any] | ScorerFile, answer: str, accepted: Sequence[str], outputs: Path
) -> Grade:
    """Call a user's scorer with each accepted answer, and keep the best reward."""
    function = await anyio.to_thread.run_sync(scorer.load) if isinstance(scorer, ScorerFile) else scorer
    extra = {"outputs": outputs} if reads_outputs(function) else {}
    if not (answer.strip() or extra):
        return NO_ANSWER
    reward = max([await _reward(partial(function, answer, expected, **extra)) for expected in accepted])
    return Grade(reward, "host", cause=None if reward >= 1 else "wrong_value")


async def _reward(call: Callable[[], Any]) -> float:
    try:
        with anyio.fail_after(SCORER_TIME):
            value = await call_either(call)
    except (Exception, SystemExit) as error:
        raise TrialError(
            f"The scorer failed: {describe(error)}", final=isinstance(error, TimeoutError)
        ) from error
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise TrialError(f"The scorer returned {value!r:.100}, not a bool or a finite number.")
    return float(value)


def reads_outputs(scorer: Scorer) -> bool:
    function = scorer.load() if isinstance(scorer, ScorerFile) else scorer
    return callable(function) and "outputs" in inspect.signature(function).parameters


def name_of_scorer(scorer: Scorer) -> str:
    if isinstance(scorer, Judge | CodeTests):
        return "judge" if isinstance(scorer, Judge) else "tests"
    if isinstance(scorer, ScorerFile):
        return f"{scorer.path.name}:{scorer.name}"
    return str(getattr(scorer, "__name__", scorer))


def describe_scorer(scorer: Scorer) -> object:
    """Return what stands for a scorer in its question's digest: its settings, a function's source, or a name."""
    if isinstance(scorer, Judge):
        return {"judge": scorer._model_name, "rubric": scorer.rubric}
    if isinstance(scorer, CodeTests):
        return asdict(scorer)
    if not callable(scorer):
        return getattr(scorer, "name", scorer)
    try:
        return inspect.getsource(scorer)
    except (OSError, TypeError):
        return getattr(scorer, "__qualname__", type(scorer).__qualname__)
