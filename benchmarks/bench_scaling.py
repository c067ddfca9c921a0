"""Ten times the files, bytes or turns beside the time for one. Linear work stays near 10x; quadratic nears 100x."""

import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.measure import Figure, medians
from benchmarks.workloads import write_files
from roundpen import Agent, LocalCodeExecToolProvider
from roundpen.testing import ScriptedClient, call

SANDBOX = LocalCodeExecToolProvider()
AT_MOST = 13


async def figures():
    for name, work, size in (
        ("files uploaded", upload, 500),
        ("files collected", collection, 500),
        ("MB of a file, in and out", round_trip, 10),
        ("MB printed by a command", command_output, 1),
        ("MB printed by a cell", cell_output, 1),
        ("MB of numbers searched for a source", source_search, 1),
        ("turns", turns, 100),
        ("turns, with a run bundle", partial(turns, recorded=True), 30),
    ):
        subjects = (partial(in_a_folder, work, each) for each in (10 * size, size))
        large, small = await medians(*subjects, samples=3, warm_up=0)
        yield Figure(f"Scaling: {10 * size:,} {name}", large, f"{size:,}", small, at_most=AT_MOST)


async def in_a_folder(work, size):
    with tempfile.TemporaryDirectory() as folder:
        return await work(size, Path(folder))


async def timed(awaitable):
    started = time.perf_counter()
    return await awaitable, time.perf_counter() - started


async def upload(count, folder):
    async with SANDBOX.open() as sandbox:
        transfer, taken = await timed(sandbox.upload_files(write_files(folder / "many", count)))
    assert len(transfer.files) == count
    return taken


async def collection(count, folder):
    """The last turn of a run, which finds what has changed and saves it."""
    script = [call("shell", command=f"head -c {count * 4096} /dev/urandom | split -a4 -b4096"), "Done."]
    async with Agent(ScriptedClient(script), "maker", tools=[SANDBOX]).session(output_dir=folder) as session:
        await session.step("Go.")
        result, taken = await timed(session.step())
    assert len(result.files) == count
    return taken


async def round_trip(megabytes, folder):
    (original := folder / "big.bin").write_bytes(b"0123456789" * 100_000 * megabytes)
    async with SANDBOX.open() as sandbox:
        _, inward = await timed(sandbox.upload_files(original))
        _, outward = await timed(sandbox.save_output_files("big.bin", folder / "back"))
    assert (folder / "back/big.bin").stat().st_size == megabytes * 10**6
    return inward + outward


async def command_output(megabytes, folder):
    async with SANDBOX.open() as sandbox:
        result, taken = await timed(sandbox.run_command(f"yes 123456789 | head -c {megabytes}000000"))
    assert len(result.stdout) == megabytes * 10**6
    return taken


async def cell_output(megabytes, folder):
    async with SANDBOX.open() as sandbox:
        await sandbox.run_python("pass")
        result, taken = await timed(sandbox.run_python(f"for _ in range({megabytes}0000): print('x' * 99)"))
    assert len(result.stdout) == megabytes * 10**6
    return taken


async def source_search(megabytes, folder):
    """The last turn of a run. No number is the answer's figure, but all begin like it, so all are read."""
    code = f"for n in range({megabytes}00000): print(f'97.{{n % 100_000:06}}')"
    agent = Agent(ScriptedClient([call("python", code=code), "97.3"]), "guesser", tools=[SANDBOX])
    async with agent.session(output_dir=folder) as session:
        await session.step("Go.")
        result, taken = await timed(session.step())
    assert [claim.source for claim in result.claims] == [None]
    return taken


async def turns(count, folder, *, recorded=False):
    """With a context window so large that the whole conversation stays."""
    script = [*(call("python", code=f"print({n}, 'x' * 500)") for n in range(count + 1)), "Done."]
    agent = Agent(
        ScriptedClient(script, context_window=10**7), "talker", tools=[SANDBOX], max_turns=2 * count
    )
    async with agent.session(
        output_dir=folder / "out", runs_dir=folder / "runs" if recorded else None
    ) as session:
        await session.step("Go.")
        result, taken = await timed(session.run())
    assert result.status == "finished", result.error
    return taken
