"""Bringing a new sandbox to where a recorded agent's sandbox was.

A checkpoint gives back the sandbox as it was after some turn, and the calls that finished since then are run
again, so files and variables are always of the same moment.
"""

from dataclasses import dataclass, field

import anyio

from roundpen.backends.provider import CodeExecToolProvider
from roundpen.core.events import CallRedone, Notice, Outcome
from roundpen.core.messages import ToolCall
from roundpen.core.text import clip
from roundpen.recording.checkpointer import Checkpointer, SandboxSnapshotter
from roundpen.recording.inputs import RecordedInputs, is_same_version
from roundpen.recording.rerun import TOOLS, CallReplayer, Redone
from roundpen.recording.resume.finished import plan_recorded_outputs
from roundpen.recording.resume.state import unfinished_turn
from roundpen.runs.bundle import RunBundle
from roundpen.runs.checkpoints import CheckpointStore
from roundpen.runs.transcript import Position, Transcript, Turn
from roundpen.sandbox.files.plans import TransferPlan
from roundpen.sandbox.files.systems import HostFiles
from roundpen.sandbox.files.transfer import copy
from roundpen.sandbox.sandbox import Sandbox
from roundpen.session.prompts import list_omissions
from roundpen.session.state import AgentState
from roundpen.session.subagents.tool import SubAgent

CALLS_NAMED = 10


@dataclass
class Rebuilder(CallReplayer):
    """Rebuilds the sandbox of the agent in `state`. Only the root agent has `inputs` of the host."""

    bundle: RunBundle
    state: AgentState
    inputs: RecordedInputs | None
    calls_redone: int = 0
    _restored: list[str] = field(default_factory=list)
    _about_calls: list[str] = field(default_factory=list)
    _left_out: dict[str, str] = field(default_factory=dict)

    @property
    def differences(self) -> list[str]:
        """Sentences on how the new sandbox is known to differ from the old one."""
        files = [f"These files did not survive: {list_omissions(self._left_out)}."] if self._left_out else []
        calls = list(dict.fromkeys(self._about_calls))
        if (more := len(calls) - CALLS_NAMED) > 0:
            calls[CALLS_NAMED:] = [f"{more:,} more calls could not be repeated as they were."]
        return [*files, *self._restored, *calls]

    async def rebuild(self, past: Transcript, sandbox: Sandbox, checkpointer: Checkpointer | None) -> None:
        done = await self._restore(past, sandbox, checkpointer.snapshotter if checkpointer else None)
        if checkpointer:
            checkpointer.turns, checkpointer.actions = past.position
            checkpointer.is_mid_turn = unfinished_turn(past) is not None
            calls = [call.request for turn in past.turns[done.turns :] for call in turn.calls_that_ran]
            await checkpointer.snapshotter.expect(
                calls + [ToolCall(name="python")] * (done.actions < len(past.actions))
            )
        restored = [
            path for each, _, _ in past.actions[: done.actions] if each.kind == "files" for path in each.names
        ]
        for number in range(done.turns, len(past.turns) + 1):
            if number > done.turns:
                await self.redo(past, [past.turns[number - 1]], sandbox)
            if number and self.inputs:
                await self._put_outputs_back(
                    past.turns[number - 1], sandbox, only_missing=number == done.turns
                )
                await self.inputs.upload_later(number, sandbox, skip=restored)
            for action in (each for each in past.actions[done.actions :] if each.after_turns == number):
                await self.redo_action(self.bundle, past, action, sandbox)

    async def head_start(self, child: Transcript, sandbox: Sandbox) -> int:
        return (await self._restore(child, sandbox, None)).turns

    def provider_for(self, child: Transcript) -> CodeExecToolProvider | None:
        agent = self.state.agent
        for label in child.path.removeprefix(f"{self.state.path}/").split("/"):
            tools = {each.name: each for each in agent.tools or () if isinstance(each, SubAgent)}
            if (tool := tools.get(label.rpartition("-")[0])) is None:
                return None
            agent = tool.agent
        return agent.sandbox

    def redone(self, call: Redone) -> None:
        self.calls_redone += 1
        outcome: Outcome = "error" if call.result.is_error else "ok"
        self.state.shared.emit(
            CallRedone(agent=call.agent, call=call.call, outcome=outcome, duration=call.duration)
        )
        if not call.is_same:
            self._about_calls.append(
                f"The {call.call.name} call of {call.agent} in turn {call.turn} was run again, and this time gave: "
                f"{clip(call.result.text, 500)!r}."
            )

    def passed_over(self, agent: Transcript, call: ToolCall) -> None:
        self._about_calls.append(
            f"{call.name} was not called again, so anything that it last put in the sandbox may be gone."
        )

    def taken_from_record(self, agent: Transcript, call: ToolCall) -> None:
        """The new sandbox is as the old one was, so there is nothing to say."""

    def not_repeatable(self, reason: str) -> None:
        self._about_calls.append(reason)

    async def _restore(
        self, agent: Transcript, sandbox: Sandbox, snapshotter: SandboxSnapshotter | None
    ) -> Position:
        """Put an agent's checkpoint in the sandbox, and return the moment that it is of."""
        if snapshotter is None:
            store = CheckpointStore(self.bundle.path, agent.path)
            start = await sandbox.files.snapshot(exact=True)
            snapshotter = SandboxSnapshotter(sandbox, start, store, self.state.shared.hooks.redactor)
        try:
            checkpoint = await anyio.to_thread.run_sync(snapshotter.store.load)
        except ValueError as error:
            self.state.emit(Notice, text=f"{error}, so the recorded calls of {agent.path} are run again.")
            return Position(0, 0)
        if checkpoint is None or checkpoint.position > agent.position:
            return Position(0, 0)
        differences = await snapshotter.restore(checkpoint)
        self._left_out |= checkpoint.left_out
        if agent.path == self.state.path:
            self._restored += differences
        elif any(
            call.request.name in TOOLS
            for turn in agent.turns[checkpoint.turns :]
            for call in turn.calls_that_ran
        ):
            # The kernel of a sub-agent that has finished matters only to the calls that are run again in it.
            self._restored += [f"In {agent.path}: {each}" for each in differences]
        return checkpoint.position

    async def _put_outputs_back(self, turn: Turn, sandbox: Sandbox, *, only_missing: bool) -> None:
        """After a task's last turn, later tasks must see the files that were delivered, and no others like them."""
        if not (turn.end and turn.end.answer is not None):
            return
        files = sandbox.files
        now = await files.snapshot()
        plan = await anyio.to_thread.run_sync(plan_recorded_outputs, self.bundle, turn.task)
        items = [
            (source, entry)
            for source, entry in plan.items
            if "_git" not in entry.path.split("/")  # the workspace has it under .git
            and (entry.path not in now or not (only_missing or is_same_version(entry, now[entry.path])))
        ]
        for path in (await copy(TransferPlan(items), HostFiles(), files)).paths:
            self._left_out.pop(path, None)
