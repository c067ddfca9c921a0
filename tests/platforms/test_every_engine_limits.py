"""On every engine, a limit holds and costs only the call that reached it, or it is refused."""

from contextlib import AsyncExitStack

import pytest

from roundpen import SetupError

HOG = "import time; hog = [b'x' * 2**20 for _ in range(400)]; time.sleep(60)"
SPIN = """import time
start, used = time.monotonic(), time.process_time()
while time.process_time() < used + 0.5: pass
(time.process_time() - used) / (time.monotonic() - start)"""


async def test_too_much_memory_costs_one_command_and_spares_the_kernel(engine):
    async with engine.provider(memory_mb=200).open() as sandbox:
        await sandbox.run_python("kept = b'x' * 2**25")
        result = await sandbox.run_command(f'python3 -c "{HOG}"', timeout=50)
        assert (result.exit_code, result.out_of_memory) == (137, True)
        assert (await sandbox.run_python("len(kept)")).value == str(2**25)


async def test_memory_that_forks_share_counts_once(engine):
    async with engine.provider(memory_mb=200).open() as sandbox:
        code = "import os, time; data = b'x' * 80 * 2**20; os.fork(); os.fork(); time.sleep(2)"
        result = await sandbox.run_command(f'python3 -c "{code}"')
        assert (result.exit_code, result.out_of_memory) == (0, False)


async def test_too_many_processes_cost_one_command_and_the_engines_own_do_not_count(engine):
    async with engine.provider(max_processes=64).open() as sandbox:
        server = (await sandbox.run_command("setsid sleep 300 & echo $!")).stdout
        burst = "for i in $(seq {}); do sleep {} & done; wait"
        within = await sandbox.run_command(burst.format(40, 3))
        assert (within.exit_code, within.stderr, within.too_many_processes) == (0, "", False)
        beyond = await sandbox.run_command(burst.format(200, 60), timeout=50)
        assert (beyond.too_many_processes, beyond.timed_out) == (True, False)
        assert (await sandbox.run_command(f"echo hi | cat; kill -0 {server}")).exit_code == 0


async def test_cpus_holds_or_is_refused(engine):
    async with AsyncExitStack() as stack:
        try:
            sandbox = await stack.enter_async_context(engine.provider(cpus=0.25).open())
        except SetupError as error:
            if "cannot enforce cpus" not in str(error):
                raise
            pytest.skip("the backend refuses cpus")
        if "outside gVisor" in sandbox.details.get("limits", ""):
            pytest.skip("gVisor counts waiting as processor time, so test_gvisor.py asks the cgroup")
        assert float((await sandbox.run_python(SPIN, timeout=60)).value) < 0.5
