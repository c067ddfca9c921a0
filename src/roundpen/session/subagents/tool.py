"""An agent as a tool of another."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, get_args

import anyio
from pydantic import Field

from roundpen.backends.provider import CodeExecToolProvider, provider_of
from roundpen.core.errors import SetupError, ToolError
from roundpen.core.modes import ProfileMode
from roundpen.core.record import Record
from roundpen.core.text import clip
from roundpen.sandbox.bridge import KernelCopy
from roundpen.sandbox.sandbox import Sandbox
from roundpen.sandbox.values import encode_variables
from roundpen.session.cell_calls import CellContext
from roundpen.session.finish import Paths
from roundpen.session.io import HostIO, SessionIO
from roundpen.session.prompts import list_omissions, profile_mode
from roundpen.session.result import RunResult
from roundpen.session.session import Session
from roundpen.session.settings import AgentSettings
from roundpen.session.state import CallContext
from roundpen.session.subagents.io import ForkedSandboxIO, OwnSandboxIO, SharedSandboxIO
from roundpen.tools.base import Tool, ToolContext, ToolResult
from roundpen.tools.stubs import returned_by

SandboxMode = Literal["own", "shared", "fork"]

FILES_NAMED = 100
MAX_ANSWER = 16_000
MAX_LAST_WORDS = 2000
WHAT_IT_SEES = {
    "own": "It sees only the files in input_files.",
    "shared": "It works on your files.",
    "fork": "It gets a copy of your files and Python variables.",
}


class Assignment(Record):
    task: str = Field(description="All that it needs to know: it cannot see this conversation")
    input_files: Paths = Field(default_factory=list, description="Files, folders or globs in your workspace")


class AssignmentFromCode(Assignment):
    variables: dict[str, Any] = Field(
        default_factory=dict, description="Values to define in its Python kernel, such as tables, by name"
    )


@dataclass(frozen=True)
class ChildResult:
    """A sub-agent's result, as code gets it. `files` are paths in the caller's workspace."""

    status: str
    answer: str | None
    output: Any
    files: list[str]
    error: str | None


@dataclass(frozen=True, kw_only=True)
class SubAgent(Tool):
    agent: AgentSettings = field(repr=False)
    mode: SandboxMode

    @classmethod
    def of(cls, agent: AgentSettings, name: str, description: str | None, mode: SandboxMode) -> "SubAgent":
        if mode not in get_args(SandboxMode):
            raise SetupError(f"sandbox must be 'own', 'shared' or 'fork'. It is {mode!r}.")
        about = description or f"Hand a task to the agent {agent.name}."
        if mode != "own" or agent.sandbox:
            about += f"\n{WHAT_IT_SEES[mode]}"
        executor = partial(_delegate, agent, name, mode)
        return cls(name, about, Assignment, executor, parallel=True, agent=agent, mode=mode)

    @property
    def has_sandbox(self) -> bool:
        return self.mode != "own" or self.agent.sandbox is not None

    def for_code(self) -> Tool:
        output = returned_by(self.agent.output_type) or "Any"
        returns = f"Result(status: str, answer: str, output: {output}, files: list[str], error: str | None)"
        return replace(
            self, parameters=AssignmentFromCode if self.has_sandbox else Assignment, returns=returns
        )


def check_tree(agent: AgentSettings, *, has_sandbox: bool, depth_left: float) -> None:
    """Agents never change, so what is wrong with a tree can be found before any of it runs."""
    for child in (each for each in agent.tools or () if isinstance(each, SubAgent)):
        if depth_left < 1:
            raise SetupError(
                f"The sub-agent {child.name!r} is nested too deep. Raise the session's max_depth."
            )
        if child.has_sandbox and not has_sandbox:
            raise SetupError(
                f"The sub-agent {child.name!r} has a sandbox but its parent {agent.name!r} has none, so its files "
                "would have nowhere to go. Give the parent a sandbox, or the child tools=[]."
            )
        check_tree(child.agent, has_sandbox=child.has_sandbox, depth_left=depth_left - 1)


async def _delegate(
    agent: AgentSettings, name: str, mode: SandboxMode, assignment: Assignment, context: ToolContext
) -> ToolResult:
    assert isinstance(context, CallContext)
    parent = context.state
    label = parent.run.labels.pop(context.call.id if context.call else "", None) or parent.new_label(name)
    kernel = context.kernel if isinstance(context, CellContext) else None
    io = io_for(mode, agent.sandbox, parent.sandbox, assignment.input_files, label, kernel)
    if isinstance(io, ForkedSandboxIO):
        strictest = min(agent.profile_inputs, profile_mode(parent), key=get_args(ProfileMode).index)
        io = replace(io, profile_mode=strictest)
    async with parent.shared.slots[parent.depth]:
        if reason := parent.run.tracker.exceeded():
            raise ToolError(f"{name} was not started. {reason}")
        given = getattr(assignment, "variables", None)
        variables = await anyio.to_thread.run_sync(encode_variables, given) if given else None
        session = Session(agent, io, parent.shared, caller=context, label=label, variables=variables)
        try:
            async with session:
                result = await session.run(assignment.task)
        except SetupError as error:
            raise ToolError(f"{name} was not started. {error}") from error
        except BaseException:
            if session.result:  # cancelled, so no result will carry this to the parent
                parent.run.metadata.setdefault(name, []).append(session.result)
            raise
    output = result.finish_params if agent.finish_tool else result.output
    value = ChildResult(result.status, result.answer, output, list(map(str, result.files)), result.error)
    return ToolResult(_report(label, result), result, is_error=result.status != "finished", value=value)


def io_for(
    mode: str,
    provider: CodeExecToolProvider | None,
    parent: Sandbox | None,
    inputs: list[str],
    label: str,
    kernel: KernelCopy | None = None,
) -> SessionIO:
    if parent and mode == "shared":
        return SharedSandboxIO(parent, inputs)
    if parent and mode == "fork":
        return ForkedSandboxIO(parent, provider or provider_of(parent), inputs, label, kernel)
    if parent and provider:
        return OwnSandboxIO(parent, provider, inputs, label)
    if inputs:
        raise ToolError(
            f"{label.rpartition('-')[0]} has no sandbox, so it takes no files. Put what it needs in the task."
        )
    return HostIO(None, None, None)


def _last_findings(result: RunResult) -> list[str]:
    """What a child that gave no answer said last. At a limit, it had no turn to speak of its last results."""
    messages = [message for stretch in result.history for message in stretch]
    titles = {"assistant": "Its last words"}
    if result.status in ("max_turns", "budget_exceeded"):
        titles["tool"] = "Its last tool results"
    lines = []
    for role, title in titles.items():
        texts = [each.content for each in messages if each.role == role and each.content.strip()]
        if last := list(dict.fromkeys(reversed(texts)))[:3]:
            lines += [f"{title}:", *(clip(text, MAX_LAST_WORDS) for text in reversed(last))]
    return ["It gave no answer. What follows is incomplete, and may be wrong.", *lines] if lines else []


def _report(label: str, result: RunResult) -> str:
    lines = [f"{label} ended with status: {result.status}", result.error or ""]
    if result.answer is not None:
        lines.append(f"Answer: {clip(result.answer, MAX_ANSWER)}")
    else:
        lines += _last_findings(result)
    if result.files:
        lines += ["Its files, now in your workspace:", *(f"- {path}" for path in result.files[:FILES_NAMED])]
    if len(result.files) > FILES_NAMED:
        lines.append(f"- and {len(result.files) - FILES_NAMED:,} more")
    if result.omitted:
        lines.append(f"Not handed over: {list_omissions(result.omitted)}")
    return "\n".join(filter(None, lines))
