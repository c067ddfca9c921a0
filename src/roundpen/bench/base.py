"""What a trial needs of a task, whichever format the task came in."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import anyio

from roundpen.backends.provider import CodeExecToolProvider
from roundpen.core.errors import RoundpenError
from roundpen.sandbox.files.systems import HostFiles
from roundpen.sandbox.results import Transfer
from roundpen.sandbox.sandbox import Sandbox

if TYPE_CHECKING:
    from roundpen.bench.run.attempt import Attempt
    from roundpen.bench.solvers.script import SolverResult
    from roundpen.guest.tree import Entry


class TrialError(RoundpenError):
    """A trial cannot be graded. `final` says that another attempt would end the same way."""

    def __init__(self, message: str, *, final: bool = False) -> None:
        super().__init__(message)
        self.final = final


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """What the user set for all the trials of a job."""

    sandbox: CodeExecToolProvider | None = None
    strict: bool = False
    timeout: float | None = None
    allow_env: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class TaskEnvironment:
    """A task, set up. `solve` plays its reference solution."""

    prompt: str
    sandbox: Sandbox | None
    solve: Callable[[float], Awaitable["SolverResult"]]
    inputs: Transfer = field(default_factory=Transfer)
    timeout: float | None = None
    keeps_outputs: bool = False


@dataclass(frozen=True)
class Grade:
    reward: float
    grading: str
    rewards: Mapping[str, float] = field(default_factory=dict)
    expected: str | None = None


class Task(ABC):
    """One problem and the way to grade it."""

    id: str
    metadata: Mapping[str, Any]
    #: Whether its sources are copied whole, or with what inputs usually leave out left out.
    exact_copy: ClassVar[bool] = False

    @abstractmethod
    async def run(self, attempt: "Attempt") -> Grade:
        """Set the stage, let `attempt.play` the agent on it, and grade what it did."""

    @abstractmethod
    async def digest(self, files: "FileDigests") -> str:
        """Changes whenever the problem or its grading does, and not when the task is moved."""

    @abstractmethod
    def sources(self) -> Sequence[Path]:
        """The files and folders that it reads on the host."""

    @abstractmethod
    def moved(self, places: Mapping[Path, Path]) -> Self:
        """The same task, with each of its sources in another place."""

    def check(self, conditions: JobOptions) -> None:  # noqa: B027
        """Raise what would keep it from running under these conditions."""

    def warnings(self) -> Sequence[str]:
        """Reasons to doubt its score."""
        return ()


class FileDigests:
    """Reads each source once, however many tasks share it."""

    def __init__(self) -> None:
        self._known: dict[tuple[Path, bool], str] = {}

    async def of(self, source: Path, *, exact: bool = False) -> str:
        def content(entry: "Entry") -> str:
            if entry.kind == "link":
                return entry.detail
            with (source / entry.path).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()

        if (source, exact) not in self._known:
            entries = [entry for entry in await list_source(source, exact=exact) if entry.kind != "folder"]
            contents = await anyio.to_thread.run_sync(
                lambda: {entry.path: content(entry) for entry in entries}
            )
            self._known[source, exact] = digest_of(contents)
        return self._known[source, exact]


async def list_source(source: Path, *, exact: bool) -> list["Entry"]:
    """What of a file or a folder reaches a sandbox: as for any input, or with `exact` all but bytecode."""
    [(_, entries)] = await HostFiles().scan([str(source)], exact=exact)
    return [
        entry for entry in entries if entry.kind != "omitted" and "__pycache__" not in entry.path.split("/")
    ]


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
