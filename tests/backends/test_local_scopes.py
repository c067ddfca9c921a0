"""Scopes, against a stand-in for systemd whose cgroups are plain folders. No limit is really in force here."""

import os
import subprocess

import pytest

from roundpen import LocalCodeExecToolProvider, SandboxStartError, SetupError
from roundpen.backends.local import cgroups, scopes

USER = f"user.slice/user-{os.getuid()}.slice"
SESSION = f"0::/{USER}/session-3.scope\n"

# A file named in `ignored` takes any value, and keeps none.
SYSTEMD_RUN = """#!/bin/sh
[ "$XDG_RUNTIME_DIR" = /bus ] || exit 1
while [ "${1#--}" != "$1" ]; do case $1 in --unit=*) unit=${1#*=} ;; esac; shift; done
manager=$(dirname "$0")
mkdir -p "$manager/app.slice/$unit/limits"
for file in $(cat "$manager/ignored"); do ln -s /dev/null "$manager/app.slice/$unit/limits/$file"; done
INVOCATION_ID=1 exec "$@"
"""


@pytest.fixture
def manager(tmp_path, monkeypatch):
    folder = tmp_path / USER / f"user@{os.getuid()}.service"
    folder.mkdir(parents=True)
    (folder / "cgroup.controllers").write_text("cpu memory pids\n")
    (folder / "ignored").touch()
    (folder / "systemd-run").write_text(SYSTEMD_RUN)
    (folder / "systemd-run").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=":")
    monkeypatch.setenv("XDG_RUNTIME_DIR", "/bus")
    monkeypatch.setattr(scopes, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "own_groups", lambda: cgroups._from_systemd(SESSION))
    yield folder
    cgroups._from_systemd.cache_clear()


async def test_the_sandbox_is_in_a_scope_with_its_limits_and_learns_nothing_of_the_bus(manager):
    async with LocalCodeExecToolProvider(memory_mb=64, max_processes=10, cpus=1.5).open() as sandbox:
        limits = await sandbox.run_command("cd /sys/fs/cgroup; cat *.max; wc -l <sandbox/cgroup.procs")
        variables = await sandbox.run_command("env")
    assert limits.stdout.splitlines() == ["150000 100000", str(128 * 2**20), "12", "1"]
    assert "/bus" not in variables.stdout
    assert "INVOCATION_ID" not in variables.stdout
    assert {each.read_text() for each in manager.glob("*/*/cgroup.subtree_control")} == {
        "+cpu +memory +pids\n"
    }


async def test_a_limit_that_does_not_read_back_stops_the_start(manager):
    provider = LocalCodeExecToolProvider(cpus=1)
    (manager / "ignored").write_text("cpu.max")
    with pytest.raises(SandboxStartError, match=r"did not take cpu\.max=100000 100000"):
        async with provider.open():
            pass


def test_no_program_of_the_host_is_looked_for_on_the_sandboxes_path(manager, tmp_path):
    (tmp_path / "env").write_text("#!/bin/sh\necho planted\n")
    (tmp_path / "env").chmod(0o755)
    command = scopes.Scope(manager / "app.slice", {"pids.max": 9}).run(["/bin/echo", "ours"], tmp_path)
    ended = subprocess.run(command, env={"PATH": f"{tmp_path}:{os.defpath}"}, capture_output=True)
    assert ended.stdout == b"ours\n"


def test_a_controller_that_is_not_delegated_is_refused(manager):
    (manager / "cgroup.controllers").write_text("memory pids\n")
    with pytest.raises(SetupError, match="cannot enforce cpus"):
        LocalCodeExecToolProvider(cpus=1)
    assert set(cgroups.own_groups()) == {"memory_mb", "max_processes"}


def test_where_the_trial_scope_fails_there_is_only_the_watchdog(manager, monkeypatch):
    monkeypatch.delenv("XDG_RUNTIME_DIR")
    assert cgroups.own_groups() == {}


def test_a_job_does_not_leave_its_own_limits_for_a_scope(manager):
    assert scopes.find_slice(SESSION) == manager / "app.slice"
    assert scopes.find_slice("0::/system.slice/slurmstepd.scope/job_7\n") is None


def test_a_group_of_our_own_is_read_back_too(tmp_path):
    (tmp_path / "pids.max").symlink_to("/dev/null")
    with pytest.raises(OSError, match=r"pids\.max reads '' and not 12"):
        cgroups._write(tmp_path, {"pids.max": 12})
