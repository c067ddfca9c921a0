"""What every built-in client does the same way: connections, retries, text tool calling and cost."""

import asyncio
import logging
import os
import re
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Generic, TypeVar, Unpack

import anyio
from pydantic_core import to_jsonable_python

from roundpen.clients.endpoint import Endpoint, clean_url
from roundpen.clients.failures import RETRY_DELAYS, Failure, ServerError
from roundpen.clients.images import images_in
from roundpen.clients.options import ClientOptions, check_options
from roundpen.clients.prices import Listing, Prices, find_listing
from roundpen.clients.providers import provider_at
from roundpen.clients.rate_limit import MAX_CONCURRENT_CALLS, RateLimiter
from roundpen.clients.replies import judge, known_reason, may_hold_calls, reply_for_bad_call
from roundpen.clients.shaping import Rules
from roundpen.clients.text_calls import read_text_calls
from roundpen.clients.thinking import AnswerStream
from roundpen.core.client import Reply, Request
from roundpen.core.concurrency import in_own_thread
from roundpen.core.errors import RoundpenWarning, SetupError
from roundpen.core.usage import Usage

DEFAULT_CONTEXT_WINDOW = 128_000
#: How often one call may be changed and sent again after a refusal.
MAX_ADAPTATIONS = 10
SAMPLING = ("temperature", "top_p", "frequency_penalty", "presence_penalty", "max_tokens", "reasoning_effort")

_DESCRIBED = (*SAMPLING, "context_window", "tool_calling", "supports_images")
_STANDARD_TIERS = (None, "auto", "default", "standard_only", "on_demand")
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
        #: Whether the server has stated the finish reason "stop" in a stream (True), and outside one (False).
        self._has_stated_stop = {True: False, False: False}
        self._shared: dict[asyncio.AbstractEventLoop, _Shared[Link]] = {}

    def __repr__(self) -> str:
        url = f", base_url={self._endpoint.public_url!r}" if self._endpoint.url else ""
        return f"{type(self).__name__}({self.model_slug!r}{url})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_listing"} | {"_shared": {}}

    @property
    def context_window(self) -> int:
        """How many tokens the model can read.

        This is the option `context_window` if you set it. Otherwise it is the figure in the server's list of
        models, which is read when the client first connects, or else the price table's, or else 128,000.
        """
        return (
            self._window or (self._listing and self._listing.model.context_window) or DEFAULT_CONTEXT_WINDOW
        )

    def describe(self) -> dict[str, Any]:
        """Describe the settings that affect the model's replies.

        The result does not change with what the client learns from its server, so two clients that were made
        alike are described alike.

        Returns:
            The settings as JSON values, with no keys and no header values.
        """
        description = {
            "client": type(self).__name__,
            "model": self.model_slug,
            "base_url": self._endpoint.public_url,
            **self._description,
            "headers": sorted(name.lower() for name in self._endpoint.headers),
            "extra_body": _without_credentials(self._extra_body),
        }
        return {name: value for name, value in description.items() if not _is_empty(value)}

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Keep the client's connections open between calls. Use it with `async with`.

        A session does this for you. Without it, each call opens and closes its own connection. Any number of
        tasks and event loops may hold it at once.

        Raises:
            SetupError: The client cannot be set up, for example because it has no key.
        """
        async with self._linked():
            yield

    async def generate(self, request: Request) -> Reply:
        """Call the model, and retry if the failure is temporary.

        The request is adjusted to what the server accepts, and your messages are not changed. If the server
        refuses the order of roles, the size or number of images, or signed thinking that is out of date, the
        client sends a corrected request and keeps to that rule from then on.

        HTTP 408, 409, 429 and 5xx (except 501), timeouts and broken connections are retried after each of
        `retry_delays`, varied by up to 25%. A wait that the server states replaces the delay, and one above
        120 seconds fails the call at once. After a 429, every session that shares the client waits. Retries
        are logged to the logger `roundpen` at level INFO. A retried stream starts again, so `on_text` may get
        the start of a reply twice.

        Some servers never state a finish reason, and their replies count as complete. If a server has stated
        one before, a text reply without one gets the reason "missing" and counts as incomplete.

        Args:
            request: The messages, the tools and the format of the answer.

        Returns:
            The reply. Its `latency` includes retries, and its `usage` includes failed attempts that the server
            billed. Leading `<think>` text is in `message.reasoning`. Signed thinking and other fields of the
            provider's are in `message.provider_data`, and go back unchanged to a model of the same name.

        Raises:
            ContextOverflowError: The request does not fit in the model's context window.
            ModelError: The server refused the request, or the retries ran out.
            SetupError: The client cannot be set up, for example because it has no key.
        """
        failed: list[Usage] = []
        async with self._linked() as shared:
            started = time.perf_counter()
            reply = await self._call_with_retries(shared, request, failed)
            latency = time.perf_counter() - started
        if not self.supports_tools and may_hold_calls(reply):
            reply = reply.model_copy(update={"message": read_text_calls(reply.message, request.tools)})
        facts = {"latency": latency, "model": self.model_slug, "provider": self.provider}
        usage = sum(map(self._priced, failed), self._priced(reply.usage))
        return judge(reply, request.tools).model_copy(update={"usage": usage, **facts})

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

    async def _call_with_retries(self, shared: _Shared[Link], request: Request, failed: list[Usage]) -> Reply:
        """Return the reply, and add to `failed` what the server billed for each attempt before it."""
        assert shared.link is not None
        retries = adaptations = 0
        while True:
            async with self._limiter.slot(shared.queue) as call:
                rules = self._rules
                sent = await self._shaped(request, rules)
                try:
                    reply = self._with_finish_reason(await self._call(shared.link, sent), sent)
                    return reply.model_copy(update={"message": rules.with_prefix(reply.message, sent)})
                except _CallbackError as wrapper:
                    raise wrapper.error from None
                except SetupError:
                    raise
                except Exception as error:
                    raised = error
                failure = Failure.of(raised)
                if isinstance(raised, ServerError) and raised.usage and raised.usage.total_tokens:
                    failed.append(raised.usage)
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

    def _with_finish_reason(self, reply: Reply, sent: Request) -> Reply:
        """Decide what a missing finish reason means.

        Some servers never state one, so its absence is a fault only at a server that has stated one before.
        """
        is_streamed = sent.on_text is not None
        if reply.finish_reason:
            self._has_stated_stop[is_streamed] |= known_reason(reply.finish_reason) == "stop"
            return reply
        if reply.usage.output_tokens == self._sampling.get("max_tokens"):
            reason = "length"
        elif self._has_stated_stop[is_streamed] and not reply.message.tool_calls:
            reason = "missing"
        else:
            reason = "stop"
        return reply.model_copy(update={"finish_reason": reason})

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
            if self.supports_images and not stricter.images.count:
                self.supports_images = False
                warnings.warn(
                    f"{self._who()} takes no images, so this client sends it no more: "
                    f"{failure.explanation(self._hidden())}. Use a model that can see, or set supports_images=False.",
                    RoundpenWarning,
                    stacklevel=1,
                )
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
            *(secret for secret in self._endpoint.header_secrets if len(secret) > 3),
        ]

    def _secrets_to_redact(self) -> list[str]:
        """The endpoint's keys, and any that an SDK may have read by itself, but no placeholder such as "none"."""
        keys = [
            self._endpoint.key or "",
            *self._endpoint.header_secrets,
            *(key for name, key in os.environ.items() if name.endswith("_API_KEY")),
        ]
        return [key.strip() for key in keys if len(key.strip()) > 6]

    def _priced(self, usage: Usage) -> Usage:
        """The user's prices come first, then the server's bill, then the table. No counts, no cost."""
        table = self._prices or (self._listing if usage.cost is None else None)
        if table is None or not usage.total_tokens:
            return usage
        if not self._prices and (tier := self._extra_body.get("service_tier")) not in _STANDARD_TIERS:
            warnings.warn(
                f"The cost of {self.model_slug} is counted at its standard price, though service_tier is {tier!r}. "
                "Set prices to those of that tier.",
                RoundpenWarning,
                stacklevel=1,
            )
        return usage.model_copy(update={"cost": table.cost(usage)})


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, list | dict) and not value)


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
