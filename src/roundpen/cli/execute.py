"""Seeing a session through from the command line: progress to standard error, the answer to standard output."""

import asyncio
import json
import logging
import os
import shlex
import signal
import warnings
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import anyio

from roundpen.cli.statuses import DID_NOT_FINISH, FINISHED, INTERRUPTED
from roundpen.cli.terminal import stop_signals
from roundpen.core.claims import unverified
from roundpen.core.concurrency import in_background
from roundpen.core.errors import RoundpenWarning
from roundpen.core.text import printable
from roundpen.report.console import ConsoleView
from roundpen.tools.database.urls import with_password

if TYPE_CHECKING:
    from roundpen.session.result import RunResult
    from roundpen.session.session import Session


class _Progress(logging.Handler):
    def __init__(self, view: ConsoleView) -> None:
        super().__init__(logging.INFO)
        self._view = view

    def emit(self, record: logging.LogRecord) -> None:
        self._view.note(record.getMessage(), "dim" if record.levelno == logging.INFO else "yellow")


@contextmanager
def live_view(view: ConsoleView | None = None) -> Iterator[ConsoleView]:
    """A view on standard error, which also shows the library's warnings and progress."""
    logger = logging.getLogger("roundpen")
    view = view or ConsoleView()
    with view, warnings.catch_warnings():
        warnings.simplefilter("always", RoundpenWarning)
        warnings.showwarning = lambda message, *_: view.note(str(message))
        logger.setLevel(logging.INFO)
        logger.addHandler(handler := _Progress(view))
        try:
            yield view
        finally:
            logger.removeHandler(handler)


async def until_interrupted(
    work: Callable[[], Awaitable[object]], view: ConsoleView, on_ctrl_c: Callable[[], None] | None = None
) -> bool:
    """Do `work`, which Ctrl-C, SIGTERM or a hang-up cancels. A further Ctrl-C does not wait for the clean-up.

    With `on_ctrl_c`, Ctrl-C calls that, and the work goes on.
    """

    async def watch() -> None:
        with stop_signals() as signals:
            listening.set()
            while await anext(signals) == signal.SIGINT and on_ctrl_c:
                on_ctrl_c()
            view.note("Stopping, and saving the outputs so far. Press Ctrl-C again to leave without them.")
            scope.cancel()
            while await anext(signals) != signal.SIGINT:
                pass  # `timeout` and a closing terminal each send their signal twice
            view.close()
            os._exit(INTERRUPTED)  # the sandboxes end with their channels

    scope, listening = anyio.CancelScope(), anyio.Event()
    async with in_background(watch):
        await listening.wait()
        with scope:
            await work()
    return scope.cancel_called


def execute(
    session: "Session",
    work: Callable[[], Awaitable[object]],
    view: ConsoleView,
    runner: asyncio.Runner | None = None,
) -> int:
    """Open the session and do `work` in it, on the loop of `runner` or a new one. Returns the exit status."""

    async def in_session() -> None:
        async with session:
            await work()

    if (runner or asyncio).run(until_interrupted(in_session, view)):
        status = INTERRUPTED
    else:
        status = FINISHED if session.result and session.result.status == "finished" else DID_NOT_FINISH
    if session.run_dir and session.result:
        view.note(f"The record is in {session.run_dir}", "dim")
    return status


def print_result(
    result: "RunResult | None", *, as_json: bool, more: Mapping[str, object] | None = None
) -> None:
    if result is None:
        return
    if as_json:
        summary = {
            "status": result.status,
            "answer": result.answer,
            "unverified": list(dict.fromkeys(claim.text for claim in unverified(result.claims))),
            "error": result.error,
            "files": [str(path) for path in result.files],
            "omitted": result.omitted,
            "renamed": result.renamed,
            "moved_aside": result.moved_aside,
            "usage": result.usage.model_dump(),
            "run_dir": result.run_dir and str(result.run_dir),
        }
        print(json.dumps({**summary, **(more or {})}))
    elif result.answer:
        print(printable(result.answer))


def say_how_to_go_on(
    result: "RunResult | None", arguments: Sequence[str], max_turns: int, view: ConsoleView
) -> None:
    """`arguments` are those of the command that would resume the run."""
    if result and result.status != "finished":
        command = shlex.join(["roundpen", *(with_password(each, "PASSWORD") for each in arguments)])
        advice = {
            "max_turns": f"All {max_turns} turns are used. To go on: {command} --max-turns {2 * max_turns}",
            "budget_exceeded": f"To go on, give this a larger --budget flag: {command}",
        }
        view.note(advice.get(result.status, f"To go on: {command}"))
