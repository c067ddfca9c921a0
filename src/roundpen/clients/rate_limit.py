"""Sharing a server's rate limit among all the sessions, event loops and threads that use one client."""

import math
import threading
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import anyio

MAX_CONCURRENT_CALLS = 256
#: Most servers refuse at once, so a call that has run for this many seconds counts as accepted.
ACCEPTED_AFTER = 0.2
#: Some take up to this many seconds to refuse. A client's first calls get that long, before any more start.
SLOWEST_REFUSAL = 1.0
FIRST_CALLS = 8
LONGEST_INTERVAL = 1.0
POLL_INTERVAL = 0.005


@dataclass(eq=False)
class Call:
    """One attempt that is in flight."""

    started: float
    has_ended: bool = False


class RateLimiter:
    """Decides when each call may start.

    - At most `max_calls` are in flight.
    - Only a few calls at a time may still be refused, and more as the server goes on accepting them. So many
      sessions that start together do not all run into a limit that nobody knows yet.
    - A refusal may be slow to arrive, so there is one pause after the first calls, until they have ended or have
      run for a second.
    - After a refusal nobody starts until the wait is over. The calls that have queued up then start at the rate
      that the server has been accepting, and that rate rises again while none is refused.

    A copy that is pickled to another process starts afresh, and shares nothing with the original.
    """

    def __init__(self, max_calls: int) -> None:
        self._max_calls = max_calls
        self._lock = threading.Lock()
        self._waiting = self._in_flight = self._accepted_in_a_row = 0
        self._undecided: list[Call] = []
        self._first: list[Call] = []
        self._accepted: deque[Call] = deque(maxlen=100)
        self._accepted_after = ACCEPTED_AFTER
        self._paused_until = self._last_start = -math.inf
        self._interval = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return RateLimiter, (self._max_calls,)

    @asynccontextmanager
    async def slot(self, queue: anyio.Lock) -> AsyncIterator[Call]:
        """Wait until a call may start, and count it as in flight during the block.

        `queue` keeps the callers of one event loop in order. Only the first of them polls, so no loop has to
        wake another.
        """
        with self._lock:
            is_queued = self._waiting > 0 or time.monotonic() < self._paused_until
            self._waiting += 1
        try:
            async with queue:
                while not isinstance(call := self._try_to_start(is_queued), Call):  # noqa: ASYNC110
                    await anyio.sleep(call)
        finally:
            with self._lock:
                self._waiting -= 1
        try:
            yield call
        finally:
            with self._lock:
                self._in_flight -= 1
                call.has_ended = True
                if call in self._undecided:
                    self._accept(call)

    def refused(self, call: Call, wait: float) -> None:
        """The server has refused `call` for its rate limit. Hold every caller back for `wait` seconds."""
        with self._lock:
            now = time.monotonic()
            if call in self._undecided:
                self._undecided.remove(call)
            if call in self._accepted:
                self._accepted.remove(call)
            self._accepted_after = min(ACCEPTED_AFTER + now - call.started, SLOWEST_REFUSAL)
            self._accepted_in_a_row = 0
            self._paused_until = max(self._paused_until, now + wait)
            if recent := [each.started for each in self._accepted if each.started > now - 60]:
                self._interval = min((self._paused_until - min(recent)) / len(recent), LONGEST_INTERVAL)

    def _try_to_start(self, is_queued: bool) -> Call | float:
        """Start a call, or return the seconds to wait before asking again."""
        with self._lock:
            now = time.monotonic()
            while self._undecided and now - self._undecided[0].started > self._accepted_after:
                self._accept(self._undecided[0])
            # The rate stays near the known one at first, and has doubled after 100 accepted calls.
            interval = self._interval / (1 + (self._accepted_in_a_row / 100) ** 2) if is_queued else 0
            if (wait := max(self._paused_until, self._last_start + interval) - now) > 0:
                return wait
            most_undecided = max(2, self._accepted_in_a_row - 5)  # doubles with each round that is accepted
            if self._in_flight >= self._max_calls or len(self._undecided) >= most_undecided:
                return POLL_INTERVAL
            if len(self._first) == FIRST_CALLS and any(
                not each.has_ended and now - each.started < SLOWEST_REFUSAL for each in self._first
            ):
                return POLL_INTERVAL
            self._in_flight += 1
            self._last_start = now
            self._undecided.append(call := Call(now))
            if len(self._first) < FIRST_CALLS:
                self._first.append(call)
            return call

    def _accept(self, call: Call) -> None:
        self._undecided.remove(call)
        self._accepted.append(call)
        self._accepted_in_a_row += 1
