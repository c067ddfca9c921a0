"""One chat: a session, and what each line that the user types does to it."""

import difflib
import os
import re
import shlex
import textwrap
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import anyio

from roundpen.agent.saved_run import Run, load_run
from roundpen.cli.chat.view import PlainView
from roundpen.cli.execute import live_view, until_interrupted
from roundpen.cli.launch import Launch
from roundpen.cli.questions import Questions
from roundpen.cli.statuses import DID_NOT_FINISH, FINISHED, INTERRUPTED
from roundpen.cli.terminal import read_line
from roundpen.core.errors import RoundpenError, SetupError
from roundpen.core.events import MessageAdded, RunStarted
from roundpen.core.text import clip, format_size
from roundpen.recording.inputs import SameInputs
from roundpen.recording.undo import transcript_to_undo
from roundpen.report.console import describe_usage
from roundpen.runs.bundle import RunBundle
from roundpen.session.session import Session, take_unread, wake

#: Each command is the method `_NAME` of `Conversation`.
COMMANDS = {
    "/add": "PATH  Add a file, a folder or a glob. Writing @PATH in a task does that too.",
    "/py": "CODE  Run your own Python in the agent's kernel. !COMMAND runs a shell command there.",
    "/undo": "      Take back the last task, with its files and variables.",
    "/vars": "      List the Python variables.",
    "/files": "      List the files in the workspace.",
    "/cost": "      Show the tokens and the cost so far.",
    "/report": "      Write the conversation as an HTML page.",
    "/export": "      Write the conversation as a Jupyter notebook.",
    "/help": "      Show this list.",
    "/quit": "      Leave. `roundpen chat --continue` goes on from here.",
}
KEYS = "Alt+Enter starts a new line. What you type while the agent works reaches it. Ctrl-C ends the task."
COMMAND = re.compile(r"/(\w+)(?:\s|$)")
MENTION = re.compile(r"""(?<!\S)@(?:"([^"]+)"|((?:\\ |\S)*[^\s,;:.?!)]))""")
FILES_LISTED = 50

T = TypeVar("T")


class Conversation:
    """`has_failed` says that a task did not finish, or that a command could not be done."""

    def __init__(self, launch: Launch, view: PlainView, questions: Questions) -> None:
        self._launch, self._view, self._agent = launch, view, launch.agent(questions)
        self._stack = AsyncExitStack()
        self._session: Session
        self._line_scope: anyio.CancelScope | None = None
        self.is_working = self.has_failed = self._has_quit = self._is_open = False

    async def talk(self, next_line: Callable[[], Awaitable[str | None]]) -> None:
        """Do what each line asks, until the user quits or the lines end."""
        async with self._stack:
            await self._open(self._launch)
            if self._launch.resume:
                self._view.note(f"Going on with {self._launch.resume}", "dim")
                if answer := self._run.answer:
                    self._view.note(f"The last answer was: {clip(answer, 600)}", "dim")
            while not self._has_quit and (line := await next_line()) is not None:
                await self._do(line)
        self._say_goodbye()

    def steer(self, line: str) -> bool:
        """Pass a line on to the agent, if it is at work and the line needs nothing else done first."""
        if not self.is_working or is_command(line) or self._new_mentions(line):
            return False
        self._session.send(MENTION.sub(_name_in_workspace, line))
        return True

    def interrupt(self) -> bool:
        """End the task or the command that is under way, and return whether there was one."""
        if self.is_working:
            self._session.cancel()
        elif self._line_scope:
            self._line_scope.cancel()
        return self.is_working or self._line_scope is not None

    async def _open(self, launch: Launch) -> None:
        self._session = await self._stack.enter_async_context(launch.session(self._agent, self._view))
        await wake(self._session)
        self._is_open = True

    async def _do(self, line: str) -> None:
        line = f"/py {line}" if line.startswith("!") else line
        try:
            if command := COMMAND.match(line):
                name = "quit" if command[1].lower() == "exit" else command[1].lower()
                if f"/{name}" not in COMMANDS:
                    meant = "".join(
                        f" Did you mean {each}?"
                        for each in difflib.get_close_matches(f"/{name}", COMMANDS, 1)
                    )
                    raise SetupError(f"There is no command /{name}.{meant} /help lists them.")
                await getattr(self, f"_{name}")(line[command.end() :])
            elif line.strip():
                await self._task(line)
        except (RoundpenError, OSError) as error:
            if not self._is_open:  # it could not be opened again
                raise
            self.has_failed = True
            self._view.complain(str(error))

    async def _task(self, task: str) -> None:
        if paths := self._new_mentions(task):
            await self._add_files(paths)
        task = MENTION.sub(_name_in_workspace, task)
        while task:
            self.is_working = True
            try:
                result = await self._session.run(task)
            finally:
                self.is_working = False
            self.has_failed |= result.status != "finished"
            self._view.show_result(result)
            task = "\n\n".join(take_unread(self._session))
            if result.status == "cancelled":
                if task:
                    self._view.say(f"The agent never read this: {task}", "yellow")
                await self._recover_kernel()
                return

    async def _recover_kernel(self) -> None:
        """Code that ignores an interrupt, as a long native call does, is killed with its kernel and its variables."""
        if (sandbox := self._session.sandbox) is None:
            return
        await sandbox.kernel.variables()
        for loss in sandbox.kernel.take_losses()[:1]:
            try:
                await self._reopen(lambda: None)
                self._view.say(
                    "The kernel had to be killed. The variables are back as they were before that cell."
                )
            except SetupError as error:
                if not self._is_open:
                    raise
                self._session.send(loss)
                self._view.complain(f"{loss} They cannot be brought back. {error}")

    async def _reopen(self, meanwhile: Callable[[], T]) -> T:
        """Close the session and resume its record. What would stop the resume is found while it is still open."""
        bundle, inputs = (
            RunBundle.as_stored(self._run.path),
            self._launch.inputs if self._launch.resume else None,
        )
        bundle.check_is_complete("resumed")
        await SameInputs(self._agent.sandbox, bundle, inputs, None).plan()
        self._is_open = False
        await self._stack.aclose()
        result = await anyio.to_thread.run_sync(meanwhile)
        await self._open(replace(self._launch, resume=bundle.path, runs_dir=None, inputs=inputs))
        return result

    def _new_mentions(self, line: str) -> list[str]:
        sandbox = self._session.sandbox
        paths = dict.fromkeys(filter(None, map(_mentioned_path, MENTION.finditer(line))))
        return [path for path in paths if sandbox and path not in sandbox.files.originals]

    async def _add(self, argument: str) -> None:
        path = argument.strip()
        try:
            paths = [path] if os.path.lexists(os.path.expanduser(path)) else shlex.split(path)  # noqa: ASYNC240
        except ValueError:
            paths = [path]
        await self._add_files([each.removeprefix("@") for each in paths])

    async def _add_files(self, paths: list[str]) -> None:
        added = (await self._session.add_files(paths)).paths
        self._view.say(f"Added {clip(', '.join(added), 500) or 'no file'}.", "green")

    async def _py(self, code: str) -> None:
        if not code.strip():
            raise SetupError("Write the code after it, as in: /py df.head()")
        with anyio.CancelScope() as self._line_scope:
            try:
                result = await self._session.run_cell(textwrap.dedent(code))
            finally:
                self._line_scope = None
            self.has_failed |= result.is_error
            self._view.say(result.text, "red" if result.is_error else "")
            self._view.show_files([Path(path) for path in result.metadata.paths] if result.metadata else [])
            return
        await self._recover_kernel()

    async def _undo(self, _: str) -> None:
        run = self._run
        transcript_to_undo(RunBundle.as_stored(run.path))  # which refuses while the session is still open
        task = await self._reopen(run.undo)
        self._view.say(f"Undone: {clip(task, 200)}", "green")

    async def _vars(self, _: str) -> None:
        variables = await self._session.list_variables()
        lines = [f"{name}: {clip(about, 300)}" for name, about in variables.items()]
        self._view.say("\n".join(lines) or "There are no variables.")

    async def _files(self, _: str) -> None:
        sandbox = self._session.sandbox
        files = (
            [each for each in (await sandbox.files.snapshot()).values() if each.kind == "file"]
            if sandbox
            else []
        )
        lines = [f"{each.path} ({format_size(each.size)})" for each in files[:FILES_LISTED]]
        lines += [f"and {len(files) - FILES_LISTED:,} more"] * (len(files) > FILES_LISTED)
        self._view.say("\n".join(lines) or "There are no files.")

    async def _cost(self, _: str) -> None:
        usage = self._session.usage
        self._view.say(f"{usage.calls:,} model calls · {describe_usage(usage)}")

    async def _report(self, _: str) -> None:
        self._view.say(str(await anyio.to_thread.run_sync(self._run.write_report)))

    async def _export(self, argument: str) -> None:
        self._view.say(str(await anyio.to_thread.run_sync(self._run.export, "notebook", argument.strip())))

    async def _help(self, _: str) -> None:
        self._view.say("\n".join([*(f"{name:<8}{about}" for name, about in COMMANDS.items()), KEYS]))

    async def _quit(self, _: str) -> None:
        self._has_quit = True

    @property
    def _run(self) -> Run:
        if self._session.run_dir is None:
            raise SetupError("That needs a record, and this chat was started with --no-record.")
        return load_run(self._session.run_dir)

    def _say_goodbye(self) -> None:
        """A chat in which nothing was done leaves no run, since that would hide the last one from --continue."""
        if self._session.run_dir is None:
            return
        run = self._run
        if any(
            isinstance(each, RunStarted) or (isinstance(each, MessageAdded) and each.action)
            for each in run.events()
        ):
            self._view.note(f"The record is in {run.path}", "dim")
        elif not self._launch.resume:
            run.delete()


def is_command(line: str) -> bool:
    return line.startswith("!") or COMMAND.match(line) is not None


def _mentioned_path(mention: re.Match[str]) -> str | None:
    """A word after @ that names no file is only a word, such as a user's name or a decorator."""
    path = os.path.abspath(os.path.expanduser(mention[1] or mention[2].replace("\\ ", " ")))
    return path if os.path.exists(path) else None


def _name_in_workspace(mention: re.Match[str]) -> str:
    return os.path.basename(path) if (path := _mentioned_path(mention)) else mention[0]


def chat_from_pipe(launch: Launch) -> int:
    """Each line waits for the one before it. Returns the exit status."""
    view = PlainView()
    with live_view(view):
        conversation = Conversation(launch, view, Questions(view))
        if anyio.run(until_interrupted, lambda: conversation.talk(read_line), view):
            return INTERRUPTED
    return DID_NOT_FINISH if conversation.has_failed else FINISHED
