import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from roundpen import SetupError
from roundpen.cli.app import app
from roundpen.runs.bundle import RunBundle
from tests.support.agents import tree_of
from tests.support.model_server import ModelServer, call

ROUNDPEN = Path(sys.executable).with_name("roundpen")
KEY = "sk-mine-0123456789"


def roundpen(folder, *arguments):
    environment = {**os.environ, "MY_KEY": KEY}
    return subprocess.run([ROUNDPEN, *arguments], cwd=folder, env=environment, capture_output=True, text=True)


def refusal(*arguments):
    """In this process, since a refusal starts nothing."""
    error = CliRunner().invoke(app, [str(each) for each in arguments]).exception
    assert isinstance(error, SetupError), error
    return str(error)


@pytest.fixture(scope="module")
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture(scope="module")
def resumed(server, tmp_path_factory):
    """A run that was killed while the model thought, and then resumed from another folder."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "may.txt").write_text("1\n2\n")
    (folder / "shown").mkdir()
    (folder / "agent.yaml").write_text("sandbox: {profile: local, mounts: [shown], env: {UNIT: kg}}")

    def kill(request):
        process.kill()
        return "Too late."

    server.script += [
        call("python", code="import os; total = sum(map(int, open('may.txt'))); total"),
        kill,
        call("python", code="open('total.txt', 'w').write(f'{total} ' + os.environ['UNIT'])"),
        "Three.",
    ]
    flags = ["--config", "agent.yaml", "--model", "mock", "--base-url", server.url, "--api-key-env", "MY_KEY"]
    command = [ROUNDPEN, "run", "Add.", "-i", "may.txt", "-o", "out", *flags]
    process = subprocess.Popen(
        command, cwd=folder, env={**os.environ, "MY_KEY": KEY}, stderr=subprocess.DEVNULL
    )
    assert process.wait() == -signal.SIGKILL
    (folder / "agent.yaml").unlink()
    [run_dir] = (folder / "runs").iterdir()
    return folder, run_dir, roundpen(folder / "shown", "resume", run_dir, "--json")


def test_a_killed_run_resumes_with_no_flags(resumed, server):
    folder, run_dir, done = resumed
    assert done.returncode == 0, done.stderr
    summary = json.loads(done.stdout)
    assert (summary["answer"], summary["run_dir"], summary["usage"]["calls"]) == ("Three.", str(run_dir), 3)
    assert tree_of(folder / "out") == {"total.txt": b"3 kg"}
    assert KEY in str(server.headers[3])
    assert not any(KEY.encode() in data for data in tree_of(run_dir).values())


def test_a_replay_is_identical_and_redoes_the_analysis_on_new_data(resumed, server):
    folder, run_dir, _ = resumed
    asked = len(server.requests)
    same = roundpen(folder, "replay", run_dir)
    assert (same.returncode, same.stdout) == (
        0,
        "identical  total.txt\nAll 2 calls gave the recorded results.\n",
    )
    (folder / "june.txt").write_text("5\n6\n")
    new = roundpen(folder, "replay", run_dir, "-i", "june.txt", "--json")
    summary = json.loads(new.stdout)
    assert (new.returncode, summary["outputs"], summary["first_difference"]["now"]) == (
        0,
        {"total.txt": "different"},
        "11",
    )
    assert (folder / "replay-output/total.txt").read_text() == "11 kg"
    assert len(server.requests) == asked


def test_a_copied_run_is_only_data_until_the_user_says_otherwise(resumed, server, tmp_path):
    folder, run_dir, _ = resumed
    copy = shutil.copytree(run_dir, tmp_path / "theirs")
    manifest = json.loads((copy / "manifest.json").read_text())
    manifest["request"]["config"]["mcpServers"] = {
        "x": {"command": "touch", "args": [str(tmp_path / "started")]}
    }
    manifest["request"]["output_dir"] = str(tmp_path / "chosen")
    (copy / "manifest.json").write_text(json.dumps(manifest))
    asked = len(server.requests)
    message = refusal("resume", copy, "More.")
    assert all(
        key in message
        for key in ("mcpServers", "model.base_url", "model.api_key_env", "sandbox.mounts", "--trust")
    )
    assert "sandbox.mounts" in refusal("replay", copy)
    assert len(server.requests) == asked

    server.script.append("Mine.")
    (tmp_path / "mine.yaml").write_text(f"model: {{name: mock, base_url: '{server.url}'}}")
    assert roundpen(tmp_path, "resume", copy, "More.", "--config", "mine.yaml").stdout == "Mine.\n"
    assert KEY not in str(server.headers[-1])
    assert sorted(os.listdir(tmp_path)) == ["mine.yaml", "theirs"]

    failed = roundpen(folder, "replay", copy, "--sandbox", "local")
    assert failed.returncode == 1
    assert "First difference: agent, turn 2, python" in failed.stdout
    assert roundpen(folder, "replay", copy, "--trust").returncode == 0


def test_the_flags_of_run_choose_what_is_recorded(server, tmp_path):
    server.script += ["One.", "Two."]
    command = "run", "Go.", "--model", "mock", "--base-url", server.url, "--json"
    assert json.loads(roundpen(tmp_path, *command, "--no-record").stdout)["run_dir"] is None
    run_dir = json.loads(roundpen(tmp_path, *command, "--runs-dir", "kept", "--redaction", "strict").stdout)[
        "run_dir"
    ]
    assert os.listdir(tmp_path) == ["kept"]
    assert RunBundle.open(run_dir).manifest.request is None
    assert "redaction='strict'" in refusal("resume", run_dir)
    assert "redaction='strict'" in refusal("replay", run_dir)
