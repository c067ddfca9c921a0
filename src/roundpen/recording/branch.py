"""Starting a new run from an earlier turn of a recorded one.

The branch gets a copy of its parent's record up to that turn, and is then resumed like any other run. So it needs
nothing of its parent's afterwards, and the parent is only ever read.
"""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

import anyio

from roundpen.core import events
from roundpen.core.errors import SetupError
from roundpen.core.events import Event
from roundpen.core.usage import Usage
from roundpen.core.validation import StrPath
from roundpen.recording.inputs import SameInputs
from roundpen.recording.resume.recorder import ResumingRecorder
from roundpen.runs.artifacts import INCOMING, add_outputs
from roundpen.runs.bundle import JOURNAL, VARIABLES, RunBundle, sha256_of
from roundpen.runs.checkpoints import CheckpointStore
from roundpen.runs.manifest import InputFile, OutputFile, new_run_id
from roundpen.runs.recorded_claims import uncut_files
from roundpen.runs.tracing import Tracer
from roundpen.runs.transcript import Transcript, read_transcript
from roundpen.runs.writer import BundleWriter, as_record, cannot_write
from roundpen.session.settings import AgentSettings, SessionOptions
from roundpen.session.state import AgentState


class BranchingRecorder(ResumingRecorder):
    """Writes a new bundle under `runs_dir`, or else beside its parent, when its session opens."""

    parent: RunBundle
    at_turn: int

    def __init__(self, path: StrPath, at_turn: int, options: SessionOptions) -> None:
        super().__init__(path, options)
        self.parent, self.at_turn = self.bundle, at_turn
        self._inherited = journal_until(list(self.parent.events()), at_turn)
        runs_dir = os.path.expanduser(options.runs_dir or self.parent.path.parent)
        self.run_id = new_run_id()
        self.run_dir = self.folder = Path(os.path.abspath(runs_dir), self.run_id)
        self._writer = BundleWriter(self.folder, self.redactor)

    def io_for(self, agent: AgentSettings, options: SessionOptions) -> SameInputs:
        inputs = super().io_for(agent, options)
        self.request = (self.parent.manifest.request or {}) | {"output_dir": inputs.request["output_dir"]}
        return inputs

    async def _start(self, root: AgentState) -> None:
        self._tracer = Tracer(self.run_id, self._for_spans)
        await anyio.to_thread.run_sync(self._create, root)
        await super()._start(root)

    def _create(self, root: AgentState) -> None:
        parent, past = self.parent.manifest, read_transcript(self._inherited)
        assert past
        self._create_bundle(root)
        try:
            branched = events.RunBranched(agent=past.path, parent=parent.run_id, turn=self.at_turn)
            for event in (*map(_free_of_charge, self._inherited), branched):
                self._writer.append(JOURNAL, as_record(event))
            if failure := self._writer.flush():
                raise failure
            self._copy_named_files()
            self._copy_outputs(past)
            later = {file.path for file in parent.inputs if not self._was_there(file)}
            CheckpointStore(self.folder, root.path).copy_from(self.parent, past.position, without=later)
            self._update(
                inputs=tuple(filter(self._was_there, parent.inputs)),
                empty_input_folders=tuple(filter(self._was_there, parent.empty_input_folders)),
                status=past.end.status if past.end else "cancelled",
                finished_at=datetime.now(UTC),
            )
            self._writer.write_manifest(self._manifest)
        except OSError as error:
            shutil.rmtree(self.folder, ignore_errors=True)
            raise SetupError(cannot_write(self.folder, error)) from error
        finally:
            self._writer.close()

    def _was_there(self, file: InputFile) -> bool:
        return file.after_turns < max(self.at_turn, 1)

    def _copy_named_files(self) -> None:
        """Copy the stored values that the inherited events name, and the whole texts of their long results."""
        digests = set(re.findall(rb"[0-9a-f]{64}", (self.folder / JOURNAL).read_bytes()))
        for name in (*(f"{VARIABLES}/{each.decode()}" for each in digests), *uncut_files(self._inherited)):
            if source := self.parent.file(name):
                _copy(source, self.folder / name)

    def _copy_outputs(self, past: Transcript) -> None:
        """Add the outputs in the order in which they were saved, so that each replaces what it did then."""
        for task, outputs in _saved_so_far(self.parent, past):
            copied = []
            for output in outputs:
                if (found := self.parent.artifact(output)) and sha256_of(found.path) == output.sha256:
                    _copy(found.path, self.folder / INCOMING / found.name)
                    copied.append(output.model_copy(update={"path": found.name}))
            bundle = RunBundle(self.folder, self._manifest)
            self._update(**add_outputs(bundle, copied, task, self.redactor.without_keys))
            shutil.rmtree(self.folder / INCOMING, ignore_errors=True)


def journal_until(journal: Sequence[Event], turns: int) -> Sequence[Event]:
    """The start of a journal, up to the end of a turn of its root agent. Turns count on through all its tasks."""
    root = read_transcript(journal)
    if root is None or not root.runs:
        raise SetupError("This run has no task, so there is nothing to branch from.")
    if turns > len(root.turns):
        raise SetupError(f"This run has no turn {turns}. Choose one from 0 to {len(root.turns)}.")
    if not root.turns:
        return journal
    turn = root.turns[max(turns - 1, 0)]
    own = [(place, event) for place, event in enumerate(journal) if event.agent == root.path]
    reply = next(place for place, event in own if event is turn.replied)
    if turns == 0:
        return journal[: max(place for place, event in own if place < reply and event.type == "turn_started")]

    # A turn that was interrupted is taken up again, so it may end more than once.
    stop = next(
        (place for place, event in own if place > reply and _starts_more(event, turn.number)), len(journal)
    )
    last = turn.end if turn.end and turn.end.answer is not None else None
    ends = (place for place, event in own if event is last or isinstance(event, events.TurnFinished))
    return journal[: max((place + 1 for place in ends if reply < place < stop), default=stop)]


def _starts_more(event: Event, turn: int) -> bool:
    """Whether an event that follows the reply in the turn of this number is the start of something else."""
    match event:
        case events.TurnStarted():
            return event.turn != turn
        case events.RunStarted(resumed=False) | events.ModelReplied(purpose="turn") | events.TaskUndone():
            return True
    return isinstance(event, events.MessageAdded) and event.action is not None


def _free_of_charge(event: Event) -> Event:
    """The parent has paid for these turns. A branch that counted them too would double every sum over runs."""
    if isinstance(event, events.ModelReplied):
        return event.model_copy(update={"reply": event.reply.model_copy(update={"usage": Usage()})})
    return event.model_copy(update={"usage": Usage()}) if isinstance(event, events.RunFinished) else event


def _saved_so_far(parent: RunBundle, past: Transcript) -> Iterator[tuple[int, list[OutputFile]]]:
    """The outputs of each task that had ended, with its number, and of each of the user's cells, with 0."""
    manifest, done = parent.manifest, 0
    for run in past.runs:
        for action in range(done + 1, run.position.actions + 1):
            yield 0, [file for file in manifest.outputs_of(0) if file.action == action]
        done = run.position.actions
        # The outputs of a last task that stopped short may be those of a later resume.
        if run is not past.last_run or (run.end and run.end.answer is not None):
            yield run.number, manifest.outputs_of(run.number)


def _copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(source, destination)
