"""Limits on the local backend. Every allocation and burst here is bounded, in case a limit does not hold."""

import subprocess
import sys
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from roundpen import LocalCodeExecToolProvider, SandboxStartError, SetupError
from roundpen.backends.local import cgroups
from roundpen.backends.local.cgroups import Groups, Parent, describe_limits, find_parents
from tests.support.code_tools import shown
from tests.support.waiting import until

HOG = "import time; hog = [b'x' * 2**20 for _ in range(400)]; time.sleep(20)"
SHELL_BURST = "for i in $(seq 100); do sleep 30 & done; wait"
CELL_BURST = (
    "import subprocess, time\nburst = [subprocess.Popen(['sleep', '30']) for _ in range(100)]\ntime.sleep(20)"
)


class WithoutWatchdog(LocalCodeExecToolProvider):
    @asynccontextmanager
    async def launch(self):
        async with super().launch() as connection:
            yield replace(connection, watchdog=False)


def need_cgroups(*settings):
    if missing := set(settings) - set(cgroups.own_groups()):
        pytest.skip(f"no cgroup of ours can enforce {', '.join(missing)}")


@pytest.fixture
def no_cgroups(monkeypatch):
    monkeypatch.setattr(cgroups, "own_groups", dict)


@pytest.fixture(params=["cgroup", "watchdog", "both"])
def backend(request):
    if request.param == "watchdog":
        request.getfixturevalue("no_cgroups")
    else:
        need_cgroups("memory_mb", "max_processes")
    return WithoutWatchdog if request.param == "cgroup" else LocalCodeExecToolProvider


async def assert_all_is_well(sandbox):
    result = await sandbox.run_command("echo a | cat | cat | cat")
    assert (result.stdout, result.stderr) == ("a\n", "")
    assert (result.out_of_memory, result.too_many_processes) == (False, False)


async def test_a_runaway_command_costs_that_command(backend):
    async with backend(memory_mb=100).open() as sandbox:
        await sandbox.run_python("kept = 1")
        result = await sandbox.run_command(f'python -c "{HOG}"')
        assert (result.exit_code, result.out_of_memory, result.too_many_processes) == (137, True, False)
        text = await shown(sandbox, "shell", command=f'python -c "{HOG}" | cat')
        assert "Out of memory: a process was killed. The limit is 100 MB." in text
        await assert_all_is_well(sandbox)
        assert (await sandbox.run_python("kept")).value == "1"


async def test_a_runaway_cell_costs_the_kernel(backend):
    async with backend(memory_mb=100).open() as sandbox:
        cell = await sandbox.run_python(HOG)
        assert cell.out_of_memory
        assert "ran out of memory" in cell.kernel_lost
        assert (await sandbox.run_python("1 + 1")).value == "2"
        assert "exit code 3" in (await sandbox.run_python("import os; os._exit(3)")).kernel_lost


async def test_a_burst_in_the_shell_costs_that_command_and_spares_other_jobs(backend):
    async with backend(max_processes=24).open() as sandbox:
        server = (await sandbox.run_command("sleep 60 & echo $!")).stdout
        result = await sandbox.run_command(SHELL_BURST, timeout=10)
        assert (result.too_many_processes, result.timed_out, result.exit_code) == (True, False, 137)
        assert "Too many processes: the limit is 24" in await shown(sandbox, "shell", command=SHELL_BURST)
        await assert_all_is_well(sandbox)
        assert (await sandbox.run_command(f"kill -0 {server}")).exit_code == 0


async def test_a_burst_in_a_cell_costs_that_cell_and_keeps_the_variables(backend):
    async with backend(max_processes=24).open() as sandbox:
        await sandbox.run_python("kept = 1")
        cell = await sandbox.run_python(CELL_BURST, timeout=10)
        assert (cell.too_many_processes, cell.timed_out, cell.kernel_lost) == (True, False, None)
        assert cell.error
        await assert_all_is_well(sandbox)
        assert (await sandbox.run_python("kept")).value == "1"


async def test_a_burst_of_threads_costs_the_kernel(backend):
    threads = "import threading, time\nfor _ in range(100): threading.Timer(30, int).start()\ntime.sleep(20)"
    async with backend(max_processes=24).open() as sandbox:
        assert "too many threads" in (await sandbox.run_python(threads, timeout=10)).kernel_lost
        await assert_all_is_well(sandbox)


async def test_files_in_shared_memory_do_not_use_up_the_limit(backend):
    async with backend(memory_mb=20).open() as sandbox:
        result = await sandbox.run_command(
            "stat -f -c %T /dev/shm /tmp; echo >/dev/null && touch /dev/shm/a /dev/a"
        )
        assert len(set(result.stdout.split())) == 1
        assert result.stderr == "touch: cannot touch '/dev/a': Read-only file system\n"


async def test_many_small_processes_that_fill_the_memory_do_not_cost_the_guest():
    async with LocalCodeExecToolProvider(memory_mb=30).open() as sandbox:
        assert (await sandbox.run_command(SHELL_BURST.replace("100", "400"), timeout=20)).out_of_memory
        await assert_all_is_well(sandbox)


async def test_memory_that_forks_share_counts_once(no_cgroups):
    code = "import os, time\ndata = b'x' * 60 * 2**20\nos.fork(); os.fork(); time.sleep(.5)"
    async with LocalCodeExecToolProvider(memory_mb=120).open() as sandbox:
        cell = await sandbox.run_python(code)
        assert (cell.error, cell.out_of_memory) == (None, False)


async def test_a_background_job_that_runs_away_is_reported_by_the_next_call(no_cgroups):
    async with LocalCodeExecToolProvider(memory_mb=60).open() as sandbox:
        await sandbox.run_command(f'mkfifo go; (read <go; python -c "{HOG}"; touch ended) &')
        result = await sandbox.run_command("echo >go; until [ -e ended ]; do sleep .05; done", timeout=15)
        assert (result.exit_code, result.out_of_memory) == (0, True)


async def test_cpus_throttles():
    need_cgroups("cpus")
    spin = "import time\nstart = time.process_time()\nwhile time.process_time() < start + .2: pass"
    async with LocalCodeExecToolProvider(cpus=0.25).open() as sandbox:
        await sandbox.run_python("1")
        assert (await sandbox.run_python(spin)).duration > 0.5


def test_without_cgroups_cpus_is_refused_and_the_doctor_is_told(no_cgroups):
    with pytest.raises(SetupError, match="cannot enforce cpus"):
        LocalCodeExecToolProvider(cpus=1)
    assert describe_limits() == "memory_mb: watchdog, max_processes: watchdog, cpus: not available"


OWNER = """
import anyio
from roundpen import LocalCodeExecToolProvider
from roundpen.backends.local import cgroups

create = cgroups.Groups.create
def create_and_tell(self, limits):
    create(self, limits)
    global paths
    paths = self.paths
cgroups.Groups.create = create_and_tell

async def main():
    async with LocalCodeExecToolProvider(memory_mb=100, max_processes=20).open() as sandbox:
        await sandbox.run_command("sleep 60 &")
        print(*paths, flush=True)
        input()
anyio.run(main)
"""


@pytest.mark.parametrize("ending", ["close", "SIGKILL"])
async def test_the_groups_are_below_our_own_and_are_removed(ending):
    need_cgroups("memory_mb", "max_processes")
    with subprocess.Popen([sys.executable, "-c", OWNER], stdin=-1, stdout=-1, text=True) as owner:
        groups = [Path(path) for path in owner.stdout.readline().split()]
        ours = cgroups.own_groups()
        assert {group.parent for group in groups} == {ours["memory_mb"].path, ours["max_processes"].path}
        assert all((group / "sandbox/cgroup.procs").read_text() for group in groups)
        owner.kill() if ending == "SIGKILL" else owner.communicate("\n")
    await until(lambda: not any(group.exists() for group in groups), seconds=20)


async def test_a_sandbox_that_does_not_start_leaves_no_group(monkeypatch, tmp_path):
    need_cgroups("max_processes")
    groups = Groups()
    monkeypatch.setattr(cgroups, "Groups", lambda: groups)
    with pytest.raises(SetupError, match="does not exist"):
        async with LocalCodeExecToolProvider(max_processes=9, mounts=[tmp_path / "missing"]).open():
            pass
    assert [group.exists() for group in groups.paths] == [False]


async def test_a_group_is_removed_when_its_janitor_was_killed_and_a_process_is_slow_to_end(monkeypatch):
    need_cgroups("max_processes")
    groups = Groups()
    monkeypatch.setattr(cgroups, "Groups", lambda: groups)
    async with LocalCodeExecToolProvider(max_processes=9).open():
        [group] = groups.paths
        [janitor] = [child for child in psutil.Process().children() if str(group) in child.cmdline()]
        straggler = subprocess.Popen(["sleep", "0.5"])
        (group / "sandbox/cgroup.procs").write_text(str(straggler.pid))
        janitor.kill()
    straggler.wait()
    assert not group.exists()


TIDY_AS_A_USER = """
import os, pathlib, tempfile
from roundpen.backends.local import cgroups, process

if os.getuid() == 0:
    os.setuid(65534)
folder, outside = (pathlib.Path(tempfile.mkdtemp(dir="/tmp")) for _ in range(2))
(folder / "locked/inner").mkdir(parents=True)
(folder / "locked/link").symlink_to(outside)
(folder / "locked").chmod(0)
outside.chmod(0o500)
process._remove(folder, cgroups.Groups())
print(folder.exists(), oct(outside.stat().st_mode))
outside.rmdir()
"""


def test_without_its_janitor_a_locked_folder_is_removed_and_no_link_is_followed():
    assert subprocess.check_output([sys.executable, "-c", TIDY_AS_A_USER], text=True) == "False 0o40500\n"


def test_v1_groups_are_found_under_their_mounts(tmp_path):
    for path in ("cpu,cpuacct/a", "memory/b", "cpuset"):
        (tmp_path / path).mkdir(parents=True)
    names = ("cpu,cpuacct", "memory", "pids", "cpuset")
    mounts = "\n".join(f"cgroup {tmp_path}/{name} cgroup rw,{name} 0 0" for name in names)
    assert find_parents("4:cpuset:/\n3:cpu,cpuacct:/a\n2:memory:/b\n1:pids:/not-shown", mounts) == {
        "cpus": Parent(tmp_path / "cpu,cpuacct/a", 1),
        "memory_mb": Parent(tmp_path / "memory/b", 1),
    }


def test_a_v2_group_is_used_only_for_what_it_already_hands_down(tmp_path):
    mounts = f"cgroup2 {tmp_path} cgroup2 rw 0 0"
    (tmp_path / "cgroup.subtree_control").write_text("cpuset pids\n")
    assert find_parents("0::/", mounts) == {"max_processes": Parent(tmp_path, 2)}
    assert find_parents("0::/..", mounts) == {}
    (tmp_path / "cgroup.type").write_text("domain threaded\n")
    assert find_parents("0::/", mounts) == {}


def test_v2_limits_share_one_group(tmp_path, monkeypatch):
    monkeypatch.setattr(
        cgroups, "own_groups", lambda: dict.fromkeys(cgroups.CONTROLLERS, Parent(tmp_path, 2))
    )
    groups = Groups()
    groups.create({"memory_mb": 64, "max_processes": 10, "cpus": 1.5})
    [group] = groups.paths
    written = {file.name: file.read_text() for file in group.glob("*.max")}
    assert written == {"memory.max": str(128 * 2**20), "pids.max": "12", "cpu.max": "150000 100000"}
    assert groups.mounts == {"/sys/fs/cgroup": group}
    assert describe_limits() == "memory_mb: cgroup v2, max_processes: cgroup v2, cpus: cgroup v2"


def test_a_limit_that_cannot_be_set_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(cgroups, "own_groups", lambda: {"cpus": Parent(tmp_path / "file", 1)})
    with pytest.raises(SandboxStartError, match="Cannot set cpus=2 on the cgroup"):
        Groups().create({"cpus": 2})
