"""A solver that is a shell command in the sandbox."""

import os
from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from contextlib import asynccontextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any

from roundpen.backends.docker.provider import DockerCodeExecToolProvider
from roundpen.backends.provider import CodeExecToolProvider
from roundpen.bench.base import SharedError, SolverResult, TaskEnvironment, TrialContext
from roundpen.bench.solvers.install import with_agent
from roundpen.bench.solvers.metered import MeteredModel
from roundpen.bench.solvers.programs import cannot_start
from roundpen.bench.solvers.script import LONGEST_COMMAND, ScriptSolver
from roundpen.core.budget import Budget
from roundpen.core.errors import SetupError
from roundpen.core.text import printable
from roundpen.core.validation import Count, check_fields
from roundpen.runs.keys import keys_in_command, keys_in_variables, keys_on_host, mask_keys
from roundpen.runs.redaction import SHORTEST_KEY
from roundpen.sandbox.sandbox import Sandbox
from roundpen.sandbox.settings import SandboxSettings

MAX_PROMPT_VARIABLE = 100_000
#: The exit statuses with which a shell says that it could not run a program, or could not find it.
NOT_RUN = (126, 127)


@dataclass(frozen=True)
class CommandAgent(ScriptSolver):
    """An agent that is a shell command, for scoring a program other than Roundpen's own agents.

    The command runs inside the sandbox, and what it prints is its answer. It gets the task on its standard
    input. A task of at most 100,000 bytes is also in `$ROUNDPEN_TASK`. If neither the task nor the job sets
    a timeout, the command is stopped and graded after 24 hours.

    With `model`, the command calls that model through the gateway, which `$OPENAI_BASE_URL` and
    `$ANTHROPIC_BASE_URL` lead to. It needs no network and gets no real key, and its trials have tokens, a cost and a
    record of each call.

    Args:
        command: The shell command. If a key is written in it, `[key]` is stored in its place.
        name: The agent's name in the results.
        env: The names of host variables to pass to the command. On a cluster they are read on the workers.
            If the command prints a value that is long enough to be a key, `$NAME` is stored in its place.
        model: The model behind the gateway: its name, such as "openai/gpt-6.1-sol", or a dict with the keys of a
            config's `model` table. Its key is read on the machine that runs the trial.
        max_turns: How many model calls the command may make in one attempt. The default is no limit.
        budget: The tokens, cost and seconds that it may spend in one attempt.
        packages: Python packages to install in its sandboxes, as for a provider's `packages`.
        setup: A shell script that installs the agent. It runs once for each Docker image, as root and with the
            network, and the trials start from the result.

    Raises:
        SetupError: The command is empty, an argument is wrong, or there is a limit that cannot be enforced.

    Example:
        ```python
        from roundpen.bench import CommandAgent, run_job

        agent = CommandAgent('my-agent "$ROUNDPEN_TASK"', packages=["my-agent"], model="openai/gpt-6.1-sol")
        job = await run_job("tasks/", agent, "jobs/mine")
        ```
    """

    command: str
    _: KW_ONLY
    name: str = "command"
    env: Iterable[str] = ()
    model: str | Mapping[str, Any] | None = field(default=None, repr=False, hash=False)
    max_turns: Count | None = None
    budget: Budget | None = None
    packages: Collection[str] = ()
    setup: str | None = None

    _metered: MeteredModel | None = field(default=None, init=False, repr=False, compare=False)
    #: The keys that the user's shell has put into the command. A worker's variables may not have them.
    _expanded_keys: frozenset[str] = field(default=frozenset(), init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_fields(self, CommandAgent, skip=["packages"])
        if not self.command.strip():
            raise SetupError("The agent's command is empty.")
        if self.model is None and (self.max_turns or self.budget):
            raise SetupError("max_turns and budget need a model, since only the gateway can count its calls.")
        if self.setup and mask_keys(self.setup) != self.setup:
            raise SetupError("The set-up step holds a key, which would stay in the image. Take it out.")
        set_field = partial(object.__setattr__, self)
        set_field("env", (self.env,) if isinstance(self.env, str) else tuple(self.env))
        set_field("packages", SandboxSettings(packages=self.packages).packages)
        set_field("_expanded_keys", frozenset(key for key in keys_on_host() if key in self.command))
        if self.model is not None:
            set_field("_metered", MeteredModel(self.model, self.budget or Budget(), self.max_turns))

    def describe(self) -> dict[str, Any]:
        """Describe the agent for `job.json`.

        Returns:
            The command without its keys, the names of its variables, and the other settings that were given.
        """
        more = {"packages": sorted(self.packages), "setup": self.setup}
        return {
            "kind": "command",
            "command": mask_keys(self.command),
            "env": sorted(self.env),
            **{name: value for name, value in more.items() if value},
            **(self._metered.describe() if self._metered else {}),
        }

    @property
    def counts_its_cost(self) -> bool:
        """Whether it has a `model`. Only calls through the gateway can be counted."""
        return self._metered is not None

    def model_variables(self) -> dict[str, str]:
        return self._metered.variables() if self._metered else {}

    async def sandbox(self) -> CodeExecToolProvider:
        return DockerCodeExecToolProvider() if self.setup else await super().sandbox()

    async def prepare_sandbox(self, provider: CodeExecToolProvider) -> CodeExecToolProvider:
        """Install the agent, unless that has been done for this image. A job does so before a trial.

        Args:
            provider: The provider of the trial's sandbox.

        Returns:
            A provider whose sandboxes have `packages`, and what `setup` installs.

        Raises:
            SetupError: The backend cannot install the agent, or the set-up step failed.
        """
        return await with_agent(provider, self.packages, self.setup or None)

    @asynccontextmanager
    async def ready(self) -> AsyncIterator[None]:
        """Check that this machine has the command's variables and its model's key. A job does so first.

        Raises:
            SetupError: A variable in `env` is not set, or the model cannot be called.
        """
        variables = self._variables()
        async with self._metered.connected() if self._metered else nullcontext():
            if self._metered:
                self._metered.check_is_withheld({"the command": self.command, **variables})
            yield

    async def solve(
        self, environment: TaskEnvironment, context: TrialContext, timeout: float | None
    ) -> SolverResult:
        if (sandbox := environment.sandbox) is None:
            raise SharedError("A command needs a sandbox to run in.")
        from_host = {
            name: value
            for name, value in sandbox.settings.resolved_env().items()
            if value in os.environ.values()
        }
        keys = {*self._expanded_keys, *keys_in_command(self.command)}
        context.redactor.add_keys(keys | keys_in_variables(from_host | self._variables()))
        run = partial(self._run, environment, sandbox, context)
        if not self._metered:
            return await self._recorded(environment, context, partial(run, timeout or LONGEST_COMMAND, {}))
        journal = self._metered.new_journal(self.name.replace("/", "-"))
        act = partial(self._metered.run, run, sandbox, context, journal, timeout or LONGEST_COMMAND)
        return await self._recorded(environment, context, act, journal)

    async def _run(
        self,
        environment: TaskEnvironment,
        sandbox: Sandbox,
        context: TrialContext,
        timeout: float,
        more_env: Mapping[str, str],
    ) -> SolverResult:
        prompt, secrets = environment.prompt, self._variables()
        fits = len(prompt.encode(errors="replace")) <= MAX_PROMPT_VARIABLE and "\0" not in prompt
        env = {**secrets, **more_env, **({"ROUNDPEN_TASK": prompt} if fits else {})}
        # In a later step of a task, it may be the agent that removed its own program.
        is_missing = not context.has_solved and await cannot_start(sandbox, self.command, env)
        result = await sandbox.run_command(self.command, timeout=timeout, env=env, input=prompt)
        for name, value in secrets.items():  # the output is stored, so it must hold no key
            if len(value) >= SHORTEST_KEY:
                stdout, stderr = (text.replace(value, f"${name}") for text in (result.stdout, result.stderr))
                result = replace(result, stdout=stdout, stderr=stderr)
        said = printable(context.redactor.without_keys(result.stderr or result.stdout).strip()[-400:])
        if is_missing:
            raise SharedError(f"The command of {self.name} never ran: {said}")
        if result.exit_code in NOT_RUN:
            context.warnings.append(
                f"The command started, and then exited with {result.exit_code}, as after a missing program. {said}"
            )
        return SolverResult.from_command(self.command, result)

    def _variables(self) -> dict[str, str]:
        if unset := [name for name in self.env if name not in os.environ]:
            raise SetupError(
                f"The agent {self.name} needs {', '.join(unset)}, which this machine does not set."
            )
        return {name: os.environ[name] for name in self.env}
