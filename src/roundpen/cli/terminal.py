"""Lines and signals from the terminal. On Windows, the event loop can wait for neither."""

import asyncio
import os
import signal
import threading
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from importlib import import_module

import anyio

from roundpen.core.host import IS_WINDOWS

STDIN = 0

#: On Windows, a read that is under way. If its caller is cancelled, the next one gets the byte.
_reading: Future[bytes] | None = None


async def read_line() -> str | None:
    """Unlike `input` in a thread, this gives way to Ctrl-C. None is the end of the input."""
    line = b""
    while not line.endswith(b"\n") and (byte := await _read_byte()):
        line += byte
    return line.decode(os.device_encoding(STDIN) or "utf-8", errors="replace").strip() if line else None


def discard_typed() -> None:
    if IS_WINDOWS:
        console = import_module("msvcrt")
        while console.kbhit():
            console.getwch()
    else:
        import termios

        termios.tcflush(STDIN, termios.TCIFLUSH)


@contextmanager
def stop_signals() -> Iterator[AsyncIterator[int]]:
    """Catch the signals that ask a program to stop, and yield them as they come."""
    if not IS_WINDOWS:
        hang_up = getattr(signal, "SIGHUP", None)
        others = (
            [hang_up] if hang_up and signal.getsignal(hang_up) is not signal.SIG_IGN else []
        )  # as by nohup
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, *others) as signals:
            yield signals
        return
    loop = asyncio.get_running_loop()
    send, receive = anyio.create_memory_object_stream[int](float("inf"))
    before = signal.signal(
        signal.SIGINT, lambda number, _: loop.call_soon_threadsafe(send.send_nowait, number)
    )
    with send, receive:
        try:
            yield receive
        finally:
            signal.signal(signal.SIGINT, before)


async def _read_byte() -> bytes:
    global _reading
    if not IS_WINDOWS:
        with suppress(PermissionError):  # a file cannot be waited for, and is always ready
            await anyio.wait_readable(STDIN)
        return os.read(STDIN, 1)
    if _reading is None:
        _reading = Future()
        threading.Thread(target=_read_into, args=[_reading], daemon=True).start()
    await asyncio.shield(asyncio.wrap_future(_reading))
    byte, _reading = _reading.result(), None
    return byte


def _read_into(result: Future[bytes]) -> None:
    try:
        result.set_result(os.read(STDIN, 1))
    except OSError:
        result.set_result(b"")
