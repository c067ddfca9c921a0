"""Going on with a recorded session in a new sandbox.

The journal gives back the conversation. A checkpoint gives back the sandbox as it was after some turn, and the
calls that finished since then are run again, so files and variables are always of the same moment.
"""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import anyio

from roundpen.agent.delegation import SubAgent
from roundpen.agent.exchange import HostExchange, Opened
from roundpen.agent.prompts import list_omissions
from roundpen.agent.records.inputs import SameInputs
from roundpen.agent.records.recording import BundleRecorder
from roundpen.agent.records.redoing import Redoer, Redone
from roundpen.agent.records.resumption import Resumption, unfinished_turn
from roundpen.agent.state import State
from roundpen.core.errors import SetupError
from roundpen.core.events import AgentResumed, CallRedone, Notice, Outcome
from roundpen.core.messages import ToolCall
from roundpen.core.text import clip
from roundpen.runs.bundle import RunBundle
from roundpen.runs.checkpoints import CheckpointStore
from roundpen.runs.keeper import Keeper
from roundpen.runs.manifest import Redaction
from roundpen.runs.tracing import Tracer
from roundpen.runs.transcript import Transcript, read_transcript
from roundpen.sandbox.places import SandboxFiles
from roundpen.sandbox.provider import CodeExecToolProvider
from roundpen.sandbox.sandbox import Sandbox, StrPath

if TYPE_CHECKING:
    from roundpen.agent.agent import Agent


class ResumingRecorder(BundleRecorder):
    """Appends to the bundle that it resumes."""

    def __init__(
        self, path: StrPath, *, redaction: Redaction, trace_redaction: Redaction, checkpoints: bool
    ) -> None:
        self.bundle = RunBundle.as_stored(path)
        self.bundle.check_is_complete("resumed")
        if redaction != "none":
            raise SetupError(
                "This run was recorded in full, so it cannot go on redacted. Start a new one, or pass "
                "redaction='none'."
            )
        super().__init__(
            self.bundle.path, exact=True, trace_redaction=trace_redaction, checkpoints=checkpoints
        )
        self.run_id = self.bundle.manifest.run_id
        #: The agents that were at work, by path, until each is opened again.
        self._waiting: dict[str, Transcript] = {}
        self._briefings: dict[str, str] = {}

    def exchange(
        self, agent: "Agent", input_files: StrPath | Iterable[StrPath] | None, output_dir: StrPath | None
    ) -> HostExchange:
        manifest = self.bundle.manifest
        if manifest.agent != agent.name:
            raise SetupError(
                f"This is a run of the agent {manifest.agent!r}, so {agent.name!r} cannot resume it."
            )
        if manifest.sandbox and not agent.sandbox:
            raise SetupError("This run had a sandbox, so the agent that resumes it needs one.")
        if manifest.inputs:
            return SameInputs(agent.sandbox, manifest.inputs, input_files, output_dir)
        # There were none, or the run died before it had them.
        if input_files is None:
            input_files = (manifest.request or {}).get("inputs")
            if input_files and not self.bundle.is_own:
                raise SetupError(
                    "This run stopped before it had read its inputs. Name them, with -i or input_files."
                )
        return HostExchange(agent.sandbox, input_files, output_dir, is_recorded=True)

    async def agent_opened(self, state: State, opened: Opened) -> None:
        await super().agent_opened(state, opened)
        if past := self._waiting.pop(state.path, None):
            await self._resume(state, past)

    @asynccontextmanager
    async def turn(self, state: State) -> AsyncIterator[None]:
        if not state.run.unfinished and (briefing := self._briefings.pop(state.path, None)):
            state.tell_model(briefing)
        async with super().turn(state):
            yield

    async def _start(self, root: State) -> None:
        def reopen() -> Transcript | None:
            self._writer.reopen()
            # Another process may have changed it before this one held the lock.
            stored = self._manifest = RunBundle.as_stored(self.folder).manifest
            journal = list(self.bundle.events())
            for event in journal:
                self._take_in(event)
            self._manifest = stored
            if stored.status == "running":
                self._update(status="interrupted")
            return read_transcript(journal)

        self._expect(await anyio.to_thread.run_sync(reopen))
        self._tracer = Tracer(self.run_id, self._for_spans, self._manifest.trace_id)

    async def _root_opened(self, root: State, opened: Opened) -> None:
        self._update(resumed_at=(*self._manifest.resumed_at, datetime.now(UTC)))
        await super()._root_opened(root, opened)

    def _expect(self, past: Transcript | None) -> None:
        if past and past.run:
            self._waiting[past.path] = past

    async def _resume(self, state: State, past: Transcript) -> None:
        sandbox, turn = state.sandbox, unfinished_turn(past)
        details = dict(sandbox.seat.details) if sandbox else None
        state.emit(
            AgentResumed, model=state.agent.client.model_slug, sandbox=details, call_id=past.start.call_id
        )
        if turn:
            for start in turn.started.values():
                self._audit.write_unfinished(start)
            for call_id in turn.children.keys() - {call.id for call in turn.calls_that_ran}:
                self._expect(turn.children[call_id])
        baseline = await SandboxFiles(sandbox.seat).snapshot() if sandbox else None
        if sandbox:
            try:
                self._briefings[state.path] = await self._rebuild(state, sandbox, past)
            except OSError as error:
                raise SetupError(f"Cannot put the run's files back in the new sandbox: {error}") from error
        state.resumption = Resumption(past, baseline)
        state.resumption.restore(state)

    async def _rebuild(self, state: State, sandbox: Sandbox, past: Transcript) -> str:
        """Bring a new sandbox to where the old one was. Returns what the model has to know of it."""
        checkpointer = self._checkpointers.get(state.path)
        catch_up = _CatchUp(self, state)
        keeper = checkpointer.keeper if checkpointer else None
        done = await catch_up.restore(past, sandbox, keeper)
        if checkpointer:
            checkpointer.turns, checkpointer.is_mid_turn = len(past.turns), unfinished_turn(past) is not None
            await checkpointer.keeper.expect(
                [call for turn in past.turns[done:] for call in turn.calls_that_ran]
            )
        await catch_up.redo(past, past.turns[done:], sandbox)
        if state.parent is None:
            self._provenance.seen = await SandboxFiles(sandbox.seat).snapshot()
        for loss in catch_up.losses:
            state.emit(Notice, text=loss)
        return " ".join(
            [
                f"The run was interrupted, and goes on in a new sandbox. Your files in {sandbox.workspace} and your "
                "Python variables are back. Background processes, installed packages and files elsewhere may be gone.",
                *catch_up.losses,
            ]
        )


@dataclass
class _CatchUp(Redoer):
    """`losses` are sentences on what is not as it was."""

    recorder: ResumingRecorder
    state: State
    losses: list[str] = field(default_factory=list)

    async def restore(self, agent: Transcript, sandbox: Sandbox, keeper: Keeper | None = None) -> int:
        if keeper is None:
            store = CheckpointStore(self.recorder.folder, agent.path)
            start = await SandboxFiles(sandbox.seat).snapshot(exact=True)
            keeper = Keeper(sandbox, start, store, self.recorder.redactor)
        try:
            checkpoint = await anyio.to_thread.run_sync(keeper.store.load)
        except ValueError as error:
            self.state.emit(Notice, text=f"{error}, so the recorded calls of {agent.path} are run again.")
            return 0
        if checkpoint is None or checkpoint.turns > len(agent.turns):
            return 0
        differences = await keeper.restore(checkpoint)
        if checkpoint.left_out:
            self.losses.append(f"These files did not survive: {list_omissions(checkpoint.left_out)}.")
        if agent.path == self.state.path:
            self.losses += differences
        return checkpoint.turns

    async def head_start(self, child: Transcript, sandbox: Sandbox) -> int:
        return await self.restore(child, sandbox)

    def provider_for(self, child: Transcript) -> CodeExecToolProvider | None:
        agent = self.state.agent
        for label in child.path.removeprefix(f"{self.state.path}/").split("/"):
            tools = {each.name: each for each in agent.tools or () if isinstance(each, SubAgent)}
            if (tool := tools.get(label.rpartition("-")[0])) is None:
                return None
            agent = tool.agent
        return agent.sandbox

    def redone(self, call: Redone) -> None:
        outcome: Outcome = "error" if call.result.is_error else "ok"
        self.state.tree.emit(
            CallRedone(agent=call.agent, call=call.call, outcome=outcome, duration=call.duration)
        )
        if not call.is_same and len(self.losses) < 10:
            self.losses.append(
                f"The {call.call.name} call of {call.agent} in turn {call.turn} was run again, and this time gave: "
                f"{clip(call.result.text, 500)!r}."
            )

    def passed_over(self, agent: Transcript, call: ToolCall) -> None:
        loss = f"{call.name} was not called again, so anything that it last put in the sandbox may be gone."
        if loss not in self.losses:
            self.losses.append(loss)
