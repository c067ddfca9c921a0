"""Serving tools to an MCP host over standard input and output. Importing this loads the SDK."""

import base64
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any, cast

import anyio
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

import roundpen
from roundpen.core.errors import ToolError
from roundpen.core.text import well_formed
from roundpen.tools.base import Tool, ToolContext, ToolResult, failure_of
from roundpen.tools.long_results import cut_to_size

READ_ONLY = ("read_file", "view_image")


async def serve(tools: Sequence[Tool], context: ToolContext, instructions: str) -> None:
    """Answer the host until it disconnects. Meanwhile, anything else that is printed goes to standard error."""
    by_name = {tool.name: tool for tool in tools}

    async def list_tools(_: object, page: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_offer(tool) for tool in tools])

    async def call_tool(_: object, call: types.CallToolRequestParams) -> types.CallToolResult:
        try:
            if (tool := by_name.get(call.name)) is None:
                raise ToolError(f"Unknown tool {call.name[:64]!r}. The tools are: {', '.join(by_name)}.")
            result = await tool.execute(tool.validate(call.arguments or {}), context)
        except Exception as error:
            result = failure_of(call.name, error)
        return _answer(await cut_to_size(result, context.sandbox))

    server = Server(
        "roundpen",
        version=roundpen.__version__,
        instructions=well_formed(instructions),
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )
    try:
        async with stdio_server(stdin=cast(Any, _lines(0))) as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())
    except* (ConnectionError, anyio.BrokenResourceError, anyio.ClosedResourceError):
        pass  # the host left without waiting for an answer


async def _lines(descriptor: int) -> AsyncIterator[str]:
    """The SDK would read in a thread, which no signal can interrupt while the host stays connected."""
    pending = bytearray()
    while True:
        with suppress(PermissionError):  # a file cannot be waited for, and is always ready
            await anyio.wait_readable(descriptor)
        if not (chunk := os.read(descriptor, 2**16)):
            return
        pending += chunk
        if b"\n" in chunk:
            *lines, pending = pending.split(b"\n")
            for line in lines:
                yield line.decode(errors="replace")


def _offer(tool: Tool) -> types.Tool:
    hints = types.ToolAnnotations(read_only_hint=tool.name in READ_ONLY)
    return types.Tool(
        name=tool.name, description=tool.description, input_schema=tool.spec.parameters, annotations=hints
    )


def _answer(result: ToolResult) -> types.CallToolResult:
    content: list[types.ContentBlock] = [types.TextContent(text=well_formed(result.text))]
    for image in result.images:
        content.append(
            types.ImageContent(data=base64.b64encode(image.data).decode(), mime_type=image.media_type)
        )
    return types.CallToolResult(content=content, is_error=result.is_error)
