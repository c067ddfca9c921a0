"""Why a model call failed, in the same terms for every SDK and server, and when to try it again."""

import json
import random
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from roundpen.core.errors import ContextOverflowError, ModelError, ModelFault, describe
from roundpen.core.text import clip, printable
from roundpen.core.usage import Usage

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
    r"insufficient_quota|credit balance|exceeded your current quota, please check your plan.*openai",
    re.DOTALL,
)
_DAILY_QUOTA = re.compile(r"quotaId\W+[\w-]*PerDay")
_LIMIT_AND_REQUEST = re.compile(r"Limit:? (\d+).{0,30}?Requested:? (\d+)")
_BAD_CALL = re.compile(
    r"tool_use_failed|output_parse_failed"
    r"|(?:error parsing|failed to parse) (?:the |model )*(?:tool.call|output|input at pos)",
    re.IGNORECASE,
)
_BAD_KEY = re.compile(
    r"API_KEY_INVALID|(?:invalid|incorrect|a valid).api.key|api key not valid", re.IGNORECASE
)
_UNKNOWN_MODEL = re.compile(
    r"model_not_found|model_decommissioned|(?:invalid|unknown|not a valid).model|^model: "
    r"|\bmodels?\b\S* (?:\S+ )?(?:is |was )?(?:not found|does not exist)",
    re.IGNORECASE,
)
_REFUSED_CONTENT = re.compile(r"content_(?:filter|policy)|was flagged")
_SETTING = re.compile(r"reasoning.effort|temperature|top_p|(?:frequency|presence)_penalty|max_tokens")
_STATED_WAIT = re.compile(
    r"(?:retryDelay\W+|(?:retry|try again) (?:in|after) )((?:\d+(?:\.\d+)? ?(?:ms|h|m|s))+)", re.IGNORECASE
)
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
# These fields of an error quote the model or the request, so they say nothing about the server's rules.
_QUOTING_FIELDS = ("failed_generation", "input")
# So does the rest of any text, from where a tool call starts in it.
_QUOTED_CALL = re.compile(r'(?:<tool_call>|<function=|\{\s*"name"\s*:).*', re.DOTALL)
# LiteLLM's advice is about settings of its own, which a user of Roundpen does not have.
_LITELLM_ADVICE = re.compile(r"\s*To drop (?:these|unsupported).*", re.DOTALL)
_NO_TOOLS = re.compile(r"support tool|--jinja|--enable-auto-tool-choice|tools? (?:\w+ ){1,2}not supported")
# By name, since each SDK brings its own HTTP library.
_NETWORK_ERRORS = {
    "ConnectionError",
    "TimeoutError",
    "TransportError",
    "ClientConnectionError",
    "ClientPayloadError",
}
_STATUS_OF_CODE = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "rate_limit_exceeded": 429,
    "rate_limit_error": 429,
}


class ServerError(Exception):
    """An error that a server put in the body of a successful response. `usage` is what it billed all the same."""

    def __init__(self, body: Any, usage: Usage | None = None) -> None:
        super().__init__(body)
        self.body, self.usage = body, usage
        self.status_code = _status_in(_error_in(body))


@dataclass(frozen=True, kw_only=True)
class Failure:
    """`message` is the server's explanation, and `details` adds its codes and figures.

    Neither holds the model's own words, where the server sets those apart. They are in `failed_generation`.
    """

    message: str
    details: str
    status: int | None
    network: bool
    retry_after: float | None
    failed_generation: str = ""
    #: The error came in a successful response, and states no status of its own.
    unexplained: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """Call this after the `except` block, where `sys.exception()` is what the caller was handling."""
        chain = list(_causes(error))
        lost = next((e for e in chain if _NETWORK_ERRORS & {t.__name__ for t in type(e).__mro__}), None)
        # A wrapper's status may be made up, so the innermost one counts.
        status = next(filter(None, map(_status, reversed(chain))), None)
        body = next(filter(None, map(_body, reversed(chain))), None)
        fields = _error_in(body)
        if status in (None, 500):  # what an SDK makes of an error inside a stream
            status = _status_in(fields) or status
        said = _without_quotes(body)
        texts = [*(type(e).__name__ for e in chain), str(said)] if body else map(describe, chain)
        details = " ".join(texts)[:20_000]
        quoted = _QUOTED_CALL.search(_message(body))
        waits = (*map(_retry_after, chain), _stated_wait(details))
        return cls(
            message=describe(lost)
            if lost
            else _message(said)
            if body
            else _LITELLM_ADVICE.sub("", str(error))
            if status
            else describe(error),
            details=details,
            status=None if lost else status,
            network=lost is not None,
            retry_after=next((wait for wait in waits if wait is not None), None),
            failed_generation=str(fields.get("failed_generation") or (quoted[0] if quoted else "")),
            unexplained=isinstance(error, ServerError) and status is None,
        )

    @property
    def bad_call(self) -> bool:
        """The server could not parse a call that the model wrote. That is the model's mistake."""
        return _BAD_CALL.search(self.details) is not None

    @property
    def overflow(self) -> bool:
        return self.status != 429 and not self.bad_call and _OVERFLOW.search(self.details) is not None

    @property
    def too_many_bytes(self) -> bool:
        """Groq also answers 413 to a request with more tokens than it allows in a minute."""
        return (self.status == 413 or "request_too_large" in self.details) and "token" not in self.message

    @property
    def exceeded_rate_limit(self) -> int | None:
        """The limit of tokens for a minute, if this one request is above it, so that no wait can help."""
        found = _LIMIT_AND_REQUEST.search(self.message)
        return int(found[1]) if found and 0 < int(found[1]) < int(found[2]) else None

    @property
    def transient(self) -> bool:
        if self.overflow or any(each.search(self.details) for each in (_NO_CREDIT, _DAILY_QUOTA, _NO_TOOLS)):
            return False
        status = self.status or 0
        may_pass = status in (408, 409, 429) or (status >= 500 and status != 501)
        return self.network or self.unexplained or (may_pass and not self.exceeded_rate_limit)

    @property
    def fault(self) -> ModelFault:
        if self.bad_call:
            return "reply"
        if _REFUSED_CONTENT.search(self.details):
            return "refusal"
        if self.overflow or self.exceeded_rate_limit:
            return "request"
        if any(each.search(self.details) for each in (_NO_CREDIT, _DAILY_QUOTA)):
            return "settings"
        if self.transient or self.status is None:
            return "service"
        is_about_the_request = self.status in (400, 413, 422) and not _BAD_KEY.search(self.details)
        return "request" if is_about_the_request else "settings"

    def delay(self, delays: Sequence[float], retries: int) -> float | None:
        """How long to wait after `retries` retries, or None to give up."""
        if not self.transient or retries >= len(delays) or (self.retry_after or 0) > LONGEST_RETRY_AFTER:
            return None
        if self.retry_after is not None:
            return self.retry_after * random.uniform(1, 1.1)
        return delays[retries] * random.uniform(0.75, 1.25)

    def explanation(self, secrets: Sequence[str]) -> str:
        """The message as one short line that is safe to show."""
        message = self.message
        for secret in secrets:
            message = message.replace(secret, "[key]")
        return printable(" ".join(clip(message, 600).split())).rstrip(".")

    def as_error(
        self, who: str, *, attempts: int, secrets: Sequence[str], key_source: str | None = None
    ) -> ModelError:
        """`key_source` is the option or the variable that the key came from, if there was a key."""
        message = self.explanation(secrets)
        if self.overflow:
            return ContextOverflowError(
                f"The request is too large for {who}: {message}.",
                context_window=_figure(_WINDOW, self.details),
                prompt_tokens=_figure(_PROMPT, self.details),
            )
        status = f" with HTTP {self.status}" if self.status else ""
        tries = f" after {attempts} attempts" if attempts > 1 else ""
        return ModelError(
            f"The call to {who} failed{status}{tries}: {message}.{self._advice(key_source)}", fault=self.fault
        )

    def _advice(self, key_source: str | None) -> str:
        if self.network:
            return " Check that the server is running and can be reached."
        if _NO_TOOLS.search(self.details):
            return " Try text tool calling: tool_calling='text', or --tool-calling text."
        if _UNKNOWN_MODEL.search(self.details) or _UNKNOWN_MODEL.search(self.message):
            return " Check the model's name against the provider's list of the models that your key may use."
        if self.status in (401, 403) or _BAD_KEY.search(self.details):
            if key_source:
                return f" Check the API key in {key_source}."
            return " Check the API key: a server of your own gets one only through api_key or api_key_env."
        if "v1/responses" in self.message:
            return " Name the model as responses/MODEL."
        if self.status == 404:
            return " Check the model's name, and the base URL, which usually ends in /v1."
        if _DAILY_QUOTA.search(self.details):
            return " The quota for today is used up, so use another model or wait until it is renewed."
        if self.status == 402 or _NO_CREDIT.search(self.details):
            return " Add credit to the account, or use another provider."
        if limit := self.exceeded_rate_limit:
            return f" One request is above your rate limit. Set context_window below {limit}, or lower max_tokens."
        if _REFUSED_CONTENT.search(self.details):
            return " Reword the task, or use another model."
        if (self.retry_after or 0) > LONGEST_RETRY_AFTER:
            return f" The server asks for a wait of {self.retry_after:.0f} s."
        if self.status == 429:
            return " Run fewer sessions at once, or allow longer waits with retry_delays."
        if self.status in (400, 422) and (setting := _SETTING.search(self.message)):
            return f" Leave out {re.sub('[. ]', '_', setting[0])}, or give it a value that this model takes."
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


def _status_in(error: Mapping[str, Any]) -> int | None:
    for code in (str(error.get(name)) for name in ("status_code", "code", "type")):
        if re.fullmatch(r"[45]\d\d", code):
            return int(code)
    return _STATUS_OF_CODE.get(str(error.get("code") or error.get("type")))


def _body(error: BaseException) -> Any:
    """What the server sent. Some of LiteLLM's errors have it only in their response."""
    with suppress(Exception):
        return getattr(error, "body", None) or error.response.json()  # type: ignore[attr-defined]
    return None


def _error_in(body: Any) -> dict[str, Any]:
    """The error object, which may be wrapped in another, and at Google in a list."""
    if isinstance(body, list) and body:
        return _error_in(body[0])
    return (_error_in(body.get("error")) or body) if isinstance(body, dict) else {}


def _without_quotes(body: Any) -> Any:
    if isinstance(body, dict):
        return {name: _without_quotes(value) for name, value in body.items() if name not in _QUOTING_FIELDS}
    if isinstance(body, str):
        return _QUOTED_CALL.sub("", body)
    return list(map(_without_quotes, body)) if isinstance(body, list) else body


def _message(body: Any) -> str:
    match body:
        case [first, *_]:
            return _message(first)
        case {"metadata": {"raw": raw} as upstream} if raw:  # OpenRouter, passing on a provider's error
            with suppress(ValueError, TypeError):
                raw = _without_quotes(json.loads(raw))
            return f"{upstream.get('provider_name') or 'The provider'} says: {_message(raw)}"
        case dict() if inner := body.get("message") or body.get("error") or body.get("detail"):
            return _message(inner)
    return str(body)


def _stated_wait(details: str) -> float | None:
    """A wait that the body states, such as "58s", "1m3.5s" or "20ms"."""
    if (stated := _STATED_WAIT.search(details)) is None:
        return None
    parts = re.findall(r"([\d.]+) ?(ms|h|m|s)", stated[1].lower())
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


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
