import json
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pexpect
import pyte
import pytest

from roundpen.cli.chat.view import inline_picture
from tests.support.cli import roundpen, start
from tests.support.model_server import ModelServer, Say, call
from tests.support.provider_rules import picture

UP, CTRL_C, CTRL_D, ALT_ENTER = "\x1b[A", "\x03", "\x04", "\x1b\r"


def obey(body):
    """Run the last message as a cell, and answer with its result."""
    last = body["messages"][-1]
    return f"Got {last['content']}" if last["role"] == "tool" else call("python", code=last["content"])


@pytest.fixture
def server():
    with ModelServer([], default=obey) as started:
        yield started


def on(server):
    return ["--model", "mock", "--base-url", server.url]


def piped(lines, *arguments, cwd):
    with start("chat", *arguments, cwd=cwd, stdin=subprocess.PIPE) as process:
        stdout, stderr = process.communicate("\r\n".join(lines))
    assert "Traceback" not in stderr
    return process.returncode, stdout, stderr


class Screen:
    """A real pseudo-terminal, and what a user would see in it."""

    def __init__(self, child):
        self.child, self.raw, self._screen = child, "", pyte.Screen(120, 400)
        self._screen.write_process_input = child.send
        self._stream = pyte.Stream(self._screen)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self._screen.display).rstrip()

    def wait_for(self, text, count=1):
        deadline = time.monotonic() + 90
        while self.text.count(text) < count:
            assert time.monotonic() < deadline, self.text
            try:
                self.raw += (data := self.child.read_nonblocking(65536, 1))
                self._stream.feed(data)
            except pexpect.TIMEOUT:
                continue

    def type(self, keys, then=None, count=1):
        self.child.send(keys)
        if then:
            self.wait_for(then, count)


@contextmanager
def terminal(server, folder, *arguments, **env):
    command = ["-m", "roundpen", "chat", *on(server), *arguments]
    env = {**os.environ, "TERM": "xterm-256color", "XDG_STATE_HOME": str(folder / "state"), **env}
    child = pexpect.spawn(
        sys.executable, command, cwd=folder, env=env, encoding="utf-8", dimensions=(400, 120)
    )
    with child:
        screen = Screen(child)
        screen.wait_for("sandbox")
        yield screen
        child.expect(pexpect.EOF, 90)
        assert (child.wait(), "Traceback" in screen.raw + child.before) == (0, False)


def test_a_piped_chat_takes_files_undoes_a_task_and_goes_on_another_day(server, tmp_path):
    (tmp_path / "my n.txt").write_text("40")
    lines = [
        "x = 1",
        "/add my n.txt",
        "x += int(open('my n.txt').read()); x",
        "x = 0; open('bad', 'w')",
        "/undo",
    ]
    lines += [
        "",
        "/py x += 1; x",
        "!ls",
        "/vars",
        "/files",
        "/cost",
        "/report",
        "/help",
        "/quit",
        "x = 'never'",
    ]
    status, stdout, _ = piped(lines, *on(server), "-o", "out", cwd=tmp_path)
    assert status == 0
    for shown in (
        "Got 41\n",
        "Undone: x = 0",
        "\n42\nmy n.txt\n",
        "x: int",
        "my n.txt (2 B)",
        "6 model calls",
        "report.html",
    ):
        assert shown in stdout
    assert not (tmp_path / "out/bad").exists()
    assert "new input files" not in json.dumps(server.requests)

    assert piped([], *on(server), cwd=tmp_path)[0] == 0
    assert piped(["x += 1; x", "x += 1; x"], "--continue", cwd=tmp_path)[:2] == (0, "Got 43\nGot 44\n")
    assert roundpen("run", "--continue", "x", cwd=tmp_path).stdout == "Got 44\n"
    assert roundpen("replay", "last", cwd=tmp_path).returncode == 0


def test_a_wrong_command_is_explained_and_the_chat_goes_on(server, tmp_path):
    lines = ["/undo", "/var", "/add nothing.csv", "/py", "/add", "6 * 7"]
    status, stdout, stderr = piped(lines, *on(server), cwd=tmp_path)
    assert (status, stdout) == (1, "Got 42\n")
    for shown in (
        "no task to undo",
        "Did you mean /vars?",
        "No file matches",
        "Write the code",
        "at least one file",
    ):
        assert shown in stderr


def test_the_first_task_can_be_undone(server, tmp_path):
    assert piped(["x = 1", "/undo", "'x' in dir()"], *on(server), cwd=tmp_path)[1].endswith("Got False\n")
    assert "x = 1" not in json.dumps(server.requests[-1])


def test_flags_set_the_instructions_mounts_timeout_and_memory(server, tmp_path):
    (tmp_path / "big").mkdir()
    (tmp_path / "rules.md").write_text("Use euros.")
    flags = ["--instructions", "rules.md", "--mount", "big", "--timeout", "77", "--memory", "1.5G"]
    (tmp_path / "t.csv").write_text("who,n\nAlma,1\nBert,2\n")
    flags += ["-i", "t.csv", "--profile-inputs", "schema"]
    assert piped(["1"], *on(server), *flags, cwd=tmp_path)[0] == 0
    prompt = server.requests[0]["messages"][0]["content"]
    assert all(each in prompt for each in ("Use euros.", "/mnt/big", "77 s", "1536 MB", "who"))
    assert "Alma" not in prompt


def test_runs_are_listed_latest_first_and_old_ones_are_pruned(server, tmp_path):
    assert "no run in runs" in roundpen("report", "last", cwd=tmp_path).stderr
    for task in ("'a\\x1b'", "'b'"):
        roundpen("run", task, *on(server), cwd=tmp_path)
    second, first = json.loads(roundpen("runs", "--json", cwd=tmp_path).stdout)
    assert (list(first), second["task"]) == (["run_dir", "time", "task", "status", "cost"], "'b'")
    assert roundpen("report", "last", cwd=tmp_path).stdout.startswith(second["run_dir"])
    os.utime(f"{first['run_dir']}/events.jsonl", (0, time.time() - 3 * 86400))
    assert roundpen("prune", cwd=tmp_path).returncode == 2
    assert roundpen("prune", "--older-than", "4", cwd=tmp_path).stdout == ""
    assert "Would delete" in roundpen("prune", "--keep", "1", "--dry-run", cwd=tmp_path).stdout
    assert roundpen("prune", "--older-than", "2", cwd=tmp_path).stdout.count("Deleted") == 1
    assert roundpen("runs", cwd=tmp_path).stdout.split()[-3:] == ["finished", "-", "'b'"]
    assert len(os.listdir(tmp_path / "runs")) == 1


def test_a_terminal_has_completion_several_lines_and_history(server, tmp_path):
    (tmp_path / "sales data.csv").write_text("a\n1\n")
    with terminal(server, tmp_path) as screen:
        screen.type("/va\t", "> /vars")
        screen.type("\r", "There are no variables.")
        screen.type(f"x = 20{ALT_ENTER}y = 1\\\r2 * x + y # @sal\t", "@sales\\ data.csv")
        screen.type("\r", "Got 41")
        assert "Added sales data.csv" in screen.text
        screen.type(CTRL_D)
    assert server.requests[0]["messages"][-1]["content"] == "x = 20\ny = 1\n2 * x + y # sales data.csv"
    with terminal(server, tmp_path) as screen:
        screen.type(UP, "2 * x + y")
        screen.type(CTRL_C, "Ctrl-C again")
        screen.type(CTRL_C)


def test_typing_steers_the_agent_and_ctrl_c_keeps_the_variables(server, tmp_path):
    typed = threading.Event()
    server.script.extend([lambda body: typed.wait(90) and call("python", code="kept = 7"), "Net it is."])
    with terminal(server, tmp_path) as screen:
        screen.type("Total.\r", "thinking...")
        screen.type("Use net prices.\r", "before its next turn")
        typed.set()
        screen.wait_for("agent finished")
        assert server.requests[1]["messages"][-1]["content"] == "Use net prices."
        screen.type("import time; time.sleep(600)\r", "running python...")
        screen.type(CTRL_C, "agent cancelled")
        screen.type("kept * 6\r", "Got 42")
        screen.type("/quit\r")


def test_lines_keep_their_order_and_a_killed_kernel_gets_its_variables_back(server, tmp_path):
    (tmp_path / "n.txt").write_text("6")
    with terminal(server, tmp_path) as screen:
        screen.type("kept = 7; kept\r", "Got 7")
        screen.type("sum(range(10**13))\r", "running python...")
        screen.type("Never mind.\r", "before its next turn")
        screen.type("/add n.txt\rkept * int(open('n.txt').read())\r", "> kept *")
        screen.type(CTRL_C, "Got 42")
        assert "never read this: Never mind." in screen.text
        screen.type("/quit\r")


def test_an_undo_that_could_not_be_resumed_leaves_the_chat_as_it_is(server, tmp_path):
    (tmp_path / "n.txt").write_text("6")
    with terminal(server, tmp_path, "-i", "n.txt") as screen:
        screen.type("kept = 7; kept\r", "Got 7")
        (tmp_path / "n.txt").write_text("edited")
        screen.type("/undo\r", "has changed")
        screen.type("kept * 6\r", "Got 42")
        screen.type("/quit\r")


def test_answers_tables_and_charts_are_drawn_and_stay_text(server, tmp_path):
    work = (
        f"open('t.csv', 'w').write('region,[b]sum\\nNorth,12\\n'); open('c.png', 'wb').write({picture(8)!r})"
    )
    answer = "It is **North** <b>.\x1b[2J\n\n| a | b |\n|---|---|\n| 1 | 2 |\n\nThe end."
    server.script.extend([call("python", code=work), Say(answer)])
    with terminal(server, tmp_path, "--confirm", TERM_PROGRAM="iTerm.app") as screen:
        screen.type("Go.\r", "Allow it?")
        screen.type("y\r", "saved", 2)
        screen.type("/quit\r")
    assert [screen.text.count(each) for each in ("It is North <b>.\\x1b[2J", "The end.", "|---|")] == [
        1,
        1,
        0,
    ]
    assert ["region", "[b]sum"] in [line.split() for line in screen.text.splitlines()]
    assert "\x1b]1337;File=inline=1" in screen.raw
    assert "\x1b]8;" in screen.raw


@pytest.mark.parametrize(
    ("env", "start"),
    [({"TERM": "xterm-kitty"}, "\x1b_Ga=T,f=100"), ({"TERM": "xterm-kitty", "TMUX": "1"}, ""), ({}, "")],
)
def test_a_picture_is_drawn_only_where_the_terminal_can(monkeypatch, env, start):
    monkeypatch.setattr(os, "environ", env)
    assert (inline_picture(picture(8)) or "")[: len(start) or None] == start
