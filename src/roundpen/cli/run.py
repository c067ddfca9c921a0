"""`roundpen run`. It imports most of what it needs after it has started the sandbox."""

import asyncio
import os
import re
from typing import Annotated

import typer

from roundpen.cli import options
from roundpen.cli.agent_flags import NO_AGENT_FLAGS, AgentFlags
from roundpen.cli.early_sandbox import open_early
from roundpen.cli.model_flags import NO_FLAGS, ModelFlags
from roundpen.cli.options import with_flag_groups
from roundpen.cli.session_flags import NO_SESSION_FLAGS, SessionFlags
from roundpen.core.errors import SetupError

FILE_NAME = re.compile(r"(?<![\w./-])[\w./-]{1,200}\.\w{1,8}")


@with_flag_groups
def run(
    context: typer.Context,
    task: Annotated[str, typer.Argument(help="What the agent should do.")],
    session_flags: SessionFlags = NO_SESSION_FLAGS,
    flags: AgentFlags = NO_AGENT_FLAGS,
    model_flags: ModelFlags = NO_FLAGS,
    is_continued: options.Continue = False,
    record: options.Record = True,
    redaction: options.Redaction = None,
    as_json: options.Json = False,
) -> None:
    """Give an agent a task and files, and get its answer and its files."""
    if context.args:
        raise SetupError(
            f"{context.args[0]!r} belongs to no option. Put the task in quotes, and a glob too: "
            "-i 'data/*.csv'. Each other input needs its own -i."
        )
    if not task.strip():
        raise SetupError("The task is empty. Say what the agent should do.")
    has_own_sandbox = is_continued or flags.config_file or flags.sets_up_the_sandbox
    inputs = () if has_own_sandbox else session_flags.inputs or ()
    with asyncio.Runner() as runner, open_early(runner, inputs) as sandbox:
        from roundpen.agent.sessions import recorder_of
        from roundpen.cli.execute import execute, live_view, print_result, say_how_to_go_on
        from roundpen.cli.launch import Launch
        from roundpen.cli.questions import Questions

        launch = Launch.of(
            context,
            flags,
            model_flags,
            session_flags,
            is_continued=is_continued,
            record=record,
            redaction=redaction,
        )
        with live_view() as view:
            named = filter(os.path.isfile, FILE_NAME.findall(task))
            if not (launch.inputs or launch.resume or flags.mount) and (forgotten := next(named, None)):
                view.note(f"The task names {forgotten}, but the agent sees only what you pass with -i.")
            agent = launch.agent(Questions(view), sandbox)
            session = launch.session(agent, view, task)
            status = execute(session, lambda: session.run(task), view, runner)
            if record and recorder_of(session).redactor.mode == "none":
                say_how_to_go_on(session.result, ["resume", str(session.run_dir)], agent.max_turns, view)
    print_result(session.result, as_json=as_json)
    raise typer.Exit(status)
