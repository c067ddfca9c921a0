"""A run as one HTML page."""

from collections.abc import Iterator
from dataclasses import dataclass

from roundpen.report.console import CODE
from roundpen.report.marks import Marks
from roundpen.report.markup import Pictures
from roundpen.report.pages import render_page
from roundpen.report.previews import Previews
from roundpen.runs.bundle import RunBundle
from roundpen.runs.manifest import OutputFile
from roundpen.runs.recorded_claims import events_with_claims
from roundpen.runs.transcript import Transcript, read_transcript

FILES_LISTED = 200


@dataclass(frozen=True)
class Stretch:
    """A part of the run's time that went to the "model" or to the "tools"."""

    kind: str
    turn: int
    seconds: float


def render_report(bundle: RunBundle) -> str:
    """The outputs of a redacted run are only listed: they hold what its record leaves out."""
    manifest, root, pictures = bundle.manifest, read_transcript(events_with_claims(bundle)), Pictures()
    is_redacted, previews = manifest.redaction != "none", Previews.of_bundle(bundle, pictures)
    outputs = list({output.path: output for output in manifest.outputs}.values())
    names = [] if is_redacted else [output.path for output in outputs[:FILES_LISTED]]
    marks = Marks(root, manifest)
    return render_page(
        "run.html",
        manifest=manifest,
        root=root,
        marks=marks,
        is_redacted=is_redacted,
        stretches=list(_stretches(root)) if root else [],
        outputs=outputs,
        previews=previews.of(names, marks),
        earlier_outputs=[
            (output, None if is_redacted else _place_of(output, bundle))
            for output in manifest.earlier_outputs[:FILES_LISTED]
        ],
        pictures_after=lambda task: (
            (lambda address: None) if is_redacted else Previews.of_bundle(bundle, pictures, task).picture
        ),
        embed=pictures.embed,
        files_listed=FILES_LISTED,
        code_of=CODE,
    )


def _place_of(output: OutputFile, bundle: RunBundle) -> str:
    """Where the bundle keeps an output. The page names no key, so it uses the manifest's name for the file."""
    found = bundle.artifact(output)
    return (
        found.path.relative_to(bundle.path).as_posix().removesuffix(found.name) + output.path
        if found
        else "missing"
    )


def _stretches(agent: Transcript) -> Iterator[Stretch]:
    """The time between a crash and the resume, or between two tasks, is in none of them."""
    for turn in (turn for run in agent.runs for turn in run.turns):
        yield Stretch("model", turn.number, turn.model_seconds)
        yield Stretch("tools", turn.number, turn.tool_seconds)
