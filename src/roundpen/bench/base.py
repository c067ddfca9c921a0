"""How a task and a solver work together, whatever their kinds.

The runner calls `Task.run` with a `TrialContext`. The task sets up a `TaskEnvironment` and passes it to
`TrialContext.solve`, which runs the solver and returns a `SolverResult`. The task then returns a `Grade`.

Tasks and solvers need not decide who is to blame for a failure. They raise, and run/attempt.py applies one rule:
from the moment the solver starts, a failure is the solver's own unless it is an `InfrastructureError`.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

from roundpen.backends.docker.context import Build
from roundpen.backends.docker.images import ContainerImage
from roundpen.backends.provider import CodeExecToolProvider
from roundpen.bench.digests import FileDigests
from roundpen.core.errors import (
    ContextOverflowError,
    ModelError,
    ModelStuckError,
    RoundpenError,
    SandboxStartError,
    SetupError,
    describe,
)
from roundpen.core.usage import Usage
from roundpen.runs.redaction import Redactor
from roundpen.sandbox.results import CommandResult, Transfer
from roundpen.sandbox.sandbox import Sandbox

#: The `Trial.cause` for each way in which a model can end its own run.
MODEL_ERRORS = {ContextOverflowError: "context_overflow", ModelStuckError: "stuck"}
MODEL_FAULTS = {"refusal": "refusal", "reply": "bad_reply", "request": "rejected_request"}


class TrialError(RoundpenError):
    """An attempt cannot go on.

    `final` says that it would end the same way again, and `usage` is what a judge had spent by then.
    """

    def __init__(self, message: str, *, final: bool = False, usage: Usage | None = None) -> None:
        super().__init__(message)
        self.final, self.usage = final, usage or Usage()


class InfrastructureError(TrialError):
    """A failure that no solver can bring about, such as a provider's outage. The trial is left out of the score."""


class SharedError(InfrastructureError):
    """A failure that all of a solver's trials will meet, such as a refused key. After a few, its trials stop."""

    def __init__(self, message: str, *, usage: Usage | None = None) -> None:
        super().__init__(message, final=True, usage=usage)


#: The failures that are no solver's doing. A sandbox that does not start is a new one, which no solver has touched.
Blameless = InfrastructureError | SandboxStartError


def is_wrong_setting(error: BaseException) -> bool:
    """Whether a retry would meet the error again. A sandbox that did not start may do so the next time."""
    return isinstance(error, SetupError) and not isinstance(error, SandboxStartError)


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """The options of `run_job` that tasks and solvers have to follow."""

    sandbox: CodeExecToolProvider | None = None
    strict: bool = False
    timeout: float | None = None
    timeout_factor: float = 1.0
    allow_env: Sequence[str] = ()
    allow_compose: Sequence[str] = ()
    reward_key: str | None = None
    retries: int = 0


@dataclass(frozen=True)
class SolverResult:
    """How a solver stopped, and its answer. The task grades what it left, however it stopped.

    `ran` is the command that it ran, if any, with its result. If it did not finish, `reason` says why in words, and
    `cause` may name a `Trial.cause` that is more exact than the ending.
    """

    ending: str
    answer: str | None = None
    ran: tuple[str, CommandResult] | None = None
    reason: str | None = None
    cause: str | None = None

    @classmethod
    def from_command(cls, command: str, result: CommandResult) -> Self:
        ending = "timeout" if result.timed_out else "error" if result.exit_code else "finished"
        reason = f"Exit status {result.exit_code}. {result.stderr.strip()[-400:]}".strip()
        return cls(ending, result.stdout.strip(), (command, result), reason if ending == "error" else None)

    @classmethod
    def from_model_error(cls, error: ModelError, *, has_replied: bool) -> Self:
        """Return the result of a run that a failed model call ended, or raise if the solver had no part in that.

        Once the model has replied, its own work is in each request, so it can make the provider reject one.
        """
        text = describe(error)
        if cause := next((name for kind, name in MODEL_ERRORS.items() if isinstance(error, kind)), None):
            return cls("error", reason=text, cause=cause)
        if error.fault == "service":
            raise InfrastructureError(text)
        if error.fault == "settings" or (error.fault == "request" and not has_replied):
            raise SharedError(text)
        return cls("error", reason=text, cause=MODEL_FAULTS[error.fault])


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
        step: The step's name, in a task that runs the solver several times. Each step has a run bundle of its own.
    """

    prompt: str
    sandbox: Sandbox | None
    run_solution: Callable[[float], Awaitable[SolverResult]]
    inputs: Transfer = field(default_factory=Transfer)
    timeout: float | None = None
    keeps_outputs: bool = False
    step: str | None = None


@dataclass(frozen=True)
class Grade:
    """A task's verdict on a solver's work. `Trial` describes the fields, and `usage` is its `grading_usage`.

    A task with named `rewards` gives None as the `reward`, since the job decides which of them is the score.
    """

    reward: float | None
    grading: str
    rewards: Mapping[str, float] = field(default_factory=dict)
    expected: str | None = None
    reason: str | None = None
    cause: str | None = None
    usage: Usage = field(default_factory=Usage)


class TrialContext(Protocol):
    """What a task and a solver can use during one attempt at a trial.

    Attributes:
        options: The job's options.
        folder: The trial's folder. While a solver runs, it is the folder for that solver's run bundle.
        warnings: Reasons to doubt this trial's score. Tasks and solvers add to them.
        usage: The tokens and cost of the current call of `solve`. A solver sets it even when it fails.
        redactor: Redacts the trial's stored result. A solver sets it to that of its run bundle.
        has_solved: Whether a call of `solve` has returned, so that the sandbox may hold the solver's changes.
    """

    options: JobOptions
    folder: Path
    warnings: list[str]
    usage: Usage
    redactor: Redactor
    has_solved: bool

    async def provider(self) -> CodeExecToolProvider | None:
        """Prepare and return the job's sandbox provider, or else the solver's."""

    async def prepare_sandbox(self, provider: CodeExecToolProvider) -> CodeExecToolProvider:
        """Return the provider in which the solver can work, given the one that the task asks for."""

    async def image(self, source: str | Path | Build, timeout: float) -> ContainerImage:
        """Get a Docker image by its name, or build it from a folder with a Dockerfile."""

    async def solve(self, environment: TaskEnvironment) -> SolverResult:
        """Run the trial's solver in `environment`."""

    def control(self) -> AbstractContextManager["TrialContext"]:
        """Yield a context whose solver does nothing, to find what giving up is worth. Its files are not kept."""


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
    #: Whether it has `regrade`. If its grading fails, only that is tried again, and the solver's work is kept.
    can_regrade: ClassVar[bool] = False

    @abstractmethod
    async def run(self, context: TrialContext) -> Grade:
        """Set up an environment, pass it to `context.solve`, and grade what the solver did."""

    async def regrade(self, answer: str | None, context: TrialContext) -> Grade:
        """Grade an answer and the outputs in `context.folder`, with no solver."""
        raise NotImplementedError

    @asynccontextmanager
    async def ready(self) -> AsyncIterator[None]:
        """Hold open what its trials on this machine share. Raise any error that would fail them all."""
        yield

    @abstractmethod
    async def digest(self, files: FileDigests) -> str:
        """Return a hash that changes with the problem or its grading, and not when its files are moved."""

    def check(self, options: JobOptions) -> None:
        """Raise `SetupError` if the task cannot run with these options. No trial has started yet."""

    def check_machine(self, options: JobOptions) -> None:
        """Raise `SetupError` if this machine cannot run the task with `options`. It may block. A cluster skips it."""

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

    async def prepare_sandbox(self, provider: CodeExecToolProvider) -> CodeExecToolProvider:
        """Return a provider like `provider`, with whatever the solver needs installed."""
        return provider

    @property
    def counts_its_cost(self) -> bool:
        """Whether all that it spends on models is in its trials' usage."""
        return True

    @property
    def is_redacted(self) -> bool:
        """Whether the content of its tasks has to be kept out of the job's files."""
        return False

    def model_variables(self) -> dict[str, str]:
        """Return each `${NAME}` that chooses one of its models, with its value on this machine."""
        return {}

    @asynccontextmanager
    async def ready(self) -> AsyncIterator[None]:
        """Hold open what its trials on this machine share. Raise any error that would fail them all."""
        yield
