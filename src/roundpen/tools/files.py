"""The tools that read, write and edit one file. A relative path starts at the workspace, and `~` is the home folder."""

import errno
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pydantic import AliasChoices, ConfigDict, Field

from roundpen.core.errors import ToolError
from roundpen.core.messages import Image, image_type
from roundpen.core.record import Record
from roundpen.core.text import format_size
from roundpen.sandbox.files.text_files import read_from_line, read_start, replace_once
from roundpen.sandbox.replies import Location
from roundpen.sandbox.sandbox import MAX_IMAGE, Sandbox
from roundpen.tools.base import ToolContext, ToolResult
from roundpen.tools.hints import similar_files, where_to_write
from roundpen.tools.long_results import MAX_SHOWN, UncutResult

MAX_EDIT = 10 * 1024**2


class Arguments(Record):
    """The base of the sandbox tools' arguments. Models add those of other editors, and are told of them."""

    model_config = ConfigDict(
        extra="allow", json_schema_extra=lambda schema: schema.pop("additionalProperties")
    )


class ViewImage(Arguments):
    path: str


class ReadFile(Arguments):
    path: str
    start_line: int = Field(default=1, ge=1)


class WriteFile(Arguments):
    path: str
    content: str


class EditFile(Arguments):
    path: str
    old: str = Field(min_length=1, validation_alias=AliasChoices("old", "old_string", "old_str", "old_text"))
    new: str = Field(validation_alias=AliasChoices("new", "new_string", "new_str", "new_text"))


async def read_file(arguments: ReadFile, context: ToolContext) -> ToolResult:
    sandbox, line = sandbox_of(context), arguments.start_line
    async with _located(sandbox, arguments.path) as file:
        start, encoding = await read_start(sandbox.files, file.path)
        if "\0" in start[:MAX_SHOWN]:
            raise ToolError(f"{file.shown} is not text. Open it with python, or view_image for a picture.")
        data = await read_from_line(sandbox.files, file.path, encoding, line, MAX_SHOWN + 1)
    notes = file.notes
    if encoding.codec != "utf-8":
        notes.append(f"[The file's encoding is {encoding}.]")
    if "\ufffd".encode() in data:
        notes.append(f"[Each \ufffd may stand for bytes that are not valid {encoding.name}.]")
    return UncutResult([_page(data, line), *notes])


async def write_file(arguments: WriteFile, context: ToolContext) -> ToolResult:
    sandbox, data = sandbox_of(context), arguments.content.encode()
    extra = arguments.model_extra or {}
    if extra.get("append") or extra.get("mode") in ("a", "append"):
        raise ToolError(
            "write_file cannot append, so nothing was written. Use edit_file, or >> in the shell."
        )
    async with _located(sandbox, arguments.path) as file:
        await sandbox.write_file_bytes(file.path, data)
    wrote = f"Wrote {file.shown} ({format_size(len(data))})."
    if not file.in_workspace:
        wrote += f" It is outside the workspace, {sandbox.workspace}, so it will not be handed over."
    return ToolResult(wrote)


async def edit_file(arguments: EditFile, context: ToolContext) -> ToolResult:
    sandbox = sandbox_of(context)
    async with _located(sandbox, arguments.path) as file:
        data = await sandbox.read_file_bytes(file.path, max_bytes=MAX_EDIT)
        _, encoding = await read_start(sandbox.files, file.path)
        edited = replace_once(data, encoding, arguments.old, arguments.new, file.shown)
        await sandbox.write_file_bytes(file.path, edited)
    is_plain = encoding.name.startswith("utf") or arguments.new.isascii()
    return ToolResult(
        [f"Edited {file.shown}{'' if is_plain else f', in the encoding {encoding}'}.", *file.notes]
    )


async def view_image(arguments: ViewImage, context: ToolContext) -> ToolResult:
    sandbox = sandbox_of(context)
    async with _located(sandbox, arguments.path) as file:
        data = await sandbox.read_file_bytes(file.path, max_bytes=MAX_IMAGE)
    if (media_type := image_type(data)) is None:
        raise ToolError(f"{file.shown} is not a PNG, JPEG, GIF or WebP image. Convert it first.")
    image = Image(data=data, media_type=media_type, path=arguments.path)
    return ToolResult([f"Image {file.shown}", *file.notes, image])


def sandbox_of(context: ToolContext) -> Sandbox:
    if context.sandbox is None:
        raise ToolError("This agent has no sandbox.")
    return context.sandbox


@asynccontextmanager
async def _located(sandbox: Sandbox, path: str) -> AsyncIterator[Location]:
    """Find the file, and add advice to the errors in the block that come from a wrong path."""
    if "\0" in path:
        raise ToolError("A path cannot hold a NUL character.")
    file = await sandbox.files.locate(path)
    try:
        yield file
    except FileNotFoundError:
        if file.namesakes:
            advice = f"A relative path starts at the workspace. Did you mean {' or '.join(file.namesakes)}?"
        else:
            advice = await similar_files(path, sandbox)
        raise ToolError(f"No such file: {file.path}. {advice}".strip()) from None
    except OSError as error:
        if error.errno == errno.EROFS or (error.errno == errno.EACCES and not file.in_workspace):
            raise ToolError(f"{file.path}: {error.strerror}. {where_to_write(sandbox)}") from None
        raise


def _page(data: bytes, line: int) -> str:
    """The whole lines that fit on a page, and how to get the next page."""
    if not data:
        return "(empty)" if line == 1 else f"[The file has fewer than {line} lines.]"
    if len(data) <= MAX_SHOWN:
        return data.decode("utf-8-sig", errors="replace")
    if whole_lines := data.count(b"\n"):
        data, advice = data.rpartition(b"\n")[0], f"read on with start_line={line + whole_lines}"
    else:
        advice = f"line {line} goes on, so use python for it. Next is start_line={line + 1}"
    return f"{data.decode('utf-8-sig', errors='ignore')}\n[... truncated: {advice} ...]"
