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
