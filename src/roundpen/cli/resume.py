"""`roundpen resume`."""

import sys
from dataclasses import replace
from typing import Annotated

import typer

from roundpen.cli import options
from roundpen.cli.agent_flags import NO_AGENT_FLAGS, AgentFlags
from roundpen.cli.execute import execute, live_view, print_result, say_how_to_go_on
from roundpen.cli.launch import Launch
from roundpen.cli.model_flags import NO_FLAGS, ModelFlags
from roundpen.cli.options import with_flag_groups
from roundpen.cli.questions import Questions
from roundpen.cli.session_flags import NO_SESSION_FLAGS, SessionFlags
from roundpen.core.errors import SetupError
from roundpen.runs.bundle import RunBundle
from roundpen.runs.transcript import read_transcript


@with_flag_groups
def resume(
    context: typer.Context,
    run: options.Run,
    task: Annotated[str | None, typer.Argument(help="A further task. Without one, the last goes on.")] = None,
    at_turn: Annotated[
        int | None,
        typer.Option(
            "--at",
            min=0,
            metavar="N",
            help="Start a new run from the state after turn N, counted through all tasks. RUN is unchanged.",
        ),
    ] = None,
    session_flags: SessionFlags = NO_SESSION_FLAGS,
    flags: AgentFlags = NO_AGENT_FLAGS,
    model_flags: ModelFlags = NO_FLAGS,
    as_json: options.Json = False,
) -> None:
    """Go on with a run that was killed, interrupted or stopped, or branch it. Flags replace its settings."""
    if task is not None and not task.strip():
        raise SetupError("The task is empty. Leave it out, or say what the agent should do next.")
    run = options.find_run(run, session_flags.runs_dir)
    launch = Launch.resuming(run, context, flags, model_flags, session_flags)
    if at_turn is None:
        task = task or _first_task(RunBundle.as_stored(run))
    else:  # the parent's output folder is the parent's
        launch = replace(
            launch, at_turn=at_turn, runs_dir=session_flags.runs_dir, output_dir=session_flags.output_dir
        )
    with live_view() as view:
        agent = launch.agent(Questions(view))
        session = launch.session(agent, view, task)
        again = sys.argv[1:]
        if at_turn is not None:
            view.note(f"Branching from {run} after turn {at_turn}.", "dim")
            again = ["resume", str(session.run_dir)]
        status = execute(session, lambda: session.run(task), view)
        say_how_to_go_on(session.result, again, agent.max_turns, view)
    print_result(session.result, as_json=as_json)
    raise typer.Exit(status)


def _first_task(bundle: RunBundle) -> str | None:
    """A run that died while it was set up starts from the beginning."""
    root = read_transcript(bundle.events())
    if root and root.runs:
        return None
    if (root and root.tasks) or not isinstance(task := (bundle.manifest.request or {}).get("task"), str):
        raise SetupError("This run has no task to go on with. Give one: roundpen resume RUN TASK")
    return task
