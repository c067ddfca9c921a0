"""`roundpen bench`."""

import json
import os
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import anyio
import typer
from rich.console import Console
from rich.text import Text
from typer import Argument, Option

from roundpen.cli import options
from roundpen.cli.command_flags import NO_COMMAND_FLAGS, CommandFlags
from roundpen.cli.execute import live_view, until_interrupted
from roundpen.cli.job_flags import DEFAULT_JOB, JobFlags, Names
from roundpen.cli.model_flags import NO_FLAGS, ModelFlags, how_to_name_a_model
from roundpen.cli.options import with_flag_groups
from roundpen.cli.question_flags import NO_QUESTION_FLAGS, QuestionFlags
from roundpen.cli.statuses import DID_NOT_FINISH, FINISHED, INTERRUPTED
from roundpen.core.errors import SetupError
from roundpen.core.text import printable
from roundpen.report.console import ConsoleView

if TYPE_CHECKING:
    from roundpen.backends.provider import CodeExecToolProvider
    from roundpen.bench.base import Solver, Task
    from roundpen.bench.results.job import Job


@with_flag_groups
def bench(
    sources: Annotated[
        list[str],
        Argument(metavar="TASKS...", help="Question sets, DABench folders, Harbor task folders, or starter."),
    ],
    job_dir: Annotated[
        Path | None, Option("--output-dir", "-o", metavar="JOB", help="The job's folder, new or to go on.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the prompts, and run nothing.")] = False,
    question_flags: QuestionFlags = NO_QUESTION_FLAGS,
    only: Annotated[
        Names, Option(metavar="[KEY=]PATTERN", help="Only tasks with this id or metadata.")
    ] = None,
    skip: Annotated[Names, Option(metavar="[KEY=]PATTERN", help="No tasks with this id or metadata.")] = None,
    limit: Annotated[int | None, Option(min=1, metavar="N", help="Only the first N tasks.")] = None,
    agents: Annotated[Names, Option("--agent", metavar="oracle|nop", help="An agent with no model.")] = None,
    command_flags: CommandFlags = NO_COMMAND_FLAGS,
    configs: Annotated[
        list[Path] | None, Option("--config", metavar="FILE", help="An agent's config.")
    ] = None,
    models: Annotated[
        Names,
        Option("--model", "-m", metavar="NAME", help="A model. With --config, each runs in each config."),
    ] = None,
    model_flags: ModelFlags = NO_FLAGS,
    max_turns: options.MaxTurns = None,
    budget_tokens: options.BudgetTokens = None,
    budget_cost: options.BudgetCost = None,
    budget_seconds: options.BudgetSeconds = None,
    budget_tool_calls: options.BudgetToolCalls = None,
    sandbox: options.SandboxName = None,
    image: options.ImageName = None,
    network: options.Network = None,
    allow_host: options.AllowHost = None,
    job_flags: JobFlags = DEFAULT_JOB,
    as_json: options.Json = False,
) -> None:
    """Run agents over tasks and score them. Options that name something can be repeated."""
    from roundpen.bench import load_job, load_tasks, run_job
    from roundpen.bench.results.folder import PLAN
    from roundpen.bench.results.views.console import JobProgress
    from roundpen.bench.run.selection import sample_tasks
    from roundpen.bench.solvers.load import load_solvers
    from roundpen.cli.dry_run import print_dry_run

    reading = question_flags.given(model_flags.given())
    with nullcontext() if dry_run else live_view():
        tasks = load_tasks(*sources, only=only or (), skip=skip or (), limit=limit, **reading)
    if dry_run:
        return print_dry_run(sample_tasks(tasks, job_flags.sample, job_flags.seed), as_json=as_json)
    if job_dir is None:
        raise SetupError("Name the job's folder with --output-dir (-o).")
    budget = options.budget_from(budget_tokens, budget_cost, budget_seconds, budget_tool_calls)
    model, limits = model_flags.given(), {"budget": budget, "max_turns": max_turns}
    solvers = [
        *(load_solvers(agents) if agents else ()),
        *command_flags.agents(models or (), model, **limits),
    ]
    if configs or (models and not command_flags.gateway) or not solvers:
        solvers += _with_models(configs or (), models or (), model, **limits)
    provider = _sandbox(sandbox, options.sandbox_overrides(image, network, allow_host), tasks, solvers)

    async def work() -> None:
        await run_job(tasks, solvers, job_dir, sandbox=provider, on_trial=progress, **job_flags.given())

    console = Console(stderr=True, highlight=False)
    with live_view(ConsoleView(console)) as view:
        progress = JobProgress(console, job_flags.count_trials(len(tasks), len(solvers)))
        with view.paused(), progress.bar:
            interrupted = anyio.run(until_interrupted, work, view)
    if interrupted and not (job_dir.expanduser() / PLAN).exists():
        raise typer.Exit(INTERRUPTED)
    print_results(job := load_job(job_dir), as_json=as_json)
    is_complete = not (job.missing or job.stopped or job.summary().errors)
    raise typer.Exit(INTERRUPTED if interrupted else FINISHED if is_complete else DID_NOT_FINISH)


def _with_models(
    files: Sequence[Path], names: Sequence[str], model: dict[str, Any], **settings: Any
) -> list["Solver"]:
    from roundpen.agent.config import load_config
    from roundpen.bench.solvers.agent import ConfigSolver
    from roundpen.bench.solvers.load import name_of

    solvers: list[Solver] = []
    for base in [load_config(file) for file in files] or [load_config({})]:
        for name in names or [base.model.name or os.environ.get("ROUNDPEN_MODEL", "")]:
            if not name:
                advice = how_to_name_a_model("bench", base.model.given() | model)
                raise SetupError(
                    f"Name an agent with --model, --config, --command or --agent oracle. {advice}"
                )
            config = load_config(
                base, model={"name": None if name == base.model.name else name, **model}, **settings
            )
            label = name if not files else f"{name_of(base)} {name}" if names else name_of(base)
            label = " or ".join([label, *(each["name"] for each in model.get("fallbacks", ()))])
            solvers.append(ConfigSolver(label, config))
    return solvers


def _sandbox(
    name: str | None, overrides: dict[str, Any], tasks: Sequence["Task"], solvers: Sequence["Solver"]
) -> "CodeExecToolProvider | None":
    """Make the sandbox for all questions, if the flags ask for one. A flag that would have no effect is refused."""
    from roundpen.backends.profiles import load_sandbox
    from roundpen.bench.tasks.harbor.task import OWN_SANDBOX, HarborTask

    if not any(overrides.values()):
        return load_sandbox(name) if name else None
    if any(isinstance(task, HarborTask) for task in tasks):
        raise SetupError(OWN_SANDBOX)
    if not name and (own := [solver.name for solver in solvers if "sandbox" in solver.describe()]):
        raise SetupError(
            f"{own[0]} has a sandbox in its config. Change it there, or replace it with --sandbox."
        )
    return load_sandbox(name or {}, **overrides)


def print_results(job: "Job", *, as_json: bool) -> None:
    from roundpen.bench.results.views import tables
    from roundpen.bench.results.views.console import render_summary

    console = Console(stderr=as_json, highlight=False)
    for each in render_summary(job):
        console.print(each, soft_wrap=isinstance(each, Text))
    console.print(Text(printable(f"Report: {job.write_report()}")), soft_wrap=True)
    if as_json:
        print(json.dumps(tables.as_json(job)))
