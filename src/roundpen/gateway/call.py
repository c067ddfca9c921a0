"""One call of an agent to its model, and what it used."""

import json
import time
from dataclasses import dataclass, field
from typing import Any, Self

from roundpen.clients.chat_format import Json
from roundpen.core.client import Reply, ToolSpec
from roundpen.core.messages import Message
from roundpen.core.usage import Usage
from roundpen.gateway.dialects.base import Dialect, read_tools
from roundpen.gateway.server import Exchange, RefusedError
from roundpen.session.conversation import CHARACTERS_PER_TOKEN, Conversation, estimate

#: The only headers of an agent's that are passed on.
HEADERS = ("anthropic-version", "anthropic-beta")


@dataclass
class ModelCall:
    """A request that has been checked, and what has come of it so far.

    Attributes:
        path: Its route, below the base URL.
        body: The request as the agent sent it.
        omits_stream_options: Whether the server has refused that field, which the gateway adds for metering.
        usage: What all attempts at it have used.
        is_estimated: Whether a part of `usage` is an estimate, because the server stated none.
        failure: Why there is no reply, in words that hold no key.
        was_broken_off: Whether the server failed after a part of its reply had reached the agent.
    """

    dialect: Dialect
    path: str
    body: Json
    headers: dict[str, str] = field(default_factory=dict)
    messages: list[Message] = field(default_factory=list)
    tools: list[ToolSpec] = field(default_factory=list)
    started: float = field(default_factory=time.time)
    omits_stream_options: bool = False
    reply: Reply | None = None
    usage: Usage = field(default_factory=Usage)
    is_estimated: bool = False
    failure: str | None = None
    was_broken_off: bool = False

    @classmethod
    async def read(cls, exchange: Exchange, dialect: Dialect, path: str) -> Self:
        """Read a request, and raise `RefusedError` unless it may be passed on."""
        body = await exchange.read_json()
        headers = {name: exchange.headers[name] for name in HEADERS if name in exchange.headers}
        if not all(value.isascii() and value.isprintable() for value in headers.values()):
            raise RefusedError("A header of the request is not ASCII text.")
        try:
            dialect.policy.check(body)
            json.dumps(body, allow_nan=False, ensure_ascii=False).encode()
            return cls(dialect, path, body, headers, [*dialect.read_messages(body)], [*read_tools(body)])
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
            raise RefusedError(f"The request does not have the form that /v1{path} takes.") from None

    @property
    def generates(self) -> bool:
        return self.path == self.dialect.path

    def estimate(self, written: int) -> Usage:
        """Estimate the usage of one attempt, in which the model was seen to write this many characters."""
        self.is_estimated = True
        read = Conversation(self.tools).tool_tokens + sum(map(estimate, self.messages))
        return Usage(input_tokens=read, output_tokens=written // CHARACTERS_PER_TOKEN, calls=1)


def characters_written(value: Any, *, is_text: bool = False) -> int:
    """Count the characters that an event adds to a reply. All three APIs send them under the name `delta`."""
    if isinstance(value, dict):
        fields = [(name, each) for name, each in value.items() if name not in ("type", "role", "signature")]
        return sum(characters_written(each, is_text=is_text or name == "delta") for name, each in fields)
    if isinstance(value, list):
        return sum(characters_written(each, is_text=is_text) for each in value)
    return len(value.encode(errors="replace")) if is_text and isinstance(value, str) else 0
