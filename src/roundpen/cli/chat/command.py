"""The flags of `roundpen chat`, and the choice between a terminal and a pipe."""

import sys

import typer

from roundpen.cli import options
from roundpen.cli.agent_flags import NO_AGENT_FLAGS, AgentFlags
from roundpen.cli.launch import Launch
from roundpen.cli.model_flags import NO_FLAGS, ModelFlags
from roundpen.cli.options import with_flag_groups
from roundpen.cli.session_flags import NO_SESSION_FLAGS, SessionFlags


@with_flag_groups
def chat(
    context: typer.Context,
    session_flags: SessionFlags = NO_SESSION_FLAGS,
    flags: AgentFlags = NO_AGENT_FLAGS,
    model_flags: ModelFlags = NO_FLAGS,
    is_continued: options.Continue = False,
    record: options.Record = True,
    redaction: options.Redaction = None,
) -> None:
    """Talk with an agent about your files. Each line is a task, and variables and files last from one to the next."""
    launch = Launch.of(
        context,
        flags,
        model_flags,
        session_flags,
        is_continued=is_continued,
        record=record,
        redaction=redaction,
    )
    if sys.stdin.isatty() and sys.stdout.isatty():
        from roundpen.cli.chat.terminal import chat_in_terminal

        raise typer.Exit(chat_in_terminal(launch))
    from roundpen.cli.chat.conversation import chat_from_pipe

    raise typer.Exit(chat_from_pipe(launch))
