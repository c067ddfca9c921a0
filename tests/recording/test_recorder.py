import asyncio
import errno
import hashlib
import os
import stat

import anyio
import pytest

from roundpen import Agent, ChatCompletionsClient, InputNotFoundError, RoundpenWarning, SetupError
from roundpen.agent.sessions import recorder_of
from roundpen.core.events import NetworkRefused
from roundpen.recording import checkpointer
from roundpen.recording.recorder import config_hash
from roundpen.runs.bundle import RunBundle
from roundpen.testing import call
from tests.support.agents import tree_of
from tests.support.runs import TASK, agent_of, events_of, lines_of, python, results_of, shell, team


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "numbers.txt").write_text("1\n2\n3\n")


def test_the_manifest_says_what_went_in_what_came_out_and_which_call_wrote_it(tmp_path):
    result = team()[0].run_sync(TASK, input_files="numbers.txt", output_dir="out", runs_dir="runs")
    bundle = RunBundle.open(result.run_dir)
    manifest, outputs = bundle.manifest, tree_of(tmp_path / "out")
    assert (manifest.format_version, manifest.status, manifest.model) == (1, "finished", "scripted")
    assert manifest.started_at < manifest.finished_at
    assert (manifest.sandbox["backend"], manifest.usage_by_agent) == ("local", result.usage_by_agent)
    assert {"python", "roundpen"} <= manifest.versions.keys()
    assert [(file.path, file.sha256) for file in manifest.inputs] == [
        ("numbers.txt", hashlib.sha256(b"1\n2\n3\n").hexdigest())
    ]
    assert {file.path: file.sha256 for file in manifest.outputs} == {
        name: hashlib.sha256(data).hexdigest() for name, data in outputs.items()
    }
    assert {file.path: (file.written_by.turn, file.written_by.tool) for file in manifest.outputs} == {
        "helper-1/notes.txt": (4, "helper"),
        "log.txt": (5, "shell"),
        "sub/listing.txt": (5, "shell"),
        "sub/word.txt": (5, "shell"),
        "total.txt": (6, "python"),
    }
    assert {name: path.read_bytes() for name, path in bundle.artifacts.items()} == outputs
    assert all(path.is_relative_to(tmp_path / "out") for path in result.files)
    assert stat.S_IMODE(result.run_dir.stat().st_mode) == 0o700
    assert os.listdir(result.run_dir / "checkpoints") == ["lead"]


def test_no_writer_is_named_once_there_is_no_time_to_look(monkeypatch):
    def run_out_of_time(request):
        monkeypatch.setattr(checkpointer.OverheadLimit, "has_room", False)
        return shell("echo 2 > a")

    result = agent_of(shell("echo 1 > a"), run_out_of_time, "Done.").run_sync(TASK, runs_dir="runs")
    assert [file.written_by for file in RunBundle.open(result.run_dir).manifest.outputs] == [None]


def test_the_config_hash_follows_the_settings():
    agents = [agent_of("Done."), agent_of("Done."), agent_of("Done.", system_prompt="Be brief.")]
    first, same, other = (
        RunBundle.open(agent.run_sync(TASK, runs_dir="runs").run_dir).manifest.config_hash for agent in agents
    )
    assert first == same != other


def test_the_config_hash_follows_the_settings_of_each_model_and_not_its_key():
    def hash_of(**settings):
        client = ChatCompletionsClient("mock", base_url="http://127.0.0.1:1/v1", **settings)
        return config_hash(agent_of(tools=[Agent(client, "child").to_tool()]))

    assert hash_of(temperature=0) == hash_of(temperature=0, api_key="another") != hash_of(temperature=1.5)


@pytest.mark.parametrize("rounds", range(1, 40, 3))
async def test_a_cancel_during_the_opening_releases_the_lock(rounds, tmp_path):
    agent = Agent(agent_of("Done.").client, "lead", tools=[])
    session = agent.session(runs_dir="runs")

    async def stay_open():
        async with session:
            await anyio.sleep_forever()

    task = asyncio.create_task(stay_open())
    for _ in range(rounds):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    for run_dir in tmp_path.glob("runs/*"):
        assert RunBundle.open(run_dir).manifest.status == "cancelled"
        async with agent.session(resume=run_dir) as resumed:
            assert (await resumed.run(TASK)).answer == "Done."


def test_with_no_output_folder_the_files_are_the_artifacts_and_old_runs_are_no_inputs(tmp_path):
    result = agent_of(shell("touch a"), "Done.").run_sync(TASK, runs_dir="runs")
    assert result.files == [result.run_dir / "artifacts/a"]
    second = agent_of(shell("find . -type f"), "Done.").run_sync(TASK, input_files=".", runs_dir="runs")
    assert results_of(second) == [f"./{tmp_path.name}/numbers.txt"]


def test_a_run_that_fails_in_set_up_has_a_manifest(tmp_path):
    with pytest.raises(InputNotFoundError):
        agent_of().run_sync(TASK, input_files="absent.csv", runs_dir="runs")
    manifest = RunBundle.open(*(tmp_path / "runs").iterdir()).manifest
    assert manifest.status == "error"
    assert "absent.csv" in manifest.error


def test_a_runs_folder_that_cannot_be_made_is_a_set_up_error():
    with pytest.raises(SetupError, match=r"Cannot write the run's record in .*: a file is in the way"):
        agent_of().run_sync(TASK, runs_dir="numbers.txt")


async def test_a_live_run_opens_with_its_usage_so_far():
    async with agent_of(shell("true"), "Done.").session(runs_dir="runs") as session:
        await session.step(TASK)
        manifest = RunBundle.open(session.run_dir).manifest
    assert (manifest.status, manifest.usage.calls) == ("running", 1)
    assert RunBundle.open(session.run_dir).manifest.status == "cancelled"


async def test_the_audit_log_has_each_call_and_refusal_with_its_span():
    script = [python("1 / 0"), shell("true"), call("nonsense"), shell("rm x")], "Done."
    agent = agent_of(*script, approve=lambda call: "rm" not in str(call.arguments))
    async with agent.session(runs_dir="runs") as session:
        await session.run(TASK)
        recorder_of(session)._audit(
            NetworkRefused(agent="lead", host="example.org", port=443, reason="not listed")
        )
    *calls, refusal = lines_of(session.run_dir / "audit.jsonl")
    assert [(line["agent"], line["tool"], line["arguments"], line["outcome"]) for line in calls] == [
        ("lead", "python", {"code": "1 / 0"}, "error"),
        ("lead", "shell", {"command": "true"}, "ok"),
        ("lead", "nonsense", {}, "invalid"),
        ("lead", "shell", {"command": "rm x"}, "refused"),
    ]
    assert (refusal["type"], refusal["host"], refusal["port"]) == ("network_refused", "example.org", 443)
    spans = [
        line["resourceSpans"][0]["scopeSpans"][0]["spans"][0]
        for line in lines_of(session.run_dir / "trace.jsonl")
    ]
    names = {(span["traceId"], span["spanId"]): span["name"] for span in spans}
    assert [names[line["trace_id"], line["span_id"]] for line in calls[:2]] == [
        "execute_tool python",
        "execute_tool shell",
    ]
    assert calls[0]["trace_id"] == RunBundle.open(session.run_dir).manifest.trace_id


def test_a_full_disk_stops_the_run_before_more_is_done_and_it_can_be_resumed(monkeypatch):
    write, room = os.write, [None]

    def write_while_there_is_room(fd, data):
        if room[0] is None or not os.readlink(f"/proc/self/fd/{fd}").endswith(".jsonl"):
            return write(fd, data)
        if not room[0]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        size, room[0] = room[0], 0
        return write(fd, data[:size])

    def fill_the_disk(request):
        room[0] = 20
        return shell("echo 2 >> a")

    monkeypatch.setattr(os, "write", write_while_there_is_room)
    with pytest.warns(RoundpenWarning, match="The record is incomplete"):
        result = agent_of(shell("echo 1 >> a"), fill_the_disk).run_sync(TASK, runs_dir="runs")
    assert result.status == "error"
    assert "No space left on device. Make room, then resume" in result.error
    assert result.files[0].read_text() == "1\n"
    assert len(events_of(result.run_dir, "model_replied")) == 1
    room[0] = None
    resumed = agent_of(None, shell("echo 2 >> a"), "Done.").run_sync(resume=result.run_dir)
    assert resumed.files[0].read_text() == "1\n2\n"
