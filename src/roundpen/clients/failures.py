"""Why a model call failed, in the same terms for every SDK and server, and when to try it again."""

import random
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from roundpen.core.errors import ContextOverflowError, ModelError, describe
from roundpen.core.text import clip, printable

RETRY_DELAYS = (0.5, 1.0, 2.0, 4.0, 8.0)
LONGEST_RETRY_AFTER = 120.0

_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|ContextWindowExceeded|request_too_large"
    r"|maximum (?:context|prompt|model) length|(?:prompt|input) is too long|input token count.{0,20} exceeds"
    r"|exceed\w* (?:\S+ ){0,4}context[ _](?:window|size|length|limit)"
    r"|context (?:length|size|window) (?:\S+ ){0,2}exceeded"
    r"|(?:longer|greater) than the (?:model's )?context length"
    r"|context length of only",
    re.IGNORECASE,
)
_WINDOW = re.compile(
    r"(?:n_ctx\W{1,4}|(?:context|prompt|model) (?:length|size|window)(?: is| of(?: only)?)? \(?"
    r"|tokens allowed \(?|limit of |\d(?: tokens)? > )(\d[\d,]*)"
)
_PROMPT = re.compile(
    r"(?:n_prompt_tokens\W{1,4}|resulted in |too long: |token count \(|context limit: "
    r"|request (?:has|contains) )(\d[\d,]*)|(\d[\d,]*) (?:in the messages|of text input)"
)
_NO_CREDIT = re.compile(
    r"insufficient_quota|exceeded your current quota, please check your plan.*openai", re.DOTALL
)
_REFUSAL = r"(?:not |n't |un|only )support|not allowed|not a multimodal|no endpoints|unknown variant"
_NO_IMAGES = re.compile(
    rf"(?=.*(?:image|vision|multi-?modal))(?=.*(?:{_REFUSAL}))", re.IGNORECASE | re.DOTALL
)
_BAD_IMAGE = re.compile(
    r"(?:an unsupported|invalid|process|load|decode) image|image\S* exceed", re.IGNORECASE
)
_NO_TOOLS = re.compile(r"support tool|--jinja|--enable-auto-tool-choice|tools? (?:\w+ ){1,2}not supported")
# By name, since each SDK brings its own HTTP library.
_NETWORK_ERRORS = {
    "ConnectionError",
    "TimeoutError",
    "TransportError",
    "ClientConnectionError",
    "ClientPayloadError",
}
_STATUS_OF_CODE = {"invalid_request_error": 400, "invalid_prompt": 400, "rate_limit_exceeded": 429}


class ServerError(Exception):
    """An error that a server put in the body of a successful response."""

    def __init__(self, body: Any) -> None:
        super().__init__(body)
        self.body = body
        fields = body if isinstance(body, dict) else {}
        code = str(fields.get("code") or fields.get("type"))
        self.status_code = int(code) if re.fullmatch(r"[45]\d\d", code) else _STATUS_OF_CODE.get(code, 500)


@dataclass(frozen=True, kw_only=True)
class Failure:
    """`message` is for people. `details` is all that the server said, codes and figures included."""

    message: str
    details: str
    status: int | None
    network: bool
    retry_after: float | None

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """Call this after the `except` block, where `sys.exception()` is what the caller was handling."""
        chain = list(_causes(error))
        lost = next((e for e in chain if _NETWORK_ERRORS & {t.__name__ for t in type(e).__mro__}), None)
        # A wrapper's status may be made up, so the innermost one counts.
        statuses = [status for e in chain if (status := _status(e))]
        bodies = [body for e in chain if (body := getattr(e, "body", None))]
        message = _message(bodies[-1]) if bodies else str(error) if statuses else describe(error)
        return cls(
            message=describe(lost) if lost else message,
            details=" ".join([*map(describe, chain), *map(str, bodies)])[:20_000],
            status=statuses[-1] if statuses and not lost else None,
            network=lost is not None,
            retry_after=next((wait for e in chain if (wait := _retry_after(e)) is not None), None),
        )

    @property
    def overflow(self) -> bool:
        return self.status != 429 and _OVERFLOW.search(self.details) is not None

    @property
    def rejects_images(self) -> bool:
        return _NO_IMAGES.match(self.details) is not None and not self.rejects_an_image

    @property
    def rejects_an_image(self) -> bool:
        """The model can see, but one picture is damaged or too large."""
        return _BAD_IMAGE.search(self.details) is not None

    @property
    def transient(self) -> bool:
        if self.overflow or _NO_CREDIT.search(self.details) or _NO_TOOLS.search(self.details):
            return False
        status = self.status or 0
        return self.network or status in (408, 409, 429) or (status >= 500 and status != 501)

    def delay(self, delays: Sequence[float], retries: int) -> float | None:
        """How long to wait after `retries` retries, or None to give up."""
        if not self.transient or retries >= len(delays) or (self.retry_after or 0) > LONGEST_RETRY_AFTER:
            return None
        if self.retry_after is not None:
            return self.retry_after * random.uniform(1, 1.1)
        return delays[retries] * random.uniform(0.75, 1.25)

    def as_error(self, who: str, *, attempts: int, secrets: Sequence[str]) -> ModelError:
        message = self.message
        for secret in secrets:
            message = message.replace(secret, "[key]")
        message = printable(" ".join(clip(message, 600).split())).rstrip(".")
        if self.overflow:
            return ContextOverflowError(
                f"The request is too large for {who}: {message}.",
                context_window=_figure(_WINDOW, self.details),
                prompt_tokens=_figure(_PROMPT, self.details),
            )
        status = f" with HTTP {self.status}" if self.status else ""
        tries = f" after {attempts} attempts" if attempts > 1 else ""
        return ModelError(f"The call to {who} failed{status}{tries}: {message}.{self._advice()}")

    def _advice(self) -> str:
        if self.network:
            return " Check that the server is running and can be reached."
        if _NO_TOOLS.search(self.details):
            return " Try text tool calling: tool_calling='text', or --tool-calling text."
        if self.status in (401, 403):
            return " Check the API key. A server of your own gets one only through api_key or api_key_env."
        if self.status == 404:
            return " Check the model's name, and the base URL, which usually ends in /v1."
        if (self.retry_after or 0) > LONGEST_RETRY_AFTER:
            return f" The server asks for a wait of {self.retry_after:.0f} s."
        return ""


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error and those that it wraps, but not one that the caller happened to be handling."""
    for _ in range(10):
        if error is None or error is sys.exception():
            return
        yield error
        error = error.__cause__ or error.__context__


def _status(error: BaseException) -> int | None:
    status = getattr(error, "status_code", None) or getattr(
        getattr(error, "response", None), "status_code", None
    )
    return status if isinstance(status, int) and status >= 400 else None


def _message(body: Any) -> str:
    if isinstance(body, list) and body:
        return _message(body[0])
    if isinstance(body, dict) and (inner := body.get("message") or body.get("error") or body.get("detail")):
        return _message(inner)
    return str(body)


def _figure(pattern: re.Pattern[str], text: str) -> int | None:
    found = pattern.search(text)
    return int(found[found.lastindex or 0].replace(",", "")) if found else None


def _retry_after(error: BaseException) -> float | None:
    from email.utils import mktime_tz, parsedate_tz

    response = getattr(error, "response", None)
    headers = getattr(error, "litellm_response_headers", None) or getattr(response, "headers", None)
    if not isinstance(headers, Mapping):
        return None
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        value = str(headers.get(name, "")).strip()
        if re.fullmatch(r"\d+(\.\d+)?", value):
            return float(value) * unit
        if date := parsedate_tz(value):
            return max(0, mktime_tz(date) - time.time())
    return None
