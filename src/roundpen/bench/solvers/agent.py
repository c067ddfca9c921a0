"""Roundpen's own agents as solvers. They are given as objects, or as configs that each machine builds."""

import errno
import os
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import anyio

from roundpen.agent.agent import Agent
from roundpen.agent.config import AgentConfig, build_agent, build_client, build_sandbox
from roundpen.agent.config.build import strictest_redaction
from roundpen.agent.config.secrets import expand
from roundpen.agent.sessions import build_session
from roundpen.backends.description import backend_of, settings_of
from roundpen.backends.provider import CodeExecToolProvider, provider_of
from roundpen.bench.base import (
    InfrastructureError,
    SharedError,
    Solver,
    SolverResult,
    TaskEnvironment,
    TrialContext,
    is_wrong_setting,
)
from roundpen.bench.digests import digest_of
from roundpen.clients.fallback import FallbackClient
from roundpen.core.budget import Budget
from roundpen.core.client import ClientAdapter, LLMClient
from roundpen.core.errors import ModelError, SetupError, describe
from roundpen.core.events import AgentStarted, ModelReplied, ModelStarted, Notice, RunFinished
from roundpen.core.messages import ToolCall
from roundpen.recording.base import redaction_of
from roundpen.recording.recorder import BundleRecorder
from roundpen.runs.bundle import RunBundle
from roundpen.runs.redaction import Redactor
from roundpen.sandbox.files.plans import TransferPlan
from roundpen.sandbox.files.systems import SandboxFiles
from roundpen.sandbox.results import Transfer
from roundpen.session.io import PreparedSandbox
from roundpen.session.result import RunResult
from roundpen.session.settings import AgentSettings, SessionOptions
from roundpen.session.state import AgentState
from roundpen.session.subagents.tool import SubAgent
from roundpen.tools.base import Tool, ToolResult

#: The reasons for a missing output that are the host's doing.
DISK_FAILURES = {os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EIO)}
#: With outputs of more bytes than this, it is taken to be the agent that filled the disk.
LARGE_OUTPUTS = 2**26
#: Settings that change how a model is reached and not what it says, so they may change while a job goes on.
CONNECTION_SETTINGS = (
    "api_key_env",
    "headers",
    "timeout",
    "retry_delays",
    "max_concurrent_calls",
    "stream",
    "prices",
)


class AgentSolver(Solver):
    """Runs an `Agent` in one recorded session, in the sandbox that the task opened."""

    @abstractmethod
    def agent_in(self, sandbox: CodeExecToolProvider | None) -> Agent:
        """Return the agent, for a task that runs in this kind of sandbox. It may block."""

    @asynccontextmanager
    async def ready(self) -> AsyncIterator[None]:
        agent = await anyio.to_thread.run_sync(self.agent_in, await self.sandbox())
        async with ClientAdapter(agent.client).connected():
            yield

    async def solve(
        self, environment: TaskEnvironment, context: TrialContext, timeout: float | None
    ) -> SolverResult:
        try:
            return await self._solve(environment, context, timeout)
        except Exception as error:
            if isinstance(error, InfrastructureError) or _has_acted(context):
                raise
            kind = SharedError if is_wrong_setting(error) else InfrastructureError
            raise kind(describe(error)) from error

    async def _solve(
        self, environment: TaskEnvironment, context: TrialContext, timeout: float | None
    ) -> SolverResult:
        provider = provider_of(environment.sandbox) if environment.sandbox else None
        agent = await anyio.to_thread.run_sync(self.agent_in, provider)
        budget = agent.budget or Budget()
        if timeout:
            agent = replace(agent, budget=replace(budget, seconds=min(timeout, budget.seconds or timeout)))
        kind = BundleRecorder if environment.keeps_outputs else _RecorderWithoutOutputs
        options = SessionOptions(checkpoints=False, redaction=redaction_of(agent))
        recorder = kind(context.folder, options, exact=True)
        context.redactor = recorder.redactor
        session = build_session(agent, options, (recorder, _TaskIO(environment)))
        started = time.monotonic()
        try:
            async with session:
                result = await session.run(environment.prompt)
        finally:
            context.usage = session.usage
        if _has_fallbacks(agent):
            context.warnings += await anyio.to_thread.run_sync(_fallback_warnings, context.folder)
        if isinstance(error := result.exception, ModelError):
            return SolverResult.from_model_error(error, has_replied=_has_acted(context))
        if error:
            is_outage = await anyio.to_thread.run_sync(_is_from_client, result, context.folder)
            raise InfrastructureError(describe(error)) if is_outage else error
        await _check_host_disk(result, environment)
        is_late = result.status == "budget_exceeded" and timeout and time.monotonic() - started >= timeout
        return SolverResult("timeout" if is_late else result.status, result.answer, reason=result.error)


@dataclass(frozen=True)
class ObjectSolver(AgentSolver):
    """An agent that was given as an object."""

    name: str
    agent: Agent

    def agent_in(self, sandbox: CodeExecToolProvider | None) -> Agent:
        return self.agent

    async def sandbox(self) -> CodeExecToolProvider | None:
        return self.agent.sandbox

    @property
    def is_redacted(self) -> bool:
        return redaction_of(self.agent) != "none"

    def describe(self) -> dict[str, Any]:
        return _redacted(_describe_agent(self.agent), self.agent.redaction)


@dataclass(frozen=True)
class ConfigSolver(AgentSolver):
    """An agent that was given as a config. Its keys are read on the machine that runs its trials."""

    name: str
    config: AgentConfig

    def agent_in(self, sandbox: CodeExecToolProvider | None) -> Agent:
        """Build the agent. Sub-agents whose config names no sandbox get one like the task's."""
        return build_agent(Agent, self.config, client=self._client, sandbox=sandbox)

    async def sandbox(self) -> CodeExecToolProvider | None:
        return await anyio.to_thread.run_sync(lambda: self._sandbox)

    def describe(self) -> dict[str, Any]:
        def scored_settings(config: dict[str, Any]) -> dict[str, Any]:
            model = model_settings(config.get("model", {}))
            children = [scored_settings(child) for child in config.get("sub_agents", ())]
            settings = config | {"model": model, "sub_agents": children, "source": None}
            return {key: value for key, value in settings.items() if value not in (None, [], {})}

        names = {path: Path(path.name) for path in self.sources()}
        return _redacted(scored_settings(self.moved(names).config.given()), strictest_redaction(self.config))

    @property
    def is_redacted(self) -> bool:
        return strictest_redaction(self.config) not in (None, "none")

    def model_variables(self) -> dict[str, str]:
        return dict(variables_in_models(self.config))

    def sources(self) -> Sequence[Path]:
        return list(dict.fromkeys(map(Path, _host_paths(self.config))))

    def moved(self, places: Mapping[Path, Path]) -> Self:
        def move(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: move(each) for key, each in value.items()}
            if isinstance(value, list):
                return [move(each) for each in value]
            for old, new in places.items():
                if isinstance(value, str) and (value == str(old) or value.startswith(f"{old}:")):
                    return f"{new}{value.removeprefix(str(old))}"
            return value

        moved = AgentConfig.model_validate(move(self.config.given()), context={"folder": "/"})
        return replace(self, config=moved)

    @cached_property
    def _client(self) -> LLMClient:
        return build_client(self.config)

    @cached_property
    def _sandbox(self) -> CodeExecToolProvider | None:
        return build_sandbox(self.config)


@dataclass(frozen=True)
class _TaskIO:
    """The `SessionIO` that gives a session the task's sandbox, and leaves it open for the grading."""

    environment: TaskEnvironment

    @asynccontextmanager
    async def open(self) -> AsyncIterator[PreparedSandbox]:
        yield PreparedSandbox(self.environment.sandbox, self.environment.inputs)

    async def hand_over(self, outputs: TransferPlan, source: SandboxFiles) -> Transfer:
        return Transfer()


class _RecorderWithoutOutputs(BundleRecorder):
    """Saves no changed files. It serves tasks that name their artifacts, where a whole system may change."""

    async def archive(self, outputs: TransferPlan, source: SandboxFiles) -> Transfer:
        return Transfer()

    async def after_call(self, state: AgentState, call: ToolCall, result: ToolResult) -> None:
        """Skip the search for the call that wrote each output, since no output is saved."""


def _has_acted(context: TrialContext) -> bool:
    """Until its model has replied, an agent can have caused nothing."""
    return context.has_solved or context.usage.calls > 0


def _is_from_client(result: RunResult, folder: Path) -> bool:
    """Whether a run's exception came out of a model call, and not from a tool or from saving the outputs.

    A client of the user's own may raise anything for an outage.
    """
    if result.exception is None or result.error != describe(result.exception):
        return False
    steps = [each for each in RunBundle.open(folder).events() if not isinstance(each, Notice | RunFinished)]
    return isinstance(steps[-1], ModelStarted) and steps[-1].agent == steps[0].agent


async def _check_host_disk(result: RunResult, environment: TaskEnvironment) -> None:
    unsaved = {path: reason for path, reason in result.omitted.items() if reason in DISK_FAILURES}
    if unsaved and environment.sandbox:
        entries = await environment.sandbox.files.snapshot()
        if sum(entries[path].size for path in unsaved if path in entries) <= LARGE_OUTPUTS:
            raise InfrastructureError(f"The outputs were not saved: {min(unsaved.values())}.")


def describe_sandbox(provider: CodeExecToolProvider | None) -> dict[str, Any] | None:
    return {"backend": backend_of(provider), **settings_of(provider)} if provider else None


def _redacted(settings: dict[str, Any], redaction: str | None) -> dict[str, Any]:
    """Replace a redacted agent's prompts with hashes, which still show whether one has changed."""
    return settings if redaction in (None, "none") else dict(Redactor("strict").redact(settings))


def model_settings(model: dict[str, Any]) -> dict[str, Any]:
    return {
        key: [model_settings(each) for each in value] if key == "fallbacks" else value
        for key, value in model.items()
        if key not in CONNECTION_SETTINGS
    }


def _describe_client(client: LLMClient) -> dict[str, Any]:
    """Describe a client for `job.json`. Renaming the private members read here would make stored jobs look changed."""
    if isinstance(client, FallbackClient):
        first, *others = map(_describe_client, client.clients)
        return first | {"fallbacks": [*first.get("fallbacks", ()), *others]}
    return {
        "name": client.model_slug,
        "base_url": getattr(getattr(client, "_endpoint", None), "public_url", None),
        "native_tools": ClientAdapter(client).supports("tools"),
        **getattr(client, "_sampling", {}),
        **getattr(client, "_extra_body", {}),
    }


def _has_fallbacks(agent: AgentSettings) -> bool:
    children = (tool.agent for tool in agent.tools or () if isinstance(tool, SubAgent))
    return isinstance(agent.client, FallbackClient) or any(map(_has_fallbacks, children))


def _fallback_warnings(folder: Path) -> list[str]:
    """Read a trial's journal, and return a warning for each fallback model that replied."""
    models: dict[str, str] = {}
    replies: Counter[tuple[str, str]] = Counter()
    for event in RunBundle.open(folder).events():
        if isinstance(event, AgentStarted):
            models[event.agent] = event.model
        elif isinstance(event, ModelReplied) and event.reply.model not in (None, models[event.agent]):
            replies[str(event.reply.model), models[event.agent]] += 1
    return [
        f"The fallback model {used} gave {count} of the replies in place of {own}."
        for (used, own), count in replies.items()
    ]


def _describe_agent(agent: AgentSettings) -> dict[str, Any]:
    def describe_tool(tool: object) -> object:
        if isinstance(tool, SubAgent):
            return {"name": tool.name, "mode": tool.mode, **_describe_agent(tool.agent)}
        if isinstance(tool, Tool):
            return f"{tool.name} {digest_of(tool.spec.model_dump())}"
        return type(tool).__name__

    tools = (*(agent.tools or ()), *(agent.finish_tools if agent.has_typed_result else ()))
    return {
        "model": _describe_client(agent.client),
        "system_prompt": agent.system_prompt,
        "max_turns": agent.max_turns,
        "budget": agent.budget and asdict(agent.budget),
        "context_summarization_cutoff": agent.context_summarization_cutoff,
        "sandbox": describe_sandbox(agent.sandbox),
        "tools": [describe_tool(each) for each in tools if each is not agent.sandbox],
        **({"check_answer": True} if agent.check_answer else {}),
    }


def variables_in_models(config: AgentConfig) -> Iterator[tuple[str, str]]:
    models = (config.model, *(config.model.fallbacks or ()))
    for text in (text for model in models for text in (model.provider, model.name) if text):
        with suppress(SetupError):  # it may be set on a cluster's workers alone
            if (value := expand(text)) != text:
                yield text, value
    for child in config.sub_agents:
        yield from variables_in_models(child)


def _host_paths(config: AgentConfig) -> Iterator[str]:
    yield from (file for each in config.tools if (file := each.rpartition(":")[0]).endswith(".py"))
    yield from config.skills
    if config.sandbox and str(profile := config.sandbox.get("profile")).startswith("/"):
        yield str(profile)
    for child in config.sub_agents:
        yield from _host_paths(child)
