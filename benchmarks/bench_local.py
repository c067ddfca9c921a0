"""The local sandbox beside its floors."""

import subprocess
import sys

from benchmarks.measure import Figure, medians
from roundpen import LocalCodeExecToolProvider


def run(*command):
    subprocess.run(command, capture_output=True, check=True)


async def figures():
    provider = LocalCodeExecToolProvider()
    async with provider.open() as sandbox:
        yield await command(sandbox)
    yield await life_cycle(provider)


async def command(sandbox):
    async def ours():
        for _ in range(50):  # back to back, so that no work of ours hides in the floor's time
            assert (await sandbox.run_command("echo hi")).stdout == "hi\n"

    def floor():
        for _ in range(50):
            run("bash", "-c", "echo hi")

    times = await medians(ours, floor, samples=9)
    return Figure("Local: one command", times[0] / 50, "bash -c", times[1] / 50, at_most=1.5)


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
