"""A prompt with an expected answer, which is checked on the host."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from roundpen.bench.base import Grade, SolverResult, Task, TaskEnvironment, TrialContext, TrialError
from roundpen.bench.digests import FileDigests, digest_of
from roundpen.bench.scoring.scorers import Scorer, ScorerFile, describe_scorer, matcher, score
from roundpen.core.errors import InputNotFoundError, SetupError
from roundpen.core.validation import StrPath, check_fields
from roundpen.runs.bundle import ARTIFACTS
from roundpen.sandbox.results import Transfer
from roundpen.sandbox.sandbox import as_texts


@dataclass(frozen=True)
class Question(Task):
    """A task whose answer is graded on the host, so the expected answer never enters the sandbox.

    A question runs on any backend: in each agent's own sandbox, unless the job names another. The model is told
    only the prompt, so ask there for the form of answer that the scorer expects.

    The built-in scorers count an answer as right in these cases:

    - "exact": It equals the expected text, apart from white space.
    - "numeric": Its last number is within `tolerance` of the expected one. `$1,234.50` is a number.
    - "regex": The expected pattern is found in it.
    - "dabench": For each expected `@name[value]`, its last `@name[...]` has the same text or a number within 1e-6.

    A scorer can also be a function, sync or async, that is called as `scorer(answer, expected)` and returns a bool
    or a reward. If it has a parameter `outputs`, that gets the folder of the agent's files. An empty answer is
    wrong without a call, unless the function takes `outputs`. If the function raises, returns no finite number or
    takes over 600 seconds, the trial is an error.

    Args:
        id: The question's name, which is unique in a job.
        prompt: What the agent is asked.
        answer: The expected answer. Another value, such as a number, is turned into text. It is required unless
            the scorer is a function.
        files: Files and folders to copy into the sandbox. No two may have the same name.
        scorer: The name of a built-in scorer, or a function.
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
    files: Sequence[StrPath] = ()
    scorer: Scorer = "exact"
    tolerance: float | str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_fields(self, Question, skip=["id", "answer", "files", "metadata"])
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
            matcher(self.scorer, self.answer, self.tolerance)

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
        return await self.grade(solved.answer, context.folder)

    async def grade(self, answer: str | None, folder: Path) -> Grade:
        """Grade an answer. This needs no solver and no sandbox, so it works on a stored trial too.

        Args:
            answer: The solver's whole answer, or None if it gave none.
            folder: The trial's folder, which holds the solver's output files.

        Returns:
            The grade.

        Raises:
            TrialError: The scorer failed.
        """
        reward = await score(
            self.scorer, answer or "", self.answer, tolerance=self.tolerance, outputs=folder / ARTIFACTS
        )
        return Grade(reward, "host", expected=self.answer)

    async def digest(self, files: FileDigests) -> str:
        """Hash the question, so that a job can tell whether it has changed.

        Args:
            files: The job's cache of file hashes.

        Returns:
            A hash of the prompt, the expected answer, the scorer, the tolerance and the files' contents.
        """
        sources = {path.name: await files.of(path) for path in self.sources()}
        return digest_of([self.prompt, self.answer, describe_scorer(self.scorer), self.tolerance, sources])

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

    async def _run_solution(self, timeout: float) -> SolverResult:
        if self.scorer == "regex" and not matcher("regex", self.answer, None)(self.answer):
            raise TrialError("A regular expression gives the oracle no answer.", final=True)
        return SolverResult("finished", self.answer)
