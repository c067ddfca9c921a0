"""What the two clients on the `openai` package share: the key's pairing with a URL, and the HTTP calls."""

import json
import os
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack
from urllib.parse import parse_qsl, urlsplit

import anyio

from roundpen.clients.base import BaseClient
from roundpen.clients.chat_format import Json
from roundpen.clients.endpoint import Endpoint, clean_url
from roundpen.clients.failures import Failure
from roundpen.clients.options import ClientOptions
from roundpen.clients.providers import provider_at
from roundpen.clients.redirects import drop_secrets_on_redirect
from roundpen.core.client import Request
from roundpen.core.errors import SetupError

if TYPE_CHECKING:
    from openai import AsyncOpenAI

OPENAI_URL = "https://api.openai.com/v1"
_WINDOW_FIELDS = ("max_model_len", "context_length", "context_window", "max_context_length", "n_ctx")


class OpenAIClient(BaseClient["AsyncOpenAI"]):
    """A client of a server that speaks one of OpenAI's APIs."""

    def __init__(self, model: str, **options: Unpack[ClientOptions]) -> None:
        super().__init__(model, **options)
        usual = clean_url(os.environ.get("OPENAI_BASE_URL", "").strip() or OPENAI_URL)
        endpoint = replace(self._endpoint, url=self._endpoint.url or usual)
        self._paired = endpoint.url in (usual, OPENAI_URL)
        if self._paired and not endpoint.key:
            endpoint = replace(endpoint, key_variable="OPENAI_API_KEY")
        self._endpoint = endpoint
        self.provider = provider_at(endpoint.url)
        self._require_key()
        self._asked_for_window = self._window is not None or endpoint.url == OPENAI_URL

    def _require_key(self) -> None:
        if not self._endpoint.key and self._endpoint.url == OPENAI_URL:
            raise SetupError(
                f"{self.model_slug} needs an API key. Set OPENAI_API_KEY, or give another server's base URL."
            )

    @asynccontextmanager
    async def _open(self) -> AsyncIterator["AsyncOpenAI"]:
        self._require_key()  # again, for a client that was pickled to another machine
        async with self._connect(self._endpoint) as sdk:
            yield sdk

    @asynccontextmanager
    async def _connect(self, endpoint: Endpoint) -> AsyncIterator["AsyncOpenAI"]:
        async with await anyio.to_thread.run_sync(self._make_sdk, endpoint) as sdk:
            if not self._asked_for_window:
                self._window = await self._ask_for_window(sdk)
                self._asked_for_window = True
            yield sdk

    def _make_sdk(self, endpoint: Endpoint) -> "AsyncOpenAI":
        import openai
        import truststore

        url = urlsplit(endpoint.url or OPENAI_URL)
        timeout = openai.Timeout(self._timeout, connect=min(self._timeout, 10))
        direct = endpoint.is_loopback and url.scheme == "http"  # a proxy has another loopback
        # Only a redirect could need certificates there, and this context reads them when they are needed.
        verify = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if direct else True
        headers = {} if self._paired else _withheld_headers(endpoint.key_for_sdk)
        # The SDK replaces a header of its own only if the name has the same case.
        spelling = {name.lower(): name for name in ("Authorization", "User-Agent", *headers)}
        headers |= {spelling.get(name.lower(), name): value for name, value in endpoint.headers.items()}

        async def on_response(response: Any) -> None:
            drop_secrets_on_redirect(endpoint, response)

        return openai.AsyncOpenAI(
            base_url=url._replace(query="").geturl(),
            api_key=endpoint.key_for_sdk,
            admin_api_key="",
            default_headers=headers,
            default_query=dict(parse_qsl(url.query)),
            timeout=timeout,
            max_retries=0,
            http_client=openai.DefaultAsyncHttpxClient(
                verify=verify, trust_env=not direct, event_hooks={"response": [on_response]}
            ),
        )

    async def _ask_for_window(self, sdk: "AsyncOpenAI") -> int | None:
        """vLLM, llama.cpp, OpenRouter and Groq give it in their list of models."""
        with anyio.move_on_after(2), suppress(Exception):
            listed: Any = await sdk.get("/models", cast_to=object)
            models = listed["data"]
            model = models[0] if len(models) == 1 else next(m for m in models if m["id"] == self.model_slug)
            fields = model | (model.get("meta") or {})
            return next(fields[name] for name in _WINDOW_FIELDS if type(fields.get(name)) is int) or None
        return None

    def _adapt(self, failure: Failure, request: Request) -> bool:
        if request.on_text and failure.status in (400, 422) and "'param': 'stream'" in failure.details:
            self.supports_streaming = False
            return True
        return super()._adapt(failure, request)


def _withheld_headers(key: str | None) -> dict[str, Any]:
    """The SDK fills these in from OpenAI's variables, which are no business of another server."""
    from openai import omit

    custom = [
        line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
    ]
    withheld = dict.fromkeys(filter(None, ["OpenAI-Organization", "OpenAI-Project", *custom]), omit)
    return withheld | {"Authorization": f"Bearer {key}"}


async def post(sdk: "AsyncOpenAI", path: str, body: Json, on_event: Callable[[Json | None], None]) -> Any:
    """Return the server's JSON. If it streams instead, `on_event` gets each event, and None for [DONE].

    The SDK's typed methods would walk the whole history again for every call.
    """
    import httpx2

    response: Any = await sdk.post(path, body=body, cast_to=httpx2.Response, stream=True)
    try:
        if "text/event-stream" not in response.headers.get("content-type", ""):
            return parse_json(await response.aread())
        events: Any = aiter(httpx2.EventSource(response, max_event_size=None))
        async with aclosing(events):
            async for event in events:
                if data := event.data.strip():
                    on_event(None if data == "[DONE]" else parse_json(data.encode()))
        return None
    finally:
        with anyio.CancelScope(shield=True):
            await response.aclose()


def parse_json(data: bytes) -> Any:
    text = data.decode("utf-8-sig", "replace")
    try:
        return json.loads(text, strict=False)
    except ValueError:
        if not text or text.lstrip().startswith("{"):
            raise ConnectionError("the response was cut off") from None
        raise ValueError(
            f"the response is not JSON, so check the base URL. It starts: {text[:100]}"
        ) from None
