"""A real scheduler and two worker processes, on loopback."""

import os
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import anyio
import pytest

from roundpen import Agent, ChatCompletionsClient, Database, SetupError
from roundpen.bench import CommandAgent, Question, load_tasks, run_job
from roundpen.bench.base import JobOptions
from roundpen.bench.run import dask
from roundpen.bench.run.attempt import TrialSpec
from roundpen.bench.run.dask import pack_trial, pickle_without_keys
from roundpen.bench.solvers.load import load_solvers
from roundpen.runs.bundle import RunBundle
from tests.bench.solvers.test_command_gateway import COMMAND as ASKING
from tests.support.model_server import ModelServer, call
from tests.support.waiting import until

distributed = pytest.importorskip("distributed")

KEY = "sk-only-the-workers-know"
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@pytest.fixture(scope="module")
async def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    address_file = folder / "scheduler.json"

    def start(name, *arguments):
        command = [sys.executable, "-m", f"distributed.cli.dask_{name}", "--scheduler-file", address_file]
        env = os.environ | {"WORKER_KEY": KEY, "TMPDIR": str(folder)}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = stack.enter_context(
            subprocess.Popen([*command, *LOOPBACK, *arguments], cwd=folder, env=env, **quiet)
        )
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        start("scheduler", "--port", "0")
        workers = [start("worker", "--no-nanny", "--nthreads", "1") for _ in range(2)]
        async with distributed.Client(scheduler_file=str(address_file), asynchronous=True) as client:
            await client.wait_for_workers(2, timeout=60)
            address = client.scheduler.address
        yield SimpleNamespace(address=address, workers=workers, folder=folder)


@pytest.mark.docker
async def test_a_harbor_task_travels_out_and_its_bundle_comes_back(cluster, harbor_task, tmp_path):
    task = harbor_task(solve="cp given made", test="[ -s made ] && pass", files={"environment/given": "x"})
    [trial] = (await run_job(task, "oracle", tmp_path / "job", scheduler=cluster.address)).trials
    assert (trial.error, trial.status) == (None, "passed")
    assert (tmp_path / "job" / trial.path / "verifier/reward.txt").read_text() == "1\n"


async def test_a_stopped_job_stops_its_trials_on_the_workers(cluster, tmp_path):
    def running():
        return list(cluster.folder.glob("roundpen-trial-*"))

    async with anyio.create_task_group() as group:
        job = Question("q", "?", "a"), CommandAgent("sleep 600"), tmp_path
        group.start_soon(lambda: run_job(*job, scheduler=cluster.address))
        await until(running, 60)
        group.cancel_scope.cancel()
    await until(lambda: not running())


async def test_a_commands_gateway_reads_its_key_on_the_worker(cluster, tmp_path):
    with ModelServer(["42"]) as server:
        agent = CommandAgent(ASKING, model={"name": "m", "base_url": server.url, "api_key_env": "WORKER_KEY"})
        job = await run_job(Question("q", "?", "42"), agent, tmp_path, scheduler=cluster.address)
    assert [(trial.status, trial.usage.total_tokens) for trial in job.trials] == [("passed", 100)]
    assert server.headers[0]["authorization"] == f"Bearer {KEY}"


async def test_a_killed_worker_costs_a_retry_and_every_trial_is_there_once(cluster, questions, tmp_path):
    (data := tmp_path / "data").mkdir()
    for number in range(6):
        (data / f"{number}.txt").write_text(f"answer-{number}")
    (tmp_path / "checks.py").write_text("def holds(answer, expected):\n    return expected in answer\n")
    (tmp_path / "tools.py").write_text("def ping() -> str:\n    return 'pong'\n")
    rows = [{"id": n, "prompt": "Read.", "answer": f"answer-{n}", "files": f"data/{n}.txt"} for n in range(6)]
    tasks = load_tasks(questions(*(row | {"scorer": "checks.py:holds"} for row in rows)))
    both_busy = threading.Barrier(2, action=cluster.workers[0].kill, timeout=60)

    def reply(body):
        if body["messages"][-1]["role"] == "tool":
            return body["messages"][-1]["content"]
        if cluster.workers[0].poll() is None and len(server.requests) <= 2:
            both_busy.wait()
        return call("shell", command="cat *.txt | tee copy")

    seen = []
    with ModelServer(default=reply) as server:
        model = {"name": "m", "base_url": server.url, "api_key_env": "WORKER_KEY"}
        config = {"model": model, "tools": [f"{tmp_path}/tools.py:ping"]}
        job = await run_job(tasks, config, tmp_path / "job", scheduler=cluster.address, on_trial=seen.append)
    assert cluster.workers[0].wait(10) == -9
    assert sorted((trial.task, trial.status) for trial in seen) == [(str(n), "passed") for n in range(6)]
    assert (
        len((job.path / "results.jsonl").read_text().splitlines())
        == len(list(job.path.glob("trials/*/*/*")))
        == 6
    )
    assert len(server.requests) == 2 * 6 + 1
    assert {headers["authorization"] for headers in server.headers} == {f"Bearer {KEY}"}
    for trial in job.trials:
        bundle = RunBundle.open(job.path / trial.path)
        assert bundle.artifacts["copy"].read_text() == f"answer-{trial.task}"
        assert bundle.manifest.inputs[0].source.startswith(str(cluster.folder))


async def test_a_payload_needs_none_of_the_senders_files_and_takes_no_secrets(tmp_path):
    (data := tmp_path / "sender/data").mkdir(parents=True)
    (data / "a.csv").write_text("1")
    (data / ".env").write_text(KEY)
    (tools := data.parent / "tools.py").write_text("def ping() -> str:\n    return 'pong'\n")
    [solver] = load_solvers({"model": "m", "tools": [f"{tools}:ping"]})
    payload = await pack_trial(TrialSpec(Question("q", "?", "a", files=[data]), solver, 1, JobOptions()))
    shutil.rmtree(data.parent)
    spec = payload.unpack(tmp_path / "worker")
    assert [path.name for path in spec.task.files[0].iterdir()] == ["a.csv"]
    assert "pong" in spec.solver.sources()[0].read_text()


def test_a_key_in_an_agent_is_not_sent():
    with pytest.raises(SetupError, match="workers' environment"):
        pickle_without_keys(
            Agent(ChatCompletionsClient("m", base_url="http://127.0.0.1/v1", api_key=KEY), "a")
        )
    with pytest.raises(SetupError, match="workers' environment"):
        pickle_without_keys(Database(f"postgresql://reader:{KEY}@127.0.0.1/shop"))


async def test_a_stored_answer_is_graded_again_on_a_worker(cluster, tmp_path):
    mended = tmp_path / "mended"

    def scorer(answer, expected, outputs):
        return mended.read_text() == answer == (outputs / "out").read_text()

    job = Question("q", "?", scorer=scorer), CommandAgent("printf yes | tee out"), tmp_path / "job"
    [first] = (await run_job(*job, scheduler=cluster.address)).trials
    mended.write_text("yes")
    [second] = (await run_job(*job, scheduler=cluster.address)).trials
    assert (first.cause, first.score, second.status) == ("grading_error", 0, "passed")
    assert (second.seconds, second.attempts) == (first.seconds, ())


def test_outputs_that_cannot_travel_stay_behind_and_the_record_comes_back(tmp_path, monkeypatch):
    monkeypatch.setattr(dask, "MAX_BYTES", 20_000)
    (outputs := tmp_path / "worker/artifacts").mkdir(parents=True)
    (outputs.parent / "events.jsonl").write_bytes(bytes(9000))
    (outputs / "small").write_bytes(bytes(10))
    (outputs / "large").write_bytes(bytes(15_000))
    (outputs / "link").symlink_to("/nowhere")
    bundle, left_behind = dask._pack_bundle(outputs.parent)
    dask._unpack_bundle(bundle, tmp_path / "job")
    assert left_behind == ["artifacts/large"]
    assert {path.name for path in (tmp_path / "job").rglob("*")} == {"events.jsonl", "artifacts", "small"}
