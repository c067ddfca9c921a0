"""`roundpen export`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from roundpen.cli import options
from roundpen.cli.report import destination, save
from roundpen.core.errors import SetupError
from roundpen.core.text import printable, well_formed
from roundpen.runs.bundle import RunBundle

if TYPE_CHECKING:
    from roundpen.report.tree import AgentNode

SUFFIXES = {"notebook": ".ipynb", "atif": ".atif.json"}


def export(
    run: options.Run,
    form: Annotated[
        Literal["notebook", "atif"],
        Option("--format", help="A Jupyter notebook, or a trajectory that Harbor reads."),
    ] = "notebook",
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="The default is the run's name, in this folder."),
    ] = None,
) -> None:
    """Write a run as a notebook or a trajectory, and print the file's path."""
    from roundpen.report.atif import Trajectory
    from roundpen.report.notebook import build_notebook

    bundle = RunBundle.open(run)
    root = _exportable(bundle)
    path = destination(output or Path(), bundle.path.name + SUFFIXES[form], bundle.path)
    if form == "notebook":
        content = _encode(build_notebook(bundle.manifest, root))
        if output is None and path.exists() and path.read_bytes() != content:
            raise SetupError(f"{path} exists, and may hold your edits. To replace it, name it with --output.")
        save(content, path)
    else:
        folder = path.with_name(f"{path.stem}-images")
        trajectory = Trajectory(bundle.manifest, root, folder.name)
        for name, data in trajectory.images.items():
            save(data, folder / name, anew=True)
        save(_encode(trajectory.document), path)
    print(printable(str(path)))


def _exportable(bundle: RunBundle) -> "AgentNode":
    from roundpen.report.tree import grow

    manifest = bundle.manifest
    if manifest.redaction != "none":
        raise SetupError(
            f"{bundle.path} was recorded with the redaction {manifest.redaction!r}, so it has no code or messages "
            "to export. `roundpen report` shows what it has."
        )
    root = grow(bundle.events())
    if root is None or not root.runs:
        raise SetupError(
            f"{bundle.path} has nothing to export: no task was started. {manifest.error or ''}".strip()
        )
    return root


def _encode(document: dict[str, Any]) -> bytes:
    return well_formed(json.dumps(document, indent=1, ensure_ascii=False) + "\n").encode()
