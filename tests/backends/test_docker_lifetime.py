"""No container outlives its harness, however that ends."""

import asyncio
import os
import secrets
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import anyio
import pytest

from roundpen import DockerCodeExecToolProvider
from roundpen.backends.docker import ownership
from tests.support.docker import base_image, engine
from tests.support.docker_proxy import engine_proxy

pytestmark = pytest.mark.docker

HARNESS = """
import asyncio, sys
from roundpen import DockerCodeExecToolProvider

async def main(image, mark, command):
    async with DockerCodeExecToolProvider(image, labels={"test": mark}).open() as sandbox:
        await sandbox.run_command("trap '' TERM; sleep 300 &")
        print("open", flush=True)
        await sandbox.run_command(command)

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture
def mark():
    return secrets.token_hex(8)


@pytest.fixture
def provider(mark):
    return DockerCodeExecToolProvider(base_image(), labels={"test": mark})


def containers(mark):
    with engine() as client:
        return client.api.containers(all=True, filters={"label": f"test={mark}"})


def volumes(mark):
    with engine() as client:
        return client.volumes.list(filters={"label": f"test={mark}"})


def wait_until_gone(mark):
    deadline = time.monotonic() + 30
    while containers(mark):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextmanager
def harness(mark, command="sleep 300", **env):
    with subprocess.Popen(
        [sys.executable, "-c", HARNESS, base_image(), mark, command],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | env,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


async def test_an_exception_comes_out_as_itself_and_leaves_no_container_or_volume(provider, mark):
    with pytest.raises(ZeroDivisionError):  # noqa: PT012
        async with provider.open() as sandbox:
            await sandbox.run_command("trap '' TERM; sleep 300 &")
            assert len(containers(mark)) == len(volumes(mark)) == 1
            raise ZeroDivisionError
    assert containers(mark) == volumes(mark) == []


async def test_a_cancel_during_a_command_leaves_no_container(provider, mark):
    with anyio.CancelScope() as scope:
        async with provider.open() as sandbox:
            scope.deadline = anyio.current_time() + 0.1
            await sandbox.run_command("sleep 300")
    assert scope.cancelled_caught
    assert containers(mark) == []


@pytest.mark.parametrize("step", ["/containers/create", "/attach", "/start"])
async def test_a_cancel_at_any_step_of_the_start_leaves_no_container(provider, mark, step, monkeypatch):
    async def use():
        async with provider.open():
            pytest.fail("The cancel was lost.")

    with engine_proxy() as proxy:
        monkeypatch.setenv("DOCKER_HOST", proxy.url)
        proxy.hold = step
        task = asyncio.create_task(use())
        assert await anyio.to_thread.run_sync(proxy.held.wait, 60)
        task.cancel()
        await anyio.sleep(0.1)
        proxy.release.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert len(proxy.created) == 1
        assert containers(mark) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_a_signal_during_a_command_leaves_no_container(mark, number):
    with harness(mark) as process:
        assert process.stdout.readline() == b"open\n"
        assert len(containers(mark)) == 1
        process.send_signal(number)
        process.wait(30)
    wait_until_gone(mark)


async def test_a_container_that_never_started_is_swept_once_its_harness_is_dead(mark):
    async def another_run():
        async with DockerCodeExecToolProvider(base_image()).open() as sandbox:
            await sandbox.run_command("true")

    with engine_proxy() as proxy, harness(mark, DOCKER_HOST=proxy.url) as process:
        proxy.hold = "/attach"
        assert proxy.held.wait(60)
        await another_run()
        assert [container["State"] for container in containers(mark)] == ["created"]
        process.kill()
        process.wait()
        await another_run()
        assert containers(mark) == []


def test_another_machines_container_is_swept_only_long_after_it_should_have_started(mark):
    with engine() as client:
        labels = {"test": mark, "roundpen.owner": "elsewhere:4000000"}
        container = client.containers.create(base_image(), labels=labels)
        try:
            ownership.sweep(client.api)
            (listed,) = containers(mark)
        finally:
            container.remove()
    old = listed | {"Created": listed["Created"] - 2 * ownership.NEVER_STARTED_AFTER}
    assert ownership._is_abandoned(old)
    assert not ownership._is_abandoned(old | {"State": "running"})
