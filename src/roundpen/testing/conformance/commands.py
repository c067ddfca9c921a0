"""Shell commands: their results, their state, and the ways in which a shell gets wedged."""

from contextlib import suppress

import pytest

from roundpen.testing.conformance.support import need_program, output_of, survivors, wait_until

LIMIT = 10 * 1024**2


class Commands:
    async def test_a_command_gives_its_two_streams_and_its_exit_code(self, sandbox):
        result = await sandbox.run_command("echo out; printf err >&2; exit 3")
        assert (result.stdout, result.stderr, result.exit_code) == ("out\n", "err", 3)
        assert (result.timed_out, result.truncated, result.out_of_memory) == (False, False, False)

    @pytest.mark.parametrize(
        ("command", "exit_code"),
        [
            ("", 0),
            ("no-such-program", 127),
            ("touch script; ./script", 126),
            ("kill -9 $$", 137),
            ("exit 124", 124),
        ],
    )
    async def test_exit_codes_are_the_shells_own_and_none_means_a_timeout(self, sandbox, command, exit_code):
        result = await sandbox.run_command(command)
        assert (result.exit_code, result.timed_out) == (exit_code, False)
        assert await output_of(sandbox, "echo next") == "next\n"

    async def test_commands_start_in_the_workspace(self, sandbox):
        await sandbox.write_file_bytes("here", b"")
        assert await output_of(sandbox, "pwd; ls -A") == f"{sandbox.workspace}\nhere\n"

    async def test_the_directory_and_exports_carry_over(self, sandbox):
        await output_of(sandbox, "mkdir 'a b'; cd 'a b'; export KEPT='it'\\''s\n$two' GONE=1; LOCAL=1")
        await output_of(sandbox, "unset GONE PAGER")
        shown = await output_of(sandbox, 'pwd; echo "$KEPT|${GONE-unset}|${PAGER-unset}|${LOCAL-unset}"')
        assert shown == f"{sandbox.workspace}/a b\nit's\n$two|unset|unset|unset\n"

    async def test_state_carries_over_from_a_command_that_exits(self, sandbox):
        assert (await sandbox.run_command("mkdir d; cd d; export KEPT=1; exit 7")).exit_code == 7
        assert await output_of(sandbox, "echo $KEPT $PWD") == f"1 {sandbox.workspace}/d\n"

    async def test_strict_mode_and_exit_end_one_command_only(self, sandbox):
        commands = ["set -eux", "false; echo $UNSET ok", "false", "exit 7", "exec true", "echo ok"]
        results = [await sandbox.run_command(command) for command in commands]
        assert [result.exit_code for result in results] == [0, 0, 1, 7, 0, 0]
        assert [result.stdout for result in results] == ["", "ok\n", "", "", "", "ok\n"]
        assert results[-1].stderr == ""

    @pytest.mark.parametrize(
        "habit",
        [
            "trap 'echo bye >log' EXIT",
            "exec 3>three 9>nine; echo 9 >&9",
            "exec >log 2>&1",
            "IFS=x; set -f",
            "sleep .02 & wait",
            "export FIXED=1; readonly FIXED",
        ],
    )
    async def test_the_habits_of_scripts_do_not_cost_the_state(self, sandbox, habit):
        assert await output_of(sandbox, f"mkdir d; cd d; export KEPT=1; {habit}") == ""
        assert await output_of(sandbox, "echo $KEPT $PWD") == f"1 {sandbox.workspace}/d\n"

    async def test_a_variable_for_one_call_replaces_one_that_was_exported(self, sandbox):
        await output_of(sandbox, "export A=old B=old")
        assert await output_of(sandbox, "echo $A $B", env={"A": "new"}) == "new old\n"

    async def test_a_broken_path_can_be_mended(self, sandbox):
        await output_of(sandbox, 'export SAVED="$PATH" PATH=/nowhere')
        assert await output_of(sandbox, 'echo $PATH; PATH="$SAVED"') == "/nowhere\n"
        assert await output_of(sandbox, "env echo mended") == "mended\n"

    async def test_a_directory_that_was_removed_is_left_for_the_workspace(self, sandbox):
        await output_of(sandbox, "mkdir gone; cd gone; rmdir ../gone")
        result = await sandbox.run_command("pwd")
        assert (result.exit_code, result.stdout) == (0, f"{sandbox.workspace}\n")
        assert "gone" in result.stderr

    async def test_a_command_never_runs_in_a_folder_that_nobody_chose(self, sandbox):
        await output_of(sandbox, "mkdir d; cd d; rmdir ../d; echo >../d; chmod +x ../d")
        assert (await sandbox.run_command("pwd")).stdout == f"{sandbox.workspace}\n"

    async def test_cwd_and_env_hold_for_one_call(self, sandbox):
        await output_of(sandbox, "mkdir d")
        value = "a 'b' $(c)\n売"
        shown = await output_of(sandbox, 'pwd; printf %s "$ONCE"', cwd="d", env={"ONCE": value})
        assert shown == f"{sandbox.workspace}/d\n{value}"
        assert await output_of(sandbox, "pwd; echo ${ONCE-unset}") == f"{sandbox.workspace}\nunset\n"

    async def test_a_command_does_not_run_with_a_cwd_that_is_no_folder(self, sandbox):
        await sandbox.write_file_bytes("file", b"")
        with pytest.raises(FileNotFoundError):
            await sandbox.run_command("touch ran", cwd="missing")
        with pytest.raises(NotADirectoryError):
            await sandbox.run_command("touch ran", cwd="file")
        assert await output_of(sandbox, "ls") == "file\n"

    async def test_arguments_that_no_shell_could_take_are_refused(self, sandbox):
        with pytest.raises(ValueError, match="NUL"):
            await sandbox.run_command("echo a\0b")
        with pytest.raises(ValueError, match="NUL"):
            await sandbox.run_command("true", env={"A": "a\0b"})
        with pytest.raises(ValueError, match="NUL"):
            await sandbox.run_command("true", cwd="a\0b")
        with pytest.raises(ValueError, match="name"):
            await sandbox.run_command("true", env={"A; touch ran": "1"})
        with pytest.raises(ValueError, match="timeout"):
            await sandbox.run_command("true", timeout=0)

    async def test_input_is_text_or_bytes_of_any_size_and_need_not_be_read(self, sandbox):
        data = bytes(range(256)) * 12_000
        assert await output_of(sandbox, "cat", input="売上\n") == "売上\n"
        await output_of(sandbox, "cat >copy", input=data)
        assert await sandbox.read_file_bytes("copy") == data
        assert await output_of(sandbox, "echo unread", input=data) == "unread\n"

    async def test_user_is_honoured_or_refused_and_never_ignored(self, sandbox):
        with suppress(PermissionError):
            assert await output_of(sandbox, "id -u; id -g", user="4321:4322", cwd="/") == "4321\n4322\n"
        with pytest.raises(OSError, match="no-such-user"):
            await sandbox.run_command("true", user="no-such-user")
        with pytest.raises(OSError, match="no-such-group"):
            await sandbox.run_command("true", user="0:no-such-group")
        assert await output_of(sandbox, "id -u") != "4321\n"

    async def test_a_command_that_reads_gets_end_of_file_and_no_terminal(self, sandbox):
        assert (await output_of(sandbox, "wc -l")).strip() == "0"
        result = await sandbox.run_command("read x </dev/tty", timeout=30)
        assert result.exit_code != 0
        assert not result.timed_out
        assert await output_of(sandbox, "echo next") == "next\n"

    async def test_pagers_and_editors_are_turned_off(self, sandbox):
        assert await output_of(sandbox, "echo paged | $PAGER | $GIT_PAGER") == "paged\n"
        assert await output_of(sandbox, "$EDITOR file || echo refused") == "refused\n"

    async def test_git_waits_for_no_pager_or_editor(self, sandbox):
        await need_program(sandbox, "git")
        commit = "commit refs/heads/main\ncommitter A <a@example.test> 0 +0000\ndata 4\nstep\n"
        await output_of(sandbox, "git init -q -b main && git fast-import --quiet", input=commit * 200)
        assert (await output_of(sandbox, "git --paginate log")).count("    step\n") == 200
        await output_of(
            sandbox, "git -c user.name=A -c user.email=a@example.test commit --amend --allow-empty"
        )
        assert await output_of(sandbox, "echo next") == "next\n"

    @pytest.mark.parametrize(
        ("script", "printed"),
        [
            ("true && cat <<'X'\n$HOME \"a\"\nX", '$HOME "a"\n'),
            ("echo a # note", "a\n"),
            ("echo a \\\n  b; printf '%s\\n' '\\n' \"it's\" '!!'", "a b\n\\n\nit's\n!!\n"),
            ("f() {\n\techo $#\n}\nf 1 2; echo $#", "2\n0\n"),
        ],
        ids=["heredoc", "comment", "quoting", "function"],
    )
    async def test_a_script_arrives_unchanged(self, sandbox, script, printed):
        assert await output_of(sandbox, script) == printed

    async def test_a_script_may_be_longer_than_an_argument_can_be(self, sandbox):
        assert (await output_of(sandbox, f"wc -c <<'X'\n{'x' * 300_000}\nX")).strip() == "300001"

    async def test_an_unfinished_script_returns_at_once(self, sandbox):
        unquoted = await sandbox.run_command('echo "open', timeout=30)
        assert (unquoted.exit_code, unquoted.stdout) == (2, "")
        assert "EOF" in unquoted.stderr or "nterminated" in unquoted.stderr
        unclosed = await sandbox.run_command("true && cat <<'X'\n$HOME \"a\"", timeout=30)
        assert (unclosed.stdout.strip(), unclosed.timed_out) == ('$HOME "a"', False)
        assert await output_of(sandbox, "echo next") == "next\n"

    async def test_a_background_job_does_not_hold_the_call_and_lives_on(self, sandbox):
        assert await output_of(sandbox, "sleep 300 & echo $! >pids; echo up") == "up\n"
        assert len(await survivors(sandbox)) == 1

    async def test_a_background_job_may_write_later_and_stays_out_of_other_calls(self, sandbox):
        await output_of(sandbox, "(until [ -e go ]; do sleep .02; done; seq 200000 && touch survived) &")
        assert await output_of(sandbox, "touch go; until [ -e survived ]; do sleep .02; done") == ""

    async def test_orphans_are_reaped(self, sandbox):
        await output_of(sandbox, "sleep .05 & echo $! >pids")
        await wait_until(sandbox, "! kill -0 $(cat pids)")  # a zombie would still take the signal

    async def test_a_closed_pipe_ends_its_writer_quietly(self, sandbox):
        assert await output_of(sandbox, "yes | head -n 1") == "y\n"

    async def test_bytes_that_are_not_text_are_replaced_and_a_split_character_is_not(self, sandbox):
        assert await output_of(sandbox, r"printf 'a\377\000b'") == "a\ufffd\0b"
        result = await sandbox.run_command(
            r"printf '\342\202'; sleep .05; printf '\254'; printf '\355\262\200' >&2"
        )
        assert result.stdout == "€"
        assert (
            result.stderr == "\ufffd" * 3
        )  # and no lone surrogate, which a request to a model could not hold

    @pytest.mark.parametrize("excess", [-1, 0, 1])
    async def test_output_is_whole_up_to_the_limit_and_flagged_past_it(self, sandbox, excess):
        filler = LIMIT + excess - 2
        result = await sandbox.run_command(
            f"""printf '"'; head -c {filler} /dev/zero | tr '\\0' x; printf '"'"""
        )
        assert result.truncated == (excess > 0)
        assert result.stdout.count("x") + result.omitted_bytes == filler
        assert result.stdout[0] + result.stdout[-1] == '""'
        assert (len(result.stdout) == filler + 2) == (excess <= 0)

    async def test_a_flood_keeps_its_start_and_its_end_and_says_what_is_missing(self, sandbox):
        result = await sandbox.run_command(
            "{ echo first; head -c 300000000 /dev/zero; echo last; } >&2; echo fine"
        )
        assert (result.exit_code, result.stdout, result.truncated) == (0, "fine\n", True)
        assert (result.stderr[:6], result.stderr[-5:]) == ("first\n", "last\n")
        assert len(result.stderr) <= LIMIT
        assert result.stderr.count("\0") + result.omitted_bytes == 300_000_000
        assert result.stderr.count(f"{result.omitted_bytes:,} bytes left out") == 1
