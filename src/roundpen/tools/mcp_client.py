"""The tools of an MCP server, over stdio or streamable HTTP."""

import hashlib
import re
import warnings
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import KW_ONLY, dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from os import PathLike
from typing import TYPE_CHECKING

import anyio

from roundpen.core.errors import RoundpenWarning, SetupError, missing_extra
from roundpen.core.text import printable
from roundpen.core.validation import Positive, check_arguments
from roundpen.tools.base import Tool, ToolContext, ToolProvider

if TYPE_CHECKING:
    from mcp import types

MAX_NAME = 64


@dataclass(frozen=True)
class MCPToolProvider(ToolProvider):
    """The tools of an MCP server, with the settings of one entry of an `mcpServers` block. It needs the `mcp` extra.

    Args:
        name: The server's name. Its tools reach the model as `NAME__TOOL`.
        command: A program that serves over stdio. It is started for each session, on the host and outside the
            sandbox.
        args: The program's arguments.
        env: The program's environment variables.
        cwd: The program's directory.
        url: A server over streamable HTTP, in place of `command`.
        headers: HTTP headers for that server.
        allow: Names or glob patterns of the tools to offer, in the server's own spelling. The default is all.
        deny: Names or glob patterns of the tools to leave out. It wins over `allow`.
        timeout: Seconds for each call.
        start_timeout: Seconds for the server to start and list its tools.

    Raises:
        SetupError: A setting is wrong, or the extra is not installed.
    """

    name: str
    _: KW_ONLY
    command: str | None = None
    args: Sequence[str] = field(default=(), repr=False)
    env: Mapping[str, str] | None = field(default=None, repr=False)
    cwd: str | PathLike[str] | None = None
    url: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] | None = field(default=None, repr=False)
    allow: Sequence[str] | None = None
    deny: Sequence[str] = ()
    timeout: Positive = 120.0
    start_timeout: Positive = 60.0

    def __post_init__(self) -> None:
        if bool(self.command) == bool(self.url):
            raise SetupError(f"The MCP server {self.name!r} needs a command or a url, and only one of them.")
        if self.url and not self.url.startswith(("http://", "https://")):
            raise SetupError(f"The url of the MCP server {self.name!r} must start with http:// or https://.")
        for setting in ("args", "env", "cwd") if self.url else ("headers",):
            if getattr(self, setting):
                kind = "url" if self.url else "command"
                raise SetupError(f"The MCP server {self.name!r} has a {kind}, so it takes no {setting}.")
        check_arguments(MCPToolProvider, {"timeout": self.timeout, "start_timeout": self.start_timeout})
        for setting in ("args", "allow", "deny"):
            if isinstance(value := getattr(self, setting), str):
                object.__setattr__(self, setting, [value])
        if find_spec("mcp") is None:
            raise missing_extra(f"The MCP server {self.name!r}", "mcp")

    @asynccontextmanager
    async def open_tools(self, context: ToolContext) -> AsyncIterator[Sequence[Tool]]:
        # In a thread, as the SDK loads slowly.
        module = await anyio.to_thread.run_sync(import_module, "roundpen.tools.mcp_link")
        async with module.connect(self) as link:
            tools: dict[str, Tool] = {}
            for offered in self._chosen(link.tools):
                name = safe_name(self.name, offered.name)
                schema = {"type": "object", "properties": {}} | offered.input_schema
                about, call = offered.description or "", partial(link.call, offered.name)
                tools[name] = Tool(name, about, schema, call, returns=offered.output_schema)
            yield list(tools.values())

    def _chosen(self, offered: Sequence["types.Tool"]) -> list["types.Tool"]:
        names = [tool.name for tool in offered]
        known = f"The MCP server {self.name!r} has: {printable(', '.join(names))[:500]}."
        for pattern in self.allow or ():
            if not any(fnmatchcase(name, pattern) for name in names):
                raise SetupError(f"allow names {pattern!r}, which matches no tool. {known}")
        for pattern in self.deny:
            if not any(fnmatchcase(name, pattern) for name in names):
                warnings.warn(f"deny names {pattern!r}, which matches no tool. {known}", RoundpenWarning, 2)
        allow = ["*"] if self.allow is None else self.allow
        return [tool for tool in offered if _matches(tool.name, allow) and not _matches(tool.name, self.deny)]


def safe_name(server: str, tool: str) -> str:
    """A name that every provider accepts. One that had to change gets a hash, so that it stays unique."""
    given = f"{server}__{tool}"
    name = re.sub(r"^(?=[0-9-])|[^A-Za-z0-9_-]", "_", given)
    if name == given and len(name) <= MAX_NAME:
        return name
    return f"{name[: MAX_NAME - 7]}_{hashlib.sha256(ascii(given).encode()).hexdigest()[:6]}"


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
