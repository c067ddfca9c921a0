"""A run as it happens: code and output scroll by, above a live tree of the agents at work.

Off a terminal there are only the lines. Text from a model or a sandbox is never markup or a control sequence.
"""

import json
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import TracebackType
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.spinner import Spinner
from rich.syntax import Syntax
from rich.text import Text

from roundpen.core import events
from roundpen.core.claims import Claim, unverified
from roundpen.core.messages import ToolCall
from roundpen.core.text import clip, printable
from roundpen.core.usage import Usage
from roundpen.report.claims_text import describe_claims

CODE = {"python": ("code", "python"), "shell": ("command", "bash")}
OUTPUT_LINES = 14
CODE_LINES = 60
ROWS_SHOWN = 16
TOOLS_NAMED = 5


@dataclass
class Row:
    """An agent in the tree."""

    max_turns: int
    turn: int = 0
    usage: Usage = field(default_factory=Usage)
    activity: str = "starting"
    status: str | None = None
    streamed: str = ""
    #: The calls that its running cell has made, by tool, and how many of them have failed.
    from_code: Counter[str] = field(default_factory=Counter)
    failed: int = 0
    spinner: Spinner = field(default_factory=lambda: Spinner("dots", style="cyan"))


class ConsoleView:
    """The command line's live view, as a listener for `on_event`.

    It prints each turn's code and output. On a terminal it also shows a tree of the agents at work, during each run
    or for as long as a `with` block lasts.

    Args:
        console: The rich console to print to. The default is standard error.

    Example:
        ```python
        from roundpen import ConsoleView

        result = agent.run_sync("Total the sales.", input_files="sales.csv", output_dir="out", on_event=ConsoleView())
        ```
    """

    def __init__(self, console: Console | None = None) -> None:
        self._console = console = console or Console(stderr=True, highlight=False)
        self._is_entered = False
        self._rows: dict[str, Row] = {}
        self._noted: set[str] = set()
        self._started = time.monotonic()
        self._live = Live(
            console=console,
            get_renderable=self._tree,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=8,
        )

    def __enter__(self) -> Self:
        self._is_entered = True
        self._show_tree()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._is_entered = False
        self.close()

    def close(self) -> None:
        """Take the tree away. Lines are still shown."""
        with suppress(OSError):
            self._live.stop()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Return a context manager that takes the tree away, so that the user can be asked something."""
        self.close()
        try:
            yield
        finally:
            self._show_tree()

    def note(self, text: str, style: str = "yellow") -> None:
        """Print a line, unless this view has printed the same one before.

        Args:
            text: The line. It is never read as markup.
            style: A rich style.
        """
        if text not in self._noted:
            self._noted.add(text)
            self._print(_text(text, style))

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.RunStarted):
            self._rows[event.agent] = Row(event.max_turns)
            if not (self._is_entered or "/" in event.agent):
                self._show_tree()
        row = self._rows.get(event.agent) or Row(0)
        match event:
            case events.Notice():
                self.note(event.text)
            case events.AgentStarted() if "/" not in event.agent:
                self._print(_text(f"Model {event.model}, {_describe_sandbox(event.sandbox)}.", "dim"))
            case events.TurnStarted():
                row.turn, row.from_code, row.failed = event.turn, Counter(), 0
            case events.ModelStarted():
                row.activity = "thinking" if event.purpose == "turn" else "summarising"
            case events.TextStreamed():
                row.streamed = (row.streamed + event.text)[-200:]
            case events.ModelReplied():
                self._show_reply(event, row)
            case events.ToolStarted(parent_call_id=str()):
                row.from_code[event.call.name] += 1
                row.activity = f"python, {describe_cell_calls(row.from_code, row.failed)}"
            case events.ToolFinished(parent_call_id=str()):
                row.failed += event.outcome != "ok"
            case events.ToolStarted():
                row.activity = event.call.name
                self._show_call(event.agent, event.call)
            case events.ToolFinished():
                if row.from_code:
                    summary = describe_cell_calls(row.from_code, row.failed)
                    self._print(_text(self._owner(event.agent) + summary, "cyan"), indent=2)
                    row.from_code, row.failed = Counter(), 0
                self._show_result(event)
            case events.RunFinished():
                row.status = event.status
                self._show_end(event)
                if not (self._is_entered or "/" in event.agent):
                    self.close()

    def _show_tree(self) -> None:
        if self._console.is_terminal:
            self._live.start()

    def _show_reply(self, event: events.ModelReplied, row: Row) -> None:
        row.usage, row.streamed = row.usage + event.reply.usage, ""
        step = f"turn {row.turn}/{row.max_turns}" if event.purpose == "turn" else "summarised older turns"
        self._print(
            _text(event.agent, "bold cyan") + _text(f" · {step} · {describe_usage(row.usage)}", "dim")
        )
        message = event.reply.message
        if message.content and message.tool_calls:
            self._print(_text(_ends(message.content, OUTPUT_LINES), "italic"), indent=2)

    def _show_call(self, agent: str, call: ToolCall) -> None:
        parameter, language = CODE.get(call.name, ("", ""))
        code, title = call.arguments.get(parameter), _text(f"{self._owner(agent)}{call.name}", "bold")
        if not isinstance(code, str):
            arguments = call.malformed or json.dumps(call.arguments, ensure_ascii=False)
            self._print(title + _text(f" {arguments[:300]}", "not bold"), indent=2)
            return
        self._print(title, indent=2)
        code = printable(_ends(code, CODE_LINES))
        highlighted = Syntax(code, language, theme="ansi_dark", word_wrap=True, background_color="default")
        self._print(highlighted if self._console.is_terminal else Text(code), indent=4)

    def _show_result(self, event: events.ToolFinished) -> None:
        outcome = f"{self._owner(event.agent)}{event.outcome} in {event.duration:.2f} s"
        self._print(_text(outcome, "green" if event.outcome == "ok" else "red"), indent=2)
        self._print(_text(_ends(event.result.content, OUTPUT_LINES), "dim"), indent=4)

    def _show_end(self, event: events.RunFinished) -> None:
        claims = event.claims or ()
        style = (
            "bold red"
            if event.status != "finished"
            else "bold yellow"
            if unverified(claims)
            else "bold green"
        )
        self._print(
            _text(f"{event.agent} {event.status}", style) + _text(f" · {describe_usage(event.usage)}", "dim")
        )
        if event.error:
            self._print(_text(clip(event.error, 2000), "red"), indent=2)
        for path in event.files[:ROWS_SHOWN]:
            self._print(_text(f"saved {path}"), indent=2)
        if len(event.files) > ROWS_SHOWN:
            self._print(_text(f"and {len(event.files) - ROWS_SHOWN:,} more files"), indent=2)
        if "/" not in event.agent:
            self._show_claims(claims)

    def _show_claims(self, claims: Sequence[Claim]) -> None:
        for line in describe_claims(claims):
            self._print(line, indent=2)

    def _owner(self, agent: str) -> str:
        return f"{agent}: " if len(self._rows) > 1 else ""

    def _print(self, content: RenderableType, indent: int = 0) -> None:
        with suppress(OSError):  # a closed terminal or a full disk is no reason to lose the run
            if isinstance(content, Text):  # unwrapped, so that a path can be copied whole
                for line in content.split():
                    self._console.print(Text(" " * indent) + line, soft_wrap=True)
            else:
                self._console.print(Padding.indent(content, indent))

    def _tree(self) -> RenderableType:
        rows = list(self._rows.copy().items())  # a copy, as this runs in another thread
        total = sum((row.usage for _, row in rows), Usage())
        rows.sort(key=lambda item: [(len(name), name) for name in item[0].split("/")])  # "a-2" before "a-10"
        if len(rows) > ROWS_SHOWN:
            rows = [(path, row) for path, row in rows if row.status is None][:ROWS_SHOWN]
        footer = _text(f"{time.monotonic() - self._started:.0f} s · {describe_usage(total)}", "dim")
        return Group(*(_branch(path, row) for path, row in rows), footer)


def describe_usage(usage: Usage) -> str:
    cost = "cost unknown" if usage.cost is None else f"${usage.cost:.4f}"
    return f"{usage.total_tokens:,} tokens" + (f" · {cost}" if usage.total_tokens else "")


def describe_cell_calls(by_tool: Counter[str], failed: int) -> str:
    """The calls of one cell, in one line."""
    total = by_tool.total()
    tools = ", ".join(f"{name[:64]} {count:,}" for name, count in by_tool.most_common(TOOLS_NAMED))
    more = ", ..." * (len(by_tool) > TOOLS_NAMED)
    return f"{total:,} call{'s' * (total != 1)} from code ({tools}{more})" + f", {failed:,} failed" * bool(
        failed
    )


def _describe_sandbox(details: dict[str, str] | None) -> str:
    if details is None:
        return "no sandbox"
    kind = details.get("image") or details.get("template") or details.get("isolation")
    return f"{details.get('backend', 'custom')} sandbox" + (f" ({kind})" if kind else "")


def _branch(path: str, row: Row) -> Text:
    depth = path.count("/")
    frame = row.spinner.render(time.monotonic())
    mark = (
        Text("✓" if row.status == "finished" else "✗") if row.status or not isinstance(frame, Text) else frame
    )
    line = Text("   " * (depth - 1) + "└─ " * (depth > 0), no_wrap=True, overflow="ellipsis") + mark
    line += _text(f" {path.rpartition('/')[2]}", "bold")
    line += _text(f" · turn {row.turn}/{row.max_turns} · {row.usage.total_tokens:,} tokens · ", "dim")
    return line + _text(" ".join(f"{row.status or row.activity} {row.streamed[-60:]}".split()))


def _ends(text: str, lines: int) -> str:
    kept = clip(text.strip("\n"), 200 * lines).split("\n")
    if len(kept) > lines + 1:
        kept[lines // 2 : -lines // 2] = [f"... {len(kept) - lines:,} more lines ..."]
    return "\n".join(kept)


def _text(text: str, style: str = "") -> Text:
    return Text.assemble((printable(text), style))
