"""The tools that a sandbox gives a model. Their descriptions are short, since every call pays for them."""

from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from pydantic import Field

from roundpen.core.text import as_displayed
from roundpen.sandbox.results import CellResult, CommandResult
from roundpen.sandbox.sandbox import Sandbox
from roundpen.tools.base import Tool, ToolContext, ToolResult
from roundpen.tools.files import (
    Arguments,
    EditFile,
    ReadFile,
    ViewImage,
    WriteFile,
    edit_file,
    read_file,
    sandbox_of,
    view_image,
    write_file,
)
from roundpen.tools.hints import hint_for, hint_for_command

MAX_TIMEOUT = 3600.0
IMAGES_SHOWN = 6
REFUSALS_SHOWN = 5
SILENT_CELL = "It ran, with no output. To see a value, print it."
#: With one stream, as in a terminal, each error message stands beside the output that it belongs to.
ONE_STREAM = "exec 2>&1; "
REDRAWN = r"Where \r started a line again, only its last state is shown."
NOT_UTF8 = "Each \ufffd may stand for bytes that are not UTF-8. read_file shows a file in its own encoding."

A = TypeVar("A", bound=Arguments)


class Shell(Arguments):
    command: str
    timeout: float | None = Field(default=None, gt=0)


class Python(Arguments):
    code: str
    timeout: float | None = Field(default=None, gt=0)


async def shell(arguments: Shell, context: ToolContext) -> ToolResult:
    sandbox = sandbox_of(context)
    timeout = _timeout(arguments.timeout, sandbox)
    refused = sandbox.refusals.count
    result = await sandbox.run_command(ONE_STREAM + arguments.command, timeout=timeout)
    if result.timed_out:
        rest = "but not its background jobs" if sandbox.keeps_background else "with all that it started"
        note = f"{_timed_out(result, timeout)} It was ended, {rest}."
    else:
        note = f"Exit code {result.exit_code}." if result.exit_code else ""
    hint = hint_for_command(result.stdout, arguments.command, sandbox) if note else ""
    errors = result.stderr.replace(ONE_STREAM, "")  # bash quotes a first line that it cannot parse
    text = _show(sandbox, result, [result.stdout, errors], [*_refusals(sandbox, refused), hint, note])
    metadata = {"exit_code": result.exit_code, "timed_out": result.timed_out, "duration": result.duration}
    return ToolResult(text, metadata, is_error=bool(note))


async def python(arguments: Python, context: ToolContext) -> ToolResult:
    sandbox = sandbox_of(context)
    timeout = _timeout(arguments.timeout, sandbox)
    refused = sandbox.refusals.count
    cell = await sandbox.run_python(arguments.code, timeout=timeout)
    died = cell.kernel_lost is not None and cell.kernel_lost == cell.error
    kept = "" if died else " Variables are kept."
    notes = [
        *_refusals(sandbox, refused),
        _timed_out(cell, timeout) + kept if cell.timed_out else "",
        "" if died else cell.kernel_lost or "",
        *_figure_notes(cell),
        *(sandbox.bridge.notes(has_failed=bool(cell.error or cell.timed_out)) if sandbox.bridge else ()),
        await hint_for(cell.error, arguments.code, sandbox) if cell.error else "",
    ]
    outputs = [cell.stdout, cell.stderr, cell.value or "", cell.error or ""]
    if not any(outputs + notes):
        notes.append(SILENT_CELL)
    text = _show(sandbox, cell, outputs, notes)
    metadata = {"figures": cell.figures, "timed_out": cell.timed_out, "duration": cell.duration}
    return ToolResult(
        [text, *cell.images[:IMAGES_SHOWN]], metadata, is_error=bool(cell.error or cell.timed_out)
    )


def _tool(
    description: str, parameters: type[A], run: Callable[[A, ToolContext], Awaitable[ToolResult]]
) -> Tool:
    """A tool that names the arguments it ignored. A model would otherwise trust its `offset` or its `cwd`."""

    async def execute(arguments: A, context: ToolContext) -> ToolResult:
        result = await run(arguments, context)
        if not arguments.model_extra:
            return result
        ignored, known = ", ".join(arguments.model_extra), ", ".join(parameters.model_fields)
        note = f"[Ignored: {ignored[:200]}. This tool takes only {known}.]"
        return replace(result, content=[result.text, note, *result.images])

    return Tool(run.__name__, description, parameters, execute)


CODE_TOOLS = (
    _tool("Run a shell command. The directory and exports persist.", Shell, shell),
    _tool("Run Python. Variables persist. Plots and the last expression are shown.", Python, python),
    _tool("Read a text file.", ReadFile, read_file),
    _tool("Create or replace a text file.", WriteFile, write_file),
    _tool("Replace the one place where `old` stands in a file with `new`.", EditFile, edit_file),
    _tool("Look at an image file.", ViewImage, view_image),
)


def _timeout(asked: float | None, sandbox: Sandbox) -> float:
    usual = sandbox.settings.timeout
    return min(asked or usual, max(usual, MAX_TIMEOUT))


def _timed_out(result: CommandResult | CellResult, timeout: float) -> str:
    return f"Timed out: the timeout was {timeout:g} s, and it ran for {result.duration:.1f} s."


def _figure_notes(cell: CellResult) -> Iterator[str]:
    if cell.figures:
        yield f"Figures saved: {', '.join(cell.figures)}"
    if unseen := len(cell.figures) - len(cell.images[:IMAGES_SHOWN]):
        yield f"Figures not shown, as they are too many or too large: {unseen}."


def _breaches(result: CommandResult | CellResult, sandbox: Sandbox) -> Iterator[str]:
    provider = sandbox.settings
    if result.out_of_memory:
        limit = f" The limit is {provider.memory_mb} MB." if provider.memory_mb else ""
        yield f"Out of memory: a process was killed.{limit} Work on less data at a time."
    if result.too_many_processes:
        yield (
            f"Too many processes: the limit is {provider.max_processes}, threads included, and a job that "
            "reaches it is ended. Run fewer at once."
        )
    if result.truncated:
        yield f"Too much output: {result.omitted_bytes:,} more bytes were not kept."


def _refusals(sandbox: Sandbox, since: int) -> list[str]:
    """Most programs hide a proxy's answer, and a model would go on trying."""
    refusals = sandbox.refusals.since(since)
    shown, more = refusals[:REFUSALS_SHOWN], refusals[REFUSALS_SHOWN:]
    return [*map(str, shown), *([f"It refused {len(more)} more."] if more else [])]


def _show(sandbox: Sandbox, result: CommandResult | CellResult, outputs: list[str], notes: list[str]) -> str:
    """The output as a terminal would show it, and then the notes on it."""
    is_redrawn = any(output.count("\r") > output.count("\r\n") for output in outputs)
    is_garbled = any("\ufffd" in output for output in outputs)
    notes = [REDRAWN * is_redrawn, NOT_UTF8 * is_garbled, *_breaches(result, sandbox), *notes]
    shown = [output.rstrip("\n") for output in map(as_displayed, outputs) if output.strip()]
    return "\n".join([*shown, *(f"[{note}]" for note in notes if note)]) or "(no output)"
