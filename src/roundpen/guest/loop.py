"""One selector and a few coroutines. Without threads, the guest goes on when the process table is full.

asyncio would do, but importing it takes longer than all the rest of a sandbox's start.
"""

from __future__ import annotations

import math
import os
import selectors
import time
from contextlib import contextmanager

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Coroutine, Generator, Iterator

READ_SIZE = 1 << 18


class until:
    """`await until(condition, timeout)` waits for either, and returns whether the condition holds."""

    def __init__(self, condition: Callable[[], object], timeout: float | None = None) -> None:
        self.condition = condition
        self.deadline = math.inf if timeout is None else time.monotonic() + timeout

    def __await__(self) -> Generator[until, None, bool]:
        if not self.condition():
            yield self
        return bool(self.condition())


def sleep(seconds: float) -> until:
    return until(lambda: False, seconds)


class Loop:
    def __init__(self) -> None:
        self.selector = selectors.DefaultSelector()
        self._waiting: dict[Coroutine[Any, None, object], until] = {}

    def start(self, task: Coroutine[Any, None, object]) -> None:
        self._waiting[task] = sleep(0)

    @contextmanager
    def watching(self, file: Any, event: int) -> Iterator[Callable[[], object]]:
        """Yield a condition that holds once a socket is ready to be read, or to be written."""
        events: list[int] = []
        self.selector.register(file, event, lambda: events.append(event))
        try:
            yield lambda: events
        finally:
            self.selector.unregister(file)

    def run(self, main: Coroutine[Any, None, object]) -> None:
        """Run every task until `main` has ended."""
        self.start(main)
        while main in self._waiting:
            timeout = 0.0 if self._advance() else self._time_to_next_deadline()
            for key, _ in self.selector.select(timeout):
                key.data()

    def _advance(self) -> bool:
        now, advanced = time.monotonic(), False
        for task, wait in list(self._waiting.items()):
            if wait.deadline <= now or wait.condition():
                advanced = True
                try:
                    self._waiting[task] = task.send(None)
                except StopIteration:
                    del self._waiting[task]
        return advanced

    def _time_to_next_deadline(self) -> float:
        deadline = min(wait.deadline for wait in self._waiting.values())
        return min(deadline - time.monotonic(), 3600)


class Reader:
    """Gives `sink` whatever comes from a descriptor, and closes the descriptor at its end."""

    def __init__(self, loop: Loop, fd: int, sink: Callable[[bytes], object]) -> None:
        self.sink = sink
        self.closed = False
        self._loop, self._fd = loop, fd
        os.set_blocking(fd, False)
        loop.selector.register(fd, selectors.EVENT_READ, self._read)

    def drain(self) -> None:
        """Read what the pipe holds now. No pipe holds more than this, so an endless writer cannot keep us."""
        for _ in range(4):
            if self.closed or not self._read():
                break

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.selector.unregister(self._fd)
            os.close(self._fd)

    def _read(self) -> bool:
        try:
            data = os.read(self._fd, READ_SIZE)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if data:
            self.sink(data)
        else:
            self.close()
        return bool(data)


class Writer:
    """Writes to a descriptor without ever waiting for it. What nobody is left to read is dropped."""

    def __init__(self, loop: Loop, fd: int) -> None:
        self.pending = bytearray()
        self.closed = False
        self._loop, self._fd = loop, fd
        self._watched = self._last = False
        os.set_blocking(fd, False)

    def write(self, data: bytes, last: bool = False) -> None:
        """With `last`, the descriptor is closed once everything is written."""
        if not self.closed:
            self.pending += data
            self._last = last
            self._flush()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.pending.clear()
            self._watch(False)
            os.close(self._fd)

    def _flush(self) -> None:
        try:
            del self.pending[: os.write(self._fd, self.pending)]
        except BlockingIOError:
            pass
        except OSError:
            self.close()
        if self._last and not self.pending:
            self.close()
        self._watch(bool(self.pending))

    def _watch(self, wanted: bool) -> None:
        if wanted and not self._watched:
            self._loop.selector.register(self._fd, selectors.EVENT_WRITE, self._flush)
        elif self._watched and not wanted:
            self._loop.selector.unregister(self._fd)
        self._watched = wanted


def discard(data: bytes) -> None:
    """The sink for output that nobody asked for."""
