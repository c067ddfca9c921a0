"""Going on with a recorded session: the journal gives back the conversation, and a new sandbox is rebuilt."""

from datetime import UTC, datetime
from functools import partial

import anyio

from roundpen.core.errors import SetupError
from roundpen.core.events import AgentResumed, Notice
from roundpen.core.text import clip
from roundpen.core.validation import StrPath
from roundpen.recording.inputs import SameInputs
from roundpen.recording.recorder import BundleRecorder
from roundpen.recording.resume.finished import FinishedRun
from roundpen.recording.resume.sandbox import Rebuilder
from roundpen.recording.resume.state import ResumeState, renew_instructions, unfinished_turn
from roundpen.runs.bundle import RunBundle
from roundpen.runs.evidence import Evidence
from roundpen.runs.recorded_claims import events_with_claims
from roundpen.runs.tracing import Tracer
from roundpen.runs.transcript import Transcript, read_transcript
from roundpen.sandbox.kernel import NEVER_COPIED
from roundpen.sandbox.sandbox import Sandbox
from roundpen.session.io import PreparedSandbox
from roundpen.session.prompts import list_omissions
from roundpen.session.settings import AgentSettings, SessionOptions
from roundpen.session.state import AgentState
from roundpen.tools.stubs import instructions_for


class ResumingRecorder(BundleRecorder):
    """Appends to the bundle that it resumes."""

    _inputs: SameInputs

    def __init__(self, path: StrPath, options: SessionOptions) -> None:
        self.bundle = RunBundle.as_stored(path)
        self.bundle.check_is_complete("resumed")
        if options.redaction != "none":
            raise SetupError(
                "This run was recorded in full, so it cannot go on redacted. Start a new one, or pass "
                "redaction='none'."
            )
        super().__init__(self.bundle.path, options, exact=True)
        self.run_id = self.bundle.manifest.run_id
        #: The agents that were at work, by path, until each is opened again.
        self._waiting: dict[str, Transcript] = {}

    def io_for(self, agent: AgentSettings, options: SessionOptions) -> SameInputs:
        manifest, input_files = self.bundle.manifest, options.input_files
        if manifest.agent != agent.name:
            raise SetupError(
                f"This is a run of the agent {manifest.agent!r}, so {agent.name!r} cannot resume it."
            )
        if manifest.sandbox and not agent.sandbox:
            raise SetupError("This run had a sandbox, so the agent that resumes it needs one.")
        # There were no inputs, or the run died before it had them.
        if input_files is None and not (manifest.inputs or manifest.empty_input_folders):
            input_files = (manifest.request or {}).get("inputs")
            if input_files and not self.bundle.is_own:
                raise SetupError(
                    "This run stopped before it had read its inputs. Name them, with -i or input_files."
                )
        self._inputs = SameInputs(agent.sandbox, self.bundle, input_files, options.output_dir)
        return self._inputs

    async def agent_opened(self, state: AgentState, opened: PreparedSandbox) -> None:
        await self._prepare(state)
        if past := self._waiting.pop(state.path, None):
            await self._resume(state, past, opened)
        if state.parent is None:  # new inputs are put on record only once the sandbox has taken them
            self._update(resumed_at=(*self._manifest.resumed_at, datetime.now(UTC)))
            await self._record_sandbox(state, opened)

    async def _start(self, root: AgentState) -> None:
        past = await anyio.to_thread.run_sync(self._reopen, root.shared.evidence)
        self._tracer = Tracer(self.run_id, self._for_spans, self._manifest.trace_id)
        self._inputs.manifest = self._manifest
        if not (past and (past.tasks or past.actions)):
            return
        self._turns, self._actions = past.position
        self._last_task, self._task = past.runs[-1].number if past.runs else 0, 0
        self._waiting[past.path], self._inputs.turns_so_far = past, len(past.turns)
        root.run.tracker.carry(past.spent.usage, past.spent.tool_calls, past.spent.seconds)
        end, outputs = past.end, self._manifest.outputs_of(self._last_task)
        # A run whose outputs did not all reach the bundle has to make them again.
        if end and end.status == "finished" and past.turns and len(outputs) >= len(end.files):
            if root.agent.output_type is not None and any(
                call.text("variable") for call in past.turns[-1].calls
            ):
                return  # its result is a variable, which only the kernel has
            self.finished = FinishedRun(self.bundle, past, self._last_task, end, self._inputs)
            ResumeState(past, None).restore(root)
            if self._manifest.status != "finished":  # it was killed just as it finished
                self._update(status="finished", finished_at=datetime.fromtimestamp(end.time, UTC))

    def _reopen(self, evidence: Evidence) -> Transcript | None:
        self._writer.reopen()
        # Another process may have changed the bundle before this one held the lock.
        self.bundle = RunBundle.as_stored(self.folder)
        stored = self._manifest = self.bundle.manifest
        journal = list(events_with_claims(self.bundle, evidence))
        for event in journal:
            self._take_in(event)
        self._manifest = self._saved = stored
        if stored.status == "running":
            self._update(status="interrupted")
        return read_transcript(journal)

    async def _resume(self, state: AgentState, past: Transcript, opened: PreparedSandbox) -> None:
        sandbox, turn = state.sandbox, unfinished_turn(past)
        notice = renew_instructions(past, state)
        state.emit(
            AgentResumed,
            model=state.agent.client.model_slug,
            sandbox=dict(sandbox.details) if sandbox else None,
            call_id=past.start.call_id,
            instructions=past.instructions,
            system_message=past.new_system_message,
            stubs=state.stubs,
        )
        if notice:
            state.emit(Notice, text=notice)
        for call in turn.all_calls if turn else ():
            if call.start and not call.end:
                self._audit.write_unfinished(call.start)
            if call.child and call.child.runs and not call.has_run:
                self._waiting[call.child.path] = call.child
        if state.parent:
            state.run.tracker.carry(past.spent.usage, past.spent.tool_calls, past.spent.seconds)
        try:
            resume_state = (
                await self._rebuild(state, past, sandbox, opened) if sandbox else ResumeState(past, None)
            )
        except OSError as error:
            raise SetupError(f"Cannot put the run's files back in the new sandbox: {error}") from error
        state.resume = resume_state.resume
        resume_state.restore(state)

    async def _rebuild(
        self, state: AgentState, past: Transcript, sandbox: Sandbox, opened: PreparedSandbox
    ) -> ResumeState:
        """Rebuild the sandbox, and tell the user and the model how it differs from the old one."""
        files, inputs = sandbox.files, None if state.parent else self._inputs
        baseline, rebuilder = await files.snapshot(), Rebuilder(self.bundle, state, inputs)
        await rebuilder.rebuild(past, sandbox, self._checkpointers.get(state.path))
        differences = rebuilder.differences
        notices = list(differences)
        if rebuilder.calls_redone:
            notices.append(
                "The calls since the last checkpoint were repeated, so values that they took from chance or from "
                "the clock may have changed."
            )
        if inputs:
            self._provenance.seen = await files.snapshot()
            baseline |= inputs.unchanged_in(self._provenance.seen)
            sandbox.files.originals.update(file.source for file in self._manifest.inputs if file.source)
            notices += self._about_new_inputs(past, opened)
        for text in notices:
            state.emit(Notice, text=text)
        is_planned = self.parent or (past.end and past.end.status == "finished")
        cause = "The conversation" if is_planned else "The run was interrupted, and"
        opening = (
            f"{cause} goes on in a new sandbox. Your files in {sandbox.workspace} and your "
            f"Python variables are back{', apart from what follows' if differences else ''}. Background processes, "
            f"installed packages and files elsewhere may be gone. {NEVER_COPIED}"
        )
        if {stub.name for stub in state.stubs} != {stub.name for stub in past.stubs}:
            notices.append(instructions_for(state.stubs) if state.stubs else "Code can no longer call tools.")
        state.briefing = " ".join([opening, *notices])
        turn = unfinished_turn(past)
        cells = {
            call.request.id: partial(rebuilder.for_interrupted_cell, past, call, sandbox)
            for call in (turn.calls if turn else ())
            if call.cell_calls and not call.has_ended
        }
        return ResumeState(past, baseline, has_differences=bool(differences), interrupted_cells=cells)

    def _about_new_inputs(self, past: Transcript, opened: PreparedSandbox) -> list[str]:
        """Inputs from an earlier resume are named too, if the model has had no turn since."""
        turns = self._inputs.turns_so_far
        entries = [entry for _, entry in self._inputs.by_turn[turns]] if turns else self._inputs.added
        told = {name for each in past.actions if each.action.kind == "files" for name in each.action.names}
        paths = [entry.path for entry in entries if entry.kind == "file" and entry.path not in told]
        if not (names := ", ".join(map(repr, paths))):
            return []
        sentences = [f"These new input files are in the workspace: {clip(names, 2000)}."]
        if opened.inputs.omitted:
            sentences.append(f"Left out of the inputs: {list_omissions(opened.inputs.omitted)}.")
        return sentences
