"""The model's server, as the gateway uses it: the real key, retries, metering, and whose fault a failure is."""

import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import anyio

from roundpen.clients.chat_completions import ChatCompletionsClient
from roundpen.clients.chat_format import Json
from roundpen.clients.endpoint import clean_url
from roundpen.clients.failures import Failure
from roundpen.clients.registry import parse_model_name, with_provider_defaults
from roundpen.core.errors import ModelError, SetupError
from roundpen.gateway.call import ModelCall
from roundpen.gateway.dialects.base import Dialect
from roundpen.gateway.dialects.chat import ChatCompletions
from roundpen.gateway.dialects.messages import Messages
from roundpen.gateway.dialects.responses import Responses
from roundpen.gateway.relay import Relay
from roundpen.gateway.server import Exchange, error_body
from roundpen.runs.redaction import KEY_MARK

CHAT, RESPONSES, MESSAGES = ChatCompletions(), Responses(), Messages()
#: The providers that the gateway can call, with the API that each is sure to have.
PROVIDERS: dict[str, Dialect] = {
    "openai": CHAT,
    "responses": RESPONSES,
    "anthropic": MESSAGES,
    "gemini": CHAT,
    "openrouter": CHAT,
    "ollama": CHAT,
}
ANTHROPIC_URL, ANTHROPIC_VERSION = "https://api.anthropic.com", "2023-06-01"
#: A shorter key may be a word that the model means to write, so it is hidden only in errors.
SHORTEST_IN_REPLY = 12


class Upstream(ChatCompletionsClient):
    """Passes requests on to one model. All the trials of an agent share it, and so its rate limit."""

    def __init__(self, name: str, **options: Any) -> None:
        provider, model = parse_model_name(name, base_url=options.get("base_url"))
        if provider not in PROVIDERS:
            raise SetupError(
                f"The gateway cannot call {name}, since it translates nothing. Use a model of "
                f"{', '.join(PROVIDERS)}, or give the base URL of a server."
            )
        options = _for_anthropic(options) if provider == "anthropic" else options
        super().__init__(model, **with_provider_defaults(provider, options))
        self._is_anthropic = provider == "anthropic"
        #: An API in which the server has answered, or else the provider's own.
        self._working_dialect, self._has_replied = PROVIDERS[provider], False

    @property
    def secrets(self) -> list[str]:
        """What the server is sent in order to know the user."""
        url = urlsplit(self._endpoint.url or "")
        in_url = [url.password, *(value for _, value in parse_qsl(url.query) if len(value) >= 20)]
        return [each for each in (self._endpoint.key, *self._endpoint.header_secrets, *in_url) if each]

    async def forward(self, call: ModelCall, exchange: Exchange | None) -> Failure | None:
        """Send a call on, with retries, and its reply back through `exchange`. `call` gets the reply and the usage.

        A request can provoke almost any error. So before an error counts as the server's, a request of the
        gateway's own has to fail too.

        Returns:
            None for a whole reply. Otherwise the failure, which is the request's fault or broke off a stream.

        Raises:
            ModelError: The server is down, or refuses the key or the settings.
        """
        retries, has_probed = 0, False
        while failed := await self._attempt(call, exchange):
            call.failure = failed.failure.explanation(self._hidden())
            if failed.is_partial or not call.generates:
                break
            if "stream_options" in failed.failure.details and not call.omits_stream_options:
                call.omits_stream_options = True
                continue
            if self._is_plainly_the_requests(failed.failure):
                break
            if (delay := failed.failure.delay(self._retry_delays, retries)) is not None:
                await anyio.sleep(delay)
                retries += 1
            elif has_probed:
                break
            else:
                await self.probe(call, attempts=retries + 2)
                has_probed = True
        if not failed:
            call.failure = None
            return None
        if exchange and not exchange.is_streaming:
            body = self._encode(failed.body, is_error=True) if failed.body else error_body(str(call.failure))
            exchange.respond(failed.failure.status or HTTPStatus.BAD_GATEWAY, body)
        return failed.failure

    async def probe(self, cause: ModelCall, *, attempts: int = 1) -> None:
        """Raise `ModelError` unless the model answers the smallest request. Its usage is added to `cause`."""
        dialect = self._working_dialect
        failed = await self._attempt(call := ModelCall(dialect, dialect.path, dialect.probe), None)
        cause.usage += call.usage
        if failed:
            error = failed.failure.as_error(
                self._who(), attempts=attempts, secrets=self._hidden(), key_source=self._key_source()
            )
            raise ModelError(str(error), fault="service" if error.fault == "service" else "settings")

    def _is_plainly_the_requests(self, failure: Failure) -> bool:
        """Until the model has replied once, a bad request may be due to the user's settings or its name."""
        if failure.fault == "request" and not (self._has_replied or failure.overflow):
            return not (self._sampling or self._extra_body or self.model_slug in failure.message)
        return failure.fault not in ("service", "settings")

    def _hidden(self) -> list[str]:
        return [*(secret for secret in self.secrets if len(secret) > 3), *super()._hidden()]

    async def _attempt(self, call: ModelCall, exchange: Exchange | None) -> Relay | None:
        """Send a call once, and count what it used however it ends. Returns the attempt if it failed."""
        attempt = Relay(call, exchange, self._encode)
        async with self._linked() as shared, self._limiter.slot(shared.queue) as slot:
            try:
                async with self._post(shared.link, call) as response:
                    await attempt.run(response)
            except anyio.get_cancelled_exc_class():
                attempt.is_billed = True
                raise
            except Exception as error:
                raised = error
            else:
                if call.generates:
                    self._working_dialect, self._has_replied = call.dialect, True
                return None
            finally:
                call.usage += self._priced(attempt.usage())
            attempt.fail(raised)
            if attempt.failure.status == HTTPStatus.TOO_MANY_REQUESTS and call.generates:
                self._limiter.refused(slot, attempt.failure.delay(self._retry_delays, 0) or 0)
        return attempt

    @asynccontextmanager
    async def _post(self, sdk: Any, call: ModelCall) -> AsyncIterator[Any]:
        import httpx2

        body = call.body
        if call.generates:
            settings = dict(self._sampling)
            if call.dialect is CHAT and "max_tokens" in settings:
                settings[self._limit_field] = settings.pop("max_tokens")
            body = call.dialect.with_settings(body, settings) | self._extra_body
        options = {"headers": self._headers(call)}
        body = body | {"model": self.model_slug}
        if call.omits_stream_options:
            body.pop("stream_options", None)
        response = await sdk.post(call.path, body=body, options=options, cast_to=httpx2.Response, stream=True)
        try:
            yield response
        finally:
            with anyio.CancelScope(shield=True):
                await response.aclose()

    def _headers(self, call: ModelCall) -> Json:
        from openai import omit

        if call.dialect is not MESSAGES:
            return {}
        headers: Json = {"anthropic-version": ANTHROPIC_VERSION, **call.headers}
        if key := self._endpoint.key:
            headers |= {"x-api-key": key, **({"Authorization": omit} if self._is_anthropic else {})}
        users = {name.lower() for name in self._endpoint.headers}
        return {name: value for name, value in headers.items() if name.lower() not in users}

    def _encode(self, value: Any, *, is_error: bool = False) -> bytes:
        """JSON for the sandbox. It is written anew, so that a key has only one spelling in it."""
        text = json.dumps(value, separators=(",", ":"))
        hidden = (
            self._hidden() if is_error else [key for key in self.secrets if len(key) >= SHORTEST_IN_REPLY]
        )
        for secret in hidden:
            text = text.replace(json.dumps(secret)[1:-1], KEY_MARK)
        return text.encode()


def _for_anthropic(options: Json) -> Json:
    """Anthropic's base URLs leave out /v1. As for the clients, its usual key goes only to its usual URL."""
    variables = (os.environ.get(name, "").strip() for name in ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"))
    usual = next(filter(None, variables), ANTHROPIC_URL)
    url = urlsplit(clean_url(options.get("base_url") or usual))
    path = f"{url.path.removesuffix('/v1/messages').removesuffix('/v1')}/v1"
    key = {} if options.get("base_url") else {"api_key_env": "ANTHROPIC_API_KEY"}
    return key | options | {"base_url": url._replace(path=path).geturl()}
