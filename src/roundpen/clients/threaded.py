"""Calling a blocking SDK without blocking the event loop."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import anyio

T = TypeVar("T")


async def in_thread(function: Callable[[], T]) -> T:
    """A call may take minutes, so it holds no slot of the shared pool. A cancelled one is left to end."""
    return await anyio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))


async def stream_in_thread(start: Callable[[], Iterable[T]], on_chunk: Callable[[T], None]) -> None:
    """Read a stream in a thread and call `on_chunk` in the event loop. Cancelled, it stops at the next chunk."""
    wanted = True

    def deliver(chunk: T) -> None:
        if wanted:
            on_chunk(chunk)

    def read() -> None:
        for chunk in start():
            if not wanted:
                return
            anyio.from_thread.run_sync(deliver, chunk)

    try:
        await in_thread(read)
    finally:
        wanted = False
