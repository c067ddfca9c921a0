import re
from pathlib import Path

from roundpen.backends.docker import gvisor

WATCHED = "memory_mb: watchdog, max_processes: watchdog"


async def test_under_any_name_it_is_noticed_and_a_limit_costs_one_call(engine, monkeypatch):
    monkeypatch.setattr(gvisor, "is_named", lambda runtime: False)
    async with engine.provider(memory_mb=200).open() as sandbox:
        assert sandbox.details["limits"] == WATCHED
        assert (
            await sandbox.run_python("import time; hog = b'x' * 400 * 2**20; time.sleep(20)")
        ).out_of_memory
        assert (await sandbox.run_python("1 + 1")).value == "2"


async def test_cpus_throttles(engine):
    async with engine.provider(cpus=0.25).open() as sandbox:
        await sandbox.run_command("for i in $(seq 20000); do :; done")
        pattern = f"roundpen-platform-*/{sandbox.details['container_id']}/cpu.stat"
        [stat] = [each for top in ("cpu", "") for each in Path("/sys/fs/cgroup", top).glob(pattern)]
        assert re.search(r"nr_throttled [1-9]", stat.read_text())


async def test_files_in_tmp_take_no_memory(engine):
    async with engine.provider(memory_mb=64).open() as sandbox:
        result = await sandbox.run_command("head -c 32M /dev/zero >/tmp/big; grep Shmem: /proc/meminfo")
        assert int(result.stdout.split()[1]) < 1024
