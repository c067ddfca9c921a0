"""What every built-in client does the same way: options, connections, retries, text tool calling and cost."""

import asyncio
import logging
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, Literal, TypedDict, TypeVar, Unpack

import anyio

from roundpen.clients.endpoint import Endpoint, clean_url
from roundpen.clients.failures import RETRY_DELAYS, Failure
from roundpen.clients.prices import Listing, Prices, find_listing
from roundpen.clients.text_calls import as_text_request, read_text_calls
from roundpen.clients.thinking import AnswerStream
from roundpen.core.client import Reply, Request
from roundpen.core.errors import SetupError
from roundpen.core.messages import Message, ToolMessage, UserMessage
from roundpen.core.usage import Usage

DEFAULT_CONTEXT_WINDOW = 128_000
SAMPLING = ("temperature", "top_p", "frequency_penalty", "presence_penalty", "max_tokens", "reasoning_effort")

logger = logging.getLogger("roundpen")
Link = TypeVar("Link")


class ClientOptions(TypedDict, total=False):
    """The options of every built-in client. None means the default."""

    base_url: str | None
    api_key: str | None
    api_key_env: str | None
    context_window: int | None
    tool_calling: Literal["native", "text"] | None
    stream: bool | None
    supports_images: bool | None
    temperature: float | None
    top_p: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    max_tokens: int | None
    reasoning_effort: str | None
    extra_body: Mapping[str, Any] | None
    timeout: float | None
    retry_delays: Sequence[float] | None
    prices: Prices | Mapping[str, float] | None


@dataclass
class _Shared(Generic[Link]):
    """One event loop's link to the model, open while anybody uses it."""

    users: int = 0
    link: Link | None = None
    opening: anyio.Lock = field(default_factory=anyio.Lock)
    stack: AsyncExitStack = field(default_factory=AsyncExitStack)


class BaseClient(ABC, Generic[Link]):
    """A subclass says how to open a link to its model, and how to make one attempt at a call over it."""

    def __init__(self, model: str, **options: Unpack[ClientOptions]) -> None:
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        _check(model, given)
        self.model_slug = model.strip()
        self.supports_tools: bool = given.get("tool_calling") != "text"
        self.supports_images: bool = given.get("supports_images", True)
        self.supports_streaming: bool = given.get("stream", True)
        self._always_stream: bool = given.get("stream", False)
        self._window: int | None = given.get("context_window")
        self._sampling = {name: given[name] for name in SAMPLING if name in given}
        self._extra_body = dict(given.get("extra_body", {}))
        self._timeout: float = given.get("timeout", 600.0)
        self._retry_delays = tuple(given.get("retry_delays", RETRY_DELAYS))
        prices = given.get("prices")
        self._prices: Prices | None = Prices(**prices) if isinstance(prices, Mapping) else prices
        self._endpoint = Endpoint(
            url=clean_url(given["base_url"]) if given.get("base_url") else None,
            given_key=given.get("api_key"),
            key_variable=given.get("api_key_env"),
        )
        if not self._endpoint.key and self._endpoint.key_variable:
            raise SetupError(f"{self.model_slug} needs an API key. Set {self._endpoint.key_variable}.")
        self._shared: dict[asyncio.AbstractEventLoop, _Shared[Link]] = {}

    def __repr__(self) -> str:
        url = f", base_url={self._endpoint.public_url!r}" if self._endpoint.url else ""
        return f"{type(self).__name__}({self.model_slug!r}{url})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_listing"} | {"_shared": {}}

    @property
    def context_window(self) -> int:
        """As given, or else as the server or the price table has it."""
        return (
            self._window or (self._listing and self._listing.model.context_window) or DEFAULT_CONTEXT_WINDOW
        )

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Keep connections open between calls. Any number of tasks and event loops may hold this at once."""
        async with self._linked():
            yield

    async def generate(self, request: Request) -> Reply:
        """Call the model, again if the failure is of a kind that passes."""
        async with self._linked() as link:
            sent = request if self.supports_tools else as_text_request(request)
            started = time.perf_counter()
            reply = await self._call_with_retries(link, sent)
            latency = time.perf_counter() - started
        message = reply.message if self.supports_tools else read_text_calls(reply.message, request.tools)
        reason = "tool_calls" if message.tool_calls and reply.finish_reason == "stop" else reply.finish_reason
        return Reply(message=message, usage=self._priced(reply.usage), finish_reason=reason, latency=latency)

    @abstractmethod
    def _open(self) -> AbstractAsyncContextManager[Link]:
        """Import the SDK and make what calls need. One task may enter this and another leave it."""

    @abstractmethod
    async def _call(self, link: Link, request: Request) -> Reply:
        """Make one attempt, streaming if the request has `on_text`, and let the SDK's errors out."""

    def _adapt(self, failure: Failure, request: Request) -> bool:
        """Stop sending what the server has just refused, and say whether there was any such thing."""
        if failure.rejects_images and any(getattr(message, "images", ()) for message in request.messages):
            self.supports_images = False
            return True
        return False

    def _find_listing(self) -> Listing | None:
        return find_listing(self.model_slug, url=self._endpoint.url)

    @cached_property
    def _listing(self) -> Listing | None:
        return self._find_listing()

    @asynccontextmanager
    async def _linked(self) -> AsyncIterator[Link]:
        loop = asyncio.get_running_loop()
        shared = self._shared.setdefault(loop, _Shared())
        shared.users += 1
        try:
            async with shared.opening:
                if shared.link is None:
                    await anyio.to_thread.run_sync(lambda: self._listing)
                    shared.link = await shared.stack.enter_async_context(self._open())
            yield shared.link
        finally:
            shared.users -= 1
            if not shared.users:
                del self._shared[loop]
                with anyio.CancelScope(shield=True):
                    await shared.stack.aclose()

    async def _call_with_retries(self, link: Link, request: Request) -> Reply:
        retries = adaptations = 0
        while True:
            attempt = self._attempt(request)
            try:
                return await self._call(link, attempt)
            except _CallbackError as wrapper:
                raise wrapper.error from None
            except SetupError:
                raise
            except Exception as error:
                failure = Failure.of(error)
            if adaptations < 4 and not failure.overflow and self._adapt(failure, attempt):
                adaptations += 1
                continue
            # Raised out here, with no cause: an SDK's own error may quote the key.
            problem = failure.as_error(self._who(), attempts=retries + 1, secrets=self._secrets())
            if (delay := failure.delay(self._retry_delays, retries)) is None:
                raise problem
            logger.info("%s Trying again in %.1f s.", problem, delay)
            await anyio.sleep(delay)
            retries += 1

    def _attempt(self, request: Request) -> Request:
        messages = request.messages if self.supports_images else list(map(_without_images, request.messages))
        streams = self.supports_streaming and (self._always_stream or request.on_text is not None)
        on_text = AnswerStream(_guarded(request.on_text)) if streams else None
        return replace(request, messages=messages, on_text=on_text)

    def _who(self) -> str:
        return f"{self.model_slug} at {self._endpoint.public_url}" if self._endpoint.url else self.model_slug

    def _secrets(self) -> list[str]:
        """The key, and any that an SDK may have read by itself. A placeholder such as "x" is in every word."""
        keys = [self._endpoint.key or "", *(key for name, key in os.environ.items() if name.endswith("_API_KEY"))]
        return [key.strip() for key in keys if len(key.strip()) > 6]

    def _priced(self, usage: Usage) -> Usage:
        """The user's prices come first, then the server's bill, then the table. No counts, no cost."""
        table = self._prices or (self._listing if usage.cost is None else None)
        if table is None or not usage.total_tokens:
            return usage
        return usage.model_copy(update={"cost": table.cost(usage)})


class _CallbackError(Exception):
    """Carries an error of the caller's `on_text` past the code that judges the model's failures."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def _guarded(on_text: Callable[[str], None] | None) -> Callable[[str], None]:
    def call(piece: str) -> None:
        try:
            if on_text:
                on_text(piece)
        except Exception as error:
            raise _CallbackError(error) from error

    return call


def _without_images(message: Message) -> Message:
    if not isinstance(message, UserMessage | ToolMessage) or not message.images:
        return message
    content = f"{message.content}\n[An image is left out here: this model cannot see images.]"
    return message.model_copy(update={"content": content, "images": ()})


def _check(model: str, options: Mapping[str, Any]) -> None:
    def number(value: Any, *, least: float = -math.inf) -> bool:
        return isinstance(value, int | float) and not isinstance(value, bool) and least <= value < math.inf

    def fits(prices: Any) -> bool:
        return {"input", "output"} <= set(prices) <= {"input", "output", "cached", "cache_write"}

    if not isinstance(model, str) or not model.strip():
        raise SetupError(f"A client needs the name of a model, such as 'gpt-5'. It got {model!r}.")
    rules: dict[str, tuple[str, Callable[[Any], bool]]] = {
        "tool_calling": ("'native' or 'text'", lambda v: v in ("native", "text")),
        "context_window max_tokens": ("a whole number above 0", lambda v: type(v) is int and v > 0),
        "temperature top_p frequency_penalty presence_penalty": ("a number", number),
        "timeout": ("a number of seconds above 0", lambda v: number(v) and v > 0),
        "retry_delays": (
            "a list of seconds, such as [1, 2, 4]",
            lambda v: isinstance(v, list | tuple) and all(number(delay, least=0) for delay in v),
        ),
        "prices": (
            "Prices(input=..., output=...), or a dict of its fields",
            lambda v: isinstance(v, Prices) or (isinstance(v, Mapping) and fits(v)),
        ),
    }
    for name in options.keys() - ClientOptions.__annotations__:
        raise SetupError(
            f"A client has no option {name!r}. It has: {', '.join(ClientOptions.__annotations__)}."
        )
    for names, (expected, accepts) in rules.items():
        for name in options.keys() & names.split():
            if not accepts(options[name]):
                raise SetupError(f"{name} must be {expected}. It is {options[name]!r}.")
