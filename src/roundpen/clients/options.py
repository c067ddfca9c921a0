"""The options that every built-in client takes."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict

from pydantic import Field

from roundpen.clients.prices import Prices
from roundpen.core.errors import SetupError
from roundpen.core.validation import Count, Positive, check_arguments

Number = Annotated[float, Field(allow_inf_nan=False)]
Delays = Annotated[Sequence[Annotated[Number, Field(ge=0)]], "a list of seconds, such as [1, 2, 4]"]


class ClientOptions(TypedDict, total=False):
    """The options that every built-in client takes, by keyword. None means the default.

    Attributes:
        base_url: The address of a server to call in place of the provider's own. The key in the provider's
            usual variable is not sent there.
        api_key: The API key. It is left out of `repr` and of error messages, and does not follow a redirect to
            another server.
        api_key_env: The name of the environment variable that holds the key. Such a key is never pickled.
        headers: More HTTP headers for each request. They do not follow a redirect to another server. Error
            messages leave out any value of over 6 characters, or of over 3 if the header is named like a key.
        context_window: How many tokens the model can read. The default is the server's figure, or the price
            table's, or 128,000. Ollama gives no figure, so set it there.
        tool_calling: "native", the default, or "text" for a model that writes its calls as code blocks.
        stream: True streams every reply, and False none. By default a request streams if it has `on_text`.
        supports_images: False puts a short note in place of each image. By default images are sent, and a
            note replaces only one that the server refuses. If the server says that the model takes no images,
            the client sends no more and you get a `RoundpenWarning`.
        temperature: How random the sampling is. This and the next five are sent only if you set them.
        top_p: The share of probability that the model samples from.
        frequency_penalty: The penalty on a token for each time that it has appeared.
        presence_penalty: The penalty on a token that has appeared at all.
        max_tokens: The longest reply, in tokens.
        reasoning_effort: How much a reasoning model thinks, such as "low" or "high".
        extra_body: More fields for each request. For LiteLLM and aisuite, more arguments of the call.
        timeout: Seconds that the server may stay silent. The default is 600.
        retry_delays: Seconds before each retry. The default is `[0.5, 1, 2, 4, 8]`, and `[]` turns retries off.
        max_concurrent_calls: Calls in flight, across all sessions that share the client. The default is 256.
        prices: `Prices`, or a dict of its fields, to compute each reply's cost. The default is the server's
            bill, or else the standard price in the table that genai-prices bundles. The cost is None for a
            model that the table lacks, and for a reply with no token counts. At a server that the table does
            not know, only models that cannot be self-hosted, such as GPT and Claude, get their list price.
    """

    base_url: str | None
    api_key: str | None
    api_key_env: str | None
    headers: Mapping[str, str] | None
    context_window: Count | None
    tool_calling: Literal["native", "text"] | None
    stream: bool | None
    supports_images: bool | None
    temperature: Number | None
    top_p: Number | None
    frequency_penalty: Number | None
    presence_penalty: Number | None
    max_tokens: Count | None
    reasoning_effort: str | None
    extra_body: Mapping[str, Any] | None
    timeout: Positive | None
    retry_delays: Delays | None
    max_concurrent_calls: Count | None
    prices: Prices | Mapping[str, float] | None


def check_options(model: str, options: Mapping[str, Any]) -> None:
    if not isinstance(model, str) or not model.strip():
        raise SetupError(f"A client needs the name of a model, such as 'gpt-6.1-sol'. It got {model!r}.")
    known = ClientOptions.__annotations__
    if unknown := [name for name in options if name not in known]:
        raise SetupError(f"A client has no option {unknown[0]!r}. It has: {', '.join(known)}.")
    plain = {name: value for name, value in options.items() if name not in ("headers", "prices")}
    if hasattr(plain.get("base_url"), "host"):  # the URL class of an HTTP library
        del plain["base_url"]
    if isinstance(plain.get("extra_body"), Mapping):
        del plain["extra_body"]
    check_arguments(ClientOptions, plain, secret=["api_key", "base_url", "extra_body"])
    prices = options.get("prices")
    fits = isinstance(prices, Mapping) and {"input", "output"} <= {*prices} <= {*Prices.__annotations__}
    if not (fits or isinstance(prices, Prices | None)):
        raise SetupError(
            f"prices must be Prices(input=..., output=...), or a dict of its fields. It is {prices!r}."
        )
    _check_headers(options.get("headers", {}))


def _check_headers(headers: Any) -> None:
    """A header may hold a key, so these errors never quote a value, or a name that may include one."""
    if not isinstance(headers, Mapping):
        raise SetupError("headers must be a dict of names and values, such as {'X-Title': 'My app'}.")
    for name, value in headers.items():
        if not (isinstance(name, str) and re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII)):
            raise SetupError("A name in headers is not valid. Write it like X-Title, with no colon or space.")
        if not (isinstance(value, str) and value.isascii() and value.strip().isprintable()):
            raise SetupError(f"The value of the header {name} must be one line of ASCII text.")
