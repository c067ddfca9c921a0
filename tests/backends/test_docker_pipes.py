"""A container on this machine is reached through pipes, or else through the engine."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from roundpen import DockerCodeExecToolProvider, SandboxStartError
from roundpen.backends.docker import container, launcher, ownership, pipes
from roundpen.sandbox import boot
from tests.support.docker import base_image, engine, non_root_image

pytestmark = [
    pytest.mark.docker,
    pytest.mark.skipif(sys.platform != "linux", reason="needs the engine's kernel"),
]


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(launcher, "engines_without_pipes", {None})


async def test_the_pipes_carry_the_channel_and_the_agent_cannot_reach_them(tmp_path, monkeypatch):
    monkeypatch.setattr(container.AttachedStream, "send", None)
    async with DockerCodeExecToolProvider(base_image()).open() as sandbox:
        await sandbox.write_file_bytes("a", data := os.urandom(3_000_000))
        assert await sandbox.read_file_bytes("a") == data
        result = await sandbox.run_command(f"ls -A {pipes.INSIDE}; touch {pipes.INSIDE}/new")
        assert (result.stdout, "Read-only" in result.stderr) == ("", True)
        with engine() as client:  # as `docker cp` does
            assert b"".join(client.api.get_archive(sandbox.details["container_id"], "/etc/passwd")[0])
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("obstacle", ["another kernel", "other files"])
async def test_the_engine_carries_it_where_pipes_cannot(tmp_path, monkeypatch, obstacle):
    monkeypatch.setattr(pipes.Pipes, "send", None)
    if obstacle == "another kernel":
        monkeypatch.setattr(pipes, "BOOT_ID", "/proc/sys/kernel/random/uuid")
    else:
        mount = {"Type": "bind", "Source": "/no/such", "Target": pipes.INSIDE}
        monkeypatch.setattr(pipes.Pipes, "mounts", lambda *_: [mount])
    async with DockerCodeExecToolProvider(non_root_image(), workdir=None).open() as sandbox:
        assert "localhost" in (await sandbox.run_command("cat /etc/hosts")).stdout
    assert len(launcher.engines_without_pipes) == 2
    assert os.listdir(tmp_path) == []


async def test_a_guest_that_fails_is_quoted(monkeypatch):
    monkeypatch.setattr(boot, "boot_payload", lambda *_: b"\xff")
    with pytest.raises(SandboxStartError, match="bad marshal data"):
        async with DockerCodeExecToolProvider(base_image()).open():
            pass


def test_the_folder_of_a_dead_harness_is_swept(tmp_path):
    ours = tempfile.mkdtemp(prefix=ownership.temporary_prefix())
    with subprocess.Popen(["true"]) as dead:
        os.mkdir(ours.replace(f"-{os.getpid()}-", f"-{dead.pid}-"))
    with engine() as client:
        ownership.sweep(client.api)
    assert list(tmp_path.iterdir()) == [Path(ours)]
