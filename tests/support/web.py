"""Servers on loopback, and names for them that no real resolver is asked about."""

import socket
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

from roundpen.sandbox.network import proxy as network_proxy


@contextmanager
def serving(handler, address="127.0.0.1"):
    """The server has a list, `seen`, for its handler to fill."""
    quiet = type("Quiet", (handler,), {"log_message": lambda *_: None})
    with ThreadingHTTPServer((address, 0), quiet) as server:
        server.seen = []
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


def fake_resolver(monkeypatch, names):
    """Returns the list of the names that get looked up."""
    asked = []

    async def resolve(name):
        asked.append(name)
        if name not in names:
            raise socket.gaierror
        return names[name]

    monkeypatch.setattr(network_proxy, "resolve", resolve)
    return asked
