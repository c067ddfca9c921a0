"""Timeouts, cancellation, and calls that overlap."""

import os

import anyio

from roundpen.testing.conformance.support import (
    need_program,
    output_of,
    run_past_timeout,
    running,
    survivors,
    value_of,
    wait_until,
)

STUBBORN = (
    """sh -c 'trap "" TERM INT; echo $$ >>pids; echo stage1; while :; do echo x >>beat; sleep .02; done'"""
)
SLEEPER = "import time; open('started', 'w').close(); time.sleep(600)"


class Timing:
    async def test_a_timeout_keeps_what_was_printed(self, sandbox):
        result = await run_past_timeout(sandbox.run_command, "echo warning >&2; echo stage1; sleep 60")
        assert result.stdout == "stage1\n"
        assert result.stderr.startswith("warning\n")
        assert result.exit_code != 0

    async def test_a_timeout_kills_what_ignores_being_asked(self, sandbox):
        await run_past_timeout(sandbox.run_command, STUBBORN)
        assert await survivors(sandbox) == []
        before, after = (await output_of(sandbox, "wc -c <beat; sleep .1; wc -c <beat")).split()
        assert before == after

    async def test_a_timeout_ends_the_commands_own_daemons_and_no_others(self, sandbox):
        await need_program(sandbox, "setsid")
        daemon = "(setsid sh -c 'echo $$ >>{0}; exec sleep 300' &); until [ -s {0} ]; do sleep .01; done"
        await output_of(sandbox, daemon.format("earlier"))
        await run_past_timeout(sandbox.run_command, daemon.format("pids") + "; echo stage1; sleep 60")
        assert await survivors(sandbox) == []
        assert len(await survivors(sandbox, "earlier")) == 1

    async def test_a_timeout_ends_a_flood(self, sandbox):
        result = await run_past_timeout(sandbox.run_command, "echo stage1; yes")
        assert len(result.stdout) <= 10 * 1024**2

    async def test_a_timeout_ends_a_command_that_closed_its_output_or_stopped_itself(self, sandbox):
        await run_past_timeout(
            sandbox.run_command, "echo $$ >>pids; echo stage1; exec >&- 2>&-; kill -STOP $$"
        )
        assert await survivors(sandbox) == []

    async def test_a_timeout_leaves_the_shells_state_as_it_was(self, sandbox):
        await output_of(sandbox, "mkdir d; cd d; export KEPT=1")
        await run_past_timeout(sandbox.run_command, "echo stage1; sleep 60")
        assert await output_of(sandbox, "echo $KEPT $PWD") == f"1 {sandbox.workspace}/d\n"

    async def test_a_timeout_of_months_is_not_cut_short(self, sandbox):
        assert await output_of(sandbox, "sleep .05; echo done", timeout=1e7) == "done\n"
        assert (await sandbox.run_python("import time; time.sleep(.05); 1", timeout=1e7)).value == "1"

    async def test_a_timeout_interrupts_a_cell_and_keeps_its_output_and_variables(self, sandbox):
        cell = await run_past_timeout(
            sandbox.run_python, "import time; x = 1; print('stage1'); time.sleep(600)"
        )
        assert (cell.stdout, cell.kernel_lost) == ("stage1\n", None)
        assert "KeyboardInterrupt" in cell.error
        assert await value_of(sandbox, "x") == "1"

    async def test_a_cell_that_cannot_be_interrupted_is_killed_and_the_loss_is_told(self, sandbox):
        await value_of(sandbox, "precious = 1")
        cell = await run_past_timeout(sandbox.run_python, "print('stage1'); sum(range(10**13))")
        assert "precious" in cell.kernel_lost
        assert await value_of(sandbox, "'precious' in dir()") == "False"

    async def test_a_timeout_ends_the_cells_own_processes_and_no_others(self, sandbox):
        await value_of(sandbox, "import os; os.system('sleep 300 & echo $! >earlier')")
        cell = await run_past_timeout(sandbox.run_python, f"os.system({STUBBORN!r})")
        assert cell.kernel_lost is None
        assert await survivors(sandbox) == []
        assert len(await survivors(sandbox, "earlier")) == 1

    async def test_a_cancelled_command_has_stopped_when_the_cancel_is_through(self, sandbox):
        async with running(sandbox.run_command, f"echo once >>log; {STUBBORN}"):
            await wait_until(sandbox, "[ -e beat ]")
        assert await survivors(sandbox) == []
        assert await output_of(sandbox, "cat log") == "once\n"

    async def test_a_call_that_is_cancelled_beforehand_never_runs(self, sandbox):
        for run, code in ((sandbox.run_command, "touch ran"), (sandbox.run_python, "open('ran', 'w')")):
            with anyio.CancelScope() as scope:
                scope.cancel()
                await run(code)
            assert scope.cancelled_caught
        assert await value_of(sandbox, "import os; os.listdir()") == "[]"

    async def test_a_cancelled_cell_keeps_the_variables_and_leaves_nothing_for_the_next(self, sandbox):
        async with running(sandbox.run_python, f"x = 1; print('old'); {SLEEPER}"):
            await wait_until(sandbox, "[ -e started ]")
        cell = await sandbox.run_python("x", timeout=30)
        assert (cell.value, cell.stdout, cell.error, cell.kernel_lost) == ("1", "", None, None)

    async def test_long_calls_hold_up_neither_a_transfer_nor_a_command(self, sandbox, tmp_path):
        (tmp_path / "big").write_bytes(data := os.urandom(3_000_000))
        async with (
            running(sandbox.run_command, "touch began; sleep 600"),
            running(sandbox.run_python, SLEEPER),
        ):
            await wait_until(sandbox, "[ -e began ] && [ -e started ]")
            with anyio.fail_after(60):
                await sandbox.upload_files(tmp_path / "big")
                await sandbox.save_output_files("big", tmp_path / "out")
        assert (tmp_path / "out/big").read_bytes() == data

    async def test_commands_that_overlap_keep_their_output_apart(self, sandbox):
        printed = {}

        async def speak(number):
            meet = f'touch {number}; until [ "$(ls | wc -l)" -eq 8 ]; do sleep .02; done'
            printed[number] = await output_of(sandbox, f"echo {number}; {meet}; echo {number}")

        async with anyio.create_task_group() as group:
            for number in range(8):
                group.start_soon(speak, number)
        assert printed == {number: f"{number}\n{number}\n" for number in range(8)}

    async def test_cells_that_overlap_run_one_after_another(self, sandbox):
        await value_of(sandbox, "import time; steps = []")
        async with anyio.create_task_group() as group:
            for name in "abc":
                group.start_soon(value_of, sandbox, f"steps += '{name}'; time.sleep(.02); steps += '{name}'")
        assert await value_of(sandbox, "''.join(steps)") == "'aabbcc'"

    async def test_agents_that_share_files_share_no_state_and_no_timeout(self, sandbox):
        await output_of(sandbox, "mkdir mine; cd mine; export MINE=1; sleep 300 & echo $! >../pids")
        await value_of(sandbox, "mine = 1")
        async with sandbox.attach() as neighbour:
            assert await output_of(neighbour, "ls; echo ${MINE-unset}") == "mine\npids\nunset\n"
            assert await value_of(neighbour, "'mine' in dir()") == "False"
            await run_past_timeout(neighbour.run_command, "echo stage1; sleep 60")
        assert await output_of(sandbox, "echo $MINE $PWD") == f"1 {sandbox.workspace}/mine\n"
        assert await value_of(sandbox, "mine") == "1"
        assert len(await survivors(sandbox)) == 1
