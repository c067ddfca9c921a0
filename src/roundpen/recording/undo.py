"""Taking back the last task of a recorded run. The journal gains a line, and a resume does the rest."""

import shutil
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path

from roundpen.core.errors import SetupError
from roundpen.core.events import TaskUndone
from roundpen.runs.artifacts import withdraw_outputs
from roundpen.runs.bundle import ARTIFACTS, JOURNAL, RunBundle, sha256_of
from roundpen.runs.checkpoints import CheckpointStore
from roundpen.runs.manifest import InputFile, OutputFile
from roundpen.runs.redaction import Redactor
from roundpen.runs.transcript import Transcript, read_transcript
from roundpen.runs.writer import BundleWriter
from roundpen.sandbox.files.output_folder import OutputFolder


def transcript_to_undo(bundle: RunBundle) -> Transcript:
    bundle.check_is_complete("undone")
    root = read_transcript(bundle.events())
    if root is None or not root.runs:
        raise SetupError("There is no task to undo.")
    return root


def undo_last_task(folder: Path) -> str:
    """Return the task that was undone. This blocks."""
    with closing(BundleWriter(folder, Redactor("none"))) as writer:
        writer.reopen()
        bundle = RunBundle.as_stored(folder)
        root = transcript_to_undo(bundle)
        *kept, undone = root.runs

        def is_undone(file: OutputFile) -> bool:
            return file.run == undone.number or file.action > undone.position.actions

        def no_later(file: InputFile) -> InputFile:
            return file.model_copy(update={"after_turns": min(file.after_turns, undone.position.turns)})

        # If the process dies after this, the run still has its task, and only has more calls to run again.
        CheckpointStore(folder, root.path).go_back(undone.position)
        writer.append(JOURNAL, TaskUndone(agent=root.path, task=undone.start.task).model_dump(mode="json"))
        if failure := writer.flush():
            raise failure
        end = kept[-1].end if kept else None
        fields = {
            "inputs": tuple(map(no_later, bundle.manifest.inputs)),
            "empty_input_folders": tuple(map(no_later, bundle.manifest.empty_input_folders)),
            "status": end.status if end else "cancelled",
            "error": end and end.error,
        }
        after = RunBundle(
            folder, bundle.manifest.model_copy(update=fields | withdraw_outputs(bundle, is_undone))
        )
        writer.write_manifest(after.manifest)
    if bundle.is_own:  # the paths in any other could lead anywhere
        cells = (each for each in root.actions[undone.position.actions :] if each.action.kind == "code")
        deliveries = [(each.event.time, each.action.names) for each in cells]
        deliveries += [(undone.end.time, undone.end.files)] if undone.end else []
        # What was delivered before a branch started belongs to its parent.
        started = bundle.manifest.started_at.timestamp()
        paths = {path for time, saved in deliveries if time >= started for path in saved}
        outputs = filter(is_undone, (*bundle.manifest.outputs, *bundle.manifest.earlier_outputs))
        _restore_output_folder(paths, list(outputs), after)
    return undone.start.task


def _restore_output_folder(paths: Iterable[str], undone: Sequence[OutputFile], after: RunBundle) -> None:
    """Move undone outputs aside, and put back what they replaced. A file that was edited since stays."""
    folders: dict[Path, OutputFolder] = {}
    for path in map(Path, paths):
        if path.is_relative_to(after.path) or not path.is_file():
            continue
        digest = sha256_of(path)
        versions = [each for each in undone if each.sha256 == digest]
        # An output has another name in the folder if its own belongs to an input.
        if output := max(versions, key=lambda each: path.as_posix().endswith(f"/{each.path}"), default=None):
            top = path.parents[output.path.count("/")]
            folder = folders.setdefault(top, OutputFolder(str(top), (), (), True))
            folder.move_aside(path.relative_to(top).as_posix())
            if previous := after.file(f"{ARTIFACTS}/{output.path}"):
                shutil.copy2(previous, path)
