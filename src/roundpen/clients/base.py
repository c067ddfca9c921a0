"""What every built-in client does the same way: connections, retries, text tool calling and cost."""

import asyncio
import logging
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Generic, TypeVar, Unpack

import anyio
from pydantic_core import to_jsonable_python

from roundpen.clients.endpoint import Endpoint, clean_url
from roundpen.clients.failures import RETRY_DELAYS, Failure
from roundpen.clients.images import images_in
from roundpen.clients.options import ClientOptions, check_options
from roundpen.clients.prices import Listing, Prices, find_listing
from roundpen.clients.providers import provider_at
from roundpen.clients.rate_limit import MAX_CONCURRENT_CALLS, RateLimiter
from roundpen.clients.replies import judge, may_hold_calls, reply_for_bad_call
from roundpen.clients.shaping import Rules
from roundpen.clients.text_calls import read_text_calls
from roundpen.clients.thinking import AnswerStream
from roundpen.core.client import Reply, Request
from roundpen.core.concurrency import in_own_thread
from roundpen.core.errors import SetupError
from roundpen.core.usage import Usage

DEFAULT_CONTEXT_WINDOW = 128_000
#: How often one call may be changed and sent again after a refusal.
MAX_ADAPTATIONS = 10
SAMPLING = ("temperature", "top_p", "frequency_penalty", "presence_penalty", "max_tokens", "reasoning_effort")

_DESCRIBED = (*SAMPLING, "context_window", "tool_calling", "supports_images")
_CREDENTIAL = re.compile(r"(api|access)_key|secret|password|credentials|headers|_token$", re.IGNORECASE)

logger = logging.getLogger("roundpen")
Link = TypeVar("Link")


@dataclass
class _Shared(Generic[Link]):
    """One event loop's link to the model, open while anybody uses it."""

    users: int = 0
    link: Link | None = None
    opening: anyio.Lock = field(default_factory=anyio.Lock)
    queue: anyio.Lock = field(default_factory=lambda: anyio.Lock(fast_acquire=True))
    stack: AsyncExitStack = field(default_factory=AsyncExitStack)


class BaseClient(ABC, Generic[Link]):
    """A subclass says how to open a link to its model, and how to make one attempt at a call over it."""

    def __init__(self, model: str, **options: Unpack[ClientOptions]) -> None:
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        check_options(model, given)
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
        self._limiter = RateLimiter(given.get("max_concurrent_calls", MAX_CONCURRENT_CALLS))
        prices = given.get("prices")
        self._prices: Prices | None = Prices(**prices) if isinstance(prices, Mapping) else prices
        self._endpoint = Endpoint(
            url=clean_url(given["base_url"]) if given.get("base_url") else None,
            given_key=given.get("api_key"),
            key_variable=given.get("api_key_env"),
            headers={name: value.strip() for name, value in given.get("headers", {}).items()},
        )
        if not self._endpoint.key and self._endpoint.key_variable:
            raise SetupError(f"{self.model_slug} needs an API key. Set {self._endpoint.key_variable}.")
        #: The service that is called, by its name in OpenTelemetry's conventions.
        self.provider = provider_at(self._endpoint.url)
        self._description = {name: given[name] for name in _DESCRIBED if name in given}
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

    def describe(self) -> dict[str, Any]:
        """Return the settings that affect the model's replies, as JSON values.

        The result has no keys and no header values. It does not change with what the client learns from its
        server, so two clients that were made alike are described alike.
        """
        description = {
            "client": type(self).__name__,
            "model": self.model_slug,
            "base_url": self._endpoint.public_url,
            **self._description,
            "headers": sorted(name.lower() for name in self._endpoint.headers),
            "extra_body": _without_credentials(self._extra_body),
        }
        return {name: value for name, value in description.items() if value not in (None, [], {})}

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Keep connections open between calls. Any number of tasks and event loops may hold this at once."""
        async with self._linked():
            yield

    async def generate(self, request: Request) -> Reply:
        """Call the model, again if the failure is of a kind that passes."""
        async with self._linked() as shared:
            started = time.perf_counter()
            reply = await self._call_with_retries(shared, request)
            latency = time.perf_counter() - started
        if not self.supports_tools and may_hold_calls(reply):
            reply = reply.model_copy(update={"message": read_text_calls(reply.message, request.tools)})
        facts = {"latency": latency, "model": self.model_slug, "provider": self.provider}
        return judge(reply).model_copy(update={"usage": self._priced(reply.usage), **facts})

    @abstractmethod
    def _open(self) -> AbstractAsyncContextManager[Link]:
        """Import the SDK and make what calls need. One task may enter this and another leave it."""

    @abstractmethod
    async def _call(self, link: Link, request: Request) -> Reply:
        """Make one attempt, streaming if the request has `on_text`, and let the SDK's errors out."""

    def _adapt(self, failure: Failure, request: Request) -> bool:
        """Stop using a part of the API that the server has just refused, and say whether there was one."""
        return False

    @cached_property
    def _rules(self) -> Rules:
        """Made at the first call, when the provider is settled, and replaced as refusals show more rules."""
        return Rules.known(self.model_slug, self.provider)

    def _find_listing(self) -> Listing | None:
        return find_listing(self.model_slug, url=self._endpoint.url)

    @cached_property
    def _listing(self) -> Listing | None:
        return self._find_listing()

    @asynccontextmanager
    async def _linked(self) -> AsyncIterator[_Shared[Link]]:
        loop = asyncio.get_running_loop()
        shared = self._shared.setdefault(loop, _Shared())
        shared.users += 1
        try:
            async with shared.opening:
                if shared.link is None:
                    await anyio.to_thread.run_sync(lambda: self._listing)
                    shared.link = await shared.stack.enter_async_context(self._open())
            yield shared
        finally:
            shared.users -= 1
            if not shared.users:
                del self._shared[loop]
                with anyio.CancelScope(shield=True):
                    await shared.stack.aclose()

    async def _call_with_retries(self, shared: _Shared[Link], request: Request) -> Reply:
        assert shared.link is not None
        retries = adaptations = 0
        while True:
            async with self._limiter.slot(shared.queue) as call:
                rules = self._rules
                sent = await self._shaped(request, rules)
                try:
                    reply = await self._call(shared.link, sent)
                    return reply.model_copy(update={"message": rules.with_prefix(reply.message, sent)})
                except _CallbackError as wrapper:
                    raise wrapper.error from None
                except SetupError:
                    raise
                except Exception as error:
                    raised = error
                failure = Failure.of(raised)
                delay = failure.delay(self._retry_delays, retries)
                if failure.status == 429:
                    self._limiter.refused(call, delay or 0)
            if failure.bad_call:
                return reply_for_bad_call(failure, request.tools, failure.explanation(self._hidden()))
            if adaptations < MAX_ADAPTATIONS and self._learn(failure, sent, rules):
                adaptations += 1
                continue
            if delay is None:  # raised out here, with no cause, since an SDK's own error may quote the key
                raise failure.as_error(
                    self._who(), attempts=retries + 1, secrets=self._hidden(), key_source=self._key_source()
                )
            # The failure's own text is not logged, since it may quote the prompt.
            cause = f"HTTP {failure.status}" if failure.status else "no reply"
            logger.info("The call to %s failed (%s). Trying again in %.1f s.", self._who(), cause, delay)
            await anyio.sleep(delay)
            retries += 1

    async def _shaped(self, request: Request, rules: Rules) -> Request:
        streams = self.supports_streaming and (self._always_stream or request.on_text is not None)
        request = replace(request, on_text=AnswerStream(_guarded(request.on_text)) if streams else None)
        shape = partial(rules.shape, request, native_tools=self.supports_tools, vision=self.supports_images)
        return await in_own_thread(shape) if images_in(request.messages) else shape()

    def _learn(self, failure: Failure, sent: Request, rules: Rules) -> bool:
        """Take in what a refusal shows, and say whether the next attempt will differ from `sent`.

        `rules` are those that shaped `sent`. Another session may have met the same refusal in the meantime.
        """
        if (stricter := rules.after(failure, sent)) == rules:
            return not failure.overflow and self._adapt(failure, sent)
        if self._rules is rules:
            self._rules = stricter
            self.supports_images = self.supports_images and stricter.images.count > 0
        return True

    def _key_source(self) -> str | None:
        return "api_key" if self._endpoint.given_key else self._endpoint.key and self._endpoint.key_variable

    def _who(self) -> str:
        return f"{self.model_slug} at {self._endpoint.public_url}" if self._endpoint.url else self.model_slug

    def _hidden(self) -> list[str]:
        """What an error may not quote: the keys, and any header's value, since the server was sent those."""
        return [
            *(value for value in self._endpoint.headers.values() if len(value) > 6),
            *self._secrets_to_redact(),
        ]

    def _secrets_to_redact(self) -> list[str]:
        """The endpoint's keys, and any that an SDK may have read by itself, but no placeholder such as "none"."""
        keys = [
            *self._endpoint.secrets,
            *(key for name, key in os.environ.items() if name.endswith("_API_KEY")),
        ]
        return [key.strip() for key in keys if len(key.strip()) > 6]

    def _priced(self, usage: Usage) -> Usage:
        """The user's prices come first, then the server's bill, then the table. No counts, no cost."""
        table = self._prices or (self._listing if usage.cost is None else None)
        if table is None or not usage.total_tokens:
            return usage
        return usage.model_copy(update={"cost": table.cost(usage)})


def _without_credentials(extra_body: Mapping[str, Any]) -> Any:
    """LiteLLM and aisuite take keys and headers among the arguments that `extra_body` holds."""
    public = {name: value for name, value in extra_body.items() if not _CREDENTIAL.search(name)}
    return to_jsonable_python(public, fallback=lambda value: type(value).__name__)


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
