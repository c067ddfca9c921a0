"""The agents of a job. Here are those with no model: the oracle, the one that does nothing, and commands."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import anyio

from roundpen.backends.profiles import default_sandbox
from roundpen.backends.provider import CodeExecToolProvider
from roundpen.bench.base import TaskEnvironment, TrialError
from roundpen.bench.solvers.script_record import record_script
from roundpen.core.errors import SetupError
from roundpen.runs.redaction import SHORTEST_KEY
from roundpen.sandbox.files.plans import plan_changes
from roundpen.sandbox.files.transfer import deliver
from roundpen.sandbox.results import CommandResult, Transfer
from roundpen.sandbox.sandbox import Sandbox

if TYPE_CHECKING:
    from roundpen.bench.run.attempt import Attempt

#: A command needs some limit, where neither the task nor the user sets one.
LONGEST_COMMAND = 24 * 3600.0
MAX_PROMPT_VARIABLE = 100_000


@dataclass(frozen=True)
class SolverResult:
    """How an agent stopped. `ran` is the command behind that, and its result, if there was one."""

    ending: str
    answer: str | None = None
    ran: tuple[str, CommandResult] | None = None


class Solver(ABC):
    """Whatever can be set to a task."""

    name: str

    @abstractmethod
    async def play(self, stage: TaskEnvironment, attempt: "Attempt", timeout: float | None) -> SolverResult:
        """Work on the task, and leave a run bundle in the attempt's folder."""

    @abstractmethod
    async def sandbox(self) -> CodeExecToolProvider | None:
        """Where it answers questions, unless the job says."""

    def describe(self) -> dict[str, Any]:
        """All that could change its score."""
        return {"kind": type(self).__name__.lower()}

    def model_variables(self) -> dict[str, str]:
        """Each `${NAME}` that chooses one of its models, with what it stands for on this machine."""
        return {}

    @asynccontextmanager
    async def ready(self) -> AsyncIterator[None]:
        """Around its trials on this machine. What would fail them all is raised now."""
        yield

    def sources(self) -> Sequence[Path]:
        """The files and folders that it reads on the host."""
        return ()

    def moved(self, places: Mapping[Path, Path]) -> Self:
        return self


class ScriptSolver(Solver):
    async def play(self, stage: TaskEnvironment, attempt: "Attempt", timeout: float | None) -> SolverResult:
        files = stage.sandbox.files if stage.sandbox and stage.keeps_outputs else None
        started, before = time.time(), await files.snapshot() if files else {}
        outcome, outputs = await self.act(stage, timeout or LONGEST_COMMAND), Transfer()
        if files and outcome.ran:
            changes = plan_changes(before, await files.snapshot(), files.workspace)
            outputs = await deliver(changes, files, str(attempt.outputs), None)
        await anyio.to_thread.run_sync(record_script, attempt.folder, self, stage, outcome, outputs, started)
        return outcome

    @abstractmethod
    async def act(self, stage: TaskEnvironment, timeout: float) -> SolverResult: ...

    async def sandbox(self) -> CodeExecToolProvider:
        return await anyio.to_thread.run_sync(lambda: self._default_sandbox)

    @cached_property
    def _default_sandbox(self) -> CodeExecToolProvider:
        return default_sandbox()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_default_sandbox"}


class Oracle(ScriptSolver):
    name = "oracle"

    async def act(self, stage: TaskEnvironment, timeout: float) -> SolverResult:
        return await stage.solve(timeout)


class Nop(ScriptSolver):
    name = "nop"

    async def act(self, stage: TaskEnvironment, timeout: float) -> SolverResult:
        return SolverResult("finished")


@dataclass(frozen=True)
class CommandAgent(ScriptSolver):
    """A shell command that runs inside the sandbox. What it prints is its answer.

    It gets the task on its standard input and in `$ROUNDPEN_TASK`, and the host's variables that `env` names.
    """

    command: str
    _: KW_ONLY
    name: str = "command"
    env: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not self.command.strip():
            raise SetupError("The agent's command is empty.")
        object.__setattr__(self, "env", (self.env,) if isinstance(self.env, str) else tuple(self.env))

    def describe(self) -> dict[str, Any]:
        return {"kind": "command", "command": self.command, "env": sorted(self.env)}

    @asynccontextmanager
    async def ready(self) -> AsyncIterator[None]:
        self.variables()
        yield

    def variables(self) -> dict[str, str]:
        if unset := [name for name in self.env if name not in os.environ]:
            raise SetupError(
                f"The agent {self.name} needs {', '.join(unset)}, which this machine does not set."
            )
        return {name: os.environ[name] for name in self.env}

    async def act(self, stage: TaskEnvironment, timeout: float) -> SolverResult:
        if stage.sandbox is None:
            raise TrialError("A command needs a sandbox to run in.", final=True)
        fits = len(stage.prompt.encode(errors="replace")) <= MAX_PROMPT_VARIABLE and "\0" not in stage.prompt
        secrets = self.variables()
        env = secrets | ({"ROUNDPEN_TASK": stage.prompt} if fits else {})
        return await run_script(
            stage.sandbox, self.command, timeout, env=env, input=stage.prompt, hide=secrets
        )


async def run_script(
    sandbox: Sandbox, command: str, timeout: float, *, hide: Mapping[str, str] | None = None, **options: Any
) -> SolverResult:
    """The values in `hide` are taken out of what it prints, since that is stored."""
    result = await sandbox.run_command(command, timeout=timeout, **options)
    for name, value in (hide or {}).items():
        if len(value) >= SHORTEST_KEY:
            stdout, stderr = (text.replace(value, f"${name}") for text in (result.stdout, result.stderr))
            result = replace(result, stdout=stdout, stderr=stderr)
    ending = "timeout" if result.timed_out else "error" if result.exit_code else "finished"
    return SolverResult(ending, result.stdout.strip(), ran=(command, result))
