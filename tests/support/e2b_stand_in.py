"""The real E2B SDK, pointed at a stand-in on loopback. For tests marked `docker`.

    from tests.support.e2b_stand_in import e2b_provider  # a session fixture

A test that sets limits or faults takes an `Account()` of its own.
"""

import atexit
import functools
import http.client
import json
import os
import time
import uuid
from contextlib import closing, suppress
from pathlib import Path

import pytest

from tests.support.docker import base_image

PORT = 8000


@pytest.fixture(scope="session")
def e2b_provider():
    return Account().provider()


class Account:
    """An API key of its own. `e2b_server.Account` lists the settings."""

    def __init__(self, **settings):
        self.port = stand_in()
        self.key = f"e2b_{uuid.uuid4().hex}"
        self.url = f"http://127.0.0.1:{self.port}"
        self.configure(**settings)

    @property
    def env(self):
        """What leads another process here."""
        urls = {"E2B_API_URL": self.url, "E2B_SANDBOX_URL": self.url, "E2B_DOMAIN": "localhost"}
        return {"E2B_API_KEY": self.key, **urls}

    @property
    def sdk_options(self):
        return {"api_url": self.url, "sandbox_url": self.url, "domain": "localhost"}

    def provider(self, **settings):
        from roundpen import E2BCodeExecToolProvider

        return E2BCodeExecToolProvider(**{"api_key": self.key, "sdk_options": self.sdk_options, **settings})

    def configure(self, **settings):
        self._call("POST", "/test/configure", settings)

    def cut_streams(self):
        self._call("POST", "/test/cut-streams")

    def kill(self):
        """Kill the sandboxes behind their users' backs."""
        for sandbox in self.sandboxes():
            self._call("DELETE", f"/sandboxes/{sandbox['id']}")

    def state(self):
        return self._call("GET", "/test/state")

    def needs_memory_limits(self):
        if not self.state()["limits_memory"]:
            pytest.skip("The E2B stand-in limits memory only with cgroup v1.")

    def sandboxes(self):
        return self.state()["sandboxes"]

    def _call(self, method, path, body=None):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection:
            connection.request(method, path, json.dumps(body), {"X-API-KEY": self.key})
            response = connection.getresponse()
            assert response.status < 300, response.read()
            return json.loads(response.read() or "null")


@functools.cache
def stand_in():
    """Start the container, once for this process, and return its port."""
    pytest.importorskip("e2b")
    os.environ["TESTCONTAINERS_RYUK_DISABLED"] = "true"  # it would pull an image; the lifeline does its job
    from testcontainers.core.container import DockerContainer

    command = ["unshare", "--cgroup", "python3", "/opt/e2b_server.py", str(PORT)]
    container = DockerContainer(base_image(), command=command)
    container.with_kwargs(
        auto_remove=True, cap_add=["SYS_ADMIN", "NET_ADMIN"], security_opt=["apparmor=unconfined"]
    )
    container.ports[PORT] = ("127.0.0.1", None)
    for name in ("e2b_server.py", "e2b_machines.py"):
        container.with_copy_into_container(Path(__file__).with_name(name).read_bytes(), f"/opt/{name}")
    container.start()
    with closing(container.get_docker_client().client):
        port = int(container.get_docker_client().port(container.get_container_id(), PORT))
    atexit.register(_take_lifeline(port).close)
    return port


def _take_lifeline(port):
    for _ in range(600):
        lifeline = http.client.HTTPConnection("127.0.0.1", port)
        with suppress(ConnectionError):
            lifeline.request("GET", "/test/lifeline")
            lifeline.getresponse().read()
            return lifeline
        lifeline.close()
        time.sleep(0.05)
    raise TimeoutError("The E2B stand-in did not start.")
