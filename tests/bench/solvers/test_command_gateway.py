"""Whole trials of command agents that call a model through the gateway."""

import json
import pickle
import shlex
import subprocess

import pytest

from roundpen import Budget, DockerCodeExecToolProvider, LocalCodeExecToolProvider, SetupError, load_run
from roundpen.bench import CommandAgent, Question, run_job
from roundpen.bench.run.dask import pickle_without_keys
from roundpen.bench.solvers.install import RUN_SCRIPT
from tests.support.cli import roundpen
from tests.support.docker import base_image, engine
from tests.support.model_server import Fail, ModelServer, call

KEY = "sk-real-0123456789abcdef"
QUESTION = Question("q", "What is 6 times 7?", "42")
#: An agent with one tool. After an error it waits for ever, as one does that keeps retrying.
PROGRAM = """
import json, os, subprocess, sys, time, urllib.request
messages = [{"role": "user", "content": sys.stdin.read()}]
while True:
    body = json.dumps({"model": "theirs", "messages": messages}).encode()
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    try:
        messages.append(message := json.load(urllib.request.urlopen(request))["choices"][0]["message"])
    except OSError as error:
        print(error)
        time.sleep(600)
    for each in message.get("tool_calls") or sys.exit(print(message["content"])):
        output = subprocess.getoutput(json.loads(each["function"]["arguments"])["command"])
        messages.append({"role": "tool", "tool_call_id": each["id"], "content": output})
"""
COMMAND = f"python3 -c {shlex.quote(PROGRAM)}"


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("UPSTREAM_KEY", KEY)
    monkeypatch.setattr("roundpen.bench.solvers.metered.STOP_WAIT", 0.5)


def agent_of(server, command=COMMAND, **options):
    model = {"name": "real", "base_url": server.url, "api_key_env": "UPSTREAM_KEY", "retry_delays": []}
    return CommandAgent(command, model=model | {"prices": {"input": 1, "output": 2}}, **options)


def test_the_command_line_runs_each_command_with_each_model(tmp_path):
    (tmp_path / "set.jsonl").write_text('{"id": "q", "prompt": "What is 6 times 7?", "answer": "42"}')

    def answer(body):
        return "42" if len(body["messages"]) > 1 else call("bash", command="env; cat /proc/*/environ")

    with ModelServer(default=answer) as server:
        flags = ["--command", COMMAND, "--command-name", "mine", "--gateway", "-m", "gpt-4o", "-m", "other"]
        flags += ["--base-url", server.url, "--api-key-env", "UPSTREAM_KEY", "-o", "job", "--json"]
        done = roundpen("bench", "set.jsonl", *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    trials = [json.loads(line) for line in (tmp_path / "job/results.jsonl").read_text().splitlines()]
    assert [(trial["agent"], trial["status"], trial["usage"]["input_tokens"]) for trial in trials] == [
        ("mine gpt-4o", "passed", 160),
        ("mine other", "passed", 160),
    ]
    assert [trial["usage"]["cost"] for trial in trials] == [pytest.approx(0.0008), None]
    assert "OPENAI_API_KEY=roundpen-" in json.dumps(server.requests)
    assert KEY not in json.dumps(server.requests)

    bundle = tmp_path / "job" / trials[0]["path"]
    assert "/proc/*/environ" in load_run(bundle).write_report().read_text()
    trajectory = json.loads(load_run(bundle).export("atif", tmp_path / "atif").read_text())
    assert (trajectory["agent"]["name"], trajectory["agent"]["model_name"]) == ("mine gpt-4o", "gpt-4o")
    assert [step["source"] for step in trajectory["steps"]] == ["user", "agent", "agent"]
    assert "ROUNDPEN_MODEL=gpt-4o" in trajectory["steps"][1]["observation"]["results"][0]["content"]
    assert trajectory["final_metrics"]["total_completion_tokens"] == 40
    with pytest.raises(SetupError, match="another project's agent"):
        load_run(bundle).export("notebook", tmp_path / "notebook")


@pytest.mark.parametrize("network", ["open", ["files.example"], ["127.0.0.1"]])
async def test_the_gateway_works_beside_a_network(tmp_path, network):
    with ModelServer(["42"]) as server:
        sandbox = LocalCodeExecToolProvider(network=network)
        [trial] = (await run_job(QUESTION, agent_of(server), tmp_path, sandbox=sandbox, timeout=60)).trials
    assert (trial.status, trial.usage.cost) == ("passed", pytest.approx(0.00012))


async def test_a_command_past_its_limit_is_stopped_and_graded_on_what_it_left(tmp_path):
    with ModelServer(default=call("bash", command="echo more >>notes.txt")) as server:
        limits = {"max_turns": {"max_turns": 2}, "budget_exceeded": {"budget": Budget(tokens=200)}}
        agents = [agent_of(server, name=name, **limit) for name, limit in limits.items()]
        job = await run_job(QUESTION, agents, tmp_path)
    for trial in job.trials:
        assert (trial.status, trial.ending, trial.usage.calls) == ("failed", trial.agent, 2)
        assert "402" in trial.answer
        assert (tmp_path / trial.path / "artifacts/notes.txt").read_text() == "more\n" * 2


@pytest.mark.parametrize(("failure", "cause"), [(Fail(503), "infrastructure"), (Fail(401, KEY), "setup")])
async def test_a_server_that_fails_is_an_error_and_the_calls_before_are_on_record(tmp_path, failure, cause):
    with ModelServer([call("bash", command="ls")], default=failure) as server:
        [trial] = (await run_job(QUESTION, agent_of(server), tmp_path, retries=0)).trials
    assert (trial.status, trial.cause, trial.usage.total_tokens) == ("error", cause, 100)
    assert '"command":"ls"' in (tmp_path / trial.path / "events.jsonl").read_text()
    assert KEY not in trial.error


async def test_what_the_gateway_cannot_keep_to_is_refused(tmp_path):
    with_key = {"name": "m", "base_url": "http://127.0.0.1:1", "api_key_env": "UPSTREAM_KEY"}
    for options, message in [
        ({"max_turns": 3}, "need a model"),
        ({"model": "m", "budget": Budget(tool_calls=3)}, "own tools"),
        ({"model": {"name": "m", "fallbacks": ["n"]}}, "fallbacks"),
        ({"model": {"name": "m", "api_key": KEY}}, "api_key_env"),
        ({"model": "litellm/groq/llama"}, "translates nothing"),
        ({"model": with_key, "env": "UPSTREAM_KEY"}, "enter the sandbox"),
    ]:
        with pytest.raises(SetupError, match=message):
            await run_job(QUESTION, CommandAgent("ls", **options), tmp_path)


async def test_an_agent_travels_to_a_worker_without_its_key(monkeypatch):
    with ModelServer() as server:
        agent = agent_of(server)
        async with agent.ready():
            sent = pickle_without_keys(agent)
    assert KEY.encode() not in sent
    monkeypatch.delenv("UPSTREAM_KEY")
    with pytest.raises(SetupError, match="UPSTREAM_KEY"):
        async with pickle.loads(sent).ready():
            pass


@pytest.mark.docker
async def test_the_set_up_step_runs_once_and_only_it_has_a_network(tmp_path):
    interfaces = "grep -c eth0 /proc/net/dev || true"
    setup = f"# {tmp_path}\n{{ echo $RANDOM$RANDOM; {interfaces}; }} >/opt/installed"
    agent = CommandAgent(f"cat /opt/installed; {interfaces}", setup=setup)
    sandbox = DockerCodeExecToolProvider(base_image())
    try:
        job = await run_job(QUESTION, agent, tmp_path, sandbox=sandbox, epochs=2)
    finally:
        with engine() as client:
            client.images.remove((await agent.prepare_sandbox(sandbox)).image)
    [answer] = {trial.answer for trial in job.trials}
    assert answer.split()[1:] == ["1", "0"]


def test_a_set_up_step_fails_when_the_download_of_its_installer_does():
    assert subprocess.run([*RUN_SCRIPT, "(exit 22) | sh; true"], check=False).returncode == 22
