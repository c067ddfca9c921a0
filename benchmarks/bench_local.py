"""The local sandbox, and the import, beside their floors and beside ipykernel."""

import subprocess
import sys
import tempfile
from pathlib import Path

from jupyter_client.manager import start_new_kernel

from benchmarks.measure import Figure, medians
from roundpen import LocalCodeExecToolProvider


def run(*command):
    subprocess.run(command, capture_output=True, check=True)


async def figures():
    provider = LocalCodeExecToolProvider()
    async with provider.open() as sandbox:
        yield await command(sandbox)
        yield await empty_cell(sandbox)
    yield await life_cycle(provider)
    yield await importing()


async def command(sandbox):
    async def ours():
        for _ in range(50):  # back to back, so that no work of ours hides in the floor's time
            assert (await sandbox.run_command("echo hi")).stdout == "hi\n"

    def floor():
        for _ in range(50):
            run("bash", "-c", "echo hi")

    times = await medians(ours, floor, samples=15)
    return Figure("Local: one command", times[0] / 50, "bash -c", times[1] / 50, at_most=1.5)


async def empty_cell(sandbox):
    with tempfile.TemporaryDirectory() as folder:
        manager, client = start_kernel(Path(folder))

        async def ours():
            for _ in range(50):
                assert (await sandbox.run_python("pass")).error is None

        def theirs():
            for _ in range(50):
                assert client.execute_interactive("pass")["content"]["status"] == "ok"

        try:
            times = await medians(ours, theirs, samples=15)
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
    return Figure("Local: an empty cell", times[0] / 50, "ipykernel", times[1] / 50, at_most=1 / 5)


def start_kernel(folder):
    return start_new_kernel(cwd=folder, stderr=subprocess.DEVNULL)


async def life_cycle(provider):
    async def ours():
        async with provider.open() as sandbox:
            assert (await sandbox.run_command("echo hi")).stdout == "hi\n"

    bubblewrap = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"]
    first_reply = [sys.executable, "-I", "-S", "-c", "import json; print(json.dumps({}))"]
    times = await medians(ours, lambda: run(*bubblewrap, *first_reply), samples=30)
    return Figure(
        "Local: open, one command, close", times[0], "bubblewrap to Python's reply", times[1], at_most=3
    )


async def importing():
    times = await medians(
        lambda: run(sys.executable, "-c", "from roundpen import Agent"),
        lambda: run(sys.executable, "-c", "from pydantic import BaseModel; import anyio"),
        samples=15,
    )
    return Figure("`from roundpen import Agent`", times[0], "pydantic and anyio", times[1], at_most=2)
