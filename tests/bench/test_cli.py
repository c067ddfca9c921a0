import json
import re
import signal
import threading
from urllib.parse import unquote

import pytest

from tests.support.model_server import Fail, ModelServer

SIX = [{"id": name, "prompt": name, "answer": "yes"} for name in "abcdef"]


def asked(body):
    return body["messages"][-1]["content"]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_job_goes_on_at_another_concurrency_but_not_with_another_model(
    roundpen, questions, tmp_path, stop
):
    stuck, released = threading.Event(), threading.Event()

    def reply(body):
        if asked(body) == "d" and not released.is_set():
            stuck.set()
            released.wait(60)
        return Fail(400) if asked(body) == "b" and not released.is_set() else "yes"

    with ModelServer(default=reply) as server:
        command = ["bench", questions(*SIX), "-o", "job", "--base-url", server.url, "--retries", 0, "--json"]
        with roundpen(*command, "--model", "m", "--concurrency", 1, start=True) as process:
            assert stuck.wait(60)
            process.send_signal(stop)
        released.set()
        assert process.returncode == {signal.SIGKILL: -9, signal.SIGINT: 130}[stop]
        assert len(list(tmp_path.glob("job/trials/*/*/*"))) == 3
        again = roundpen(*command, "--model", "m", "--concurrency", 3)
        assert sorted(map(asked, server.requests[4:])) == ["b", "d", "e", "f"]
        changed = roundpen(*command, "--model", "other")
    summary = json.loads(again.stdout)
    assert [summary[key] for key in ("trials", "passed", "failed", "errors", "mean_reward")] == [
        6,
        6,
        0,
        0,
        1,
    ]
    assert (again.returncode, changed.returncode) == (0, 2)
    assert "it has the agent m" in changed.stderr
    assert not (tmp_path / "job/.partial").exists()


def test_several_agents_are_scored_reported_and_compared(roundpen, questions, tmp_path):
    (tmp_path / "careful.yaml").write_text("model: big\nsystem_prompt: Take care.\nsandbox: false\n")
    (tmp_path / "hasty.yaml").write_text("model: small\nsandbox: false\n")

    def reply(body):
        return (
            Fail(400)
            if asked(body) == "c"
            else "yes"
            if body["model"] == "big" or asked(body) == "a"
            else "no"
        )

    with ModelServer(default=reply) as server:
        agents = [
            "--config",
            "careful.yaml",
            "--config",
            "hasty.yaml",
            "--base-url",
            server.url,
            "--temperature",
            0,
        ]
        done = roundpen("bench", questions(*SIX), "--limit", 3, "-o", "job", "--retries", 0, *agents)
    assert (done.returncode, {body["temperature"] for body in server.requests}) == (1, {0})
    assert re.search(r"Score +1\.000 +0\.500", done.stdout)
    assert "hasty: 1 of 3 trials ended in an error (1 in agent)" in done.stdout
    assert re.search(r"6/6 .*careful 1\.000", done.stderr)

    compared = roundpen("compare", "job", "job").stdout
    assert "over 2 paired tasks: -0.500" in compared
    assert "b: 1 to 0" in compared

    assert roundpen("report", "job", "-o", "pages/job.html").returncode == 0
    for page in (tmp_path / "job/report.html", tmp_path / "pages/job.html"):
        links = set(re.findall(r'href="([^"]+)"', page.read_text()))
        assert [(page.parent / unquote(link)).is_file() for link in links] == [True] * 6
    assert "part of the record" in roundpen("report", "job", "-o", "job/job.json").stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench nowhere -o job --agent nop", "nowhere does not exist"),
        ("bench starter -o job", "Name an agent"),
        ("bench starter -o job --agent orakel", "no agent 'orakel'"),
        ("bench starter -o job --agent nop --sandbox local", "runs in Docker"),
        (
            "bench starter -o job --agent nop --sandbox docker --network none",
            "no other sandbox, image or network",
        ),
        ("compare . .", "is not a job"),
    ],
)
def test_wrong_usage_is_a_message_and_status_2(roundpen, tmp_path, monkeypatch, arguments, message):
    monkeypatch.delenv("ROUNDPEN_MODEL", raising=False)
    done = roundpen(*arguments.split())
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (2, "", [])
    assert message in done.stderr


def test_the_results_say_why_an_answer_failed_and_what_was_kept_from_before(roundpen, questions, tmp_path):
    replies = {"a": "<b>Yes</b>.", "b": "eyes", "c": "yes"}
    with ModelServer(default=lambda body: replies.get(asked(body)) or Fail(404, "No such model.")) as server:
        command = ["bench", questions(*SIX), "-o", "job", "-m", "m", "--base-url", server.url, "--retries", 0]
        first, again = (roundpen(*command, "--agent", "nop") for _ in range(2))
    assert "m: 1 failed though the answer holds the expected text." in first.stdout
    assert (first.stdout.count("No such model"), "The same in 2 more." in first.stdout) == (1, True)
    assert "kept from before" not in first.stderr
    assert "Trials kept from before: 9 of 12." in again.stderr
    assert '>yes</td><td class="wraps">&lt;b&gt;Yes&lt;/b&gt;.<' in (tmp_path / "job/report.html").read_text()
    assert (tmp_path / "job/results.csv").read_text().splitlines()[1].endswith(",yes")
    assert json.loads(roundpen("compare", "job", "--json").stdout)["better"] == {"c": [0, 1]}
