"""The options that every built-in client takes."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from roundpen.clients.prices import Prices
from roundpen.core.errors import SetupError


class ClientOptions(TypedDict, total=False):
    """None means the default."""

    base_url: str | None
    api_key: str | None
    api_key_env: str | None
    headers: Mapping[str, str] | None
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
    max_concurrent_calls: int | None
    prices: Prices | Mapping[str, float] | None


def check_options(model: str, options: Mapping[str, Any]) -> None:
    def number(value: Any, *, least: float = -math.inf) -> bool:
        return isinstance(value, int | float) and not isinstance(value, bool) and least <= value < math.inf

    def fits(prices: Any) -> bool:
        return {"input", "output"} <= set(prices) <= {"input", "output", "cached", "cache_write"}

    if not isinstance(model, str) or not model.strip():
        raise SetupError(f"A client needs the name of a model, such as 'gpt-6.1-sol'. It got {model!r}.")
    rules: dict[str, tuple[str, Callable[[Any], bool]]] = {
        "tool_calling": ("'native' or 'text'", lambda v: v in ("native", "text")),
        "context_window max_tokens max_concurrent_calls": (
            "a whole number above 0",
            lambda v: type(v) is int and v > 0,
        ),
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
    known = ClientOptions.__annotations__
    if unknown := [name for name in options if name not in known]:
        raise SetupError(f"A client has no option {unknown[0]!r}. It has: {', '.join(known)}.")
    for names, (expected, accepts) in rules.items():
        for name in options.keys() & names.split():
            if not accepts(options[name]):
                raise SetupError(f"{name} must be {expected}. It is {options[name]!r}.")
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
