"""A session for programs and notebooks that do not use `await`."""

import atexit
import threading
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar, cast

import anyio

from roundpen.core.messages import Message, Prompt
from roundpen.core.usage import Usage
from roundpen.core.validation import StrPath
from roundpen.sandbox.results import Transfer
from roundpen.session.result import RunResult
from roundpen.session.session import Session
from roundpen.tools.base import ToolResult

T = TypeVar("T")


class SyncSession:
    """An open `Session` whose methods block. Make it with `Agent.session_sync`.

    It runs on an event loop in a thread of its own, so it works in a script and across the cells of a notebook.
    Each method has the arguments and errors of the one in `Session`.

    Attributes:
        run_id: The id of the session in its record and its traces.
        run_dir: The folder of its record, if it keeps one.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self.run_id: str = session.run_id
        self.run_dir: Path | None = session.run_dir
        with ExitStack() as stack:
            self._portal = stack.enter_context(anyio.from_thread.start_blocking_portal())
            stack.enter_context(self._portal.wrap_async_context_manager(session))
            self._stack: ExitStack | None = stack.pop_all()
        atexit.register(self.close)  # any later, its thread would be stopped and closing would wait for ever

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    @property
    def messages(self) -> list[Message]:
        """The conversation as the model sees it now."""
        return self._session.messages

    @property
    def usage(self) -> Usage:
        """Tokens and cost used by this session so far, including its sub-agents."""
        return self._session.usage

    @property
    def result(self) -> RunResult | None:
        """The result of the last run that ended."""
        return self._session.result

    def run(self, task: Prompt | None = None) -> RunResult:
        """Return the result of working on `task`. Ctrl-C ends the run and is raised, and the session stays open."""
        return self._call(self._session.run, task)

    def step(self, task: Prompt | None = None) -> RunResult | None:
        """Return the result if one more turn, or the first turn of `task`, ends the run. Otherwise return None."""
        return self._call(self._session.step, task)

    def get(self, name: str) -> Any:
        """Return a copy of the Python variable `name` in the agent's kernel."""
        return self._call(self._session.get, name)

    def list_variables(self) -> dict[str, str]:
        """Return the type and size of each Python variable in the agent's kernel, by its name."""
        return self._call(self._session.list_variables)

    def add_files(self, *paths: StrPath | Iterable[StrPath]) -> Transfer:
        """Return what was copied, after adding `paths` to the agent's inputs."""
        return self._call(self._session.add_files, *paths)

    def run_cell(self, code: str) -> ToolResult[Transfer]:
        """Return the output of running your own `code` in the agent's kernel."""
        return self._call(self._session.run_cell, code)

    def send(self, text: str) -> None:
        """Have the model read `text` before its next turn. Any thread may call this."""
        self._session.send(text)

    def cancel(self) -> None:
        """Stop the current run, which then returns with its outputs so far. Any thread may call this."""
        self._session.cancel()

    def close(self) -> None:
        """End the session and its sandbox. Closing it again does nothing."""
        stack, self._stack = self._stack, None
        if stack:
            atexit.unregister(self.close)
            self._session.cancel()
            stack.close()

    def _call(self, method: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        if self._stack is None:
            raise RuntimeError("The session is closed. Call agent.session_sync() for another.")
        scope, is_done = self._portal.call(anyio.CancelScope), threading.Event()
        is_done.set()

        async def call() -> Any:
            is_done.clear()
            try:
                with scope:
                    await anyio.lowlevel.checkpoint()
                    return await method(*arguments)
            finally:
                is_done.set()

        try:
            return cast(T, self._portal.call(call))
        except KeyboardInterrupt:
            self._portal.call(scope.cancel)
            is_done.wait()  # the run saves its outputs first
            raise
