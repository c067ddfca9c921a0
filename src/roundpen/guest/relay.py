"""Carrying a cell's calls of tools to the host, unread, on the stream of the cell itself. `wire.py` has the format.

The time that a cell waits for the host is not its own, so this also keeps the cell's clock.
"""

from __future__ import annotations

import _socket
import os
import selectors
import time
from contextlib import suppress

from . import wire
from .link import Call, Cancelled
from .loop import Loop, sleep, until
from .processes import family, mark_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

#: Seconds between two looks at the processor time that a cell has used.
SHORTEST_TICK, LONGEST_TICK = 0.05, 0.5
TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
PROCESSOR_TIMES = slice(11, 15)


class Relay:
    """For one cell. Each request has a socket, and a number on the stream. It is answered only once it is whole."""

    def __init__(self, loop: Loop, call: Call, mark: int) -> None:
        self._loop, self._call, self._clock = loop, call, Clock(mark)
        self._callers: dict[int, _socket.socket] = {}
        self._waiting: set[int] = set()
        self._last_number = 0
        self._is_open = True

    def accept(self, fd: int) -> None:
        """Take over the socket of a new request."""
        try:
            caller = _socket.socket(fileno=fd)
        except OSError:  # a cell sent some other descriptor
            os.close(fd)
            return
        if len(self._callers) >= wire.MAX_CALLERS:
            _hang_up(caller)
            return
        if not self._last_number:
            self._loop.start(self._carry_answers())
        self._last_number += 1
        self._callers[self._last_number] = caller
        self._loop.start(self._carry_request(self._last_number, caller))

    async def run_until(self, is_done: Callable[[], object], timeout: float) -> bool:
        """Carry calls until the cell is done or has used up its time, and return whether it is done."""
        while timeout > 0 and not await until(is_done, min(max(timeout, SHORTEST_TICK), LONGEST_TICK)):
            timeout -= self._clock.take()
        self._is_open = False
        return bool(is_done())

    async def _carry_request(self, number: int, caller: _socket.socket) -> None:
        flow, data = self._call.flow, None
        with suppress(Cancelled):
            while data != b"":
                await self._wait(lambda: flow.credit >= wire.MAX_PAYLOAD)  # so that a frame goes whole
                try:
                    data = caller.recv(wire.MAX_PAYLOAD - wire.FRAME.size, _socket.MSG_DONTWAIT)
                except BlockingIOError:
                    await self._ready(caller, selectors.EVENT_READ)
                    continue
                except OSError:
                    data = b""
                flow.push(memoryview(wire.FRAME.pack(number, len(data)) + data))
            self._waiting.add(number)
            self._clock.set_paused(True)

    async def _carry_answers(self) -> None:
        flow = self._call.flow
        with suppress(Cancelled):
            while True:
                await self._wait(lambda: len(flow.inbox) >= wire.FRAME.size)
                number, size = wire.FRAME.unpack(flow.pull(wire.FRAME.size))
                if not size:
                    _hang_up(self._callers.pop(number))
                    self._waiting.discard(number)
                    self._clock.set_paused(bool(self._waiting))
                while size:
                    await self._wait(lambda: flow.inbox)
                    data = flow.pull(size)
                    size -= len(data)
                    await self._deliver(self._callers[number], memoryview(data))
        await sleep(0)  # in which the selector lets go of the requests that were still arriving
        for caller in self._callers.values():
            _hang_up(caller)

    async def _deliver(self, caller: _socket.socket, rest: memoryview) -> None:
        while rest:
            try:
                rest = rest[caller.send(rest, _socket.MSG_DONTWAIT) :]
            except BlockingIOError:
                self._clock.is_held_up = True
                await self._ready(caller, selectors.EVENT_WRITE)
                self._clock.is_held_up = False
            except OSError:  # it no longer listens
                return

    async def _ready(self, end: _socket.socket, event: int) -> None:
        with self._loop.watching(end, event) as is_ready:
            await self._wait(is_ready)

    async def _wait(self, condition: Callable[[], object]) -> None:
        await until(lambda: not self._is_open or condition())
        if not self._is_open:
            raise Cancelled


class Clock:
    """A cell's own time. A pause counts too as far as the cell computes in it, say in another thread."""

    def __init__(self, mark: int) -> None:
        #: Whether a caller is slow to take its answer, so that the host is not the one to blame.
        self.is_held_up = False
        self._mark, self._is_paused, self._running = mark, False, 0.0
        self._changed = self._taken = time.monotonic()
        self._processor_times: dict[int, int] | None = None

    def set_paused(self, is_paused: bool) -> None:
        now = time.monotonic()
        if self.is_held_up or not self._is_paused:
            self._running += now - self._changed
        self._is_paused, self._changed = is_paused, now

    def take(self) -> float:
        """The cell's seconds since the last call of this."""
        self.set_paused(self._is_paused)
        seconds = min(max(self._running, self._computed()), self._changed - self._taken)
        self._running, self._taken = 0.0, self._changed
        return seconds

    def _computed(self) -> float:
        now = {
            pid: sum(map(int, fields[PROCESSOR_TIMES]))
            for pid, fields in family().items()
            if mark_of(pid) == self._mark
        }
        before, self._processor_times = self._processor_times or now, now
        return sum(ticks - before.get(pid, 0) for pid, ticks in now.items()) / TICKS_PER_SECOND


def _hang_up(caller: _socket.socket) -> None:
    with suppress(OSError):
        caller.shutdown(_socket.SHUT_RDWR)  # a process that the cell has forked may hold a copy
    caller.close()
