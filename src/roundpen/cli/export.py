"""`roundpen export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import roundpen
from roundpen.backends.profiles import load_sandbox
from roundpen.cli import options
from roundpen.cli.execute import live_view
from roundpen.core.text import printable
from roundpen.report.export import ExportFormat


def export(
    run: options.Run,
    form: Annotated[
        ExportFormat,
        Option(
            "--format", help="A Jupyter notebook, a plain Python script, or a trajectory that Harbor reads."
        ),
    ] = "notebook",
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="The default is the run's name, in this folder."),
    ] = None,
    inputs: Annotated[
        list[str] | None,
        Option("--input", "-i", metavar="PATH", help="For a script: where an input is, if it has moved."),
    ] = None,
    sandbox: options.SandboxName = None,
    image: options.ImageName = None,
    runs_dir: options.RunsDir = Path("runs"),
    trust: options.Trust = False,
) -> None:
    """Write a run as a notebook, a script or a trajectory, and print the file's path.

    A script is run in a fresh sandbox first. The exit status is 1 if its outputs are not the run's.
    """
    saved = roundpen.load_run(options.find_run(run, runs_dir))
    with live_view():
        provider = load_sandbox(sandbox or {}, image=image) if sandbox or image else None
        path = saved.export(form, output, input_files=inputs, sandbox=provider, trust=trust)
    print(printable(str(path)))
