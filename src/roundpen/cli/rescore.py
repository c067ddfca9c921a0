"""`roundpen rescore`."""

from pathlib import Path
from typing import Annotated

import anyio
import typer
from rich.console import Console
from typer import Argument, Option

from roundpen.cli import options
from roundpen.cli.bench import print_results
from roundpen.cli.execute import live_view, until_interrupted
from roundpen.cli.options import with_flag_groups
from roundpen.cli.question_flags import NO_QUESTION_FLAGS, QuestionFlags
from roundpen.cli.statuses import DID_NOT_FINISH, FINISHED, INTERRUPTED
from roundpen.report.console import ConsoleView


@with_flag_groups
def rescore(
    job: Annotated[
        Path, Argument(metavar="JOB", help="The job whose answers are graded. It is not changed.")
    ],
    sources: Annotated[list[str], Argument(metavar="TASKS...", help="Its question sets, as they are now.")],
    job_dir: Annotated[Path, Option("--output-dir", "-o", metavar="NEW_JOB", help="The new job's folder.")],
    question_flags: QuestionFlags = NO_QUESTION_FLAGS,
    base_url: Annotated[
        str | None, Option(metavar="URL", help="An OpenAI-compatible server, for the judge.")
    ] = None,
    api_key_env: Annotated[
        str | None, Option(metavar="NAME", help="The variable that holds the key for --base-url.")
    ] = None,
    sandbox: options.SandboxName = None,
    image: options.ImageName = None,
    concurrency: Annotated[int, Option(min=1, metavar="N", help="Trials that are graded at once.")] = 4,
    as_json: options.Json = False,
) -> None:
    """Grade a job's stored answers again, with new labels or scorers. No agent runs."""
    from roundpen import bench
    from roundpen.backends.profiles import load_sandbox
    from roundpen.bench.results.views.console import JobProgress

    old = bench.load_job(job)
    tasks = bench.load_tasks(
        *sources, **question_flags.given({"base_url": base_url, "api_key_env": api_key_env})
    )
    provider = load_sandbox(sandbox or {}, image=image) if sandbox or image else None

    async def work() -> None:
        await bench.rescore(old, tasks, job_dir, sandbox=provider, concurrency=concurrency, on_trial=progress)

    console = Console(stderr=True, highlight=False)
    with live_view(ConsoleView(console)) as view:
        progress = JobProgress(console, len(old.trials))
        with view.paused(), progress.bar:
            if anyio.run(until_interrupted, work, view):
                raise typer.Exit(INTERRUPTED)
    print_results(new := bench.load_job(job_dir), as_json=as_json)
    raise typer.Exit(DID_NOT_FINISH if new.summary().errors or new.missing else FINISHED)
