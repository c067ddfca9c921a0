"""What the sandbox's code does must not end the guest, reach the channel or touch the harness."""

import os
import secrets

import pytest

from roundpen.testing.conformance.support import output_of, value_of, write_files


class Survival:
    async def test_signals_that_ask_the_guest_to_end_are_ignored(self, sandbox):
        await value_of(sandbox, "kept = 1")
        await sandbox.run_command(
            "for name in INT TERM HUP QUIT USR1 USR2 ALRM PIPE; do kill -$name $PPID; done"
        )
        assert await value_of(sandbox, "kept") == "1"

    async def test_an_interrupt_between_cells_costs_nothing(self, sandbox):
        pid = await value_of(sandbox, "import os; os.getpid()")
        await output_of(sandbox, f"kill -INT {pid}; sleep .05")
        assert await value_of(sandbox, "os.getpid()") == pid

    async def test_commands_and_the_kernel_each_have_a_session_of_their_own(self, sandbox):
        python = await value_of(sandbox, "import os; os.getsid(0) == os.getpgid(0) == os.getpid()")
        await output_of(sandbox, "kill -0 -$$")  # there is a group that the shell leads
        assert python == "True"

    @pytest.mark.usefixtures("isolation")
    @pytest.mark.parametrize("command", ["kill -9 $PPID", "kill -STOP $PPID", "kill -9 0", "kill -9 -1"])
    async def test_killing_from_inside_does_not_end_the_sandbox(self, sandbox, command):
        await value_of(sandbox, "open('kept', 'w').write('kept')")
        assert not (await sandbox.run_command(command, timeout=30)).timed_out
        assert await output_of(sandbox, "cat kept") == "kept"
        assert await value_of(sandbox, "open('kept').read()") == "'kept'"

    async def test_what_a_call_says_is_on_no_command_line(self, sandbox):
        if (await sandbox.run_command("[ -d /proc/self ]")).exit_code:
            pytest.skip("the sandbox has no /proc")
        marker, script = secrets.token_hex(), "cat /proc/[0-9]*/cmdline 2>/dev/null; :"
        from_shell = await output_of(sandbox, f"{script} {marker}", env={"MARKER": marker})
        from_kernel = await sandbox.run_python(f"import os; os.system({script!r})  # {marker}")
        for command_lines in (from_shell, from_kernel.stdout):
            assert "-c" in command_lines.split("\0")
            assert marker not in command_lines

    async def test_programs_inherit_three_descriptors_and_no_more(self, sandbox):
        probe = "for fd in 0 1 2 3 4 5 6 7 8 9; do if [ -e /dev/fd/$fd ]; then echo $fd; fi; done"
        await sandbox.write_file_bytes("probe", probe.encode())
        script = 'sh -c "$(cat probe)"; ls /dev/fd/ | wc -l'  # ls has one more, for the folder
        assert (await output_of(sandbox, script)).split() == ["0", "1", "2", "4"]
        cell = await sandbox.run_python(f"import os; os.system({script!r})")
        assert cell.stdout.split() == ["0", "1", "2", "4"]

    @pytest.mark.usefixtures("isolation")
    async def test_the_channel_cannot_be_opened_from_inside(self, sandbox):
        result = await sandbox.run_command("echo noise >/proc/$PPID/fd/1")
        assert result.exit_code != 0
        assert await output_of(sandbox, "echo next") == "next\n"

    async def test_a_cell_that_closes_or_scribbles_on_its_descriptors_costs_a_kernel_at_most(self, sandbox):
        scribbles = [
            f"for fd in range(3, 64):\n    try: os.write(fd, {noise} + b'\\n')\n    except OSError: pass"
            for noise in ("b'noise'", "b'[' * 200_000")
        ]
        for code in (*scribbles, "os.closerange(0, 64)", "sys.stdout.close(); sys.stderr = None"):
            assert not (await sandbox.run_python(f"import os, sys\n{code}", timeout=30)).timed_out
            assert await value_of(sandbox, "1 + 1") == "2"

    async def test_files_named_like_standard_modules_break_nothing(self, sandbox, tmp_path):
        names = "json os re ast signal traceback linecache glob shutil typing sitecustomize encodings"
        await write_files(sandbox, {f"{name}.py": b"raise SystemExit('hijacked')" for name in names.split()})
        assert await value_of(sandbox, "import json; json.dumps([1])") == "'[1]'"
        assert "ZeroDivisionError" in (await sandbox.run_python("1 / 0")).error
        await sandbox.save_output_files("*.py", tmp_path)
        assert len(os.listdir(tmp_path)) == len(names.split())

    async def test_the_sandbox_works_on_after_its_workspace_was_removed(self, sandbox):
        await value_of(sandbox, "kept = 1")
        await sandbox.run_command('folder=$PWD; cd /; rmdir "$folder"; cd "$folder"')
        await sandbox.write_file_bytes("again", b"again")
        assert await output_of(sandbox, "cat again", cwd=".") == "again"
        assert await value_of(sandbox, "kept") == "1"
