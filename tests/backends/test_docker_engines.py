"""Engines that are remote, old or absent, and the stream from them."""

import hashlib
import json
import os
import random
import socket
import ssl
import struct
import threading
from contextlib import suppress

import anyio
import paramiko
import pytest
import trustme

from roundpen import DockerCodeExecToolProvider, SandboxLostError, SandboxStartError
from roundpen.backends.docker import provider
from roundpen.backends.docker.engine import docker_problem
from roundpen.backends.docker.stream import AttachedStream
from tests.support import docker_proxy
from tests.support.docker import base_image, engine
from tests.support.docker_proxy import engine_proxy

needs_docker = pytest.mark.docker
proxy = docker_proxy.proxy


async def assert_files_make_the_round_trip():
    data = random.Random(0).randbytes(3_000_000)
    async with DockerCodeExecToolProvider(base_image()).open() as sandbox:
        await sandbox.write_file_bytes("a.bin", data)
        assert (await sandbox.run_command("sha256sum a.bin")).stdout[:64] == hashlib.sha256(data).hexdigest()
        assert await sandbox.read_file_bytes("a.bin") == data


@needs_docker
async def test_files_reach_a_remote_engine_with_no_bind_mount(proxy):
    await assert_files_make_the_round_trip()
    (created,) = proxy.created
    assert {mount["Type"] for mount in created["HostConfig"]["Mounts"]} == {"volume"}


@needs_docker
async def test_the_current_context_is_used(tmp_path, monkeypatch):
    with engine_proxy() as proxy:
        meta = tmp_path / "contexts/meta" / hashlib.sha256(b"far").hexdigest() / "meta.json"
        meta.parent.mkdir(parents=True)
        endpoints = {"docker": {"Host": proxy.url, "SkipTLSVerify": False}}
        meta.write_text(json.dumps({"Name": "far", "Metadata": {}, "Endpoints": endpoints}))
        proxies = {"default": {"httpProxy": "http://me:secret@127.0.0.1:9"}}
        (tmp_path / "config.json").write_text(json.dumps({"currentContext": "far", "proxies": proxies}))
        monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
        monkeypatch.delenv("DOCKER_HOST", raising=False)
        async with DockerCodeExecToolProvider(base_image()).open() as sandbox:
            assert "secret" not in (await sandbox.run_command("env")).stdout
        assert len(proxy.created) == 1


@needs_docker
async def test_an_engine_behind_tls_works(tmp_path, monkeypatch):
    authority = trustme.CA()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    client = authority.issue_cert("client.test")
    client.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    client.private_key_pem.write_to_path(tmp_path / "key.pem")
    with engine_proxy(context) as proxy:
        monkeypatch.setenv("DOCKER_HOST", proxy.url)
        monkeypatch.setenv("DOCKER_TLS_VERIFY", "1")
        monkeypatch.setenv("DOCKER_CERT_PATH", str(tmp_path))
        await assert_files_make_the_round_trip()


@needs_docker
async def test_an_engine_behind_ssh_works(proxy, tmp_path, monkeypatch):
    key = paramiko.ECDSAKey.generate()
    port = proxy.server_address[1]
    (tmp_path / ".ssh").mkdir()
    key.write_private_key_file(tmp_path / ".ssh/id_ecdsa")
    (tmp_path / ".ssh/known_hosts").write_text(f"[127.0.0.1]:{port} {key.get_name()} {key.get_base64()}\n")

    def dial(channel):
        with suppress(OSError, EOFError), channel:
            proxy.serve(channel)

    class Server(paramiko.ServerInterface):
        def check_auth_publickey(self, username, offered):
            return paramiko.AUTH_SUCCESSFUL if offered == key else paramiko.AUTH_FAILED

        def check_channel_request(self, kind, number):
            return paramiko.OPEN_SUCCEEDED

        def check_channel_exec_request(self, channel, command):
            threading.Thread(target=dial, args=(channel,), daemon=True).start()
            return command == b"docker system dial-stdio"

    def speak_ssh(request, address):
        with paramiko.Transport(request) as transport:
            transport.add_server_key(key)
            transport.start_server(server=Server())
            transport.join()

    proxy.finish_request = speak_ssh
    base_image()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    monkeypatch.setenv("DOCKER_HOST", f"ssh://me@127.0.0.1:{port}")
    await assert_files_make_the_round_trip()


@needs_docker
@pytest.mark.parametrize("engine_has_its_own", [False, True])
async def test_a_mount_that_the_engine_does_not_share_is_explained(proxy, tmp_path, engine_has_its_own):
    (tmp_path / "ours").mkdir()
    if engine_has_its_own:
        (tmp_path / "theirs").mkdir()
        os.utime(tmp_path / "theirs", (0, 0))
    proxy.rewrite = lambda body: body.replace(b"/ours", b"/theirs")
    with pytest.raises(SandboxStartError, match=r"does not see this machine's .* input file"):
        async with DockerCodeExecToolProvider(base_image(), mounts={tmp_path / "ours": "/data"}).open():
            pass


@needs_docker
async def test_a_broken_connection_is_a_loss_and_not_a_hang(proxy):
    async with DockerCodeExecToolProvider(base_image()).open() as sandbox:
        proxy.attached[0].shutdown(socket.SHUT_RDWR)
        with pytest.raises(SandboxLostError, match="connection"):
            await sandbox.run_command("true")


@needs_docker
async def test_a_remote_container_ends_by_itself_when_the_harness_goes_silent(proxy, monkeypatch):
    monkeypatch.setattr(provider, "REMOTE_LEASE", 1.0)
    async with DockerCodeExecToolProvider(base_image()).open() as sandbox:
        with engine() as client:  # the wait blocks the event loop, so no heartbeat is sent
            assert client.api.wait(sandbox.details["container_id"], timeout=30)["StatusCode"] == 0


@needs_docker
@pytest.mark.parametrize(
    ("gpus", "asked"), [(2, {"Count": 2}), ("all", {"Count": -1}), (["0", "3"], {"DeviceIDs": ["0", "3"]})]
)
async def test_gpus_are_asked_of_the_engine(proxy, gpus, asked):
    proxy.rewrite = lambda body: b"{"  # the engine refuses this, GPUs or not
    with pytest.raises(SandboxStartError):
        async with DockerCodeExecToolProvider(base_image(), gpus=gpus).open():
            pass
    assert proxy.created[0]["HostConfig"]["DeviceRequests"] == [{"Capabilities": [["gpu"]], **asked}]


@needs_docker
def test_an_engine_that_is_too_old_is_told_from_one_that_works(proxy):
    assert docker_problem() is None
    proxy.api_version = "1.40"
    assert "Upgrade to Docker 20.10" in docker_problem()


async def test_no_engine_is_a_short_message_with_a_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    with pytest.raises(SandboxStartError) as raised:
        await DockerCodeExecToolProvider().prepare()
    assert str(raised.value) == docker_problem()
    assert str(raised.value).endswith("No such file or directory. Install or start it, or set DOCKER_HOST.")


@pytest.mark.parametrize("piece", [1, 3, 8, 9, 1000])
async def test_frames_may_be_cut_anywhere(piece):
    frames = [(1, b"ab"), (2, b"warning"), (1, b""), (1, bytes(range(256)))]
    wire = b"".join(struct.pack(">BxxxL", number, len(body)) + body for number, body in frames)
    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)  # which keeps the pieces apart
    with ours, theirs:
        stream = AttachedStream(ours)
        theirs.setblocking(False)

        async def send():
            for start in range(0, len(wire), piece):
                await anyio.wait_writable(theirs)
                theirs.send(wire[start : start + piece])

        received = b""
        async with anyio.create_task_group() as group:
            group.start_soon(send)
            while len(received) < 258:
                received += await stream.receive(100)
    assert (received, stream.last_words) == (b"ab" + bytes(range(256)), "warning")
