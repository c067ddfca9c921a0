"""Writing a run in another program's format. A new format is a module beside this one, and a row in `FORMATS`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from roundpen.core.errors import SetupError
from roundpen.core.text import well_formed
from roundpen.report.saving import destination, save
from roundpen.runs.bundle import RunBundle
from roundpen.runs.transcript import Transcript, read_transcript

ExportFormat = Literal["notebook", "atif"]


class Format(NamedTuple):
    """`render` returns the contents for a path, and saves any files that go beside it.

    It imports its module itself, since every command reads the names of the formats as it starts.
    """

    suffix: str
    render: Callable[[RunBundle, Transcript, Path], bytes]
    #: People edit such a file, so a different one is replaced only if the user has named it.
    is_edited: bool = False


def _notebook(bundle: RunBundle, root: Transcript, path: Path) -> bytes:
    from roundpen.report.notebook import build_notebook

    return _encode(build_notebook(bundle.manifest, root))


def _atif(bundle: RunBundle, root: Transcript, path: Path) -> bytes:
    from roundpen.report.atif import Trajectory

    folder = path.with_name(f"{path.stem}-images")
    trajectory = Trajectory(bundle.manifest, root, folder.name)
    for name, data in trajectory.images.items():
        save(data, folder / name, is_chosen=False)
    return _encode(trajectory.document)


FORMATS: dict[ExportFormat, Format] = {
    "notebook": Format(".ipynb", _notebook, is_edited=True),
    "atif": Format(".atif.json", _atif),
}


def export(bundle: RunBundle, name: ExportFormat, output: Path | None) -> Path:
    if (form := FORMATS.get(name)) is None:
        raise SetupError(f"There is no export format {name!r}. Use {' or '.join(FORMATS)}.")
    root = _exportable(bundle)
    path = destination(output or Path(), bundle.path.name + form.suffix)
    content = form.render(bundle, root, path)
    if form.is_edited and output is None and path.exists() and path.read_bytes() != content:
        raise SetupError(f"{path} exists, and may hold your edits. To replace it, name it with --output.")
    return save(content, path, is_chosen=output is not None)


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
