"""The tools that a sandbox gives a model. Their descriptions are short, since every call pays for them."""

import secrets
from collections.abc import Iterator
from contextlib import suppress

from pydantic import AliasChoices, Field

from roundpen.core.errors import ToolError
from roundpen.core.messages import Image, image_type
from roundpen.core.record import Record
from roundpen.core.text import clip, format_size
from roundpen.core.tools import Tool, ToolContext, ToolResult
from roundpen.sandbox.hints import hint_for
from roundpen.sandbox.places import SandboxFiles
from roundpen.sandbox.results import CellResult, CommandResult
from roundpen.sandbox.sandbox import MAX_IMAGE, Sandbox

MAX_SHOWN = 16_000
MAX_EDIT = 10 * 1024**2
MAX_TIMEOUT = 3600.0
IMAGES_SHOWN = 6
REFUSALS_SHOWN = 5
SILENT_CELL = "It ran, with no output. To see a value, print it."


class Shell(Record):
    command: str
    timeout: float | None = Field(default=None, gt=0)


class Python(Record):
    code: str
    timeout: float | None = Field(default=None, gt=0)


class ViewImage(Record):
    path: str


class ReadFile(Record):
    path: str
    start_line: int = Field(default=1, ge=1)


class WriteFile(Record):
    path: str
    content: str


class EditFile(Record):
    path: str
    old: str = Field(min_length=1, validation_alias=AliasChoices("old", "old_string", "old_str", "old_text"))
    new: str = Field(validation_alias=AliasChoices("new", "new_string", "new_str", "new_text"))


async def shell(arguments: Shell, context: ToolContext) -> ToolResult:
    sandbox = sandbox_of(context)
    timeout = _timeout(arguments.timeout, sandbox)
    refused = sandbox.seat.refusals.count
    result = await sandbox.run_command(arguments.command, timeout=timeout)
    if result.timed_out:
        note = f"{_timed_out(result, timeout)} It was ended, with all that it started."
    else:
        note = f"Exit code {result.exit_code}." if result.exit_code else ""
    text = await _show(sandbox, result, [result.stdout, result.stderr], [*_refusals(sandbox, refused), note])
    metadata = {"exit_code": result.exit_code, "timed_out": result.timed_out, "duration": result.duration}
    return ToolResult(text, metadata, is_error=bool(note))


async def python(arguments: Python, context: ToolContext) -> ToolResult:
    sandbox = sandbox_of(context)
    timeout = _timeout(arguments.timeout, sandbox)
    refused = sandbox.seat.refusals.count
    cell = await sandbox.run_python(arguments.code, timeout=timeout)
    died = cell.kernel_lost is not None and cell.kernel_lost == cell.error
    kept = "" if died else " Variables are kept."
    notes = [
        *_refusals(sandbox, refused),
        _timed_out(cell, timeout) + kept if cell.timed_out else "",
        "" if died else cell.kernel_lost or "",
        f"Figures saved: {clip(', '.join(cell.figures), 1000)}" if cell.figures else "",
        await hint_for(cell.error, arguments.code, sandbox.seat) if cell.error else "",
    ]
    outputs = [cell.stdout, cell.stderr, cell.value or "", cell.error or ""]
    if not any(outputs + notes):
        notes.append(SILENT_CELL)
    text = await _show(sandbox, cell, outputs, notes)
    metadata = {"figures": cell.figures, "timed_out": cell.timed_out, "duration": cell.duration}
    return ToolResult(
        [text, *cell.images[:IMAGES_SHOWN]], metadata, is_error=bool(cell.error or cell.timed_out)
    )


async def read_file(arguments: ReadFile, context: ToolContext) -> str:
    files = SandboxFiles(sandbox_of(context).seat)
    data = await files.excerpt(arguments.path, size=MAX_SHOWN + 1, skip_lines=arguments.start_line - 1)
    if b"\0" in data:
        raise ToolError(
            f"{arguments.path} is not UTF-8 text. Open it with python, or view_image for a picture."
        )
    if len(data) <= MAX_SHOWN:
        return data.decode("utf-8-sig", errors="replace") or "(empty)"
    start = arguments.start_line
    if whole_lines := data.count(b"\n"):
        data, advice = data.rpartition(b"\n")[0], f"read on with start_line={start + whole_lines}"
    else:
        advice = f"line {start} goes on, so use python for it. Next is start_line={start + 1}"
    return f"{data.decode('utf-8-sig', errors='replace')}\n[... truncated: {advice} ...]"


async def write_file(arguments: WriteFile, context: ToolContext) -> str:
    data = arguments.content.encode()
    await sandbox_of(context).write_file_bytes(arguments.path, data)
    return f"Wrote {arguments.path} ({format_size(len(data))})."


async def edit_file(arguments: EditFile, context: ToolContext) -> str:
    sandbox = sandbox_of(context)
    data = await sandbox.read_file_bytes(arguments.path, max_bytes=MAX_EDIT)
    old, new = arguments.old.encode(), arguments.new.encode()
    if b"\r\n" in data and b"\r" not in old + new and data.count(b"\n") == data.count(b"\r\n"):
        old, new = old.replace(b"\n", b"\r\n"), new.replace(b"\n", b"\r\n")
    if (count := data.count(old)) != 1:
        advice = (
            "Add lines around it until it is unique." if count else "Read the file and copy the text exactly."
        )
        raise ToolError(f"`old` is in {arguments.path} {count} times, so nothing was changed. {advice}")
    await sandbox.write_file_bytes(arguments.path, data.replace(old, new))
    return f"Edited {arguments.path}."


async def view_image(arguments: ViewImage, context: ToolContext) -> ToolResult:
    data = await sandbox_of(context).read_file_bytes(arguments.path, max_bytes=MAX_IMAGE)
    if (media_type := image_type(data)) is None:
        raise ToolError(f"{arguments.path} is not a PNG, JPEG, GIF or WebP image. Convert it first.")
    return ToolResult(
        [f"Image {arguments.path}", Image(data=data, media_type=media_type, path=arguments.path)]
    )


CODE_TOOLS = (
    Tool("shell", "Run a shell command. The directory and exports persist.", Shell, shell),
    Tool("python", "Run Python. Variables persist. Plots and the last expression are shown.", Python, python),
    Tool("read_file", "Read a text file.", ReadFile, read_file),
    Tool("write_file", "Create or replace a text file.", WriteFile, write_file),
    Tool("edit_file", "Replace the one place where `old` stands in a file with `new`.", EditFile, edit_file),
    Tool("view_image", "Look at an image file.", ViewImage, view_image),
)


def sandbox_of(context: ToolContext) -> Sandbox:
    if context.sandbox is None:
        raise ToolError("This agent has no sandbox.")
    return context.sandbox


def _timeout(asked: float | None, sandbox: Sandbox) -> float:
    usual = sandbox.seat.provider.timeout
    return min(asked or usual, max(usual, MAX_TIMEOUT))


def _timed_out(result: CommandResult | CellResult, timeout: float) -> str:
    return f"Timed out: the timeout was {timeout:g} s, and it ran for {result.duration:.1f} s."


def _breaches(result: CommandResult | CellResult, sandbox: Sandbox) -> Iterator[str]:
    provider = sandbox.seat.provider
    if result.out_of_memory:
        limit = f" The limit is {provider.memory_mb} MB." if provider.memory_mb else ""
        yield f"Out of memory: a process was killed.{limit} Work on less data at a time."
    if result.too_many_processes:
        yield (
            f"Too many processes: the limit is {provider.max_processes}, threads included, and a job that "
            "reaches it is ended. Run fewer at once."
        )


def _refusals(sandbox: Sandbox, since: int) -> list[str]:
    """Most programs hide a proxy's answer, and a model would go on trying."""
    refusals = sandbox.seat.refusals.since(since)
    shown, more = refusals[:REFUSALS_SHOWN], refusals[REFUSALS_SHOWN:]
    return [*map(str, shown), *([f"It refused {len(more)} more."] if more else [])]


async def _show(
    sandbox: Sandbox, result: CommandResult | CellResult, outputs: list[str], notes: list[str]
) -> str:
    """The output and the notes on it. Too long an output is cut to its ends, and saved in the sandbox."""
    notes = [*_breaches(result, sandbox), *notes]
    text = "\n".join(output.rstrip("\n") for output in outputs if output.strip())
    if len(text) > MAX_SHOWN:
        path, where = f"{sandbox.seat.scratch}/output-{secrets.token_hex(3)}.txt", ""
        with suppress(OSError):
            await sandbox.write_file_bytes(path, text.encode())
            where = f"; they are in {path}"
        if result.truncated:
            where += f"; {result.omitted_bytes:,} more bytes were not kept"
        text = clip(text, MAX_SHOWN, note=f" (truncated{where})")
    return (
        "\n".join(part for part in (text, *(f"[{note}]" for note in notes if note)) if part) or "(no output)"
    )
