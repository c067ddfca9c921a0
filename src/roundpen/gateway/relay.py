"""One attempt at a call: the server's response is read, counted and sent on to the sandbox."""

from contextlib import aclosing, suppress
from http import HTTPStatus
from typing import Any, Protocol

from roundpen.clients.failures import Failure, ServerError
from roundpen.clients.openai_sdk import parse_json
from roundpen.clients.replies import judge
from roundpen.core.text import format_size
from roundpen.core.usage import Usage
from roundpen.gateway.call import ModelCall, characters_written
from roundpen.gateway.server import Exchange
from roundpen.session.conversation import CHARACTERS_PER_TOKEN, estimate

MAX_REPLY = 64 * 1024**2


class Encode(Protocol):
    def __call__(self, value: Any, *, is_error: bool = False) -> bytes:
        """Return JSON that holds no key."""


class Relay:
    """Without an `exchange`, the response is only read and counted.

    Attributes:
        is_billed: Whether the model has set to work, so that it has used tokens even if the server states none.
        is_partial: Whether a part of a stream has been sent on, so that there can be no other attempt.
        failure: Why the attempt failed, once `fail` has been called.
        body: The server's own JSON for that failure, if there is any.
    """

    failure: Failure

    def __init__(self, call: ModelCall, exchange: Exchange | None, encode: Encode) -> None:
        self.is_billed = self.is_partial = False
        self.body: Any = None
        self._call, self._exchange, self._encode = call, exchange, encode
        self._stated = Usage()
        self._written = self._size = 0

    async def run(self, response: Any) -> None:
        self.is_billed = True
        try:
            if "text/event-stream" in response.headers.get("content-type", "") and self._call.generates:
                await self._relay_events(response)
            else:
                await self._relay_whole(response)
        except ServerError as error:
            self._stated, self.is_billed = error.usage or Usage(), self.is_partial
            raise

    def fail(self, error: Exception) -> None:
        self.failure = Failure.of(error)
        with suppress(AttributeError, ValueError, RuntimeError):
            self.body = error.response.json()  # type: ignore[attr-defined]

    def usage(self) -> Usage:
        """What the server stated, or else an estimate. A stream that broke off may have stated only its start."""
        if self._call.generates and self.is_billed and not self._stated.total_tokens:
            return self._call.estimate(self._written)
        if self.is_partial and self._stated.output_tokens < (seen := self._written // CHARACTERS_PER_TOKEN):
            self._call.is_estimated = True
            return self._stated.model_copy(update={"output_tokens": seen})
        return self._stated if self._stated.total_tokens else Usage()

    async def _relay_whole(self, response: Any) -> None:
        data = bytearray()
        async with aclosing(response.aiter_bytes()) as chunks:
            async for chunk in chunks:
                self._count(len(chunk))
                data += chunk
        value = parse_json(bytes(data))
        if self._call.generates:
            self._read(value)
        if self._exchange:
            self._exchange.respond(HTTPStatus.OK, self._encode(value))

    async def _relay_events(self, response: Any) -> None:
        import httpx2

        call, stream = self._call, self._call.dialect.new_stream()
        events: Any = aiter(httpx2.EventSource(response, max_event_size=MAX_REPLY))
        async with aclosing(events):
            async for event in events:
                self._count(len(event.data))
                if not (data := event.data.strip()):
                    continue
                value = None if data == "[DONE]" else parse_json(data.encode())
                try:
                    stream.add(value)
                except ServerError:
                    if self.is_partial:
                        self._send(event.event, self._encode(value, is_error=True))
                    raise
                self._written += characters_written(value)
                if not (value and call.dialect.is_unasked(value, call.body)):
                    self._send(event.event, b"[DONE]" if value is None else self._encode(value))
        self._read(stream.completion())
        if self._exchange:
            self._exchange.end_events()

    def _send(self, name: str, data: bytes) -> None:
        self.is_partial = True
        if self._exchange:
            self._exchange.send_event(None if name == "message" else name, data)

    def _read(self, whole: Any) -> None:
        reply = self._call.dialect.read_reply(whole)
        # The agent decides which calls to run, so the record keeps them all.
        self._call.reply = judge(reply).model_copy(update={"message": reply.message})
        self._stated, self.is_partial = reply.usage, False
        self._written = max(self._written, estimate(reply.message) * CHARACTERS_PER_TOKEN)

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > MAX_REPLY:
            raise ServerError({"message": f"The reply is over {format_size(MAX_REPLY)}.", "code": 413})
