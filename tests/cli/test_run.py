import json
import os
import shlex
import signal
import threading

import pytest

from tests.support.agents import tree_of
from tests.support.cli import roundpen, start
from tests.support.model_server import ModelServer, Say, call

SUM = call(
    "python", code="total = sum(map(int, open('n.txt'))); open('sum.txt', 'w').write(str(total)); total"
)


def on(server):
    return ["--model", "mock", "--base-url", server.url]


def test_the_answer_goes_to_stdout_progress_to_stderr_and_files_to_the_folder(tmp_path):
    (tmp_path / "n.txt").write_text("40\n2\n")
    with ModelServer([SUM, "It is 42.\x1b[2J"]) as server:
        env = {"OPENAI_API_KEY": "sk-for-openai-alone"}
        done = roundpen("run", "Add up.", "-i", "n.txt", "-o", "out", *on(server), cwd=tmp_path, env=env)
    assert (done.returncode, done.stdout) == (0, "It is 42.\\x1b[2J\n")
    assert tree_of(tmp_path / "out") == {"sum.txt": b"42"}
    for shown in ("local sandbox", "turn 1/30", "total = sum(", "    42\n", "200 tokens", "out/sum.txt"):
        assert shown in done.stderr
    assert "\x1b" not in done.stderr
    assert "sk-for-openai-alone" not in str(server.headers)


@pytest.mark.parametrize(
    ("flags", "status"), [(["--max-turns", 2], "max_turns"), (["--budget-tokens", 150], "budget_exceeded")]
)
def test_a_run_that_does_not_finish_exits_with_1_and_json_is_one_object(tmp_path, flags, status):
    with ModelServer(default=call("shell", command="touch a")) as server:
        done = roundpen("run", "Go.", "-o", "out", "--json", *flags, *on(server), cwd=tmp_path)
    printed = json.loads(done.stdout)
    assert (done.returncode, printed["status"], printed["answer"]) == (1, status, None)
    assert (printed["files"], printed["usage"]["calls"]) == ([str(tmp_path / "out/a")], 2)
    assert os.path.isdir(printed["run_dir"])
    assert f"roundpen resume {printed['run_dir']}" in done.stderr


def test_a_run_that_is_out_of_turns_says_the_command_that_goes_on(tmp_path):
    with ModelServer([call("shell", command="true"), "```sh\ntrue\n```", "Done."]) as server:
        stopped = roundpen("run", "Go.", "--max-turns", 1, *on(server), cwd=tmp_path)
        command = shlex.split(stopped.stderr.partition("To go on: roundpen ")[2])
        stopped = roundpen(*command, "--tool-calling", "text", cwd=tmp_path)
        done = roundpen(*shlex.split(stopped.stderr.partition("To go on: roundpen ")[2]), cwd=tmp_path)
    assert (done.returncode, done.stdout, "To go on" in done.stderr) == (0, "Done.\n", False)
    assert ["tools" in request for request in server.requests] == [True, False, False]
    assert (
        f"Did you mean {command[1]}?" in roundpen("report", os.path.basename(command[1]), cwd=tmp_path).stderr
    )


def test_an_input_that_was_forgotten_or_misspelt_is_pointed_out(tmp_path):
    (tmp_path / "sales.csv").touch()
    with ModelServer(default="Done.") as server:
        forgotten, given, misspelt = (
            roundpen("run", "Write a.md on sales.csv.", *flags, *on(server), cwd=tmp_path).stderr
            for flags in ([], ["-i", "sales.csv"], ["-i", "sale.csv"])
        )
    assert ("The task names sales.csv," in forgotten, "The task names" in given) == (True, False)
    assert "Did you mean 'sales.csv'?" in misspelt


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Name a model"),
        (["-i", "a.csv", "b.csv"], "'b.csv' belongs to no option. Put the task in quotes, and a glob too"),
        (["--model", "openai/gpt-5"], "OPENAI_API_KEY"),
        (["--model", "m", "--base-url", "{url}", "-i", "*.csv"], "No file matches the input '*.csv'"),
        (["--model", "m", "--base-url", "{url}", "--sandbox", "dokcer"], "Did you mean 'docker'"),
    ],
)
def test_wrong_set_up_exits_with_2_and_says_what_to_do(tmp_path, flags, message):
    with ModelServer() as server:
        done = roundpen("run", "Go.", *(flag.format(url=server.url) for flag in flags), cwd=tmp_path)
    assert (done.returncode, done.stdout, server.requests) == (2, "", [])
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_saves_the_outputs_so_far(tmp_path, number):
    thinking = threading.Event()

    def think(request):
        thinking.set()
        return Say("Never.", delay=60)

    with ModelServer([call("shell", command="echo half >a"), think]) as server:
        process = start(
            "run", "Go.", "-o", "out", "--json", *on(server), cwd=tmp_path, start_new_session=True
        )
        assert thinking.wait(60)
        os.killpg(process.pid, number)  # as a terminal does
        stdout, _ = process.communicate()
    assert (process.returncode, json.loads(stdout)["status"]) == (130, "cancelled")
    assert tree_of(tmp_path / "out") == {"a": b"half\n"}


def test_under_nohup_a_run_outlives_its_terminal(tmp_path):
    def hang_up(request):
        process.send_signal(signal.SIGHUP)
        return call("shell", command="touch a")

    with ModelServer([hang_up, "Still here."]) as server:
        usual = signal.signal(signal.SIGHUP, signal.SIG_IGN)
        process = start("run", "Go.", "--sandbox", "local", *on(server), cwd=tmp_path)
        signal.signal(signal.SIGHUP, usual)
        stdout, _ = process.communicate()
    assert (process.returncode, stdout) == (0, "Still here.\n")


def test_sigterm_sent_twice_still_saves_the_outputs(tmp_path):
    def terminate(request):
        process.terminate()
        return Say("Never.", delay=60)

    with ModelServer([call("shell", command="touch {1..200}"), terminate]) as server:
        process = start("run", "Go.", "-o", "out", "--sandbox", "local", *on(server), cwd=tmp_path)
        assert any(line.startswith("Stopping") for line in process.stderr)
        process.terminate()
        process.communicate()
    assert len(tree_of(tmp_path / "out")) == 200
