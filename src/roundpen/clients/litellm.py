"""Any provider that LiteLLM knows.

Its blocking API is called in a thread. The async one keeps a logging task and HTTP sessions that belong to
the first event loop to use them, and spends most of a second in that loop on its first call.
"""

import os
import sys
import warnings
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple, Unpack

from roundpen.clients.base import BaseClient
from roundpen.clients.chat_format import Json, read_completion, read_usage, request_body
from roundpen.clients.options import ClientOptions
from roundpen.clients.prices import Listing, find_listing
from roundpen.clients.providers import provider_named
from roundpen.clients.redirects import guarding_redirects
from roundpen.clients.replies import known_reason
from roundpen.clients.shaping import mark_for_cache
from roundpen.clients.threaded import stream_in_thread
from roundpen.core.client import Reply, Request
from roundpen.core.concurrency import in_own_thread
from roundpen.core.errors import RoundpenWarning, SetupError, missing_extra
from roundpen.core.text import well_formed

# Without these, importing LiteLLM downloads files and loads whatever .env it finds.
_QUIET_IMPORT = (
    ("LITELLM_MODE", "PRODUCTION"),
    ("LITELLM_LOCAL_MODEL_COST_MAP", "True"),
    ("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True"),
    ("LITELLM_LOCAL_AUTOROUTER_PRESETS", "True"),
    ("LITELLM_LOCAL_BLOG_POSTS", "True"),
    ("LITELLM_LOCAL_POLICY_TEMPLATES", "True"),
)
#: The finish reasons that the provider has stated, in the call that is being made.
_stated_reasons: ContextVar[list[str]] = ContextVar("stated_reasons")


class _Link(NamedTuple):
    sdk: Any
    http: Any


class LiteLLMClient(BaseClient[_Link]):
    """A client for any provider that LiteLLM knows. It needs the extra `roundpen[litellm]`.

    LiteLLM reads the key from the provider's usual variable, unless you give a `base_url`. Prompts for Claude get
    cache marks. If a stream has no token counts, LiteLLM estimates them and you get a `RoundpenWarning`.

    LiteLLM is called in a thread. A cancelled call returns at once, but its request runs on until the next
    streamed chunk or the end of the reply.

    Importing LiteLLM takes seconds, and happens when the client first connects. Unless you have set them, the
    client first sets `LITELLM_MODE` and the `LITELLM_LOCAL_*` variables, so that the import downloads nothing and
    loads no `.env` file.

    Args:
        model: LiteLLM's name for the model, such as "anthropic/claude-sonnet-5-5".
        **options: Any of `ClientOptions`.

    Raises:
        SetupError: An option is wrong, or LiteLLM is not installed. An unknown provider or a missing key is
            reported when the client first connects.
    """

    def __init__(self, model: str, **options: Unpack[ClientOptions]) -> None:
        super().__init__(model, **options)
        if find_spec("litellm") is None:
            raise missing_extra(f"The model {self.model_slug}", "litellm")
        if "/" in self.model_slug:
            self.provider = provider_named(self.model_slug.partition("/")[0])

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[_Link]:
        link = await in_own_thread(self._load)
        try:
            yield link
        finally:
            if link.http is not None:
                link.http.close()

    def _load(self) -> _Link:
        sdk = _import_litellm()
        try:
            provider = sdk.get_llm_provider(self.model_slug)[1]
        except sdk.BadRequestError as error:  # which it also makes of any failure of its own
            if "LLM Provider NOT provided" not in str(error):
                raise SetupError(f"LiteLLM failed to set up {self.model_slug!r}: {error}") from None
            raise SetupError(
                f"LiteLLM knows no provider for {self.model_slug!r}. Write PROVIDER/MODEL."
            ) from None
        self.provider = provider_named(provider)
        if not (self._endpoint.url or self._endpoint.key):
            missing = sdk.validate_environment(self.model_slug)["missing_keys"]
            if missing and all(name.endswith("_API_KEY") for name in missing):
                raise SetupError(f"{self.model_slug} needs an API key. Set {' or '.join(missing)}.")
        return _Link(sdk, self._http_client(sdk, provider))

    def _http_client(self, sdk: Any, provider: str) -> Any:
        """One that we can close, where its kind is known. Other routes use LiteLLM's lasting pool."""
        if provider == "openai":
            import openai

            url = self._endpoint.url or os.environ.get("OPENAI_BASE_URL") or os.environ.get("OPENAI_API_BASE")
            return openai.OpenAI(base_url=url, api_key=self._endpoint.key_for_sdk, max_retries=0)
        if provider not in ("anthropic", "gemini", "vertex_ai", "bedrock"):
            return None
        http = sdk.HTTPHandler()
        if provider == "anthropic":
            http.client.event_hooks["request"].append(self._restore_betas)
        return http

    def _restore_betas(self, request: Any) -> None:
        """LiteLLM drops each value of the header anthropic-beta that is not in its own list."""
        given = [value for name, value in self._endpoint.headers.items() if name.lower() == "anthropic-beta"]
        if given:
            betas = ",".join([*given, request.headers.get("anthropic-beta", "")]).replace(" ", "").split(",")
            request.headers["anthropic-beta"] = ",".join(dict.fromkeys(filter(None, betas)))

    async def _call(self, link: _Link, request: Request) -> Reply:
        reasons: list[str] = []
        token = _stated_reasons.set(reasons)
        try:
            with guarding_redirects(self._endpoint):
                reply = await self._complete(link, request, reasons)
        finally:
            _stated_reasons.reset(token)
        # LiteLLM turns into "stop" any reason that it does not know, and several that mean a failure.
        faults = [each for each in reasons if known_reason(each) not in ("stop", "tool_calls")]
        if faults and (reply.finish_reason in ("", "stop", "tool_calls") or known_reason(faults[0])):
            return reply.model_copy(update={"finish_reason": faults[0]})
        # For some models it gets a response format through a tool of its own, and makes that call the content.
        if request.response_format and not request.tools and reply.finish_reason == "tool_calls":
            return reply.model_copy(update={"finish_reason": "stop"})
        return reply

    async def _complete(self, link: _Link, request: Request, reasons: list[str]) -> Reply:
        """Return LiteLLM's reply, and add to `reasons` the provider's own finish reason if it is kept."""

        def complete(**more: Any) -> Any:
            return link.sdk.completion(client=link.http, **self._arguments(request), **more)

        def read(completion: Any) -> Reply:
            return read_completion(
                completion and completion.model_dump(warnings=False), request, self.model_slug
            )

        if (on_text := request.on_text) is None:
            completion = await in_own_thread(complete)
            reasons += _native_reasons(completion)
            return read(completion)
        chunks = []

        def on_chunk(chunk: Any) -> None:
            chunks.append(chunk)
            reasons.extend(_native_reasons(chunk))
            if chunk.choices and (piece := chunk.choices[0].delta.content):
                on_text(well_formed(piece))

        stream = await in_own_thread(lambda: complete(stream=True, stream_options={"include_usage": True}))
        await stream_in_thread(lambda: stream, on_chunk)
        return self._as_stated(read(await in_own_thread(link.sdk.stream_chunk_builder, chunks)), stream)

    def _as_stated(self, reply: Reply, stream: Any) -> Reply:
        """Undo what LiteLLM adds at the end of a stream: a cost from its own table, and a missing finish reason."""
        stated = [chunk.usage.model_dump() for chunk in stream.chunks if getattr(chunk, "usage", None)]
        if not stated:
            warnings.warn(
                f"LiteLLM found no token counts in the stream from {self._who()}, so tokens and cost are "
                "estimates. Set stream=False to get the server's own counts.",
                RoundpenWarning,
                stacklevel=1,
            )
        usage = reply.usage.model_copy(update={"cost": read_usage(stated[-1]).cost if stated else None})
        is_made_up = reply.finish_reason == "stop" and not getattr(stream, "received_any_finish_reason", True)
        return reply.model_copy(update={"usage": usage} | ({"finish_reason": ""} if is_made_up else {}))

    def _arguments(self, request: Request) -> Json:
        body = request_body(request, self.model_slug)
        if "claude" in self.model_slug.lower() and not self.model_slug.startswith("openai/"):
            mark_for_cache(body["messages"], on_messages=True)
        return {
            "model": self.model_slug,
            "base_url": self._endpoint.url,
            "api_key": self._endpoint.key_for_sdk,
            "timeout": self._timeout,
            "max_retries": 0,
            **({"extra_headers": dict(self._endpoint.headers)} if self._endpoint.headers else {}),
            **body,
            **self._sampling,
            **self._extra_body,
        }

    def _key_source(self) -> str | None:
        usual = f"{self.model_slug.partition('/')[0].upper()}_API_KEY"
        return super()._key_source() or (usual if usual in os.environ and not self._endpoint.url else None)

    def _find_listing(self) -> Listing | None:
        provider, _, model = self.model_slug.partition("/")
        return find_listing(model or provider, provider=provider if model else None, url=self._endpoint.url)


def _native_reasons(response: Any) -> list[str]:
    fields = [getattr(choice, "provider_specific_fields", None) or {} for choice in response.choices]
    return [str(each["native_finish_reason"]) for each in fields if each.get("native_finish_reason")]


class _NotingReasons(dict[str, str]):
    """LiteLLM's table of finish reasons, which notes each one that is looked up during a call of ours.

    On most routes nothing else shows what the provider said. Other users of LiteLLM see no difference.
    """

    def get(self, reason: Any, default: Any = None) -> Any:
        if (reasons := _stated_reasons.get(None)) is None:
            return super().get(reason, default)
        reasons.append(str(reason or ""))
        return super().get(reason, "stop")


def _import_litellm() -> Any:
    for name, value in _QUIET_IMPORT:
        os.environ.setdefault(name, value)
    # Pydantic warns about LiteLLM's own code in the middle of a stream.
    warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"litellm\.")
    warnings.filterwarnings("ignore", "Items? .* on TypedDict class .* using the `ReadOnly` qualifier")
    try:
        sdk: Any = import_module("litellm")
    except BaseException:
        # Its half-imported modules would make the next import look whole, and fail in some unrelated way.
        for name in [name for name in sys.modules if name.partition(".")[0] == "litellm"]:
            del sys.modules[name]
        raise
    helpers: Any = import_module("litellm.litellm_core_utils.core_helpers")
    helpers._FINISH_REASON_MAP = _NotingReasons(getattr(helpers, "_FINISH_REASON_MAP", {}))
    sdk.suppress_debug_info = sdk.disable_hf_tokenizer_download = True
    return sdk
