"""From a model's name, written PROVIDER/MODEL, to a client."""

import os
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from roundpen.clients.providers import provider_named
from roundpen.core.client import LLMClient
from roundpen.core.errors import SetupError
from roundpen.core.plugins import find_plugins, load_plugin

PLUGIN_GROUP = "roundpen.clients"

#: A current model for each hosted provider, by the variable that holds its key. Messages take their examples
#: from here, and a test holds the docs to it.
EXAMPLE_MODELS = {
    "OPENAI_API_KEY": "openai/gpt-6.1-sol",
    "ANTHROPIC_API_KEY": "anthropic/claude-sonnet-5-5",
    "GEMINI_API_KEY": "gemini/gemini-3.8-flash",
    "OPENROUTER_API_KEY": "openrouter/openai/gpt-6.1-sol",
}
EXAMPLE_MODEL = EXAMPLE_MODELS["OPENAI_API_KEY"]


@dataclass(frozen=True)
class _Provider:
    """`url` and `key_variable` belong together: with another base URL, the variable is not read.

    A provider that serves only its own models has a `family`, the word that their names start with. Any of
    its `url_variables` sends its calls to a gateway instead, which may serve any model.
    """

    module: str = "chat_completions"
    client: str = "ChatCompletionsClient"
    url: str | None = None
    key_variable: str | None = None
    model_prefix: str = ""
    family: str | None = None
    url_variables: tuple[str, ...] = ()

    @property
    def is_redirected(self) -> bool:
        return any(os.environ.get(name, "").strip() for name in self.url_variables)


_PROVIDERS = {
    "openai": _Provider(family="gpt", url_variables=("OPENAI_BASE_URL",)),
    "responses": _Provider("responses", "ResponsesClient", family="gpt", url_variables=("OPENAI_BASE_URL",)),
    "anthropic": _Provider(
        "litellm",
        "LiteLLMClient",
        model_prefix="anthropic/",
        family="claude",
        url_variables=("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"),
    ),
    "gemini": _Provider(
        url="https://generativelanguage.googleapis.com/v1beta/openai",
        key_variable="GEMINI_API_KEY",
        family="gemini",
    ),
    "openrouter": _Provider(url="https://openrouter.ai/api/v1", key_variable="OPENROUTER_API_KEY"),
    "ollama": _Provider(),
    "gguf": _Provider("embedded", "EmbeddedClient"),
    "litellm": _Provider("litellm", "LiteLLMClient"),
    "aisuite": _Provider("aisuite", "AISuiteClient"),
}


def list_providers() -> list[str]:
    """What may stand before the slash in a model's name, plug-ins included. Nothing is imported or built."""
    return sorted({*_PROVIDERS, *find_plugins(PLUGIN_GROUP)})


def parse_model_name(name: str, *, base_url: str | None = None) -> tuple[str, str]:
    """Check a name, and return its provider and model. Nothing is imported or built."""
    name = name.strip()
    provider, slash, model = name.partition("/")
    if not slash:
        provider, model = provider_of_bare_name(name, base_url=base_url), name
    elif provider.lower() in _PROVIDERS:
        provider = provider.lower()
    elif provider not in (known := list_providers()):
        if not (base_url or os.environ.get("OPENAI_BASE_URL")):
            raise SetupError(
                f"Unknown provider {provider!r} in {name!r}. Use one of {', '.join(known)}, "
                "or give the base URL of an OpenAI-compatible server."
            )
        provider, model = "openai", name
    if not model:
        raise SetupError(f"{name!r} names no model. Write PROVIDER/MODEL, such as {EXAMPLE_MODEL}.")
    return provider, model


def provider_of_bare_name(name: str, *, base_url: str | None) -> str:
    """The provider for a name that has none: the server at a base URL, else the model's maker, else OpenAI."""
    return "openai" if base_url or _PROVIDERS["openai"].is_redirected else _maker_of(name) or "openai"


def cannot_serve(provider: str, name: str) -> bool:
    """Whether a provider's own service is known to lack a model, because another company makes it."""
    known, maker = _PROVIDERS.get(provider.lower()), _maker_of(name.rpartition("/")[2])
    if not (known and known.family and maker):
        return False
    return known.family != _PROVIDERS[maker].family and not known.is_redirected


def _maker_of(name: str) -> str | None:
    family = name.strip().lower().partition("-")[0]
    return next((provider for provider, known in _PROVIDERS.items() if known.family == family), None)


def create_client(name: str, **options: Any) -> LLMClient:
    """The client for "PROVIDER/MODEL". Options that are None are left out.

    A name with no provider is a model at `base_url` or OPENAI_BASE_URL. With neither, `claude-...` is a model
    at Anthropic, `gemini-...` one at Google, and any other name one at OpenAI.
    """
    options = {option: value for option, value in options.items() if value is not None}
    provider, model = parse_model_name(name, base_url=options.get("base_url"))
    if known := _PROVIDERS.get(provider):
        factory = getattr(import_module(f"roundpen.clients.{known.module}"), known.client)
        url = _ollama_url() if provider == "ollama" else known.url
        if url and str(options.setdefault("base_url", url)).rstrip("/") == url and "api_key" not in options:
            options.setdefault("api_key_env", known.key_variable)
        model = known.model_prefix + model
    else:
        factory = load_plugin(find_plugins(PLUGIN_GROUP)[provider])
    client: LLMClient = factory(model, **options)
    if provider in _PROVIDERS and (_PROVIDERS[provider].url or provider == "ollama"):
        client.provider = provider_named(provider)  # type: ignore[attr-defined]  # also behind a gateway's URL
    return client


def _ollama_url() -> str:
    """OLLAMA_HOST is a URL, or a host with or without a port."""
    host = os.environ.get("OLLAMA_HOST", "").strip().rstrip("/").removesuffix("/v1") or "localhost"
    if "://" not in host:
        host = f"http://{host}" if host.rpartition(":")[2].isdigit() else f"http://{host}:11434"
    return f"{host}/v1"
