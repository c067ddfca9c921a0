"""A live connection to an MCP server. Importing this loads the SDK."""

import base64
import json
import logging
import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, TextIO, cast

import anyio
import httpx2
from mcp import Client, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import RequestTimeoutError
from pydantic import ValidationError

from roundpen.core.concurrency import in_background
from roundpen.core.errors import SetupError, ToolError, describe
from roundpen.core.messages import Image, image_type
from roundpen.core.text import clip, format_size, printable
from roundpen.sandbox.sandbox import MAX_IMAGE
from roundpen.tools.base import ToolResult
from roundpen.tools.code import IMAGES_SHOWN
from roundpen.tools.mcp_client import MCPToolProvider

MAX_PAGES = 1000
MAX_EVENT = 32 * 1024**2
CLOSE_TIME = 5.0
LAST_WORDS = 600

logging.getLogger("mcp").addHandler(logging.NullHandler())  # or Python prints the SDK's logs


@asynccontextmanager
async def connect(server: MCPToolProvider) -> AsyncIterator["Link"]:
    with tempfile.TemporaryFile("a+", encoding="utf-8") as stderr:
        link = Link(server, cast(TextIO, stderr))
        async with in_background(link.hold):
            with anyio.move_on_after(server.start_timeout):
                await link.settled.wait()
            if link.client is None:
                late = f"it did not answer within the start_timeout of {server.start_timeout:g} s"
                raise SetupError(
                    f"Cannot use the MCP server {server.name!r}: {link.explain(link.loss or late)}"
                )
            try:
                yield link
            finally:
                link.closing.set()
                with anyio.move_on_after(CLOSE_TIME, shield=True):
                    await link.closed.wait()


class Link:
    """The SDK's client lives in a task of its own, so a server that fails cancels nothing of the session's."""

    def __init__(self, server: MCPToolProvider, stderr: TextIO) -> None:
        self.client: Client | None = None
        self.tools: list[types.Tool] = []
        self.loss: str | None = None
        self.settled, self.closing, self.closed = anyio.Event(), anyio.Event(), anyio.Event()
        self._server, self._stderr = server, stderr
        self._refusal: int | None = None
        self._last_listing: Any = None

    async def hold(self) -> None:
        try:
            async with AsyncExitStack() as stack:
                client = Client(await self._transport(stack), middleware=[self._keep_listing])
                self.tools = await self._list_tools(await stack.enter_async_context(client))
                self.client = client
                self.settled.set()
                await self.closing.wait()
        except Exception as error:
            self.loss = _reason(error)
        finally:
            self.client = None
            self.settled.set()
            self.closed.set()

    async def call(self, tool: str, arguments: dict[str, Any]) -> ToolResult:
        name, timeout = self._server.name, self._server.timeout
        if self.client is None:
            raise ToolError(f"The MCP server {name!r} is gone: {self.explain(self.loss or 'it was closed')}")
        try:
            with anyio.fail_after(timeout):
                result = await self.client.call_tool(tool, arguments)
        except (TimeoutError, RequestTimeoutError):
            raise ToolError(
                f"The MCP server {name!r} did not answer within {timeout:g} s. The call may still have had effects."
            ) from None
        except Exception as error:
            raise ToolError(f"The MCP server {name!r} failed: {self.explain(_reason(error))}") from None
        return _as_result(result)

    def explain(self, reason: str) -> str:
        """The reason, with the server's last words and without what it was given in confidence."""
        descriptor, server = self._stderr.fileno(), self._server
        start = max(0, os.fstat(descriptor).st_size - 8 * LAST_WORDS)
        os.lseek(descriptor, start, os.SEEK_SET)  # the server appends, wherever this is
        said = os.read(descriptor, 8 * LAST_WORDS).decode(errors="replace").strip()
        given = [server.url or "", *(server.env or {}).values(), *(server.headers or {}).values()]
        for secret in (word for value in given for word in value.split() if len(word) >= 8):
            reason, said = reason.replace(secret, "***"), said.replace(secret, "***")
        reason = clip(reason, 2000).rstrip(".") + (f" (HTTP {self._refusal})." if self._refusal else ".")
        return printable(f"{reason} Its last output:\n{said[-LAST_WORDS:]}" if said else reason)

    async def _transport(self, stack: AsyncExitStack) -> Any:
        server = self._server
        if server.command:
            cwd = os.fspath(server.cwd) if server.cwd else None
            program = StdioServerParameters(
                command=server.command, args=list(server.args), env=dict(server.env or {}), cwd=cwd
            )
            return stdio_client(program, errlog=self._stderr)

        async def note_status(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                self._refusal = response.status_code if response.is_error else None

        def make() -> httpx2.AsyncClient:  # in a thread, as it reads certificates
            return httpx2.AsyncClient(
                headers=server.headers, timeout=None, event_hooks={"response": [note_status]}
            )

        http = await stack.enter_async_context(await anyio.to_thread.run_sync(make))
        return streamable_http_client(str(server.url), http_client=http, max_sse_event_size=MAX_EVENT)

    async def _keep_listing(self, message: Any, call_next: Any) -> Any:
        """Keep a list of tools as it arrived, since the SDK gives only the position of a tool that it refuses."""
        result = await call_next(message)
        if message.method == "tools/list":
            self._last_listing = result
        return result

    async def _list_tools(self, client: Client) -> list[types.Tool]:
        tools, cursors, cursor = [], set[str | None](), None
        while cursor not in cursors and len(cursors) < MAX_PAGES:
            cursors.add(cursor)
            try:
                page = await client.list_tools(cursor=cursor)
            except ValidationError as error:
                raise SetupError(_fault_in(self._last_listing, error)) from None
            tools += page.tools
            if not (cursor := page.next_cursor):
                return tools
        raise SetupError("its list of tools never ends")


def _fault_in(listing: Any, error: ValidationError) -> str:
    fault = error.errors()[0]
    match fault["loc"]:
        case ("tools", int(index), *field):
            with suppress(LookupError, TypeError):
                name, where = listing["tools"][index]["name"], ".".join(map(str, field))
                return f"its tool {name!r} is not valid. {where}: {fault['msg']}"
    return f"its list of tools is not valid. {describe(error)}"


def _reason(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}. command is one program, and its arguments go in args"
    return str(error) if isinstance(error, SetupError) else describe(error)


def _as_result(result: types.CallToolResult) -> ToolResult:
    parts = [_as_part(block) for block in result.content]
    texts, images = [p for p in parts if isinstance(p, str)], [p for p in parts if isinstance(p, Image)]
    if not texts and result.structured_content is not None:
        texts.append(json.dumps(result.structured_content, ensure_ascii=False))
    if len(images) > IMAGES_SHOWN:
        texts.append(f"[{len(images) - IMAGES_SHOWN} more images are left out.]")
    content: list[str | Image] = ["\n".join(texts), *images[:IMAGES_SHOWN]]
    data = result.structured_content
    return ToolResult(content, data, is_error=result.is_error, value=... if data is None else data)


def _as_part(block: types.ContentBlock) -> str | Image:
    content = block.resource if isinstance(block, types.EmbeddedResource) else block
    if isinstance(content, types.TextContent | types.TextResourceContents):
        return content.text
    if isinstance(content, types.ResourceLink):
        return f"[Link to {content.name}: {content.uri}]"
    data = b""
    with suppress(ValueError):
        data = base64.b64decode(
            content.blob if isinstance(content, types.BlobResourceContents) else content.data
        )
    kind = image_type(data)
    if kind and (content.mime_type or "").startswith("image/") and len(data) <= MAX_IMAGE:
        return Image(data=data, media_type=kind)
    return (
        f"[Left out, as it cannot be shown: {content.mime_type or 'binary data'}, {format_size(len(data))}.]"
    )
