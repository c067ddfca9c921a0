"""`roundpen export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import roundpen
from roundpen.cli import options
from roundpen.core.text import printable
from roundpen.report.export import ExportFormat


def export(
    run: options.Run,
    form: Annotated[
        ExportFormat,
        Option("--format", help="A Jupyter notebook, or a trajectory that Harbor reads."),
    ] = "notebook",
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="The default is the run's name, in this folder."),
    ] = None,
    runs_dir: options.RunsDir = Path("runs"),
) -> None:
    """Write a run as a notebook or a trajectory, and print the file's path."""
    print(printable(str(roundpen.load_run(options.find_run(run, runs_dir)).export(form, output))))
