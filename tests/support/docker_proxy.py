"""The real engine behind a loopback port, as a remote one would be. It plays the registry's part itself."""

import json
import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from urllib.parse import parse_qsl, urlsplit

import pytest

from tests.support.docker import base_image, engine


class EngineProxy(socketserver.ThreadingTCPServer):
    """`hold` names the end of a path at which requests wait for `release`. `rewrite` changes their bodies."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), None)
        with engine() as client:
            self.engine_socket = client.api._custom_adapter.socket_path
        self.url = f"tcp://127.0.0.1:{self.server_address[1]}"
        self.tls = tls
        self.hold = None
        self.held = threading.Event()
        self.release = threading.Event()
        self.rewrite = lambda body: body
        self.api_version = None
        self.pull_error = None
        self.pulled = []
        self.created = []
        self.attached = []

    def finish_request(self, request, client_address):
        with (
            suppress(OSError),
            self.tls.wrap_socket(request, server_side=True) if self.tls else request as client,
        ):
            self.serve(client)

    def serve(self, client):
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            if not (byte := client.recv(1)):
                return
            head += byte
        first, *lines = head.decode().strip().split("\r\n")
        headers = dict(line.split(": ", 1) for line in lines if ": " in line)
        url = urlsplit(first.split()[1])
        body = b""
        while len(body) < int(headers.get("Content-Length", 0)):
            body += client.recv(65536)
        if self.hold and url.path.endswith(self.hold):
            self.held.set()
            self.release.wait(60)
        if url.path.endswith("/images/create"):
            self._pull(client, dict(parse_qsl(url.query)))
        elif url.path == "/_ping" and self.api_version:
            client.sendall(f"HTTP/1.0 200 OK\r\nApi-Version: {self.api_version}\r\n\r\n".encode())
        else:
            if url.path.endswith("/containers/create"):
                self.created.append(json.loads(body))
                body = self.rewrite(body)
            if "Upgrade" in headers:
                self.attached.append(client)
            else:
                headers["Connection"] = "close"
            headers["Content-Length"] = len(body)
            lines = [first, *(f"{name}: {value}" for name, value in headers.items()), "", ""]
            self._forward(client, "\r\n".join(lines).encode() + body)

    def _forward(self, client, request):
        with socket.socket(socket.AF_UNIX) as upstream:
            upstream.connect(self.engine_socket)
            upstream.sendall(request)
            other_end = {client: upstream, upstream: client}
            while True:
                for source in select.select(other_end, [], [])[0]:
                    if not (data := source.recv(65536)):
                        return
                    other_end[source].sendall(data)

    def _pull(self, client, query):
        self.pulled.append(f"{query['fromImage']}:{query['tag']}")
        progress = {
            "status": "Downloading",
            "id": "layer",
            "progressDetail": {"current": 2**20, "total": 2**22},
        }
        messages = [progress, {"error": self.pull_error} if self.pull_error else {"status": "Done"}]
        if not self.pull_error:
            with engine() as real:
                real.api.tag(base_image(), query["fromImage"], query["tag"])
        client.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n")
        for chunk in [*(json.dumps(message).encode() for message in messages), b""]:
            client.sendall(b"%x\r\n%s\r\n" % (len(chunk), chunk))


@contextmanager
def engine_proxy(tls=None):
    with EngineProxy(tls) as proxy:
        thread = threading.Thread(target=proxy.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield proxy
        finally:
            proxy.release.set()
            proxy.shutdown()
            thread.join()


@pytest.fixture
def proxy(monkeypatch):
    """An `EngineProxy` as DOCKER_HOST. What it was asked to pull is untagged afterwards."""
    with engine_proxy() as proxy:
        monkeypatch.setenv("DOCKER_HOST", proxy.url)
        yield proxy
        if proxy.pulled and not proxy.pull_error:
            with engine() as client:
                for name in set(proxy.pulled):
                    client.api.remove_image(name)
