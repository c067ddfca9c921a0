"""In a sandbox that tests will grade, stopping a call ends what it waits for and spares its background jobs."""

import anyio
import pytest

from roundpen import LocalCodeExecToolProvider

RUNNING = "cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' '\\n' | grep -x '70[0-9]' | sort -u | xargs"
# The job is 701, and the call waits for 702.
HANDLES_SIGNALS = (
    'python3 -c \'import os, signal; signal.signal(2, signal.SIG_DFL); os.execlp("sleep", "s", "701")\''
)
SYSTEM = "import os; os.system('sleep 701 & sleep 702'); os.system('sleep 703')"


async def running_after_a_stop(call, *arguments):
    async with LocalCodeExecToolProvider().open() as sandbox:
        await sandbox.prepare_for_tests()
        async with anyio.create_task_group() as group:
            group.start_soon(getattr(sandbox, call), *arguments)
            with anyio.fail_after(30):
                while (await sandbox.run_command(RUNNING)).stdout != "701 702\n":
                    await anyio.sleep(0.02)
            group.cancel_scope.cancel()
        return (await sandbox.run_command(RUNNING)).stdout.strip()


@pytest.mark.parametrize(
    "command",
    [
        "setsid nohup sleep 701 & sleep 702",
        f"{HANDLES_SIGNALS} & sleep 702 | cat",
        "bash -c 'sleep 701 & sleep 702; sleep 703'",
        f'python3 -c "{SYSTEM}"',
    ],
)
async def test_a_stopped_command_leaves_its_background_job(command):
    assert await running_after_a_stop("run_command", command) == "701"


async def test_a_stopped_cell_leaves_its_background_job():
    cell = "import subprocess as s; s.Popen(['sleep', '701']); s.run(['sleep', '702'])"
    assert await running_after_a_stop("run_python", cell) == "701"
