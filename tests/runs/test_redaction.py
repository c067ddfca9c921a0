"""A marker is planted everywhere that content can be, and everything that is written is searched for it."""

import base64
import hashlib
import logging

import pytest

from roundpen import Agent, LocalCodeExecToolProvider, ModelError, SetupError, ToolCall
from roundpen.core.messages import AssistantMessage
from roundpen.recording.replay import transcript_to_replay
from roundpen.runs.bundle import RunBundle
from roundpen.testing import call
from tests.support import model_server
from tests.support.agents import tree_of
from tests.support.model_server import Fail, ModelServer
from tests.support.runs import agent_of, events_of, lines_of, python, shell

MARKER = "Marker7Q"
KEY = "sk-planted-0123456789"


def record_of(run_dir):
    return {name: data for name, data in tree_of(run_dir).items() if not name.startswith("artifacts/")}


def holding(text, run_dir):
    return {name.partition("/")[0] for name, data in record_of(run_dir).items() if text.encode() in data}


def run_with_marker(folder, name, **options):
    def fail(event):
        raise ValueError(repr(event))

    (folder / name).write_text(f"{MARKER}\n")
    signed = ToolCall(name="shell", arguments={"command": f"cat {name}"}, provider_data={MARKER: MARKER})
    child = agent_of(python(f"raise ValueError('{MARKER}')"), MARKER, name="child", system_prompt=MARKER)
    agent = agent_of(
        AssistantMessage(content=MARKER, reasoning=MARKER, tool_calls=[signed], provider_data={"a": MARKER}),
        python(f"kept = '{MARKER}'; open('out-{name}', 'wb').write(b'GIF8..' + kept.encode())"),
        call("view_image", path=f"out-{name}"),
        [ToolCall(name="python", malformed=f'{{"code": "{MARKER}'), call("nested", type={MARKER: [MARKER]})],
        call("child", task=MARKER),
        ModelError(f"The server said {MARKER}"),
        tools=[child.to_tool(description=MARKER)],
        sandbox=LocalCodeExecToolProvider(env={"WORD": MARKER}),
    )
    return agent.run_sync(
        MARKER, input_files=folder / name, runs_dir=folder / "runs", on_event=fail, **options
    )


def test_without_redaction_the_marker_is_found_in_every_file(tmp_path, caplog):
    run_dir = run_with_marker(tmp_path, "a.txt", trace_redaction="none").run_dir
    assert holding(MARKER, run_dir) == {
        "manifest.json",
        "events.jsonl",
        "audit.jsonl",
        "trace.jsonl",
        "checkpoints",
    }
    assert holding(base64.b64encode(MARKER.encode()).decode()[:8], run_dir) == {"events.jsonl"}
    assert MARKER in caplog.text


@pytest.mark.parametrize(("mode", "name"), [("metadata_only", "a.txt"), ("strict", f"{MARKER}.txt")])
def test_a_redacted_run_holds_no_content_and_says_why_it_cannot_go_on(mode, name, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "roundpen")
    result = run_with_marker(tmp_path, name, redaction=mode, trace_redaction="none")
    assert holding(MARKER, result.run_dir) == set()
    assert holding(base64.b64encode(MARKER.encode()).decode()[:8], result.run_dir) == set()
    assert "A listener failed" in caplog.text
    assert MARKER not in caplog.text
    assert MARKER.encode() in result.files[0].read_bytes()
    assert len(events_of(result.run_dir, "tool_finished")) == 7
    with pytest.raises(SetupError, match=f"cannot be resumed: it was recorded with redaction='{mode}'"):
        agent_of().session(resume=result.run_dir)
    with pytest.raises(SetupError, match="cannot be replayed"):
        transcript_to_replay(RunBundle.open(result.run_dir))


def test_metadata_keeps_names_keys_and_sizes_and_strict_only_hashes(tmp_path):
    agent = agent_of(shell("touch a.txt"), call("invented"), "Done.")
    kept, strict = (
        agent.run_sync("Go.", runs_dir=tmp_path, redaction=mode).run_dir
        for mode in ("metadata_only", "strict")
    )
    assert lines_of(kept / "audit.jsonl")[0]["arguments"] == {"command": "[redacted: 11 characters]"}
    assert RunBundle.open(kept).manifest.outputs[0].path == "a.txt"
    assert lines_of(strict / "audit.jsonl")[0]["tool"] == "shell"
    assert holding('"command":"', strict) == holding("invented", strict) == holding("a.txt", strict) == set()
    assert events_of(strict, "run_started")[0].task == f"sha256:{hashlib.sha256(b'Go.').hexdigest()}"


def test_traces_are_stricter_than_the_rest_by_default(tmp_path):
    assert "trace.jsonl" not in holding(MARKER, run_with_marker(tmp_path, "a.txt").run_dir)


@pytest.mark.parametrize("where", ["argument", "environment"])
def test_an_api_key_is_written_nowhere(where, tmp_path, monkeypatch):
    if where == "environment":
        monkeypatch.setenv("OTHER_API_KEY", KEY)
    script = [
        model_server.call(
            "python", code="import os; key = os.environ['K']; open('.leak', 'w').write(key); key"
        ),
        model_server.call("shell", command=f"export COPY={KEY}; echo fine > kept"),
        Fail(401, f"Bad key {KEY}"),
    ]
    with ModelServer(script) as server:
        client = server.client(api_key=KEY if where == "argument" else None)
        agent = Agent(client, "lead", tools=[LocalCodeExecToolProvider(env={"K": KEY})])
        run_dir = agent.run_sync(f"Use {KEY}", runs_dir=tmp_path, trace_redaction="none").run_dir
    assert holding(KEY, run_dir) == set()
    assert holding("[key]", run_dir) >= {"events.jsonl", "audit.jsonl", "trace.jsonl"}
    assert b"fine\n" in record_of(run_dir).values()


def test_the_strictest_mode_in_a_tree_holds_for_all_of_it(tmp_path):
    inner = agent_of(MARKER, name="inner", redaction="strict")
    child = agent_of(call("inner", task="Go."), "Done.", name="child", tools=[inner.to_tool()])
    lead = agent_of(call("child", task="Go."), "Done.", tools=[child.to_tool()], redaction="metadata_only")
    run_dir = lead.run_sync("Go.", runs_dir=tmp_path).run_dir
    assert (RunBundle.open(run_dir).manifest.redaction, holding(MARKER, run_dir)) == ("strict", set())


def test_an_unknown_mode_is_refused():
    with pytest.raises(SetupError, match="'metadata_only' or 'strict'"):
        agent_of().session(runs_dir="runs", redaction="all")
