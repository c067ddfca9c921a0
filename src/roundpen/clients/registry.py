"""From a model's name, written PROVIDER/MODEL, to a client."""

import os
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Unpack

from roundpen.clients.options import ClientOptions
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
    """List the providers that can stand before the slash in a model's name. No plug-in is imported.

    Returns:
        The names of the built-in providers and of installed plug-ins, in alphabetical order.
    """
    return sorted({*_PROVIDERS, *find_plugins(PLUGIN_GROUP)})


def parse_model_name(name: str, *, base_url: str | None = None) -> tuple[str, str]:
    """Split a model's name into its provider and model, as `create_client` does, without making a client.

    Args:
        name: The name, such as "openrouter/qwen/qwen3-8b".
        base_url: The server that the client would call. With one, a name that starts with no known provider is
            that server's own name for a model.

    Returns:
        The provider and the model, such as `("openrouter", "qwen/qwen3-8b")`.

    Raises:
        SetupError: The provider is unknown, or the name has no model.
    """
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
                "or give the base URL of an OpenAI-compatible server. For a provider that LiteLLM knows, "
                "such as groq or mistral, write litellm/PROVIDER/MODEL."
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


def create_client(name: str, **options: Unpack[ClientOptions]) -> LLMClient:
    """Make the client for a model's name.

    | Name | Client | Key |
    |---|---|---|
    | `openai/MODEL` | `ChatCompletionsClient` | `OPENAI_API_KEY` |
    | `responses/MODEL` | `ResponsesClient` | `OPENAI_API_KEY` |
    | `anthropic/MODEL` | `LiteLLMClient` | `ANTHROPIC_API_KEY` |
    | `gemini/MODEL` | `ChatCompletionsClient` | `GEMINI_API_KEY` |
    | `openrouter/MAKER/MODEL` | `ChatCompletionsClient` | `OPENROUTER_API_KEY` |
    | `ollama/MODEL` | `ChatCompletionsClient`, at `OLLAMA_HOST` or `localhost:11434` | none |
    | `gguf/PATH`, `gguf/HUB_REPO:FILE` | llama.cpp, which the client starts on this machine | none |
    | `litellm/PROVIDER/MODEL` | `LiteLLMClient` | the provider's |
    | `aisuite/PROVIDER:MODEL` | `AISuiteClient` | the provider's |

    With `base_url` or `OPENAI_BASE_URL`, a name that starts with no known provider goes to that server whole,
    slashes included. If the server's own name for a model starts with a provider's, put `openai/` in front, as in
    `openai/openai/gpt-oss-20b`. With no base URL, a bare `claude-...` goes to Anthropic, a bare `gemini-...` to
    Google, and any other bare name to OpenAI.

    A plug-in adds a provider with an entry point in the group `roundpen.clients`. It is called with the model's
    name and the options, and cannot replace a built-in provider.

    Args:
        name: The model, as "PROVIDER/MODEL".
        **options: Any of `ClientOptions`, or a plug-in's own options. One that is None counts as not given.

    Returns:
        The client. It has not connected yet, and any number of agents and sessions can share it.

    Raises:
        SetupError: The name or an option is wrong, a key or an extra is missing, or a plug-in fails to load.

    Example:
        ```python
        from roundpen import Agent, create_client

        client = create_client("openai/gpt-6.1-sol", reasoning_effort="low")
        print(Agent(client, "analyst").run_sync("What is the 100th prime?", output_dir="out").answer)
        ```
    """
    given: dict[str, Any] = {option: value for option, value in options.items() if value is not None}
    provider, model = parse_model_name(name, base_url=given.get("base_url"))
    if known := _PROVIDERS.get(provider):
        factory = getattr(import_module(f"roundpen.clients.{known.module}"), known.client)
        model, given = known.model_prefix + model, with_provider_defaults(provider, given)
    else:
        factory = load_plugin(find_plugins(PLUGIN_GROUP)[provider])
    client: LLMClient = factory(model, **given)
    if provider in _PROVIDERS and (_PROVIDERS[provider].url or provider == "ollama"):
        client.provider = provider_named(provider)  # type: ignore[attr-defined]  # also behind a gateway's URL
    return client


def with_provider_defaults(provider: str, options: dict[str, Any]) -> dict[str, Any]:
    """Add a built-in provider's base URL to the options, and the variable for its key if that URL is used."""
    known, options = _PROVIDERS[provider], dict(options)
    url = _ollama_url() if provider == "ollama" else known.url
    if url and str(options.setdefault("base_url", url)).rstrip("/") == url and "api_key" not in options:
        options.setdefault("api_key_env", known.key_variable)
    return options


def _ollama_url() -> str:
    """OLLAMA_HOST is a URL, or a host with or without a port."""
    host = os.environ.get("OLLAMA_HOST", "").strip().rstrip("/").removesuffix("/v1") or "localhost"
    if "://" not in host:
        host = f"http://{host}" if host.rpartition(":")[2].isdigit() else f"http://{host}:11434"
    return f"{host}/v1"
