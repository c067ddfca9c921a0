"""A chat at a terminal. The prompt stays open while the agent works, and all output scrolls by above it."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path

import anyio
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.patch_stdout import StdoutProxy
from rich.console import Console

from roundpen.agent.config.build import strictest_redaction
from roundpen.cli.chat.conversation import COMMANDS, Conversation
from roundpen.cli.chat.view import TerminalView
from roundpen.cli.execute import live_view, until_interrupted
from roundpen.cli.launch import Launch
from roundpen.cli.questions import Questions
from roundpen.cli.statuses import FINISHED, INTERRUPTED
from roundpen.core.concurrency import in_background
from roundpen.core.text import printable

PENDING_SHOWN = 600
PATH_SO_FAR = re.compile(r"(?:(?<!\S)@|^/add +)((?:\\ |\S)*)$")


class Interrupt(Exception):
    """Ctrl-C at the prompt. A `KeyboardInterrupt` would stop the event loop."""


class ChatCompleter(Completer):
    """Completes commands, and paths after `@` and `/add`."""

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        typed = document.text_before_cursor
        if match := PATH_SO_FAR.search(typed):
            path = Document(match[1].replace("\\ ", " "))
            for each in PathCompleter(expanduser=True).get_completions(path, complete_event):
                text = each.text.replace(" ", "\\ ") + "/" * each.display_text.endswith("/")
                yield Completion(text, display=each.display)
        elif typed.startswith("/"):
            yield from (
                Completion(name, -len(typed), display_meta=about.strip())
                for name, about in COMMANDS.items()
                if name.startswith(typed)
            )


class Terminal(Questions):
    """Reads lines. Each answers the agent's question, or steers the task under way, or waits for its turn."""

    def __init__(self, launch: Launch, view: TerminalView) -> None:
        super().__init__(view)
        self._chat_view, self.conversation = view, Conversation(launch, view, self)
        self._lines, self._queued = anyio.create_memory_object_stream[str](math.inf)
        self._answers: list[str] | None = None
        self._is_answered = anyio.Event()
        self._wants_to_leave = False
        self._prompt_session: PromptSession[str] = PromptSession(
            self._prompt_text,
            history=_history(launch),
            completer=ChatCompleter(),
            complete_while_typing=False,
            reserve_space_for_menu=4,
            key_bindings=_keys(),
            prompt_continuation="  ",
            refresh_interval=0.1,
            erase_when_done=True,
            interrupt_exception=Interrupt,
        )

    async def talk(self) -> None:
        with self._lines, self._queued:
            async with in_background(self._read):
                await self.conversation.talk(lambda: anext(self._queued, None))

    def interrupt(self) -> None:
        if self.conversation.interrupt():
            self._chat_view.say("Stopping.", "yellow")
        elif self._wants_to_leave:
            self._lines.close()
        else:
            self._wants_to_leave = True
            self._chat_view.say("To leave, press Ctrl-C again, or type /quit.", "dim")

    async def _read(self) -> None:
        with self._lines, suppress(EOFError, anyio.ClosedResourceError):
            while True:
                try:
                    self._take(
                        await self._prompt_session.prompt_async(
                            handle_sigint=False, set_exception_handler=False
                        )
                    )
                except Interrupt:
                    self.interrupt()
        self.conversation.interrupt()  # nobody is left to steer it, or to answer it

    def _take(self, line: str) -> None:
        self._wants_to_leave = False
        self._chat_view.say(f"> {line}", "bold")
        if self._answers is not None:
            self._answers.append(line.strip())
            self._is_answered.set()
        elif (
            line.strip()
            and not self._queued.statistics().current_buffer_used
            and self.conversation.steer(line)
        ):
            self._chat_view.say("The agent reads that before its next turn.", "dim")
        else:
            self._lines.send_nowait(line)

    async def _prompt(self, text: str) -> str | None:
        async with self._turn:
            self._chat_view.say(text, "yellow")
            self._answers, self._is_answered = [], anyio.Event()
            try:
                await self._is_answered.wait()
                return self._answers[0]
            finally:
                self._answers = None

    def _prompt_text(self) -> StyleAndTextTuples:
        if self._answers is not None:
            return [("bold", "? ")]
        if not self.conversation.is_working:
            return [("bold", "> ")]
        pending = printable(self._chat_view.pending[-PENDING_SHOWN:]).strip()
        return [
            ("", f"{pending}\n" if pending else ""),
            ("italic", f"{self._chat_view.activity}...\n"),
            ("bold", "> "),
        ]


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.newline(copy_margin=False)

    @keys.add("enter")
    def send_or_go_on(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.newline(copy_margin=False)
        else:
            buffer.validate_and_handle()

    return keys


def _history(launch: Launch) -> History:
    """What is kept out of the record is kept out of the history too."""
    redaction = launch.redaction or strictest_redaction(launch.config) or "none"
    if (launch.runs_dir or launch.resume) and redaction == "none":
        path = (
            Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "roundpen/chat-history"
        )
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)
            return FileHistory(path)
    return InMemoryHistory()


def chat_in_terminal(launch: Launch) -> int:
    """Returns the exit status."""
    view = TerminalView(Console(force_terminal=True, highlight=False))

    async def talk() -> bool:
        terminal = Terminal(launch, view)
        with StdoutProxy(sleep_between_writes=0.02, raw=True) as output, redirect_stdout(output):
            view.say("Ask a question, or type /help.", "dim")
            return await until_interrupted(terminal.talk, view, terminal.interrupt)

    with live_view(view):
        return INTERRUPTED if anyio.run(talk) else FINISHED
