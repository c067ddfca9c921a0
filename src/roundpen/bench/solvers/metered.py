"""Running a command agent with a model behind the gateway."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import anyio

from roundpen.agent.config import load_config
from roundpen.agent.config.secrets import expand
from roundpen.bench.base import SharedError, SolverResult, TrialContext
from roundpen.bench.solvers.agent import model_settings, variables_in_models
from roundpen.clients.registry import EXAMPLE_MODEL
from roundpen.core.budget import Budget
from roundpen.core.concurrency import in_background
from roundpen.core.errors import SandboxError, SetupError
from roundpen.gateway.gateway import Gateway
from roundpen.gateway.journal import Journal
from roundpen.gateway.upstream import Upstream
from roundpen.runs.redaction import SHORTEST_KEY
from roundpen.sandbox.sandbox import Sandbox

#: Settings of a model that only Roundpen's own agents can follow, or that not every API has.
NOT_FOR_GATEWAY = (
    "fallbacks",
    "tool_calling",
    "context_window",
    "stream",
    "supports_images",
    "frequency_penalty",
    "presence_penalty",
)
#: Seconds that a command gets to end by itself, once a call of its has been refused for good.
STOP_WAIT = 3.0

#: Runs the command, given a timeout and more variables.
Run = Callable[[float, Mapping[str, str]], Awaitable[SolverResult]]


class MeteredModel:
    """A command agent's model and its limits. A pickle of it holds no key."""

    def __init__(self, model: str | Mapping[str, Any], budget: Budget, max_turns: int | None) -> None:
        self._config = load_config({"model": model if isinstance(model, str) else dict(model)})
        self._budget, self._max_turns = budget, max_turns
        if not self._config.model.name:
            raise SetupError(f"The gateway needs the name of a model, such as {EXAMPLE_MODEL}.")
        if given := [name for name in NOT_FOR_GATEWAY if name in self._config.model.given()]:
            raise SetupError(f"The gateway passes requests on as they are, so it cannot apply {given[0]}.")
        if budget.tool_calls:
            raise SetupError(
                "A command runs its own tools, so their number cannot be limited. Limit its turns."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_upstream"}

    def describe(self) -> dict[str, Any]:
        limits = {"max_turns": self._max_turns, "budget": self._budget.limits}
        given = {name: limit for name, limit in limits.items() if limit}
        return {"model": model_settings(self._config.model.given()), **given}

    def variables(self) -> dict[str, str]:
        return dict(variables_in_models(self._config))

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        async with self._upstream.connected():
            yield

    def check_is_withheld(self, texts: Mapping[str, str]) -> None:
        """Raise `SetupError` if one of the texts that will enter a sandbox holds the model's key."""
        keys = [key for key in self._upstream.secrets if len(key) >= SHORTEST_KEY]
        if places := [place for place, text in texts.items() if any(key in text for key in keys)]:
            raise SetupError(
                f"The model's key would enter the sandbox in {places[0]}. Leave it out: the gateway adds it."
            )

    def new_journal(self, agent: str) -> Journal:
        return Journal(agent, self._upstream.model_slug)

    async def run(
        self, run: Run, sandbox: Sandbox, context: TrialContext, journal: Journal, timeout: float
    ) -> SolverResult:
        """Run the command beside a gateway, and stop it once the gateway will give it no more replies."""
        try:
            self.check_is_withheld(sandbox.settings.resolved_env())
        except SetupError as error:
            raise SharedError(str(error)) from None
        context.redactor.add_keys(self._upstream.secrets)
        gateway = Gateway(self._upstream, journal, self._budget, self._max_turns)
        seconds = min(timeout, self._budget.seconds or timeout)

        async def stop_in_time() -> None:
            await gateway.stopped.wait()
            await anyio.sleep(STOP_WAIT)
            with suppress(SandboxError):
                await sandbox.stop_commands()

        try:
            async with gateway.serving(sandbox) as env, in_background(stop_in_time):
                solved = await run(seconds, env)
        finally:
            context.usage = gateway.usage
            context.warnings += context.redactor.without_keys(gateway.warnings)
        if gateway.error:
            return SolverResult.from_model_error(gateway.error, has_replied=True)
        if gateway.limit:
            return replace(solved, ending=gateway.limit[0], reason=gateway.limit[1])
        if solved.ending == "timeout" and seconds < timeout:
            reason = f"The budget of {seconds:g} seconds is used up."
            return replace(solved, ending="budget_exceeded", reason=reason)
        return solved

    @cached_property
    def _upstream(self) -> Upstream:
        options = expand(self._config.model.given())
        provider, name = options.pop("provider", None), options.pop("name")
        return Upstream(f"{provider}/{name}" if provider else name, **options)
