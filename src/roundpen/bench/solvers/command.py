"""A solver that is a shell command in the sandbox."""

import os
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from roundpen.bench.base import SolverResult, TaskEnvironment, TrialError
from roundpen.bench.solvers.script import ScriptSolver
from roundpen.core.errors import SetupError
from roundpen.core.validation import check_fields
from roundpen.runs.redaction import SHORTEST_KEY

MAX_PROMPT_VARIABLE = 100_000


@dataclass(frozen=True)
class CommandAgent(ScriptSolver):
    """An agent that is a shell command, for scoring a program other than Roundpen's own agents.

    The command runs inside the sandbox, and what it prints is its answer. It gets the task on its standard
    input. A task of at most 100,000 bytes is also in `$ROUNDPEN_TASK`. If neither the task nor the job sets
    a timeout, the command is stopped and graded after 24 hours.

    Args:
        command: The shell command.
        name: The agent's name in the results.
        env: The names of host variables to pass to the command. On a cluster they are read on the workers.
            If the command prints a value that is long enough to be a key, `$NAME` is stored in its place.

    Raises:
        SetupError: The command is empty, or an argument has the wrong type.

    Example:
        ```python
        from roundpen.bench import CommandAgent, run_job

        agent = CommandAgent('my-agent "$ROUNDPEN_TASK"', name="mine", env=["MY_API_KEY"])
        job = await run_job("tasks/", agent, "jobs/mine")
        ```
    """

    command: str
    _: KW_ONLY
    name: str = "command"
    env: Iterable[str] = ()

    def __post_init__(self) -> None:
        check_fields(self, CommandAgent)
        if not self.command.strip():
            raise SetupError("The agent's command is empty.")
        object.__setattr__(self, "env", (self.env,) if isinstance(self.env, str) else tuple(self.env))

    def describe(self) -> dict[str, Any]:
        """Describe the agent for `job.json`.

        Returns:
            The command and the names of its variables, without their values.
        """
        return {"kind": "command", "command": self.command, "env": sorted(self.env)}

    @asynccontextmanager
    async def ready(self) -> AsyncIterator[None]:
        """Check that this machine has the command's variables. A job does so before its first trial.

        Raises:
            SetupError: A variable in `env` is not set.
        """
        self._variables()
        yield

    async def _act(self, environment: TaskEnvironment, timeout: float) -> SolverResult:
        if environment.sandbox is None:
            raise TrialError("A command needs a sandbox to run in.", final=True)
        prompt, secrets = environment.prompt, self._variables()
        fits = len(prompt.encode(errors="replace")) <= MAX_PROMPT_VARIABLE and "\0" not in prompt
        env = secrets | ({"ROUNDPEN_TASK": prompt} if fits else {})
        result = await environment.sandbox.run_command(self.command, timeout=timeout, env=env, input=prompt)
        for name, value in secrets.items():  # the output is stored, so it must hold no key
            if len(value) >= SHORTEST_KEY:
                stdout, stderr = (text.replace(value, f"${name}") for text in (result.stdout, result.stderr))
                result = replace(result, stdout=stdout, stderr=stderr)
        return SolverResult.from_command(self.command, result)

    def _variables(self) -> dict[str, str]:
        if unset := [name for name in self.env if name not in os.environ]:
            raise SetupError(
                f"The agent {self.name} needs {', '.join(unset)}, which this machine does not set."
            )
        return {name: os.environ[name] for name in self.env}
