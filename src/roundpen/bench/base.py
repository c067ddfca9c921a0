"""How a task and a solver work together, whatever their kinds.

The runner calls `Task.run` with a `TrialContext`. The task sets up a `TaskEnvironment` and passes it to
`TrialContext.solve`, which runs the solver and returns a `SolverResult`. The task then returns a `Grade`.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

from roundpen.backends.docker.images import ContainerImage
from roundpen.backends.provider import CodeExecToolProvider
from roundpen.bench.digests import FileDigests
from roundpen.core.errors import RoundpenError
from roundpen.core.usage import Usage
from roundpen.runs.redaction import Redactor
from roundpen.sandbox.results import CommandResult, Transfer
from roundpen.sandbox.sandbox import Sandbox


class TrialError(RoundpenError):
    """A trial cannot be graded. It is retried, unless `final` says that it would end the same way again."""

    def __init__(self, message: str, *, final: bool = False) -> None:
        super().__init__(message)
        self.final = final


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """The options of `run_job` that tasks and solvers have to follow."""

    sandbox: CodeExecToolProvider | None = None
    strict: bool = False
    timeout: float | None = None
    allow_env: Sequence[str] = ()


@dataclass(frozen=True)
class SolverResult:
    """How a solver stopped, and its answer. `ran` is the command that it ran, if any, with its result."""

    ending: str
    answer: str | None = None
    ran: tuple[str, CommandResult] | None = None

    @classmethod
    def from_command(cls, command: str, result: CommandResult) -> Self:
        ending = "timeout" if result.timed_out else "error" if result.exit_code else "finished"
        return cls(ending, result.stdout.strip(), ran=(command, result))


@dataclass(frozen=True)
class TaskEnvironment:
    """A task that is set up and ready for a solver.

    Attributes:
        prompt: What the solver is asked to do.
        sandbox: The open sandbox, if there is one. The task closes it.
        run_solution: Runs the task's reference solution, given a timeout. Only the oracle calls it.
        inputs: The files that the task copied into the sandbox.
        timeout: The seconds that the task gives a solver.
        keeps_outputs: Whether the files that the solver changes are saved in the trial's folder.
    """

    prompt: str
    sandbox: Sandbox | None
    run_solution: Callable[[float], Awaitable[SolverResult]]
    inputs: Transfer = field(default_factory=Transfer)
    timeout: float | None = None
    keeps_outputs: bool = False


@dataclass(frozen=True)
class Grade:
    """A task's verdict on a solver's work. `Trial` describes the fields."""

    reward: float
    grading: str
    rewards: Mapping[str, float] = field(default_factory=dict)
    expected: str | None = None


class TrialContext(Protocol):
    """What a task and a solver can use during one attempt at a trial.

    Attributes:
        options: The job's options.
        folder: The folder for the run bundle. It becomes the trial's folder.
        warnings: Reasons to doubt this trial's score. Tasks and solvers add to them.
        usage: The tokens and cost so far. A solver sets it even when it fails.
        redactor: Redacts the trial's stored result. A solver sets it to that of its run bundle.
    """

    options: JobOptions
    folder: Path
    warnings: list[str]
    usage: Usage
    redactor: Redactor

    async def provider(self) -> CodeExecToolProvider | None:
        """Prepare and return the job's sandbox provider, or else the solver's."""

    async def image(self, source: str | Path, timeout: float) -> ContainerImage:
        """Get a Docker image by its name, or build it from a folder with a Dockerfile."""

    async def solve(self, environment: TaskEnvironment) -> SolverResult:
        """Run the trial's solver in `environment`."""


class Portable:
    """Something that can be sent to another machine, together with the host files that it reads."""

    #: Whether its folders are copied whole. Otherwise the ignore rules for input files apply.
    exact_copy: ClassVar[bool] = False

    def sources(self) -> Sequence[Path]:
        """Return the files and folders that it reads on the host."""
        return ()

    def moved(self, places: Mapping[Path, Path]) -> Self:
        """Return a copy that reads each of its sources from the path that `places` gives for it."""
        return self


class Task(Portable, ABC):
    """One problem and the way to grade it.

    Attributes:
        id: The task's name, which is unique in a job.
        metadata: Facts about the task, such as its level, by which `load_tasks` can select it.
    """

    id: str
    metadata: Mapping[str, Any]
    needs_docker: ClassVar[bool] = False

    @abstractmethod
    async def run(self, context: TrialContext) -> Grade:
        """Set up an environment, pass it to `context.solve`, and grade what the solver did."""

    @abstractmethod
    async def digest(self, files: FileDigests) -> str:
        """Return a hash that changes with the problem or its grading, and not when its files are moved."""

    def check(self, options: JobOptions) -> None:
        """Raise `SetupError` if the task cannot run with these options. No trial has started yet."""

    def warnings(self) -> Sequence[str]:
        """Return reasons to doubt the task's score."""
        return ()


class Solver(Portable, ABC):
    """Whatever works on tasks. Its `name` is unique in a job, and is the `agent` of its trials."""

    name: str

    @abstractmethod
    async def solve(
        self, environment: TaskEnvironment, context: TrialContext, timeout: float | None
    ) -> SolverResult:
        """Work on the task for at most `timeout` seconds, and write a run bundle in `context.folder`."""

    @abstractmethod
    async def sandbox(self) -> CodeExecToolProvider | None:
        """Return the sandbox provider to use when neither the task nor the job names one."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Return every setting that could change its score. A job refuses to go on if these have changed."""

    def model_variables(self) -> dict[str, str]:
        """Return each `${NAME}` that chooses one of its models, with its value on this machine."""
        return {}

    @asynccontextmanager
    async def ready(self) -> AsyncIterator[None]:
        """Hold open what its trials on this machine share. Raise any error that would fail them all."""
        yield
