"""A model that says what it is told to."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import anyio

from roundpen.core.client import Reply, Request
from roundpen.core.errors import ModelError
from roundpen.core.messages import AssistantMessage, ToolCall
from roundpen.core.usage import Usage

Line = (
    str
    | ToolCall
    | Sequence[str | ToolCall]
    | AssistantMessage
    | Reply
    | Exception
    | Callable[[Request], Any]
)


def call(tool: str, /, **arguments: Any) -> ToolCall:
    """Make a tool call for a script, such as `call("python", code="1 + 1")`.

    Args:
        tool: The tool's name.
        **arguments: Its arguments.

    Returns:
        The call.
    """
    return ToolCall(name=tool, arguments=arguments)


class ScriptedClient:
    """A model client that gives prepared replies, for tests. It keeps what it is sent in `requests`.

    Each conversation goes through the script by itself, so one client serves many sessions at once.

    Args:
        script: One line for each turn. A line is text, a `call(...)`, a list of those, a message, a reply, an
            exception to raise, or a sync or async function from the request to any of these.
        usage: What each reply is said to have used.
        delay: Seconds to wait before each reply.
        summary: The reply to any request that has no tools, as a request for a summary has none.
        model_slug: The model's name.
        context_window: Its window, in tokens.
        supports_images: Whether it is sent images.

    Example:
        ```python
        from roundpen import Agent
        from roundpen.testing import ScriptedClient, call

        client = ScriptedClient([call("python", code="6 * 7"), "It is 42."])
        print(Agent(client, "analyst").run_sync("Multiply.", output_dir="out").answer)  # It is 42.
        ```
    """

    def __init__(
        self,
        script: Sequence[Line],
        *,
        usage: Usage | None = None,
        delay: float = 0,
        summary: str | None = None,
        model_slug: str = "scripted",
        context_window: int = 128_000,
        supports_images: bool = True,
    ) -> None:
        self.model_slug, self.context_window = model_slug, context_window
        self.supports_images = supports_images
        self.requests: list[Request] = []
        self._script, self._summary, self._delay = list(script), summary, delay
        self._usage = usage or Usage(calls=1)

    async def generate(self, request: Request) -> Reply:
        """Return the next line of the script for the conversation in `request`. Past the last, raise `ModelError`."""
        self.requests.append(request)
        await anyio.sleep(self._delay)
        if self._summary is not None and not request.tools:
            return Reply(message=AssistantMessage(content=self._summary), usage=self._usage)
        # The place in the script rides on the last reply, which summaries usually leave in the conversation.
        places = (
            getattr(message, "provider_data", {}).get("script_line") for message in reversed(request.messages)
        )
        place = next((place for place in places if place), 0)
        if place >= len(self._script):
            raise ModelError(
                f"The script has only {len(self._script)} lines, and the agent asked for another."
            )
        reply = await self._play(self._script[place], request)
        if request.on_text and reply.message.content:
            request.on_text(reply.message.content)
        data = {**reply.message.provider_data, "script_line": place + 1}
        return reply.model_copy(update={"message": reply.message.model_copy(update={"provider_data": data})})

    async def _play(self, line: Any, request: Request) -> Reply:
        if callable(line):
            line = line(request)
            line = await line if inspect.isawaitable(line) else line
        if isinstance(line, Exception):
            raise line
        if isinstance(line, Reply):
            return line
        if not isinstance(line, AssistantMessage):
            parts = [line] if isinstance(line, str | ToolCall) else line
            calls = [
                ToolCall(**part.model_dump(exclude={"id"})) for part in parts if isinstance(part, ToolCall)
            ]
            text = "".join(part for part in parts if isinstance(part, str))
            line = AssistantMessage(content=text, tool_calls=tuple(calls))
        return Reply(
            message=line, usage=self._usage, finish_reason="tool_calls" if line.tool_calls else "stop"
        )
