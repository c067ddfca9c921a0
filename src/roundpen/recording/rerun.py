"""Running recorded calls again, with no model: all of them for a replay, those since a checkpoint for a resume."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AsyncExitStack, nullcontext
from dataclasses import dataclass
from functools import partial

import anyio

from roundpen.backends.provider import CodeExecToolProvider, provider_of
from roundpen.core.errors import SandboxLostError, SetupError
from roundpen.core.events import RunFinished
from roundpen.core.messages import ToolCall, ToolMessage
from roundpen.recording.live_calls import LiveCalls
from roundpen.recording.recorded_calls import InterruptedCalls, RecordedCalls, put_files_back
from roundpen.runs.bundle import VARIABLES, RunBundle, sha256_of
from roundpen.runs.transcript import Action, Call, Transcript, Turn
from roundpen.sandbox.files.output_plans import plan_for_ending
from roundpen.sandbox.files.systems import Snapshot
from roundpen.sandbox.results import Transfer
from roundpen.sandbox.sandbox import Sandbox
from roundpen.session.cell_calls import CellCalls
from roundpen.session.io import SessionIO
from roundpen.session.settings import MAX_CHILDREN
from roundpen.session.subagents.tool import Assignment, io_for
from roundpen.tools.base import ToolContext, ToolResult, failure_of
from roundpen.tools.code import CODE_TOOLS
from roundpen.tools.hints import UNSTEADY_HINT
from roundpen.tools.long_results import cut_to_size

TOOLS = {tool.name: tool for tool in CODE_TOOLS}
#: What differs between two runs of the same code: scratch files, timings, cell numbers and addresses.
#: A path is looked for only from the start of a word, which keeps the time linear in the word's length.
INCIDENTAL = re.compile(
    r"(?<!\S)\S*/roundpen-\w{8}(/output-\w+)?|ran for [\d.]+ s|<cell \d+>|at 0x[0-9a-fA-F]+"
    r"|are not undone: .*"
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
        both = (self.recorded.content, self.result.text)
        texts = {INCIDENTAL.sub("", UNSTEADY_HINT.sub("", text)) for text in both}
        return self.recorded.is_error == self.result.is_error and (
            len(texts) == 1 or self.call.name == "view_image"
        )


class CallReplayer(ABC):
    """Only the sandbox's own tools and sub-agents are run. Any other tool acts on the world, and has done so.

    The calls that a cell makes are answered from the record in `bundle`.
    """

    bundle: RunBundle
    #: Set if tools may really be called where a cell's call is not on record.
    live_calls: LiveCalls | None = None
    #: Whether the inputs differ from the recorded ones, so that a call which saw files might answer otherwise.
    has_new_inputs: bool = False

    @property
    def differences(self) -> list[str]:
        """Sentences on how the new sandbox is known to differ from the old one."""
        return []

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

    def taken_from_record(self, agent: Transcript, call: ToolCall) -> None:
        """A call of another tool was not run, and the sandbox got what the record has for it."""
        self.passed_over(agent, call)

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

    def for_interrupted_cell(
        self, agent: Transcript, cell: Call, sandbox: Sandbox, live: CellCalls | None
    ) -> InterruptedCalls:
        """What answers the calls of a cell that was cut short, when it is taken up again."""

        async def redo_child(call: Call) -> None:
            told = self.differences
            await self._redo_child(call, sandbox)
            bridge.problems += [each for each in self.differences if each not in told]

        bridge = InterruptedCalls(self.bundle, cell.cell_calls, agent.stubs, sandbox, redo_child, live)
        return bridge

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
        if call.name == "python" and agent.stubs:
            result = await self._run_cell(agent, turn, call, sandbox)
        else:
            result = await _execute(call, agent.path, sandbox)
        result = await cut_to_size(result, sandbox)
        self.redone(Redone(agent.path, turn, call, recorded, result, time.monotonic() - started))

    async def _run_cell(self, agent: Transcript, turn: int, cell: ToolCall, sandbox: Sandbox) -> ToolResult:
        calls = [call for call in agent.calls_of(cell) if not (self.has_new_inputs and _saw_files(call))]
        redo_child = partial(self._redo_child, parent=sandbox)
        async with (
            self.live_calls.for_cell(agent, cell.id, sandbox) if self.live_calls else nullcontext() as live
        ):
            bridge = RecordedCalls(self.bundle, calls, agent.stubs, sandbox, redo_child, live)
            result = await _execute(cell, agent.path, sandbox.with_bridge(bridge))
        for call in {each.request.name: each.request for each in calls}.values():
            self.taken_from_record(agent, call)
        for problem in bridge.problems:
            self.not_repeatable(f"In turn {turn} of {agent.path}: {problem}")
        return result

    async def _redo_child(self, call: Call, parent: Sandbox) -> None:
        assert call.child
        await self._redo_children([(call.child, ToolCall(name="", arguments={"task": ""}))], parent)

    async def _redo_call(self, agent: Transcript, turn: Turn, recorded: Call, sandbox: Sandbox) -> None:
        call = recorded.request
        if call.name in TOOLS and recorded.is_altered:
            self.not_repeatable(
                f"The {call.name} call of {agent.path} in turn {turn.number} was not run again, because its record "
                "has [key] in the place of a text that was also an API key."
            )
        elif call.name in TOOLS and recorded.end:
            await self._run_again(agent, turn.number, call, recorded.end.result, sandbox)
        elif recorded.end and recorded.end.stored_files:
            self.taken_from_record(agent, call)
            for problem in await put_files_back(self.bundle, recorded, sandbox):
                self.not_repeatable(problem)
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
                for action in () if done else child.actions:  # the variables that it was handed
                    await self.redo_action(self.bundle, child, action, sandbox)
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


def _saw_files(call: Call) -> bool:
    """Whether a call's result depends on files, which its arguments at most name."""
    if call.child:
        return call.child.start.handoff != "own" or bool(call.child.start.inputs)
    return bool(call.end and call.end.read_sandbox)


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
