import subprocess
import sys
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from roundpen import LocalCodeExecToolProvider
from roundpen.testing.conformance.support import output_of, running
from tests.support.agents import file_appears


async def test_a_kernel_that_died_between_cells_is_reported_once_though_the_next_cell_is_cancelled():
    async with LocalCodeExecToolProvider().open() as sandbox:
        pid = (await sandbox.run_python("import os; table = 1; os.getpid()")).value
        await output_of(sandbox, f"kill -9 {pid}; while [ -e /proc/{pid} ]; do sleep .01; done")
        async with running(lambda: sandbox.run_python("import time; open('begun', 'w'); time.sleep(60)")):
            await file_appears(sandbox, "begun")
        assert "table" in (await sandbox.run_python("pass")).kernel_lost
        assert (await sandbox.run_python("pass")).kernel_lost is None


@pytest.mark.parametrize(
    ("flags", "seed"),
    [((), None), ((), "random"), ((), "7"), (("-I",), "7"), (("-E",), None), (("-R",), None)],
)
async def test_every_kernel_hashes_alike_and_cells_see_the_sandboxs_own_variables(flags, seed):
    class WithFlags(LocalCodeExecToolProvider):
        @asynccontextmanager
        async def launch(self):
            async with super().launch() as connection:
                yield replace(connection, python=[sys.executable, *flags])

    command = [sys.executable, "-c", "print(hash('a'))"]
    expected = int(subprocess.check_output(command, env={"PYTHONHASHSEED": "0"}))
    env = {"PYTHONOPTIMIZE": "1"} | ({"PYTHONHASHSEED": seed} if seed else {})
    async with WithFlags(env=env).open() as sandbox:
        code = "import os; hash('a'), os.getenv('PYTHONHASHSEED'), os.getenv('PYTHONOPTIMIZE'), __debug__"
        is_ignored = flags in (("-I",), ("-E",))
        assert (await sandbox.run_python(code)).value == repr((expected, seed, "1", is_ignored))


DONE = """b'["done", {"value": null}]\\n'"""


# The spaces are too many for one read, so that "done" is heard between the kill and the death.
@pytest.mark.parametrize("written", [f"b'noise\\n' + b' ' * 300_000 + {DONE}", f"{DONE} + b'noise\\n'"])
async def test_a_kernel_that_is_killed_for_noise_does_not_cost_the_next_cell(written):
    code = f"import fcntl, os, time\nfcntl.fcntl(9, fcntl.F_SETPIPE_SZ, 2**20)\nos.write(9, {written})"
    async with LocalCodeExecToolProvider().open() as sandbox:
        await sandbox.run_python("slow_to_free = b'x' * 200_000_000")
        cell = await sandbox.run_python(f"{code}\ntime.sleep(60)")
        assert "The Python kernel died with exit code 137" in cell.error
        assert (await sandbox.run_python("1 + 1")).value == "2"
