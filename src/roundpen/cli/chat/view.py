"""What a chat shows: the agent's work as it happens, then its answer, its tables and its charts."""

import base64
import os
from collections.abc import Sequence
from pathlib import Path

from markdown_it import MarkdownIt
from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.markdown import Markdown
from rich.style import Style
from rich.table import Table
from rich.text import Text

from roundpen.core import events
from roundpen.core.claims import Claim
from roundpen.core.messages import image_type
from roundpen.core.text import printable
from roundpen.report import tables
from roundpen.report.console import ConsoleView
from roundpen.report.previews import PICTURES, Previews
from roundpen.session.result import RunResult

FILES_SHOWN = 8
ROWS_SHOWN = 10
MAX_PICTURE = 5 * 1024**2
KITTY_CHUNK = 4096


class PlainView(ConsoleView):
    """For a pipe: progress goes to standard error, and answers go to standard output as they are."""

    def say(self, text: str, style: str = "") -> None:
        print(printable(text), flush=True)

    def complain(self, text: str) -> None:
        self._print(Text(printable(text), "red"))

    def show_result(self, result: RunResult) -> None:
        if result.answer:
            self.say(result.answer)

    def show_files(self, files: Sequence[Path]) -> None:
        for path in files:
            self._print(Text(printable(f"saved {path}")), indent=2)


class TerminalView(PlainView):
    """Text is shown as Markdown, block by block as it is streamed. `pending` is the block that is still arriving."""

    def __init__(self, console: Console) -> None:
        super().__init__(console)
        self.activity = self.pending = self._shown = ""

    def __call__(self, event: events.Event) -> None:
        is_root = "/" not in event.agent
        match event:
            case events.ModelStarted():
                self.activity = "thinking"
                if is_root:
                    self._flush()
                    self._shown = ""
            case events.TextStreamed() if is_root:
                self._stream(event.text)
            case events.ModelReplied(purpose="turn") if is_root and event.reply.message.tool_calls:
                if self._shown:
                    self._flush()
                    message = event.reply.message.model_copy(update={"content": ""})
                    event = event.model_copy(
                        update={"reply": event.reply.model_copy(update={"message": message})}
                    )
                self.pending = self._shown = ""
            case events.ToolStarted(parent_call_id=str()) | events.ToolFinished(parent_call_id=str()):
                pass  # the cell is still what is running
            case events.ToolStarted() | events.ToolFinished() if is_root and event.call.name == "finish":
                if isinstance(event, events.ToolStarted) or event.outcome == "ok":
                    return  # the answer follows, as Markdown
            case events.ToolStarted():
                self.activity = f"running {event.call.name}"
            case events.RunFinished() if is_root:
                event = event.model_copy(update={"files": ()})  # they follow the answer
        super().__call__(event)

    def say(self, text: str, style: str = "") -> None:
        self._print(Text(printable(text), style))

    def show_result(self, result: RunResult) -> None:
        if result.answer:
            self.pending = result.answer.removeprefix(self._shown.strip())
        self._flush()
        self._shown = ""
        super()._show_claims(result.claims)
        self.show_files(result.files)

    def show_files(self, files: Sequence[Path]) -> None:
        previews, named = Previews.of_files(files)
        for name, path in list(named.items())[:FILES_SHOWN]:
            if path.suffix[1:].lower() in PICTURES and path.stat().st_size <= MAX_PICTURE:
                self._draw(path.read_bytes())
            for table in previews.tables(name):
                self._console.print(_rich_table(table))
            self._print(Text.assemble("saved ", (printable(str(path)), Style(link=path.absolute().as_uri()))))
        if len(named) > FILES_SHOWN:
            self.say(f"and {len(named) - FILES_SHOWN:,} more files")

    def _show_claims(self, claims: Sequence[Claim]) -> None:
        """They follow the answer."""

    def _show_tree(self) -> None:
        """The prompt has the bottom of the terminal."""

    def _stream(self, text: str) -> None:
        self.pending += text
        blocks, gap, rest = self.pending.rpartition("\n\n")
        # A fence that is open, or an indented line, goes on with the block before it.
        if gap and rest[:1].strip() and not blocks.count("```") % 2:
            self.pending = blocks + gap
            self._flush()
            self.pending = rest

    def _flush(self) -> None:
        if self.pending.strip():
            markdown = Markdown(printable(self.pending), hyperlinks=False)
            markdown.parsed = MarkdownIt("js-default").parse(
                markdown.markup
            )  # rich would drop <text> as HTML
            self._console.print(markdown)
            self._console.print()
        self._shown, self.pending = self._shown + self.pending, ""

    def _draw(self, data: bytes) -> None:
        if sequence := inline_picture(data):
            print(sequence, file=self._console.file, flush=True)


def inline_picture(data: bytes) -> str | None:
    """The sequence that draws a picture in this terminal: kitty's protocol, or iTerm2's. tmux passes on neither."""
    kind, encoded = image_type(data), base64.b64encode(data).decode()
    terminal = " ".join(os.environ.get(name, "") for name in ("TERM", "TERM_PROGRAM", "LC_TERMINAL")).lower()
    if kind is None or "TMUX" in os.environ:
        return None
    if "iterm" in terminal or "wezterm" in terminal:
        return f"\x1b]1337;File=inline=1;size={len(data)}:{encoded}\a"
    if ("kitty" in terminal or "ghostty" in terminal) and kind == "image/png":
        chunks = [encoded[start : start + KITTY_CHUNK] for start in range(0, len(encoded), KITTY_CHUNK)]
        return "".join(
            f"\x1b_G{'a=T,f=100,q=2,' * (number == 1)}m={int(number < len(chunks))};{chunk}\x1b\\"
            for number, chunk in enumerate(chunks, 1)
        )
    return None


def _rich_table(table: tables.Table) -> Table:
    is_cut = table.is_cut or len(table.rows) > ROWS_SHOWN
    shown = Table(
        title=Text(printable(table.title)) if table.title else None,
        caption="The file has more." if is_cut else None,
        box=SIMPLE_HEAD,
    )
    for name, is_numeric in zip(table.header, table.numeric, strict=True):
        shown.add_column(Text(printable(name)), justify="right" if is_numeric else "left", overflow="fold")
    for row in table.rows[:ROWS_SHOWN]:
        shown.add_row(*(Text(printable(cell)) for cell in row))
    return shown
