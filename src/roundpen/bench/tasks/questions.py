"""A prompt with an expected answer, which is graded after the agent has stopped."""

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import anyio

from roundpen.backends.provider import CodeExecToolProvider
from roundpen.bench.base import (
    Grade,
    InfrastructureError,
    JobOptions,
    SolverResult,
    Task,
    TaskEnvironment,
    TrialContext,
    TrialError,
)
from roundpen.bench.digests import FileDigests, digest_of
from roundpen.bench.scoring.choices import LETTERS
from roundpen.bench.scoring.code_tests import CodeTests
from roundpen.bench.scoring.judge import DEFAULT_RUBRIC, Judge
from roundpen.bench.scoring.matchers import Matcher
from roundpen.bench.scoring.scorers import (
    NO_ANSWER,
    Scorer,
    ScorerFile,
    describe_scorer,
    grade_with_function,
    grade_with_matchers,
    matcher,
)
from roundpen.core.errors import InputNotFoundError, SetupError
from roundpen.core.validation import StrPath, check_fields
from roundpen.runs.bundle import ARTIFACTS
from roundpen.sandbox.results import Transfer
from roundpen.sandbox.sandbox import as_texts


@dataclass(frozen=True)
class QuestionFile:
    """A file that questions were read from, with the columns that the model does not see."""

    path: Path
    grading_columns: tuple[str, ...]
    other_columns: tuple[str, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Question(Task):
    """A task that is graded by its answer. The expected answer never enters the agent's sandbox.

    A question runs on any backend: in each agent's own sandbox, unless the job names another. The model is told
    only the prompt, so ask there for the form of answer that the scorer expects.

    The built-in scorers count an answer as right in these cases:

    - "exact": It equals the expected text, apart from white space.
    - "numeric": Its last number is within `tolerance` of the expected one. A number is read whole, so
      `$1,234.50`, `12,4` and `1/2` are one number each.
    - "choice": It picks the expected letter, and no other.
    - "regex": The expected pattern is found in it.
    - "dabench": For each expected `@name[value]`, its last `@name[...]` has the same text or a number within 1e-6.
    - "dabstep": It is the expected number, text or list, by DABstep's rule.

    A `Judge` has a model grade the answer, and `CodeTests` runs tests on the code in it.

    A scorer can also be a function, sync or async, that is called as `scorer(answer, expected)` and returns a bool
    or a reward. If it has a parameter `outputs`, that gets the folder of the agent's files. An empty answer is
    wrong without a call, unless the function takes `outputs`. If the function raises, returns no finite number or
    takes over 600 seconds, the trial is an error. Its answer is kept, and the agent does not run again.

    Args:
        id: The question's name, which is unique in a job.
        prompt: What the agent is asked.
        answer: The expected answer. Another value, such as a number, is turned into text. A function, tests and
            a judge with a rubric need none.
        alternatives: Other answers that are right too.
        choices: For "choice", the texts of the choices that the prompt lists as A, B and so on. With them, an
            answer may pick a choice by its text.
        files: Files and folders to copy into the sandbox. No two may have the same name.
        scorer: The name of a built-in scorer, a `Judge`, `CodeTests` or a function.
        tolerance: For "numeric", the largest difference allowed, such as 0.05 or "1%". The default is 1e-6.
        metadata: Facts about the question, such as its level.

    Raises:
        SetupError: An argument is wrong, or the scorer cannot use the expected answer.
        InputNotFoundError: One of the files does not exist.

    Example:
        ```python
        from roundpen.bench import Question

        question = Question("mean", "What is the mean price?", "12.4", files=["sales.csv"], scorer="numeric")
        ```
    """

    id: str
    prompt: str
    answer: str = ""
    _: KW_ONLY
    alternatives: Sequence[str] = ()
    choices: Sequence[str] = ()
    files: Sequence[StrPath] = ()
    scorer: Scorer = "exact"
    tolerance: float | str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    #: The question set that it was read from.
    _origin: QuestionFile | None = field(default=None, init=False, repr=False, compare=False)
    can_regrade: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_fields(
            self, Question, skip=["id", "answer", "alternatives", "choices", "files", "scorer", "metadata"]
        )
        if not (isinstance(self.scorer, str | ScorerFile | Judge | CodeTests) or callable(self.scorer)):
            raise SetupError(
                f"scorer must be a name, a Judge, CodeTests or a function. It is {self.scorer!r:.200}."
            )
        for name in ("alternatives", "choices"):
            given = getattr(self, name)
            object.__setattr__(self, name, (given,) if isinstance(given, str) else tuple(map(str, given)))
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
        if len(self.choices) > len(LETTERS):
            raise SetupError(f"there are {len(self.choices)} choices, and only {len(LETTERS)} letters.")
        if isinstance(self.scorer, str):
            self._matchers(self.scorer)
        elif (
            isinstance(self.scorer, Judge)
            and self.scorer.rubric == DEFAULT_RUBRIC
            and not self.answer.strip()
        ):
            raise SetupError("'answer' is missing or empty. A judge needs an answer or a rubric.")

    def check(self, options: JobOptions) -> None:
        """Check that the question can be graded. A job does so before its first trial.

        Args:
            options: The job's options.

        Raises:
            SetupError: Its scorer is a judge that has no model.
        """
        if isinstance(self.scorer, Judge) and not self.scorer._model_name:
            raise SetupError("Its scorer is a judge. Name the judge's model with --judge-model.")

    @asynccontextmanager
    async def ready(self) -> AsyncIterator[None]:
        """Connect to the question's judge, if it has one. A job does so before its first trial.

        Raises:
            SetupError: The judge's model cannot be set up, for example because it has no key.
        """
        async with self.scorer._connection().connected() if isinstance(self.scorer, Judge) else nullcontext():
            yield

    async def run(self, context: TrialContext) -> Grade:
        """Open a sandbox with the question's files, run the solver there, and grade its answer.

        Args:
            context: The attempt, which `run_job` supplies.

        Returns:
            The grade.

        Raises:
            TrialError: The question has files and there is no sandbox, or the scorer failed.
        """
        provider = await context.provider()
        if self.files and not provider:
            raise TrialError("The question has input files, and the agent has no sandbox.", final=True)
        async with provider.open() if provider else nullcontext() as sandbox:
            inputs = await sandbox.upload_files(*self.files) if sandbox and self.files else Transfer()
            environment = TaskEnvironment(
                self.prompt, sandbox, self._run_solution, inputs, keeps_outputs=True
            )
            solved = await context.solve(environment)
        return await self.regrade(solved.answer, context)

    async def regrade(self, answer: str | None, context: TrialContext) -> Grade:
        """Grade an answer within a job. Tests run in a fresh sandbox of the kind that the solver had.

        Args:
            answer: The solver's whole answer, or None if it gave none.
            context: The attempt, whose folder holds the solver's output files.

        Returns:
            The grade.

        Raises:
            TrialError: The scorer failed.
        """
        if answer and isinstance(self.scorer, CodeTests):
            return await self._grade(
                answer, context.folder, await context.provider(), context.options.timeout_factor
            )
        return await self.grade(answer, context.folder)

    async def grade(self, answer: str | None, folder: Path) -> Grade:
        """Grade an answer. This needs no solver, so it works on a stored trial too.

        Args:
            answer: The solver's whole answer, or None if it gave none.
            folder: The trial's folder, which holds the solver's output files.

        Returns:
            The grade.

        Raises:
            TrialError: The scorer failed.
        """
        return await self._grade(answer or "", folder)

    def warnings(self) -> Sequence[str]:
        """List the reasons to doubt the question's score.

        Returns:
            What was noticed in its question set, such as a column that the model does not see.
        """
        return self._origin.warnings if self._origin else ()

    async def digest(self, files: FileDigests) -> str:
        """Hash the question, so that a job can tell whether it has changed.

        Args:
            files: The job's cache of file hashes.

        Returns:
            A hash of the prompt, the accepted answers, the scorer with its settings, and the files' contents.
        """
        sources = {path.name: await files.of(path) for path in self.sources()}
        parts = [self.prompt, self.answer, describe_scorer(self.scorer), self.tolerance, sources]
        # Stored jobs hold digests without these two, so they count only where they are used.
        return digest_of(
            [*parts, self.alternatives, self.choices] if self.alternatives or self.choices else parts
        )

    def sources(self) -> Sequence[Path]:
        """List what the question reads on the host.

        Returns:
            Its input files, and its scorer's file if it has one.
        """
        return [*map(Path, self.files), *([self.scorer.path] if isinstance(self.scorer, ScorerFile) else [])]

    def moved(self, places: Mapping[Path, Path]) -> Self:
        """Copy the question for a machine that has its files elsewhere.

        Args:
            places: The new path of each of its sources.

        Returns:
            A question that reads from the new paths.
        """
        scorer = self.scorer
        if isinstance(scorer, ScorerFile):
            scorer = replace(scorer, path=places[scorer.path])
        return replace(self, files=[places[Path(file)] for file in self.files], scorer=scorer)

    @property
    def _accepted(self) -> list[str]:
        return [self.answer, *self.alternatives]

    def _matchers(self, scorer: str) -> list[Matcher]:
        return [matcher(scorer, each, self.tolerance, self.choices) for each in self._accepted]

    async def _grade(
        self,
        answer: str,
        folder: Path,
        sandbox: CodeExecToolProvider | None = None,
        timeout_factor: float = 1,
    ) -> Grade:
        scorer = self.scorer
        if not isinstance(scorer, str | Judge | CodeTests):
            grade = await grade_with_function(scorer, answer, self._accepted, folder / ARTIFACTS)
        elif not answer.strip():
            grade = NO_ANSWER
        elif isinstance(scorer, Judge):
            grade = await scorer._grade(self.prompt, self._accepted, answer)
        elif isinstance(scorer, CodeTests):
            grade = await scorer._grade(answer, sandbox, timeout_factor)
        else:  # an answer can be megabytes long
            grade = await anyio.to_thread.run_sync(grade_with_matchers, self._matchers(scorer), answer)
        return replace(grade, expected=" | ".join(self._accepted))

    async def _run_solution(self, timeout: float) -> SolverResult:
        if self.scorer == "regex" and not matcher("regex", self.answer, None)(self.answer):
            raise InfrastructureError("A regular expression gives the oracle no answer.", final=True)
        if isinstance(self.scorer, Judge | CodeTests) and not self.answer.strip():
            raise InfrastructureError("The question has no answer for the oracle to give.", final=True)
        return SolverResult("finished", self.answer)
