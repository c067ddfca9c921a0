"""Running recorded calls again, with no model: all of them for a replay, those since a checkpoint for a resume."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass

import anyio

from roundpen.backends.provider import CodeExecToolProvider, provider_of
from roundpen.core.errors import SandboxLostError, SetupError
from roundpen.core.events import RunFinished
from roundpen.core.messages import ToolCall, ToolMessage
from roundpen.runs.bundle import VARIABLES, RunBundle, sha256_of
from roundpen.runs.transcript import Action, Call, Transcript, Turn
from roundpen.sandbox.files.output_plans import plan_for_ending
from roundpen.sandbox.files.systems import Snapshot
from roundpen.sandbox.results import Transfer
from roundpen.sandbox.sandbox import Sandbox
from roundpen.session.io import SessionIO
from roundpen.session.settings import MAX_CHILDREN
from roundpen.session.subagents.tool import Assignment, io_for
from roundpen.tools.base import ToolContext, ToolResult, failure_of
from roundpen.tools.code import CODE_TOOLS
from roundpen.tools.long_results import cut_to_size

TOOLS = {tool.name: tool for tool in CODE_TOOLS}
#: What differs between two runs of the same code: scratch files, timings, cell numbers and addresses.
#: A path is looked for only from the start of a word, which keeps the time linear in the word's length.
INCIDENTAL = re.compile(
    r"(?<!\S)\S*/roundpen-\w{8}(/output-\w+)?|ran for [\d.]+ s|<cell \d+>|at 0x[0-9a-fA-F]+"
)


@dataclass(frozen=True)
class Redone:
    """A call that was run again, with its `recorded` result and its new one. It `is_stale` if it uses old results."""

    agent: str
    turn: int
    call: ToolCall
    recorded: ToolMessage
    result: ToolResult
    duration: float
    is_stale: bool = False

    @property
    def is_same(self) -> bool:
        texts = {INCIDENTAL.sub("", text) for text in (self.recorded.content, self.result.text)}
        return self.recorded.is_error == self.result.is_error and (
            len(texts) == 1 or self.call.name == "view_image"
        )


class CallReplayer(ABC):
    """Only the sandbox's own tools and sub-agents are run. Any other tool acts on the world, and has done so."""

    @abstractmethod
    def provider_for(self, child: Transcript) -> CodeExecToolProvider | None:
        """A sub-agent's kind of sandbox. None is its parent's."""

    @abstractmethod
    def redone(self, call: Redone) -> None: ...

    @abstractmethod
    def not_repeatable(self, reason: str) -> None:
        """A call was not run, because the record does not hold it whole."""

    def passed_over(self, agent: Transcript, call: ToolCall) -> None:  # noqa: B027
        """A call of another tool was not run."""

    async def head_start(self, child: Transcript, sandbox: Sandbox) -> int:
        """Put what is known of a sub-agent's work in its new sandbox, and return how many turns that covers."""
        return 0

    async def redo(self, agent: Transcript, turns: Sequence[Turn], sandbox: Sandbox) -> None:
        for turn in turns:
            for calls in _as_they_ran(turn):
                if children := [(call.child, call.request) for call in calls if call.child]:
                    await self._redo_children(children, sandbox)
                else:
                    await self._redo_call(agent, turn, calls[0], sandbox)

    async def redo_action(
        self, bundle: RunBundle, agent: Transcript, action: Action, sandbox: Sandbox
    ) -> None:
        """Do again what the user did. The files that they added come with the inputs."""
        done = action.action
        if done.kind == "variables":
            path = bundle.file(f"{VARIABLES}/{done.sha256}")
            if path and await anyio.to_thread.run_sync(sha256_of, path) == done.sha256:
                await sandbox.kernel.set([await anyio.Path(path).read_bytes()])
            else:
                self.not_repeatable(
                    f"These variables were passed in, but are not on record: {', '.join(done.names)}. "
                    "They held an API key, or the record is damaged."
                )
        elif done.is_altered:
            self.not_repeatable(
                "A cell of the user's was not run again, because an API key was taken out of it."
            )
        elif done.code is not None and done.result:
            call = ToolCall(name="python", arguments={"code": done.code}, id=done.result.call_id)
            await self._run_again(agent, action.after_turns, call, done.result, sandbox)

    async def _run_again(
        self, agent: Transcript, turn: int, call: ToolCall, recorded: ToolMessage, sandbox: Sandbox
    ) -> None:
        started = time.monotonic()
        result = await cut_to_size(await _execute(call, agent.path, sandbox), sandbox)
        self.redone(Redone(agent.path, turn, call, recorded, result, time.monotonic() - started))

    async def _redo_call(self, agent: Transcript, turn: Turn, recorded: Call, sandbox: Sandbox) -> None:
        call = recorded.request
        if call.name in TOOLS and recorded.is_altered:
            self.not_repeatable(
                f"The {call.name} call of {agent.path} in turn {turn.number} was not run again, because its record "
                "has [key] in the place of a text that was also an API key."
            )
        elif call.name in TOOLS and recorded.end:
            await self._run_again(agent, turn.number, call, recorded.end.result, sandbox)
        elif call.name not in agent.finish_tools:
            self.passed_over(agent, call)

    async def _redo_children(self, children: Sequence[tuple[Transcript, ToolCall]], parent: Sandbox) -> None:
        """They ran at once, so each gets its files before any has handed its own back."""
        children_io = [
            (child, self._io(child, call, parent))
            for child, call in children
            if child.start.sandbox is not None
        ]
        async with AsyncExitStack() as stack:
            sandboxes = [(await stack.enter_async_context(each.open())).sandbox for _, each in children_io]
            for (child, io), sandbox in zip(children_io, sandboxes, strict=True):
                assert sandbox
                baseline = await sandbox.files.snapshot()
                done = await self.head_start(child, sandbox)
                await self.redo(child, child.turns[done:], sandbox)
                await hand_over(child.end, io, sandbox, baseline)

    def _io(self, child: Transcript, call: ToolCall, parent: Sandbox) -> SessionIO:
        try:
            inputs = Assignment.model_validate(call.arguments).input_files
        except ValueError:
            raise SetupError(f"The record of the call to {child.name!r} is damaged.") from None
        provider = self.provider_for(child) or provider_of(parent)
        return io_for(child.start.handoff or "own", provider, parent, inputs, child.name)


async def hand_over(end: RunFinished | None, io: SessionIO, sandbox: Sandbox, baseline: Snapshot) -> Transfer:
    files = sandbox.files
    return await io.hand_over(await plan_for_ending(files, end.named if end else (), baseline), files)


def _as_they_ran(turn: Turn) -> list[list[Call]]:
    """Each call by itself, but for neighbouring sub-agents that had all started before any of them ended."""

    def overlaps(earlier: Call, later: Call) -> bool:
        first, second = earlier.child, later.child
        return bool(first and first.end and second and second.start.time < first.end.time)

    groups: list[list[Call]] = []
    for call in turn.calls_that_ran:
        if groups and len(groups[-1]) < MAX_CHILDREN and all(overlaps(each, call) for each in groups[-1]):
            groups[-1].append(call)
        else:
            groups.append([call])
    return groups


async def _execute(call: ToolCall, agent_path: str, sandbox: Sandbox) -> ToolResult:
    tool, context = TOOLS[call.name], ToolContext(sandbox=sandbox, agent_path=agent_path, budget=None)
    try:
        return await tool.execute(tool.validate(call.arguments), context)
    except SandboxLostError:
        raise
    except Exception as error:
        return failure_of(call.name, error)
