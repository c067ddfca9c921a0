"""HTTP over a connection from the sandbox: one request, one response, and then the connection ends."""

import json
import math
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import anyio
import h11

from roundpen.core.errors import SandboxError
from roundpen.core.text import format_size
from roundpen.sandbox.network.ports import Client

MAX_HEAD = 64 * 1024
MAX_BODY = 32 * 1024**2
#: Seconds that a program has to send a request's head, and then its body.
READ_TIMEOUT = 60.0


class RefusedError(Exception):
    """The gateway does not pass a request on. The message is for the agent, and for the record."""

    def __init__(self, message: str, status: int = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status


def error_body(message: str) -> bytes:
    """An error in a form that the SDKs of both OpenAI and Anthropic read."""
    return json.dumps({"type": "error", "error": {"type": "gateway_error", "message": message}}).encode()


class Exchange:
    """A request and its response.

    Writing only queues bytes for `deliver`. So a program that reads slowly, or hangs up, cannot keep the gateway
    from reading a reply to its end and counting it.
    """

    def __init__(self, client: Client) -> None:
        self.method = self.path = ""
        self.headers: dict[str, str] = {}
        self.is_streaming = False
        self.delivered = anyio.Event()
        self._client = client
        self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD)
        self._queue, self._queued = anyio.create_memory_object_stream[bytes](math.inf)

    async def read_head(self) -> None:
        head = await self._next_event(anyio.current_time() + READ_TIMEOUT)
        self.method = head.method.decode()
        self.path = head.target.decode("latin-1").partition("?")[0]
        self.headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}

    async def read_json(self) -> dict[str, Any]:
        deadline, body = anyio.current_time() + READ_TIMEOUT, bytearray()
        _check_size(int(self.headers.get("content-length", 0)))
        if self._http.they_are_waiting_for_100_continue:
            self._put(h11.InformationalResponse(status_code=100, headers=[]))
        while isinstance(event := await self._next_event(deadline), h11.Data):
            body += event.data
            _check_size(len(body))
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(body), dict):
                return value
        raise RefusedError("The request's body is not a JSON object.")

    def respond(self, status: int, body: bytes) -> None:
        """Send a whole response. An SDK need not retry an error, since the gateway has done that."""
        length = ("Content-Length", str(len(body)))
        self._start(status, [("Content-Type", "application/json"), length, ("X-Should-Retry", "false")])
        if self.method != "HEAD":
            self._put(h11.Data(data=body))

    def send_event(self, name: str | None, data: bytes) -> None:
        if not self.is_streaming:
            self.is_streaming = True
            self._start(HTTPStatus.OK, [("Content-Type", "text/event-stream")])
        self._put(h11.Data(data=(f"event: {name}\n" if name else "").encode() + b"data: " + data + b"\n\n"))

    def end_events(self) -> None:
        """Mark a stream as whole. Without this, the program sees that it was cut off."""
        self._put(h11.EndOfMessage())

    def close(self) -> None:
        self._queue.close()

    async def deliver(self) -> None:
        """Send what is written, until `close`."""
        with self._queued, suppress(SandboxError, OSError):
            async for data in self._queued:
                await self._client.send(data)
            await self._client.finish()
        self.delivered.set()

    def _start(self, status: int, headers: list[tuple[str, str]]) -> None:
        self._put(h11.Response(status_code=status, headers=[*headers, ("Connection", "close")]))

    def _put(self, event: h11.Event) -> None:
        with suppress(anyio.BrokenResourceError):
            if data := self._http.send(event):
                self._queue.send_nowait(data)

    async def _next_event(self, deadline: float) -> Any:
        with anyio.CancelScope(deadline=deadline):
            try:
                while (event := self._http.next_event()) is h11.NEED_DATA:
                    if not (data := await self._client.receive()):
                        raise ConnectionError
                    self._http.receive_data(data)
            except h11.RemoteProtocolError as error:
                raise RefusedError("The request is not valid HTTP.", error.error_status_hint) from None
            return event
        raise RefusedError(f"No whole request came in {READ_TIMEOUT:g} s.", HTTPStatus.REQUEST_TIMEOUT)


def _check_size(size: int) -> None:
    if size > MAX_BODY:
        message = f"The request is larger than {format_size(MAX_BODY)}."
        raise RefusedError(message, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
