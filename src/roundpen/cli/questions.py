"""Asking the person at the terminal: for `--confirm`, and for the `ask_user` tool."""

import json
import os
import sys

import anyio

from roundpen.cli.terminal import STDIN, discard_typed, read_line
from roundpen.core.messages import ToolCall
from roundpen.core.text import printable
from roundpen.report.console import ConsoleView
from roundpen.sandbox.values import as_text


class Questions:
    """One question at a time, on standard error, with the live view out of the way."""

    def __init__(self, view: ConsoleView) -> None:
        self._view = view
        self._turn = anyio.Lock()

    async def ask(self, question: str) -> str | None:
        return await self._prompt(f"The agent asks:\n{_quoted(question)}\nYour answer: ")

    async def confirm(self, call: ToolCall) -> bool | str:
        """The call is shown whole, since the live view shortens what it shows."""
        lines = [f"Call of {call.name}"]
        for name, value in call.arguments.items():
            text = value if isinstance(value, str) else as_text(value)
            lines += [f"  {json.dumps(name)[1:-1]}:", _quoted(text)]
        answer = await self._prompt("\n".join([*lines, "Allow it? [y/N, or a reason to refuse] "]))
        if answer is None:
            return "Nobody is there to allow it."
        return answer.lower() in ("y", "yes") or (answer.lower() not in ("", "n", "no") and answer)

    async def _prompt(self, text: str) -> str | None:
        async with self._turn:
            with self._view.paused():
                if is_terminal := os.isatty(STDIN):
                    discard_typed()  # what was typed earlier answers nothing
                print(printable(text), end="", file=sys.stderr, flush=True)
                answer = await read_line()
                if answer is None or not is_terminal:
                    print(file=sys.stderr)
                return answer


def _quoted(text: str) -> str:
    return "\n".join(f"  | {line}" for line in text.split("\n"))
