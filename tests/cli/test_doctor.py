import json
import re

import pytest

from tests.support.cli import roundpen
from tests.support.model_server import Fail, ModelServer, Say, call


def test_it_says_what_works_and_never_prints_a_key(tmp_path):
    done = roundpen("doctor", cwd=tmp_path, env={"OPENAI_API_KEY": "sk-secret"})
    assert done.returncode == 0
    assert "ok local sandbox Isolated by bubblewrap" in " ".join(done.stdout.split())
    assert "memory_mb:" in done.stdout
    assert ("OPENAI_API_KEY" in done.stdout, "sk-secret" in done.stdout) == (True, False)


def test_with_no_sandbox_it_fails_and_gives_the_fix(tmp_path):
    done = roundpen(
        "doctor", cwd=tmp_path, env={"PATH": str(tmp_path), "DOCKER_HOST": f"unix://{tmp_path}/none.sock"}
    )
    assert done.returncode == 1
    assert "install bubblewrap" in " ".join(done.stdout.split())


ASK = call("get_code", door="front")
ASK_IN_TEXT = f"```tool\n{json.dumps({'name': 'get_code', 'arguments': {'door': 'front'}})}\n```"


def repeat_the_result(body):
    return f"It is: {body['messages'][-1]['content']}"


def try_model(script, *flags, cwd):
    with ModelServer(script) as server:
        no_docker = {"DOCKER_HOST": f"unix://{cwd}/none.sock"}  # which saves starting a container
        done = roundpen("doctor", "--model", "m", "--base-url", server.url, *flags, cwd=cwd, env=no_docker)
    assert (server.rejected, list(server.script)) == ([], [])
    return done.returncode, " ".join(done.stdout.split())


@pytest.mark.parametrize(("mode", "first"), [("native", ASK), ("text", ASK_IN_TEXT)])
def test_a_model_passes_when_it_calls_a_tool_and_reads_the_result(mode, first, tmp_path):
    status, said = try_model([first, repeat_the_result], "--tool-calling", mode, cwd=tmp_path)
    assert (status, "ok model It called a tool and read the result, for 200 tokens" in said) == (0, True)


@pytest.mark.parametrize(
    ("script", "advice"),
    [
        (["Hello!"], "called no tool. It said: 'Hello!'. Try --tool-calling text"),
        ([call("get_code", '{"do')], "wrong tool call"),
        ([Say("", finish_reason="length")], "Raise --max-tokens"),
        (
            [Fail(400, "No 'door'", code="tool_use_failed")],
            "could not parse the model's tool call: No 'door'",
        ),
        ([Say("", finish_reason="abort")], "ended the reply early: abort"),
        ([ASK, "It is 7."], "did not repeat its result"),
        ([ASK, Fail(400, "No role 'tool'")], "No role 'tool'"),
        ([Fail(401)], "API key"),
    ],
)
def test_a_model_that_fails_gets_advice(script, advice, tmp_path):
    status, said = try_model(script, cwd=tmp_path)
    assert status == 1
    assert advice in said


def test_a_fallback_is_tried_even_though_the_first_model_works(tmp_path):
    status, said = try_model([ASK, repeat_the_result, Fail(404)], "--fallback-model", "spare", cwd=tmp_path)
    assert (status, "ok model" in said, "Calling spare no model" in said) == (1, True, True)


def test_no_model_is_called_unless_one_is_asked_for(tmp_path):
    with ModelServer() as server:
        done = roundpen("doctor", cwd=tmp_path, env={"ROUNDPEN_MODEL": "m", "OPENAI_BASE_URL": server.url})
        unnamed = roundpen("doctor", "--base-url", server.url, cwd=tmp_path)
    assert (done.returncode, unnamed.returncode, server.requests) == (0, 2, [])


@pytest.mark.docker
def test_it_names_the_engine_and_says_whether_it_is_rootless(tmp_path):
    said = " ".join(roundpen("doctor", cwd=tmp_path).stdout.split())
    assert re.search(
        r"ok Docker (Docker|Podman) \d\S+, (as root|rootless), with the runtime \S+ Limits: ", said
    )
