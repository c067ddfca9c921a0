"""Keeping keys and the user's headers from following a redirect to another server.

HTTP clients drop only the header Authorization there, and several providers take their key in another.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any
from urllib.parse import urljoin, urlsplit

from roundpen.clients.endpoint import Endpoint

_calling: ContextVar[Endpoint] = ContextVar("calling")


def drop_secrets_on_redirect(endpoint: Endpoint, response: Any) -> None:
    """A response hook for httpx, which builds the redirected request from the headers of the one answered."""
    request = response.request
    if response.has_redirect_location and not _is_same_server(str(request.url), response.headers["location"]):
        for name in filter(endpoint.is_secret_header, list(request.headers)):
            del request.headers[name]


def _is_same_server(url: str, location: str) -> bool:
    old, new = urlsplit(url), urlsplit(urljoin(url, location))
    return (old.hostname, old.port) == (new.hostname, new.port) and new.scheme in (old.scheme, "https")


@contextmanager
def guarding_redirects(endpoint: Endpoint) -> Iterator[None]:
    """Apply `drop_secrets_on_redirect` to each blocking httpx client that the block uses, in any thread.

    LiteLLM and aisuite make their own HTTP clients, of a kind that differs by provider. Requests from outside
    the block are not affected.
    """
    for name in sys.modules.keys() & {"httpx", "httpx2"}:
        _add_hook_on_sending(sys.modules[name].Client)
    token = _calling.set(endpoint)
    try:
        yield
    finally:
        _calling.reset(token)


@cache
def _add_hook_on_sending(client_class: Any) -> None:
    send = client_class.send

    @wraps(send)
    def send_with_hook(client: Any, *args: Any, **kwargs: Any) -> Any:
        if _calling.get(None) and _hook not in client.event_hooks["response"]:
            client.event_hooks["response"].append(_hook)
        return send(client, *args, **kwargs)

    client_class.send = send_with_hook


def _hook(response: Any) -> None:
    if endpoint := _calling.get(None):
        drop_secrets_on_redirect(endpoint, response)
