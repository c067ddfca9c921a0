"""Writing a run in another program's format. A new format is a module beside this one, and a row in `FORMATS`."""

import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from roundpen.core.errors import RoundpenError, RoundpenWarning, SetupError
from roundpen.core.text import printable, well_formed
from roundpen.report.saving import destination, save
from roundpen.runs.bundle import RunBundle
from roundpen.runs.transcript import Transcript, read_transcript

ExportFormat = Literal["notebook", "atif", "script"]


class Export(NamedTuple):
    """A file's contents, and the files that go `beside` it, by their paths from its folder.

    `notes` are what the user should know of it. `failure` says why it cannot be trusted, if it cannot.
    """

    content: bytes
    beside: Mapping[str, bytes] = {}
    notes: Sequence[str] = ()
    failure: str | None = None


#: From a run and the path that it is exported to.
Render = Callable[[RunBundle, Transcript, Path], Export]


class Format(NamedTuple):
    """`render` imports its module itself, since every command reads the names of the formats as it starts.

    It is None for the script, which is tried in a sandbox, and so is rendered by the caller of `export`.
    """

    suffix: str
    render: Render | None
    #: People edit such a file, so a different one is replaced only if the user has named it.
    is_edited: bool = False


def _notebook(bundle: RunBundle, root: Transcript, path: Path) -> Export:
    from roundpen.report.notebook import build_notebook

    return Export(_encode(build_notebook(bundle, root)))


def _atif(bundle: RunBundle, root: Transcript, path: Path) -> Export:
    from roundpen.report.atif import Trajectory

    folder = f"{path.stem}-images"
    trajectory = Trajectory(bundle.manifest, root, folder)
    images = {f"{folder}/{name}": data for name, data in trajectory.images.items()}
    return Export(_encode(trajectory.document), images)


FORMATS: dict[ExportFormat, Format] = {
    "notebook": Format(".ipynb", _notebook, is_edited=True),
    "atif": Format(".atif.json", _atif),
    "script": Format(".py", None, is_edited=True),
}


def export(bundle: RunBundle, name: ExportFormat, output: Path | None, render_script: Render) -> Path:
    if (form := FORMATS.get(name)) is None:
        raise SetupError(f"There is no export format {name!r}. Use {' or '.join(FORMATS)}.")
    root = _exportable(bundle)
    bundle.check_is_complete(f"exported as a {name}", runs_calls=name != "atif")
    path = destination(output or Path(), bundle.path.name + form.suffix)
    made = (form.render or render_script)(bundle, root, path)
    if form.is_edited and output is None and path.exists() and path.read_bytes() != made.content:
        raise SetupError(f"{path} exists, and may hold your edits. To replace it, name it with --output.")
    for relative, content in made.beside.items():
        save(content, path.parent / relative, is_chosen=False)
    save(made.content, path, is_chosen=output is not None)
    for note in made.notes:
        warnings.warn(printable(note), RoundpenWarning, stacklevel=3)
    if made.failure:
        raise RoundpenError(printable(f"{made.failure} It is saved as {path}, and says so too."))
    return path


def _exportable(bundle: RunBundle) -> Transcript:
    manifest = bundle.manifest
    if manifest.redaction != "none":
        raise SetupError(
            f"{bundle.path} was recorded with the redaction {manifest.redaction!r}, so it has no code or messages "
            "to export. `roundpen report` shows what it has."
        )
    root = read_transcript(bundle.events())
    if root is None or not root.runs:
        raise SetupError(
            f"{bundle.path} has nothing to export: no task was started. {manifest.error or ''}".strip()
        )
    return root


def _encode(document: dict[str, Any]) -> bytes:
    return well_formed(json.dumps(document, indent=1, ensure_ascii=False) + "\n").encode()
