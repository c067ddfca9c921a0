"""`roundpen report`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from roundpen.core.errors import SetupError
from roundpen.core.text import printable
from roundpen.report.saving import PAGE, write_anew
from roundpen.runs.bundle import RunBundle, check_is_no_record


def report(
    run: Annotated[Path, Argument(metavar="RUN_OR_JOB", help="A job's folder, or a run's from under runs/.")],
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help=f"The default is {PAGE} in the run's folder."),
    ] = None,
) -> None:
    """Write a run or a job as one HTML page, and print the page's path."""
    print(printable(str(write_report(run, output))))


def write_report(run: Path, output: Path | None = None) -> Path:
    from roundpen.bench.job import PLAN, load_job
    from roundpen.report.html import render_report

    if run.name == PLAN or (run.expanduser() / PLAN).exists():
        from roundpen.bench.report import render_job

        job = load_job(run)
        beside = destination(output, PAGE, job.path).parent if output else job.path
        return save_page(render_job(job, job_folder=os.path.relpath(job.path, beside)), job.path, output)
    bundle = RunBundle.open(run)
    return save_page(render_report(bundle), bundle.path, output)


def save_page(page: str, folder: Path, output: Path | None) -> Path:
    if output:
        return save(page.encode(), destination(output, PAGE, folder))
    return save(page.encode(), folder / PAGE, anew=True)


def destination(output: Path, name: str, run: Path) -> Path:
    """The file that `--output` means. If it is a folder, that is `name` in it."""
    from roundpen.bench.job import PLAN

    path = output.expanduser()
    path = path / name if path.is_dir() else path
    check_is_no_record(path)
    if path.resolve() == run.resolve() / PLAN:
        raise SetupError(f"{path} is part of the record. Give --output another name.")
    return path


def save(content: bytes, path: Path, *, anew: bool = False) -> Path:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if anew:
            return write_anew(path, content)
        path.write_bytes(content)
    except OSError as error:
        reason = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
        raise SetupError(f"Cannot write {path}: {reason}. Name another place with --output.") from None
    return path
