"""Docker for Windows answers on a named pipe, which an event loop cannot wait for as it does for a socket."""

import socket
import threading
from contextlib import suppress
from typing import Any

CHUNK = 64 * 1024


def as_socket(pipe: Any) -> socket.socket:
    """A socket whose bytes two threads carry to and from the SDK's pipe. The end of either ends the other."""
    near, far = socket.socketpair()
    pipe.settimeout(None)

    def carry_in() -> None:
        buffer = bytearray(CHUNK)
        with suppress(Exception):  # pywin32's errors are no OSError
            while size := pipe.recv_into(buffer):
                far.sendall(buffer[:size])
        with suppress(OSError):
            far.shutdown(socket.SHUT_WR)

    def carry_out() -> None:
        with far, suppress(Exception):
            while data := far.recv(CHUNK):
                pipe.sendall(data)
            pipe.close()

    for carry in (carry_in, carry_out):
        threading.Thread(target=carry, daemon=True).start()
    return near
