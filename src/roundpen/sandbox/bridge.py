"""The host's end of the calls that a cell makes through `tools`. It believes nothing that the sandbox sends.

`guest/wire.py` has the format. What a call does is up to a `Bridge`.
"""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, Any, NamedTuple, Self

import anyio
from anyio.abc import TaskGroup
from pydantic import Field, StringConstraints, ValidationError

from roundpen.core.events import Stub
from roundpen.core.record import Record
from roundpen.core.text import well_formed
from roundpen.guest import wire
from roundpen.sandbox.channel import Call

MAX_RUNNING = 64
MAX_CALLS = 100_000
MAX_HEADER = 16 * 1024**2
TOO_MANY = f"A cell may make at most {MAX_CALLS:,} calls of tools."

Fingerprint = Annotated[str, StringConstraints(pattern="^[0-9a-f]{64}$")]


class KernelCopy(Record):
    """The kernel as a cell saved it in `folder`, for the forks that it calls."""

    folder: str
    saved: Any


class Header(Record):
    name: Annotated[str, StringConstraints(max_length=128)]
    calls: Annotated[
        list[tuple[Fingerprint, Annotated[int, Field(ge=0)]]], Field(min_length=1, fail_fast=True)
    ]
    is_main_thread: bool
    kernel: KernelCopy | None = None


@dataclass(frozen=True)
class Request:
    """One call as a cell sent it. Calls with the same name and arguments have the same `fingerprint`."""

    name: str
    fingerprint: str
    arguments: memoryview
    is_main_thread: bool
    kernel: KernelCopy | None


class Answer(NamedTuple):
    """A sub-agent that stopped short `has_failed`, though it has a value."""

    kind: int
    pieces: Sequence[Any]
    has_failed: bool = True

    @classmethod
    def value(cls, pieces: Sequence[Any], *, has_failed: bool = False) -> Self:
        return cls(wire.VALUE, pieces, has_failed)

    @classmethod
    def error(cls, text: str, *, is_invalid: bool = False) -> Self:
        return cls(wire.INVALID if is_invalid else wire.FAILED, [well_formed(text).encode()])


Job = Callable[[], Awaitable[Answer]]


class Bridge(ABC):
    """Answers the calls of one cell, which gets `stubs` as its functions."""

    def __init__(self, stubs: Sequence[Stub]) -> None:
        self.stubs = stubs
        #: How many calls of each tool have returned a value.
        self.returned: Counter[str] = Counter()
        #: How many have failed in a `tools.map`, which raises nothing.
        self.failed_in_map: Counter[str] = Counter()

    @abstractmethod
    def accept(self, requests: Sequence[Request]) -> list[Job]:
        """Return a job for each call: there is one, or all those of a `tools.map`."""

    def notes(self, *, has_failed: bool) -> list[str]:
        """What the model should know once the cell has ended."""
        notes = [not_undone(self.returned)] if has_failed and self.returned else []
        if self.failed_in_map:
            notes.append(f"Calls that failed in tools.map, as their items say: {_list(self.failed_in_map)}.")
        return notes


def not_undone(finished: Counter[str]) -> str:
    """For a model that might otherwise run the whole of a failed cell again."""
    return f"These calls of tools had finished, and are not undone: {_list(finished)}."


def _list(calls: Counter[str]) -> str:
    return ", ".join(f"{count:,} of {name}" for name, count in sorted(calls.items()))


def parse_requests(data: bytes | bytearray) -> list[Request]:
    """Split what a caller sent into its calls, or raise `ValueError`."""
    start = wire.LENGTH.size + int.from_bytes(data[: wire.LENGTH.size])
    if start > MAX_HEADER:
        raise ValueError("The request is damaged, or holds too many calls.")
    try:
        header = Header.model_validate(json.loads(data[wire.LENGTH.size : start]))
    except (ValidationError, ValueError, RecursionError):
        raise ValueError("The request is damaged.") from None
    starts = list(accumulate((size for _, size in header.calls), initial=start))
    if starts[-1] != len(data):
        raise ValueError("The request was cut short.")
    view = memoryview(data)
    return [
        Request(header.name, fingerprint, view[start : start + size], header.is_main_thread, header.kernel)
        for (fingerprint, size), start in zip(header.calls, starts, strict=False)
    ]


async def serve(call: Call, bridge: Bridge) -> None:
    """Answer a cell's calls until it ends. Those that are still running then are cancelled."""
    try:
        async with anyio.create_task_group() as group:
            await Server(call, bridge, group).receive()
            group.cancel_scope.cancel()
    except ExceptionGroup as errors:
        error: Exception = errors
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise error from None


class Server:
    """For one cell. Its requests have numbers, and arrive in pieces."""

    def __init__(self, call: Call, bridge: Bridge, group: TaskGroup) -> None:
        self._call, self._bridge, self._group, self._patience = call, bridge, group, call.patience
        #: The requests that are arriving, or None for one that has been refused.
        self._arriving: dict[int, bytearray | None] = {}
        self._unanswered = self._bytes_held = self._calls = self._running = 0
        self._slots = anyio.Semaphore(MAX_RUNNING, fast_acquire=True)
        self._sending = anyio.Lock(fast_acquire=True)

    async def receive(self) -> None:
        while True:
            number, size = wire.FRAME.unpack(await self._call.receive_exactly(wire.FRAME.size))
            if not number:
                return
            self._unanswered += number not in self._arriving
            if size > wire.MAX_PAYLOAD or self._unanswered > wire.MAX_CALLERS:
                raise wire.ProtocolError("more requests for tools than it may")
            data = self._arriving.setdefault(number, bytearray())
            if size:
                self._add(number, data, await self._call.receive_exactly(size))
            else:
                self._group.start_soon(self._answer, number, self._arriving.pop(number))

    def _add(self, number: int, data: bytearray | None, piece: bytes) -> None:
        if data is None:
            return
        data += piece
        self._bytes_held += len(piece)
        if self._bytes_held > wire.MAX_REQUEST + MAX_HEADER:
            self._bytes_held -= len(data)
            self._arriving[number] = None

    async def _answer(self, number: int, data: bytearray | None) -> None:
        try:
            requests = self._admit(data)
        except ValueError as error:
            await self._send(number, 0, Answer(wire.REJECTED, [str(error).encode()]))
        else:
            await self._run_all(number, requests[0].name, self._bridge.accept(requests))
        self._bytes_held -= len(data or b"")
        self._unanswered -= 1
        async with self._sending:
            await self._call.send(wire.FRAME.pack(number, 0))

    def _admit(self, data: bytearray | None) -> list[Request]:
        if data is None:
            raise ValueError(wire.TOO_LARGE)
        requests = parse_requests(data)
        if self._calls + len(requests) > MAX_CALLS:
            raise ValueError(TOO_MANY)
        self._calls += len(requests)
        return requests

    async def _run_all(self, number: int, name: str, jobs: Sequence[Job]) -> None:
        async def run(index: int, job: Job) -> None:
            try:
                with self._working():
                    answer = await job()
                if answer.kind == wire.VALUE:
                    self._bridge.returned[name] += 1
                if answer.has_failed and len(jobs) > 1:
                    self._bridge.failed_in_map[name] += 1
                await self._send(number, index, answer)
            finally:
                self._slots.release()

        if len(jobs) == 1:  # the usual case, which is quicker without a task
            await self._slots.acquire()
            await run(0, jobs[0])
            return
        async with anyio.create_task_group() as group:
            for index, job in enumerate(jobs):
                await self._slots.acquire()
                group.start_soon(run, index, job)

    @contextmanager
    def _working(self) -> Iterator[None]:
        """While a tool runs, the sandbox is not late."""
        self._running, self._call.patience = self._running + 1, None
        try:
            yield
        finally:
            self._running -= 1
            if not self._running:
                self._call.patience, self._call.waited = self._patience, 0.0

    async def _send(self, number: int, index: int, answer: Answer) -> None:
        pieces = [memoryview(piece).cast("B") for piece in answer.pieces if len(piece)]
        size = sum(map(len, pieces))
        head = wire.FRAME.pack(number, wire.ANSWER.size + size) + wire.ANSWER.pack(index, answer.kind, size)
        async with self._sending:
            is_small = size < wire.MAX_PAYLOAD
            await self._call.send(b"".join([head, *pieces]) if is_small else head)
            for piece in () if is_small else pieces:
                await self._call.send(piece)
