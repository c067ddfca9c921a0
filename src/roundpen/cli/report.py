"""`roundpen report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import roundpen
from roundpen.cli import options
from roundpen.core.errors import SetupError
from roundpen.core.text import printable
from roundpen.report.saving import PAGE


def report(
    run: Annotated[Path, Argument(metavar="RUN_OR_JOB", help="A job's folder, a run's, or `last`.")],
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help=f"The default is {PAGE} in the run's folder."),
    ] = None,
    brief: Annotated[
        bool,
        Option("--brief", help="Write brief.html: the answer and the outputs, for the person who asked."),
    ] = False,
    runs_dir: options.RunsDir = Path("runs"),
) -> None:
    """Write a run or a job as one HTML page, and print the page's path."""
    print(printable(str(write_report(options.find_run(run, runs_dir), output, brief=brief))))


def write_report(run: Path, output: Path | None = None, *, brief: bool = False) -> Path:
    from roundpen.bench import load_job
    from roundpen.bench.results.folder import PLAN

    is_job = run.name == PLAN or (run.expanduser() / PLAN).exists()
    if not is_job:
        return roundpen.load_run(run).write_report(output, brief=brief)
    if brief:
        raise SetupError(f"{run} is a job, and a brief is of one run. Leave out --brief.")
    return load_job(run).write_report(output)
