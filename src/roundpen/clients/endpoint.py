"""Where a client's calls go, and which key and headers go with them."""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from roundpen.core.errors import SetupError

_KEY_HEADER = re.compile(r"key|token|secret|auth|password|credential|cookie|signature", re.IGNORECASE)
_SCHEME = re.compile(r"^(bearer|basic|token) +", re.IGNORECASE)
_VALUE_OF_PAIR = re.compile(r'="?([^\s;,"=]{7,})')
_LONG_TOKEN = re.compile(r"(?!https?://)\S{20,}")


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """A key in a variable is read when it is needed, so it is never stored or pickled."""

    url: str | None
    given_key: str | None = field(default=None, repr=False)
    key_variable: str | None = None
    headers: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def key(self) -> str | None:
        key = self.given_key or os.environ.get(self.key_variable or "", "")
        if not (key.isascii() and key.strip().isprintable()):
            source = "api_key" if self.given_key else self.key_variable
            raise SetupError(f"The key in {source} has characters that no key has. Copy it again.")
        return key.strip() or None

    @property
    def key_for_sdk(self) -> str | None:
        """Given None, an SDK sends the provider's usual variable to whichever URL it has."""
        return self.key or ("none" if self.url else None)

    @property
    def header_secrets(self) -> list[str]:
        """Each header's value that looks like a key, with no scheme such as "Bearer", and the values within it.

        A record replaces these wherever they occur, so a label such as a team's name must not be among them.
        """
        tokens = [
            _SCHEME.sub("", value)
            for name, value in self.headers.items()
            if _KEY_HEADER.search(name) or _SCHEME.match(value) or _LONG_TOKEN.fullmatch(value)
        ]
        return [*tokens, *_VALUE_OF_PAIR.findall(" ".join(tokens))]

    def is_secret_header(self, name: str) -> bool:
        """Whether a request's header is one that the user gave, or one in which an SDK sends a key."""
        return name.lower() in map(str.lower, self.headers) or _KEY_HEADER.search(name) is not None

    @property
    def public_url(self) -> str | None:
        """The URL without the parts that may hold a password."""
        if self.url is None:
            return None
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    @property
    def is_loopback(self) -> bool:
        return urlsplit(self.url or "").hostname in ("localhost", "127.0.0.1", "::1")


def clean_url(url: str) -> str:
    """A base URL, also from the address of one of its routes."""
    url = str(url).strip().rstrip("/")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        shown = url.rpartition("@")[2]
        raise SetupError(f"{shown!r} is not a base URL. Write it like http://localhost:8000/v1.")
    return url.removesuffix("/chat/completions").removesuffix("/responses")
