"""The tests of this folder open no sandbox, so they run on macOS and Windows too."""

import os
import subprocess
import sys

import anyio
import pytest

from roundpen import Agent, SetupError, load_run
from roundpen.backends.locks import one_at_a_time
from roundpen.bench import load_job, run_job
from roundpen.core import host
from roundpen.sandbox.files.plans import TransferPlan, plan_for_host, plan_inputs
from roundpen.sandbox.files.systems import Entry, HostFiles
from roundpen.sandbox.files.transfer import copy
from roundpen.testing import ScriptedClient

#: Windows changes or stops at these in a file that is open as text.
AWKWARD = b"a\r\nb\nc\x1a\0\xff"

HOLD_LOCK = """
import os, sys
from roundpen.core.host import try_lock
print(try_lock(os.open(sys.argv[1], os.O_RDWR)), flush=True)
input()
"""


def test_a_lock_lets_others_read_and_ends_with_its_process(tmp_path):
    (path := tmp_path / "journal").write_bytes(AWKWARD)
    with (
        subprocess.Popen([sys.executable, "-c", HOLD_LOCK, path], stdin=-1, stdout=-1, text=True) as holder,
        path.open("rb") as file,
    ):
        assert holder.stdout.readline() == "True\n"
        assert not host.try_lock(file.fileno(), shared=True)
        assert file.read() == AWKWARD
        holder.kill()
        holder.wait()
        assert host.try_lock(file.fileno())


def test_a_lock_excludes_the_flock_of_earlier_releases(tmp_path):
    fcntl = pytest.importorskip("fcntl")
    with (tmp_path / "lock").open("w") as old, (tmp_path / "lock").open("w") as new:
        fcntl.flock(old, fcntl.LOCK_EX)
        assert not host.try_lock(new.fileno())
        fcntl.flock(old, fcntl.LOCK_UN)
        assert host.try_lock(new.fileno())
        with pytest.raises(BlockingIOError):
            fcntl.flock(old, fcntl.LOCK_SH | fcntl.LOCK_NB)


async def test_shared_work_is_done_by_one_at_a_time(tmp_path):
    steps = []

    async def work():
        async with one_at_a_time(str(tmp_path)):
            steps.append("in")
            await anyio.wait_all_tasks_blocked()
            steps.append("out")

    async with anyio.create_task_group() as group:
        group.start_soon(work)
        group.start_soon(work)
    assert steps == ["in", "out", "in", "out"]


async def test_a_run_is_recorded_and_held_while_it_is_open(tmp_path):
    agent = Agent(ScriptedClient(["Größe: 売\nzwei"]), "lead", tools=[])
    async with agent.session(runs_dir=tmp_path) as session:
        await session.run("Answer.")
        with pytest.raises(SetupError, match="Another process is running"):
            load_run(session.run_dir).delete()
    assert b"\r" not in (session.run_dir / "events.jsonl").read_bytes()
    assert load_run(session.run_dir).answer == "Größe: 売\nzwei"


async def test_a_job_is_run_and_read_again(tmp_path):
    (tmp_path / "questions.csv").write_text("id,prompt,answer\nsize,How big?,groß\n", encoding="utf-8")
    agent = Agent(ScriptedClient(["groß"]), "lead", tools=[])
    await run_job(tmp_path / "questions.csv", agent, tmp_path / "job")
    [trial] = load_job(tmp_path / "job").trials
    assert trial.reward == 1
    assert "\\" not in trial.path


async def test_files_are_copied_unchanged_and_what_they_replace_is_kept(tmp_path):
    for folder, content in (("in/data/sub", AWKWARD), ("out/data/sub", b"earlier")):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "rows.bin").write_bytes(content)
    plan = plan_inputs(await HostFiles().scan([str(tmp_path / "in" / "da*")]))
    assert [entry.path for _, entry in plan.items] == ["data", "data/sub", "data/sub/rows.bin"]
    copied = await copy(plan_for_host(plan, str(tmp_path / "out"), (), ()), HostFiles(), HostFiles())
    assert (tmp_path / "out/data/sub/rows.bin").read_bytes() == AWKWARD
    assert (tmp_path / copied.moved_aside["data/sub/rows.bin"]).read_bytes() == b"earlier"


def test_on_windows_an_output_whose_name_means_something_else_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "IS_WINDOWS", True)
    bad, good = ["..\\x", "C:x", "a/b:c", "NUL.csv", "a/com1", "a./b", "b "], ["console.txt", "a/.b c"]
    plan = plan_for_host(
        TransferPlan([(name, Entry(name, "file")) for name in bad + good]), str(tmp_path), (), ()
    )
    assert plan.omitted == dict.fromkeys(bad, "Windows does not allow its name")
    assert [source for source, _ in plan.items] == good


WITHOUT_UNIX = """
import asyncio, os, signal, socket, sys

sys.modules.update(dict.fromkeys(["fcntl", "termios", "pwd", "grp", "resource", "pty", "tty"]))
for module, names in (
    (os, "getuid geteuid getgid fork killpg pread sysconf O_NOFOLLOW O_NONBLOCK O_DIRECTORY"),
    (signal, "SIGHUP SIGKILL SIGQUIT SIGURG"),
    (socket, "AF_UNIX"),
):
    for name in names.split():
        vars(module).pop(name, None)

import roundpen, roundpen.bench
for package in (roundpen, roundpen.bench):
    for name in package.__all__:
        try:
            getattr(package, name)
        except ImportError as error:
            assert "roundpen[" in str(error), error
from roundpen.cli import main
main()
"""


def test_everything_imports_without_the_modules_of_unix():
    shown = subprocess.run([sys.executable, "-c", WITHOUT_UNIX, "--help"], capture_output=True, text=True)
    assert (shown.returncode, shown.stderr) == (0, "")
    assert "resume" in shown.stdout


READ_LINES = """
import anyio, signal
from roundpen.cli.terminal import read_line, stop_signals

async def main():
    with stop_signals() as signals:
        signal.raise_signal(signal.SIGINT)
        print(await anext(signals) == signal.SIGINT, await read_line(), await read_line())
anyio.run(main)
"""


def test_ctrl_c_and_lines_of_input_arrive():
    shown = subprocess.check_output([sys.executable, "-c", READ_LINES], input=b"yes\r\n")
    assert shown == b"True yes None" + os.linesep.encode()
