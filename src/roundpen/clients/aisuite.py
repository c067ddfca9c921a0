"""Any provider that aisuite knows. Its API blocks, so it is called in a thread."""

import inspect
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.util import find_spec
from typing import Any, Unpack

from pydantic import BaseModel

from roundpen.clients.base import BaseClient
from roundpen.clients.chat_format import Json, StreamedCompletion, read_completion, request_body
from roundpen.clients.options import ClientOptions
from roundpen.clients.prices import Listing, find_listing
from roundpen.clients.providers import provider_named
from roundpen.clients.redirects import guarding_redirects
from roundpen.clients.threaded import stream_in_thread
from roundpen.core.client import Reply, Request
from roundpen.core.concurrency import in_own_thread
from roundpen.core.errors import SetupError, missing_extra

# These hand their settings to an SDK of OpenAI's design. Others ignore `base_url` or refuse `max_retries`.
_OPENAI_ROUTES = ("openai", "ollama", "lmstudio", "openrouter")
_CONFIGURABLE = (*_OPENAI_ROUTES, "anthropic", "groq", "cerebras")


class AISuiteClient(BaseClient[Any]):
    """A client for any provider that aisuite knows.

    Install `roundpen[aisuite]` and the SDK that your provider needs, such as `anthropic`. Do not use aisuite's own
    extras, which pin versions of `openai` and `mcp` that are too old.

    aisuite reads the key from the provider's usual variable, unless you give a `base_url`. The options `base_url`,
    `headers` and `timeout` work for openai, ollama, lmstudio, openrouter, anthropic, groq and cerebras, and
    `base_url` also for azure. aisuite's own converters, such as Anthropic's, drop thinking blocks and set no cache
    marks.

    aisuite is called in a thread. A cancelled call returns at once, but its request runs on until the next
    streamed chunk or the end of the reply.

    Args:
        model: The provider and the model, as "provider:model" or "provider/model".
        **options: Any of `ClientOptions`.

    Raises:
        SetupError: The name or an option is wrong, or aisuite is not installed. An unknown provider or a missing
            SDK is reported when the client first connects.
    """

    def __init__(self, model: str, **options: Unpack[ClientOptions]) -> None:
        super().__init__(model, **options)
        if find_spec("aisuite") is None:
            raise missing_extra("AISuiteClient", "aisuite")
        parts = re.fullmatch(r"(\w+)[:/](.+)", self.model_slug)
        if parts is None:
            raise SetupError(
                f"{model!r} names no provider. Write PROVIDER:MODEL, such as openai:gpt-6.1-sol."
            )
        self._provider, self._model = parts[1].lower(), parts[2]
        self.provider = provider_named(self._provider)
        if self._endpoint.headers and self._provider not in _CONFIGURABLE:
            raise SetupError(f"aisuite takes no headers for {self._provider}. Use LiteLLMClient instead.")
        if self._endpoint.url and self._provider not in (*_CONFIGURABLE, "azure"):
            raise SetupError(
                f"aisuite takes no base URL for {self._provider}. Use ChatCompletionsClient instead."
            )

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[Any]:
        provider = await in_own_thread(self._load)
        try:
            yield provider
        finally:
            for sdk in vars(provider).values():
                if hasattr(sdk, "close") and inspect.isawaitable(closing := sdk.close()):
                    await closing

    def _load(self) -> Any:
        from aisuite.provider import Provider, ProviderFactory

        known = sorted(ProviderFactory.get_supported_providers())
        if self._provider not in known:
            raise SetupError(f"aisuite has no provider {self._provider!r}. Use one of {', '.join(known)}.")
        settings: Json = {"api_key": self._endpoint.key_for_sdk, "base_url": self._endpoint.url}
        if self._provider in _CONFIGURABLE:
            settings |= {"timeout": self._timeout, "max_retries": 0}
        try:
            provider = ProviderFactory.create_provider(
                self._provider, {k: v for k, v in settings.items() if v is not None}
            )
        except ImportError as error:
            raise SetupError(
                f"aisuite needs the SDK of {self._provider}. Install it. ({error.__context__})"
            ) from None
        except (ValueError, OSError) as error:
            raise SetupError(f"aisuite cannot use {self._provider}: {error}") from None
        if type(provider).chat_completions_create_stream is Provider.chat_completions_create_stream:
            self.supports_streaming = False
        return provider

    async def _call(self, link: Any, request: Request) -> Reply:
        with guarding_redirects(self._endpoint):
            return await self._complete(link, request)

    async def _complete(self, link: Any, request: Request) -> Reply:
        arguments = request_body(request, self.model_slug) | self._sampling | self._extra_body
        if self._endpoint.headers:
            arguments["extra_headers"] = self._endpoint.headers
        if self._provider == "openai" and not self._endpoint.url and "max_tokens" in arguments:
            arguments["max_completion_tokens"] = arguments.pop("max_tokens")
        if request.on_text is None:
            completion = await in_own_thread(
                lambda: _plain(link.chat_completions_create(self._model, **arguments))
            )
            return read_completion(completion, request, self.model_slug)
        if self._provider in _OPENAI_ROUTES:
            arguments["stream_options"] = {"include_usage": True}
        stream = StreamedCompletion(request.on_text)
        await stream_in_thread(
            lambda: map(_plain, link.chat_completions_create_stream(self._model, **arguments)), stream.add
        )
        return read_completion(stream.completion(), request, self.model_slug)

    def _find_listing(self) -> Listing | None:
        return find_listing(self._model, provider=self._provider, url=self._endpoint.url)


def _plain(value: Any) -> Any:
    """aisuite answers with the SDK's pydantic models, or with objects of its own that hold some."""
    if isinstance(value, BaseModel):
        return value.model_dump(warnings=False)
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return {name: _plain(item) for name, item in vars(value).items()} if hasattr(value, "__dict__") else value
