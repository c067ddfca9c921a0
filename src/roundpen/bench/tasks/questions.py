"""A prompt with an expected answer, which is checked on the host."""

import inspect
import math
import os
import runpy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import anyio

from roundpen.bench.base import FileDigests, Grade, Task, TaskEnvironment, TrialError, digest_of
from roundpen.bench.run.attempt import Attempt
from roundpen.bench.scoring.scorers import matcher
from roundpen.bench.solvers.script import SolverResult
from roundpen.core.errors import InputNotFoundError, SetupError, describe
from roundpen.core.validation import StrPath
from roundpen.sandbox.results import Transfer
from roundpen.sandbox.sandbox import as_texts
from roundpen.tools.base import call_either

SCORER_TIME = 600.0


@dataclass(frozen=True)
class ScorerFile:
    """A function in a Python file. It is read anew for each call, so it travels with its question."""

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


@dataclass(frozen=True)
class Question(Task):
    """A task that runs on any backend.

    - `scorer`: "exact", "numeric", "regex", "dabench", or a function of the given and the expected answer that
      returns a bool or a reward. If it has a parameter `outputs`, that gets the folder of the agent's files.
    - `tolerance`: for "numeric", such as 0.01 or "1%".
    """

    id: str
    prompt: str
    answer: str = ""
    _: KW_ONLY
    files: Sequence[StrPath] = ()
    scorer: str | Callable[..., Any] | ScorerFile = "exact"
    tolerance: float | str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "id", str(self.id))
        object.__setattr__(self, "answer", str(self.answer))
        files = tuple(Path(os.path.abspath(os.path.expanduser(file))) for file in as_texts(self.files))
        object.__setattr__(self, "files", files)
        if not (self.id.strip() and self.prompt.strip()):
            raise SetupError("A question needs an id and a prompt.")
        if missing := [file for file in files if not file.exists()]:
            raise InputNotFoundError(f"the input file {missing[0]} does not exist.")
        if len({file.name for file in files}) < len(files):
            raise SetupError("two input files have the same name. Name their folders instead.")
        if isinstance(self.scorer, str):
            self._matcher(self.scorer)

    async def run(self, attempt: Attempt) -> Grade:
        provider = attempt.conditions.sandbox or await attempt.solver.sandbox()
        if self.files and not provider:
            raise TrialError("The question has input files, and the agent has no sandbox.", final=True)
        async with AsyncExitStack() as stack:
            sandbox = None
            if provider:
                await attempt.prepare(provider)
                sandbox = await stack.enter_async_context(provider.open())
            inputs = await sandbox.upload_files(*self.files) if sandbox and self.files else Transfer()
            stage = TaskEnvironment(
                prompt=self.prompt, sandbox=sandbox, solve=self._solve, inputs=inputs, keeps_outputs=True
            )
            outcome = await attempt.play(stage)
        return Grade(await self._score(outcome.answer or "", attempt.outputs), "host", expected=self.answer)

    async def digest(self, files: FileDigests) -> str:
        sources = {path.name: await files.of(path) for path in self.sources()}
        scorer: object = getattr(self.scorer, "name", self.scorer)
        if callable(self.scorer):
            scorer = getattr(self.scorer, "__qualname__", type(self.scorer).__qualname__)
            with suppress(OSError, TypeError):
                scorer = inspect.getsource(self.scorer)
        return digest_of([self.prompt, self.answer, scorer, self.tolerance, sources])

    def sources(self) -> Sequence[Path]:
        return [*map(Path, self.files), *([self.scorer.path] if isinstance(self.scorer, ScorerFile) else [])]

    def moved(self, places: Mapping[Path, Path]) -> Self:
        scorer = self.scorer
        if isinstance(scorer, ScorerFile):
            scorer = replace(scorer, path=places[scorer.path])
        return replace(self, files=[places[Path(file)] for file in self.files], scorer=scorer)

    def _matcher(self, scorer: str) -> Callable[[str], bool]:
        return matcher(scorer, self.answer, None if self.tolerance is None else str(self.tolerance))

    async def _solve(self, timeout: float) -> SolverResult:
        if self.scorer == "regex" and not self._matcher("regex")(self.answer):
            raise TrialError("A regular expression gives the oracle no answer.", final=True)
        return SolverResult("finished", self.answer)

    async def _score(self, answer: str, outputs: Path) -> float:
        if isinstance(self.scorer, str):
            return float(bool(answer.strip()) and self._matcher(self.scorer)(answer))
        function = self.scorer
        if isinstance(function, ScorerFile):
            function = await anyio.to_thread.run_sync(function.load)
        extra = {"outputs": outputs} if "outputs" in inspect.signature(function).parameters else {}
        if not (answer.strip() or extra):  # a scorer that raised on it would take the trial out of the score
            return 0.0
        try:
            with anyio.fail_after(SCORER_TIME):
                value = await call_either(partial(function, answer, self.answer, **extra))
        except Exception as error:
            raise TrialError(f"The scorer failed: {describe(error)}") from error
        if not hasattr(value, "__float__") or not math.isfinite(value):
            raise TrialError(f"The scorer returned {value!r:.100}, not a bool or a finite number.")
        return float(value)
