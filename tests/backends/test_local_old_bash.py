"""The bash 3.2 of macOS, imitated: its `.` reads only what a pipe already holds, which may be nothing."""

import shutil

import pytest

from roundpen import LocalCodeExecToolProvider

FAULTS = {
    "nothing": '.() { [ ! -f "$1" ] || builtin . "$@"; }',
    "a part": 'BASH_VERSION=3.2.57; .() { eval "$(head -c 16384 "$1")"; }',
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
async def test_commands_run_and_keep_their_state(tmp_path, fault):
    (tmp_path / "fault").write_text(fault)
    (tmp_path / "bash").write_text(f'#!/bin/sh\nBASH_ENV=/old/fault exec {shutil.which("bash")} "$@"\n')
    (tmp_path / "bash").chmod(0o755)
    provider = LocalCodeExecToolProvider(mounts={tmp_path: "/old"}, env={"PATH": "/old:/usr/bin:/bin"})
    async with provider.open() as sandbox:
        first = await sandbox.run_command(f"cd /tmp; export KEPT=' a\\b '; type -t .; exit 3 # {'x' * 20000}")
        second = await sandbox.run_command('echo "$PWD|$KEPT|"; cat', input=b"typed")
    assert (first.exit_code, first.stdout, first.stderr) == (3, "function\n", "")
    assert second.stdout == "/tmp| a\\b |\ntyped"
