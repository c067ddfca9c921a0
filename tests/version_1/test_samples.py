"""What the first release stored, and a program written against it, keep working.

The bundles and the job in `samples` were written by commit 0a55728 in the folder /tmp/sample, with the
program and the configs beside them. Nothing in `samples` is ever regenerated or edited.
"""

import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from roundpen import Agent, load_config, load_sandbox
from roundpen.bench import load_job, load_tasks, run_job
from roundpen.runs.bundle import RunBundle
from tests.support.agents import tree_of
from tests.support.cli import roundpen
from tests.support.model_server import ModelServer, call
from tests.support.runs import events_of

SAMPLES = Path(__file__).parent / "samples"
RUNS = ("finished", "stopped", "killed_in_fork", "two_tasks")


@pytest.fixture
def server(monkeypatch):
    with ModelServer(default="10") as server:
        monkeypatch.setenv("SAMPLE_URL", server.url)
        yield server


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A copy of the samples, as the current folder."""
    folder = shutil.copytree(SAMPLES, tmp_path / "sample")
    # Variables are restored only on the Python that saved them. These are plain data, which any can load.
    for path in folder.rglob("checkpoint.json"):
        checkpoint = json.loads(path.read_text())
        checkpoint["variables"]["python"] = "{}.{}".format(*sys.version_info)
        path.write_text(json.dumps(checkpoint))
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def program():
    return SimpleNamespace(**runpy.run_path(str(SAMPLES / "program.py")))


def test_the_program_prints_what_it_did_then(folder, server):
    shutil.rmtree("job")
    done = subprocess.run([sys.executable, "program.py", server.url], capture_output=True, text=True)
    assert done.stdout.splitlines() == [
        "10",
        "finished 10 1 [] 2.0 run_finished",
        "double.txt token.txt total.txt word.txt",
        "1.0 0",
    ], done.stderr


@pytest.mark.parametrize("name", ["stopped", "killed_in_fork"])
async def test_an_unfinished_run_goes_on_from_its_checkpoints(name, folder, program):
    run = folder / "runs" / name
    async with program.analyst().session(resume=run, input_files="sales.csv", output_dir="out") as session:
        result = await session.run()
    assert (result.status, result.finish_params.result.total, result.usage.cost) == ("finished", 10, 2)
    outputs = {path: (folder / "out" / path).read_text() for path in ("total.txt", "checker-1/double.txt")}
    assert outputs == {"total.txt": "10 2\n", "checker-1/double.txt": "20\n"}
    assert (folder / "out/notes/word.txt").read_text() == "kept\n"
    assert events_of(run, "call_redone") == []


async def test_a_finished_run_gives_its_result_again(folder, program):
    run, agent = folder / "runs/finished", program.analyst()
    async with agent.session(resume=run, input_files="sales.csv", output_dir="out") as session:
        result = await session.run()
    assert (result.status, result.finish_params.result.total, result.usage.cost) == ("finished", 10, 2)
    assert (agent.client.requests, len(result.files)) == ([], 4)
    assert (
        tree_of(folder / "out") == tree_of(run / "artifacts") == tree_of(SAMPLES / "runs/finished/artifacts")
    )


def test_the_command_goes_on_with_the_second_task_and_its_stored_config(folder, server):
    manifest = folder / "runs/two_tasks/manifest.json"
    manifest.write_text(manifest.read_text().replace("/tmp/sample", str(folder)))
    server.script.append(call("python", code="open('r.txt', 'a').write(f' of {n}')"))
    done = roundpen("resume", "runs/two_tasks", "--trust", "-o", "out", cwd=folder)
    assert done.returncode == 0, done.stderr
    assert (folder / "out/r.txt").read_text() == "second of 2"
    assert (server.requests[0]["temperature"], server.requests[0]["seed"]) == (0.2, 7)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_opens_and_is_reported(name, folder):
    bundle = RunBundle.open(folder / "runs" / name)
    assert len(list(bundle.events())) == len((bundle.path / "events.jsonl").read_text().splitlines())
    assert bundle.artifacts.keys() == {file.path for file in bundle.manifest.outputs}
    assert roundpen("report", bundle.path, cwd=folder).returncode == 0
    page = (bundle.path / "report.html").read_text()
    assert all(path in page for path in ("analyst", *bundle.artifacts))


async def test_the_job_goes_on_and_does_not_look_changed(folder, program, server):
    plan = folder / "job/job.json"
    plan.write_text(re.sub(r"http://127\.0\.0\.1:\d+/v1", server.url, plan.read_text()))
    job = await run_job(load_tasks("questions.csv"), program.job_agents(server.url), "job", epochs=2)
    assert job.trials[:4] == load_job(SAMPLES / "job").trials
    assert [trial.status for trial in job.trials[4:] if trial.agent != "object"] == ["passed"] * 3
    assert (job.missing, len(server.requests)) == (0, 2)


def test_the_configs_mean_what_they_did(folder, server):
    stored = RunBundle.open(SAMPLES / "runs/two_tasks").manifest.request["config"]
    then = json.loads(json.dumps(stored).replace("/tmp/sample", str(folder)))
    assert load_config("configs/team.yaml").given() == load_config(then).given() == then
    plain = Agent.from_config("configs/plain.toml")
    assert (plain.name, plain.max_turns, plain.redaction) == ("plain", 4, "metadata_only")
    assert plain.run_sync("Add.", output_dir="out").answer == "10"
    assert "tools" not in server.requests[0]


async def test_the_profile_means_what_it_did():
    path = SAMPLES / "profiles/small.toml"
    async with load_sandbox(path).open() as sandbox:
        assert (await sandbox.run_command("echo $UNIT")).stdout == "kg\n"
    docker = load_sandbox(path, backend="docker")
    assert (docker.image, docker.memory_mb, docker.timeout) == ("python:3.12-slim", 512, 60)
