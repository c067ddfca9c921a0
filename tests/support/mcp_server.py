"""An MCP server on the official SDK, as a program: over stdio, or with `http` on a port that it prints."""

import base64
import os
import socket
import sys

import anyio
import uvicorn
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

NAMES = ["echo", "files.read", "files/read", "x" * 100, "picture", "data", "fail", "hang", "exit", "about"]


async def list_tools(context, page):
    start = int(page.cursor) if page and page.cursor else 0
    tools = [types.Tool(name=name, input_schema={"type": "object"}) for name in NAMES[start : start + 3]]
    following = str(start + 3) if start + 3 < len(NAMES) else "3" if "endless" in sys.argv else None
    return types.ListToolsResult(tools=tools, next_cursor=following)


async def call_tool(context, call):
    text = (call.arguments or {}).get("text", call.name)
    match call.name:
        case "hang":
            await anyio.sleep_forever()
        case "exit":
            print("out of luck", file=sys.stderr, flush=True)
            os._exit(1)
        case "about":
            text = f"{os.getpid()} {os.environ.get('GIVEN')} {os.environ.get('KEPT_BACK')} {os.getcwd()}"
        case "data":
            return types.CallToolResult(content=[], structured_content={"rows": 3})
        case "picture":
            png = base64.b64encode(b"\x89PNG" + bytes(2**21)).decode()
            return types.CallToolResult(
                content=[
                    types.ImageContent(data=png, mime_type="image/png"),
                    types.AudioContent(data="AAAA", mime_type="audio/wav"),
                    types.EmbeddedResource(resource=types.TextResourceContents(uri="a://b", text="A note.")),
                ]
            )
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=call.name == "fail")


async def spoil_a_schema(context, call_next):
    """The SDK would not let the handler itself return this."""
    result = await call_next(context)
    if context.method == "tools/list":
        result["tools"][1]["inputSchema"] = {"type": "string"}
    return result


server = Server("test", on_list_tools=list_tools, on_call_tool=call_tool)
if "invalid" in sys.argv:
    server.middleware.append(spoil_a_schema)


async def over_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


def over_http():
    app = server.streamable_http_app()

    async def guarded(scope, receive, send):
        if scope["type"] != "http" or (b"authorization", b"Bearer open-sesame") in scope["headers"]:
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": 401})
        return await send({"type": "http.response.body"})

    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(listener.getsockname()[1], flush=True)
        uvicorn.Server(uvicorn.Config(guarded, log_level="critical")).run([listener])


if __name__ == "__main__":
    over_http() if "http" in sys.argv else anyio.run(over_stdio)
