import json
import shlex

import pytest
from typer.testing import CliRunner

from roundpen.cli.app import app
from roundpen.clients.registry import EXAMPLE_MODELS
from tests.support.cli import roundpen
from tests.support.model_server import Fail, ModelServer

FLAGS = ["--reasoning-effort", "High", "--temperature", 0, "--max-tokens", 77, "--fallback-model", "spare"]
COMMANDS = [["run", "Go."], ["demo"], ["bench", "set.jsonl", "-o", "job"], ["doctor"]]


def only_the_spare_answers(body):
    return "yes" if body["model"] == "spare" else Fail(404)


def settings_of(requests):
    return [(r["model"], r["reasoning_effort"], r["temperature"], r["max_tokens"]) for r in requests]


def stored_in(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_the_flags_reach_the_model_and_its_fallback(command, tmp_path):
    (tmp_path / "set.jsonl").write_text('{"prompt": "Well?", "answer": "yes"}')
    with ModelServer(default=only_the_spare_answers) as server:
        roundpen(*command, "-m", "main", "--base-url", server.url, *FLAGS, cwd=tmp_path)
    assert settings_of(server.requests[:2]) == [("main", "high", 0, 77), ("spare", "high", 0, 77)]


def test_a_resumed_run_keeps_its_settings_unless_a_flag_replaces_them(tmp_path):
    with ModelServer(default=only_the_spare_answers) as server:
        first = roundpen("run", "Go.", "-m", "main", "--base-url", server.url, *FLAGS, "--json", cwd=tmp_path)
        again = roundpen(
            "resume", json.loads(first.stdout)["run_dir"], "More.", "--max-tokens", 5, cwd=tmp_path
        )
    assert ("Falling back to spare" in first.stderr, again.stdout) == (True, "yes\n")
    assert settings_of(server.requests[2:]) == [("main", "high", 0, 5), ("spare", "high", 0, 5)]


@pytest.mark.parametrize("command", [*COMMANDS, ["resume", "RUN"]], ids=lambda command: command[0])
@pytest.mark.parametrize(
    ("flag", "value"),
    [
        *(("--temperature", value) for value in ("-1", "nan", "inf", "0,7")),
        *(("--max-tokens", value) for value in ("0", "4k")),
        *(("--reasoning-effort", value) for value in ("", "3", "--json")),
        *(("--fallback-model", value) for value in (" ", "a,b")),
    ],
)
def test_a_bad_value_is_refused_with_its_flag(command, flag, value):
    done = CliRunner().invoke(app, [*command, flag, value])
    assert (done.exit_code, f"Invalid value for '{flag}'" in done.output) == (2, True)


def test_headers_are_sent_again_after_a_resume_but_never_stored(tmp_path):
    headers = {
        "X-Written": "s3cret-1",
        "X-Short": "s3cret",
        "X-Default": "${UNSET:-s3cret-2}",
        "X-Named": "${GATE}",
    }
    place = {"cwd": tmp_path, "env": {"GATE": "s3cret-3"}}
    with ModelServer(default="Done.") as server, ModelServer(default="Done.") as other:
        model = {"name": "m", "base_url": server.url, "headers": headers}
        (tmp_path / "a.json").write_text(json.dumps({"model": model}))
        run = json.loads(roundpen("run", "Go.", "--config", "a.json", "--json", **place).stdout)["run_dir"]
        roundpen("resume", run, "More.", **place)
        (tmp_path / "a.json").unlink()
        lost = roundpen("resume", run, "More.", **place)
        roundpen("resume", run, "Still more.", "--base-url", other.url, **place)
    sent = [[each[name] for name in headers] for each in server.headers]
    assert sent == [["s3cret-1", "s3cret", "s3cret-2", "s3cret-3"]] * 2
    assert (lost.returncode, "X-Written is not stored with the run" in lost.stderr) == (2, True)
    assert [name for name in headers if name in other.headers[0]] == []
    assert b"s3cret" not in stored_in(tmp_path / "runs")


def test_a_header_that_is_a_label_does_not_change_the_record_but_a_key_is_hidden(tmp_path):
    keys = {"Helicone-Auth": "s3cret-1", "X-Gate": "Bearer s3cret-2", "X-Long": "s3cret-3-0123456789abcdef"}
    labels = {"X-Team": "analytics", "HTTP-Referer": "https://shop.example/about", "X-Title": "Sales review"}
    task = f"Read analytics.csv for {', '.join(labels.values())}."
    (tmp_path / "analytics.csv").write_text("a\n1\n")
    script = [" ".join(keys.values()), Fail(400, "No team analytics")]
    with ModelServer(script) as server:
        model = {"name": "m", "base_url": server.url, "headers": keys | labels}
        (tmp_path / "a.json").write_text(json.dumps({"model": model}))
        first = roundpen("run", task, "-i", "analytics.csv", "--config", "a.json", "--json", cwd=tmp_path)
        again = roundpen("resume", json.loads(first.stdout)["run_dir"], "More.", cwd=tmp_path)
    said = [message["content"] for message in server.requests[1]["messages"]]
    assert said[1:3] == [task, "[key] Bearer [key] [key]"]
    assert "No team [key]" in again.stderr
    assert b"s3cret" not in stored_in(tmp_path / "runs")


@pytest.mark.parametrize(
    "typed",
    [["run", "It's due.", "-o", "out"], ["bench", "set.jsonl", "-o", "job"], ["doctor", "--max-tokens", "9"]],
    ids=lambda typed: typed[0],
)
def test_with_one_key_and_no_model_it_gives_the_command_to_try(typed, tmp_path):
    (tmp_path / "set.jsonl").write_text('{"prompt": "Well?", "answer": "yes"}')
    done = roundpen(*typed, cwd=tmp_path, env={"GEMINI_API_KEY": "s3cret"})
    command = shlex.split(done.stderr.partition("GEMINI_API_KEY is set, so try: ")[2])
    assert command == ["roundpen", typed[0], "--model", EXAMPLE_MODELS["GEMINI_API_KEY"], *typed[1:]]
    assert (done.returncode, "s3cret" in done.stderr) == (2, False)


@pytest.mark.parametrize(
    "env", [{"OPENAI_API_KEY": "k"}, {"OPENAI_BASE_URL": "http://127.0.0.1:1/v1"}], ids=["keys", "gateway"]
)
def test_it_gives_no_command_when_the_provider_is_in_doubt(env, tmp_path):
    done = roundpen("run", "Go.", cwd=tmp_path, env={"GEMINI_API_KEY": "k"} | env)
    assert (done.returncode, "Name a model" in done.stderr, "so try" in done.stderr) == (2, True, False)
