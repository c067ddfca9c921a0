"""The allow-list at work. Every address here is a loopback server of the test's own."""

import hashlib
import json
import random
import socket
from http.server import BaseHTTPRequestHandler

import anyio
import pytest

from roundpen import Agent, DockerCodeExecToolProvider, LocalCodeExecToolProvider
from roundpen.sandbox.network import ports
from roundpen.sandbox.network import proxy as network_proxy
from roundpen.testing import ScriptedClient, call
from tests.support.code_tools import shown
from tests.support.docker import base_image, no_python_image, non_root_image
from tests.support.web import fake_resolver, serving

LISTED, UNLISTED = "127.0.0.2", "127.0.0.3"
NETWORK = ["files.test", "*.wild.test", LISTED]
NAMES = {
    "files.test": [LISTED],
    "a.wild.test": [LISTED],
    "inner.wild.test": [UNLISTED],
    "other.test": [LISTED],
}
BIG = random.Random(0).randbytes(12 * 2**20)
CLIENT = """
import hashlib, os, socket, urllib.request

def dial(data=b""):
    client = socket.create_connection(("127.0.0.1", int(os.environ["https_proxy"].split(":")[2])), 20)
    client.sendall(data)
    return client

def ask(data):
    with dial(data) as client:
        client.shutdown(socket.SHUT_WR)
        return client.makefile("rb").read()

def get(url, data=None):
    return urllib.request.urlopen(url, data, 20).read()
"""


class Site(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.answer(BIG if self.path == "/big" else b"hello")

    def do_POST(self):
        self.answer(self.rfile.read(int(self.headers["Content-Length"])))

    def answer(self, body):
        self.server.seen.append((self.path, dict(self.headers)))
        self.send_response(302 if self.path == "/away" else 200)
        self.send_header("Location", f"http://other.test:{self.server.server_port}/")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture(autouse=True)
def looked_up(monkeypatch):
    return fake_resolver(monkeypatch, NAMES)


@pytest.fixture
def site():
    with serving(Site, LISTED) as server:
        yield server


@pytest.fixture
async def sandbox():
    async with LocalCodeExecToolProvider(network=NETWORK).open() as sandbox:
        await value(sandbox, CLIENT)
        yield sandbox


async def value(sandbox, code):
    cell = await sandbox.run_python(code)
    assert cell.error is None, cell.error
    return cell.value


async def ask(sandbox, request):
    return await value(sandbox, f"ask({request.encode()})")


@pytest.mark.parametrize(
    "image",
    [
        None,
        *(
            pytest.param(each, marks=pytest.mark.docker)
            for each in (base_image, non_root_image, no_python_image)
        ),
    ],
)
async def test_listed_hosts_are_reached_through_the_proxy_and_nothing_else_is(image, site, looked_up):
    provider = (
        DockerCodeExecToolProvider(image(), network=NETWORK)
        if image
        else LocalCodeExecToolProvider(network=NETWORK)
    )
    port = site.server_port
    async with provider.open() as sandbox:
        await value(sandbox, CLIENT)
        for host in ("files.test", "A.wild.test.", LISTED):
            assert await value(sandbox, f"get('http://{host}:{port}/')") == "b'hello'"
        assert "hello" in await ask(
            sandbox, f"CONNECT files.test:{port} HTTP/1.0\r\n\r\nGET / HTTP/1.0\r\n\r\n"
        )
        text = await shown(sandbox, "python", code=f"get('http://other.test:{port}/')")
        assert (
            f"[The sandbox refused a connection to other.test:{port}: it is not on the allow-list.]" in text
        )
        direct = await sandbox.run_python(f"socket.create_connection({site.server_address}, 5)")
        assert "ConnectionRefusedError" in direct.error
    assert len(site.seen) == 4
    assert looked_up == ["files.test", "a.wild.test", "files.test"]


async def test_a_refusal_is_in_the_403_and_once_in_the_result_of_its_own_call(sandbox, site):
    sentence = (
        f"The sandbox refused a connection to other.test:{site.server_port}: it is not on the allow-list."
    )
    answer = await ask(sandbox, f"CONNECT other.test:{site.server_port} HTTP/1.0\r\n\r\n")
    assert "403 Forbidden" in answer
    assert sentence in answer
    fetch = (
        f"python -c \"import urllib.request as r; r.urlopen('http://files.test:{site.server_port}/away')\""
    )
    assert await shown(sandbox, "shell", command=f"({fetch}; {fetch}; :) 2>/dev/null") == f"[{sentence}]"
    assert await shown(sandbox, "shell", command="echo next") == "next"


async def test_a_listed_name_does_not_lead_to_an_unlisted_private_address(sandbox):
    with serving(Site, UNLISTED) as inner:
        for host, reason in (
            ("inner.wild.test", "private address"),
            (UNLISTED, "it is not on the allow-list"),
        ):
            assert reason in await ask(sandbox, f"GET http://{host}:{inner.server_port}/ HTTP/1.0\r\n\r\n")
        assert inner.seen == []


async def test_of_a_names_addresses_only_those_that_passed_are_tried(sandbox, site, monkeypatch):
    looked_up = fake_resolver(monkeypatch, {"files.test": [UNLISTED, LISTED]})
    with socket.create_server((UNLISTED, site.server_port)) as inner:
        assert await value(sandbox, f"get('http://files.test:{site.server_port}/')") == "b'hello'"
        inner.setblocking(False)
        with pytest.raises(BlockingIOError):
            inner.accept()
    assert looked_up == ["files.test"]


async def test_a_plain_request_names_the_host_that_was_checked(sandbox, site):
    host = f"files.test:{site.server_port}"
    headers = "Host: other.test\r\nProxy-Authorization: x\r\nConnection: keep-alive\r\nX-Kept: 1"
    await ask(sandbox, f"GET http://other.test@{host}?a=b HTTP/1.1\r\n{headers}\r\n\r\n")
    assert site.seen == [("/?a=b", {"Host": host, "X-Kept": "1", "Connection": "close"})]


async def test_many_windows_of_data_pass_both_ways_on_several_connections(sandbox, site):
    url = f"http://files.test:{site.server_port}/big"
    code = f"""
from concurrent.futures import ThreadPoolExecutor
set(ThreadPoolExecutor(3).map(lambda _: hashlib.sha256(get({url!r}, get({url!r}))).hexdigest(), range(3)))"""
    assert await value(sandbox, code) == repr({hashlib.sha256(BIG).hexdigest()})


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        ("\x16\x03\x01 not HTTP", 400),
        ("GET / HTTP/1.0\r\n\r\n", 400),
        ("GET ftp://files.test/ HTTP/1.0\r\n\r\n", 400),
        ("GET http://files.test/ HTTP/1.0\r\nCut: sho", 400),
        ("CONNECT files.test HTTP/1.0\r\n\r\n", 400),
        ("CONNECT files.test:99999 HTTP/1.0\r\n\r\n", 400),
        ("CONNECT [files.test:1 HTTP/1.0\r\n\r\n", 400),
        ("CONNECT <b>.wild.test:1 HTTP/1.0\r\n\r\n", 400),
        pytest.param(
            "CONNECT nowhere.wild.test:1 HTTP/1.0\r\nX: " + "x" * 70_000 + "\r\n\r\n", 431, id="long"
        ),
        pytest.param("GET http://files.test/" + "x" * 3_000_000, 431, id="endless"),
        ("CONNECT nowhere.wild.test:1 HTTP/1.0\r\n\r\n", 502),
    ],
)
async def test_a_bad_request_gets_its_status(sandbox, request_, status):
    assert (await ask(sandbox, request_)).startswith(f"b'HTTP/1.1 {status} ")


async def test_a_server_that_is_down_is_not_called_a_refusal(sandbox):
    with socket.socket() as deaf:
        deaf.bind((LISTED, 0))
        answer = await ask(sandbox, f"CONNECT files.test:{deaf.getsockname()[1]} HTTP/1.0\r\n\r\n")
    assert "files.test is allowed, but does not answer" in answer
    assert sandbox.refusals.count == 0


async def test_connections_are_limited_and_a_stalled_request_gives_up_its_place(sandbox, site, monkeypatch):
    monkeypatch.setattr(ports, "MAX_CONNECTIONS", 3)
    monkeypatch.setattr(network_proxy, "HEAD_TIMEOUT", 1)
    request = f"GET http://files.test:{site.server_port}/ HTTP/1.0\r\n\r\n"
    code = f"held = [dial(b'GET'), dial(), dial()]; ask({request.encode()})"
    assert "3 connections open" in await value(sandbox, code)
    assert await value(sandbox, "{client.recv(12) for client in held}") == "{b'HTTP/1.1 408'}"
    await value(sandbox, "del held")
    assert await eventually(sandbox, request)


async def test_a_client_that_dies_while_sending_to_a_deaf_server_gives_up_its_place(
    sandbox, site, monkeypatch
):
    monkeypatch.setattr(ports, "MAX_CONNECTIONS", 1)
    monkeypatch.setattr(network_proxy, "CONNECT_TIMEOUT", 0.5)
    with socket.create_server((LISTED, 0)) as deaf:
        code = f"client = dial(b'CONNECT files.test:{deaf.getsockname()[1]} HTTP/1.0\\r\\n\\r\\n')"
        cell = await sandbox.run_python(f"{code}; client.settimeout(.5); client.sendall(bytes(2**27))")
        assert "timed out" in cell.error
        await value(sandbox, "client.close()")
        with deaf.accept()[0] as server:
            server.sendall(b"anyone there?")
            assert await eventually(sandbox, f"GET http://files.test:{site.server_port}/ HTTP/1.0\r\n\r\n")


async def eventually(sandbox, request):
    with anyio.move_on_after(10):
        while "hello" not in await ask(sandbox, request):
            await anyio.sleep(0.05)
        return True
    return False


async def test_loopback_is_the_sandboxs_own_unless_the_hosts_is_listed(sandbox):
    assert (await sandbox.run_command("echo $NO_PROXY")).stdout == "localhost,127.0.0.1,::1\n"
    with serving(Site) as server:
        async with LocalCodeExecToolProvider(network=["127.0.0.1"]).open() as other:
            assert (
                await value(other, f"{CLIENT}\nget('http://127.0.0.1:{server.server_port}/')") == "b'hello'"
            )


async def test_closing_the_sandbox_closes_its_connections():
    with socket.create_server((LISTED, 0)) as server:
        async with LocalCodeExecToolProvider(network=NETWORK).open() as sandbox:
            request = f"CONNECT files.test:{server.getsockname()[1]} HTTP/1.0\r\n\r\n".encode()
            assert "200" in await value(sandbox, f"{CLIENT}\nclient = dial({request}); client.recv(99)")
        with server.accept()[0] as connection:
            connection.settimeout(10)
            assert connection.recv(1) == b""


async def test_a_refusal_is_an_event_and_is_in_the_audit_log(tmp_path, site):
    code = f"{CLIENT}\nget('http://other.test:{site.server_port}/')"
    client = ScriptedClient([call("python", code=code), "It is out of reach."])
    agent, events = Agent(client, "lead", tools=[LocalCodeExecToolProvider(network=NETWORK)]), []
    async with agent.session(
        output_dir=tmp_path / "out", runs_dir=tmp_path, on_event=events.append
    ) as session:
        await session.run("Fetch it.")
    [event] = [event for event in events if event.type == "network_refused"]
    assert (event.agent, event.host, event.port) == ("lead", "other.test", site.server_port)
    audit = [json.loads(line) for line in (session.run_dir / "audit.jsonl").read_text().splitlines()]
    assert [line["host"] for line in audit if "host" in line] == ["other.test"]
