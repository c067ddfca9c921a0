"""Reading a blocking SDK's stream without blocking the event loop."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import anyio

from roundpen.core.concurrency import in_own_thread

T = TypeVar("T")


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
        await in_own_thread(read)
    finally:
        wanted = False
