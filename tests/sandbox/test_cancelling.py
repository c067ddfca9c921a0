"""`Task.cancel` goes through shields. A sandbox is gone all the same by the time that its task ends."""

import asyncio
import secrets
import tempfile
import threading
import time

import anyio
import psutil
import pytest

from roundpen import DockerCodeExecToolProvider, LocalCodeExecToolProvider
from roundpen.backends.docker.container import Container
from roundpen.backends.local import bubblewrap
from roundpen.guest import archive
from roundpen.sandbox.connection import connect_process
from tests.support.docker import base_image, engine
from tests.support.waiting import until


async def use(context):
    async with context:
        pass


async def cancel_during(work, owner, name, monkeypatch):
    """Cancel `work` while its thread is about to call `owner.name`."""
    function, reached, cancelled = getattr(owner, name), threading.Event(), threading.Event()

    def held(*arguments, **options):
        reached.set()
        cancelled.wait(60)
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, held)
    task = asyncio.create_task(work)
    assert await anyio.to_thread.run_sync(reached.wait, 60)
    task.cancel()
    ended_early, _ = await asyncio.wait([task], timeout=0.2)
    cancelled.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not ended_early


async def test_a_cancel_while_a_local_sandbox_is_prepared_leaves_no_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    await cancel_during(use(LocalCodeExecToolProvider().open()), bubblewrap, "isolate", monkeypatch)
    assert list(tmp_path.iterdir()) == []


async def test_a_cancel_while_an_output_is_written_leaves_no_part_of_it(tmp_path, monkeypatch):
    async with LocalCodeExecToolProvider().open() as sandbox:
        await sandbox.write_file_bytes("big", bytes(4 * archive.BATCH))
        await cancel_during(sandbox.save_output_files("big", tmp_path), archive, "write_all", monkeypatch)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("cancelled", ["task", "scope"])
async def test_a_cancel_at_any_step_of_a_process_start_leaves_no_pipe(cancelled):
    async def connect(scope):
        with scope:
            async with connect_process(["sh", "-c", "(cat; :); :"]):
                await anyio.sleep_forever()

    before = psutil.Process().num_fds()
    for steps in range(1, 12):
        task = asyncio.create_task(connect(scope := anyio.CancelScope()))
        for _ in range(steps):
            await asyncio.sleep(0)
            time.sleep(0.01)
        (task if cancelled == "task" else scope).cancel()
        await asyncio.wait([task], timeout=30)
        assert task.done()
    await until(lambda: psutil.Process().num_fds() <= before, seconds=10)


async def test_a_cancel_while_a_process_ends_waits_for_it(tmp_path):
    closing, ended = tmp_path / "closing", tmp_path / "ended"
    script = 'cat; touch "$0"; sleep 0.5; touch "$1"'
    task = asyncio.create_task(use(connect_process(["sh", "-c", script, str(closing), str(ended)])))
    await until(closing.exists, seconds=60)
    task.cancel()
    await asyncio.wait([task])
    assert ended.exists()


@pytest.mark.docker
async def test_a_cancel_while_a_container_is_removed_waits_for_that(monkeypatch):
    mark = secrets.token_hex(8)
    provider = DockerCodeExecToolProvider(base_image(), labels={"test": mark})
    await cancel_during(use(provider.open()), Container, "remove", monkeypatch)
    with engine() as client:
        assert client.api.containers(all=True, filters={"label": f"test={mark}"}) == []
