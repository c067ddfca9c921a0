"""An agent's settings. What runs them is imported with the first session, which keeps importing this quick."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import anyio

from roundpen.agent.finish import DEFAULT_FINISH
from roundpen.core.budget import Budget
from roundpen.core.client import LLMClient
from roundpen.core.errors import SetupError
from roundpen.core.messages import ToolCall
from roundpen.core.tools import Tool, ToolProvider, check_name, check_unique
from roundpen.sandbox.backends.local.provider import LocalCodeExecToolProvider
from roundpen.sandbox.code_tools import CODE_TOOLS
from roundpen.sandbox.provider import CodeExecToolProvider
from roundpen.sandbox.sandbox import StrPath

if TYPE_CHECKING:
    from roundpen.agent.config import ConfigSource
    from roundpen.agent.delegation import SandboxMode
    from roundpen.agent.result import RunResult
    from roundpen.agent.session import Session, Task
    from roundpen.core.events import Listener
    from roundpen.runs.manifest import Redaction

MAX_DEPTH, MAX_CHILDREN = 5, 16


@dataclass(frozen=True, eq=False)
class Agent:
    """A model and its tools. It holds settings only, so any number of its sessions can run at once.

    - `tools`: tools, sub-agents, tool providers and at most one sandbox. None is an isolated local sandbox.
    - `system_prompt`: your instructions, added to what the model is told of its conditions.
    - `finish_tool`: a tool whose parameters are the typed result. It may refuse them by raising `ToolError`.
    - `approve`: is given each call before it runs, sub-agents' too. True allows it; a string is the reason
      for refusing.
    - `context_summarization_cutoff`: the share of the context window past which older turns are summarised.
    - `text_only_tool_responses`: send a tool's images in a user message, as most providers require.
    - `redaction`: what its sessions leave out of their records, unless they are told otherwise. The
      strictest mode among an agent and its sub-agents holds for all of them.
    """

    client: LLMClient
    name: str
    _: KW_ONLY
    tools: Sequence[Tool | ToolProvider] | None = None
    system_prompt: str | None = None
    max_turns: int = 30
    finish_tool: Tool | None = None
    budget: Budget | None = None
    approve: Callable[[ToolCall], bool | str | Awaitable[bool | str]] | None = None
    context_summarization_cutoff: float = 0.7
    run_sync_in_thread: bool = True
    text_only_tool_responses: bool = True
    redaction: Literal["none", "metadata_only", "strict"] | None = None

    def __post_init__(self) -> None:
        check_name("agent", self.name)
        if not callable(getattr(self.client, "generate", None)):
            raise SetupError(
                f"{self.client!r} is not a model client. Pass one, such as ChatCompletionsClient(...)."
            )
        if not isinstance(self.max_turns, int) or self.max_turns < 1:
            raise SetupError(f"max_turns must be a whole number, 1 or more. It is {self.max_turns!r}.")
        if not 0 < self.context_summarization_cutoff <= 1:
            raise SetupError("context_summarization_cutoff is a share of the window: above 0, and at most 1.")
        if not isinstance(self.budget, Budget | None):
            raise SetupError(f"budget must be a Budget, such as Budget(cost=5). It is {self.budget!r}.")
        if not isinstance(self.tools, Iterable | None):
            raise SetupError("tools must be a list, even of one: tools=[...].")
        _check_callback("approve", self.approve)
        tools = (LocalCodeExecToolProvider(),) if self.tools is None else tuple(self.tools)
        object.__setattr__(self, "tools", tools)
        _check_tools(tools, self.finish_tool or DEFAULT_FINISH)

    @staticmethod
    def from_config(source: ConfigSource, /, **overrides: Any) -> Agent:
        """The agent that a YAML, JSON or TOML file or a mapping describes.

        `overrides` win over it. They are its keys, and what no file can hold: `client`, `approve`, `ask`,
        `finish_tool`, and objects for `sandbox` and `tools`.
        """
        from roundpen.agent.config import agent_from_config

        return agent_from_config(source, overrides)

    @property
    def sandbox(self) -> CodeExecToolProvider | None:
        """The one among its tools, if there is one."""
        return next((each for each in self.tools or () if isinstance(each, CodeExecToolProvider)), None)

    def session(
        self,
        *,
        input_files: StrPath | Iterable[StrPath] | None = None,
        output_dir: StrPath | None = None,
        runs_dir: StrPath | None = None,
        resume: StrPath | None = None,
        redaction: Redaction | None = None,
        trace_redaction: Redaction = "metadata_only",
        checkpoints: bool = True,
        on_event: Listener | None = None,
        max_depth: int = MAX_DEPTH,
        max_children: int = MAX_CHILDREN,
    ) -> Session:
        """A conversation with a sandbox of its own, to use with `async with`.

        `input_files` are paths, folders and globs. Sub-agents may be nested `max_depth` deep, and
        `max_children` of them may be alive at each depth.

        With `runs_dir` it writes a run bundle there, less what `redaction` leaves out. Spans get the stricter
        of that and `trace_redaction`. `resume` is a bundle to go on with, and to write to.
        """
        from roundpen.agent.delegation import check_tree
        from roundpen.agent.exchange import HostExchange
        from roundpen.agent.records.recorder import Recorder, redaction_of
        from roundpen.agent.session import Session
        from roundpen.agent.state import Tree

        _check_callback("on_event", on_event)
        check_tree(self, has_sandbox=self.sandbox is not None, depth_left=max_depth)
        modes: dict[str, Any] = {
            "redaction": redaction or redaction_of(self),
            "trace_redaction": trace_redaction,
        }
        recorder: Recorder
        exchange: HostExchange
        if resume is not None:
            from roundpen.agent.records.resuming import ResumingRecorder

            recorder = ResumingRecorder(resume, checkpoints=checkpoints, **modes)
            exchange = recorder.exchange(self, input_files, output_dir)
        elif runs_dir is not None:
            from roundpen.agent.records.recording import BundleRecorder

            recorder = BundleRecorder(runs_dir, checkpoints=checkpoints, **modes)
            exchange = recorder.exchange(self, input_files, output_dir)
        else:
            exchange, recorder = HostExchange(self.sandbox, input_files, output_dir), Recorder(**modes)
        return Session(
            self, exchange, Tree(max_depth, max_children, [on_event] if on_event else [], recorder)
        )

    def run_sync(self, task: Task | None = None, **session_options: Any) -> RunResult:
        """Open a session, run one task and close it. It has an event loop of its own, so it works anywhere."""
        session = self.session(**session_options)

        async def run() -> RunResult:
            async with session:
                return await session.run(task)

        with anyio.from_thread.start_blocking_portal() as portal:
            return portal.call(run)

    def to_tool(
        self,
        *,
        description: str | None = None,
        system_prompt: str | None = None,
        sandbox: SandboxMode = "own",
        name: str | None = None,
    ) -> Tool:
        """This agent as a tool for another. `system_prompt` takes the place of its own.

        With `sandbox="own"` it gets a fresh sandbox and the files that the caller names. With "shared" it works
        on the caller's files. With "fork" it gets a copy of the caller's files and Python variables.
        """
        from roundpen.agent.delegation import SubAgent

        agent = self if system_prompt is None else replace(self, system_prompt=system_prompt)
        return SubAgent.of(agent, name or self.name, description, sandbox)


def _check_callback(name: str, callback: object) -> None:
    if not (callback is None or callable(callback)):
        raise SetupError(f"{name} must be a function, or None. It is {callback!r}.")


def _check_tools(tools: Sequence[object], finish: object) -> None:
    for each in (*tools, finish):
        if not isinstance(each, Tool | ToolProvider):
            advice = "Pass agent.to_tool()." if isinstance(each, Agent) else "Decorate a function with @tool."
            raise SetupError(f"{getattr(each, 'name', each)!r} is not a tool. {advice}")
    sandboxes = sum(isinstance(each, CodeExecToolProvider) for each in tools)
    if sandboxes > 1:
        raise SetupError(
            f"An agent has one sandbox, and this has {sandboxes}. Give the others to sub-agents."
        )
    check_unique([*(each for each in (*tools, finish) if isinstance(each, Tool)), *CODE_TOOLS * sandboxes])
