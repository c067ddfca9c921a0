import pytest

from roundpen import Agent, FallbackClient, RoundpenWarning, SetupError, load_config
from roundpen.bench import load_tasks, run_job
from roundpen.bench.run.dask import pickle_without_keys
from tests.support.model_server import Fail, ModelServer


def main_fails_on_b(body):
    return Fail(404) if (body["model"], body["messages"][-1]["content"]) == ("main", "b") else "yes"


def as_config(server, spare):
    headers = {"X-Gate": "s3cret"}
    fallbacks = [{"name": spare, "headers": headers}]
    return {
        "name": "a",
        "model": {"name": "main", "base_url": server.url, "headers": headers, "fallbacks": fallbacks},
    }


def as_object(server, spare):
    clients = [server.client(name, headers={"X-Gate": "s3cret"}) for name in ("main", spare)]
    return Agent(FallbackClient(clients), "a")


@pytest.mark.parametrize("agent", [as_config, as_object])
async def test_a_job_says_where_a_fallback_answered_and_notices_another_one(agent, questions, tmp_path):
    tasks = load_tasks(questions(*({"id": name, "prompt": name, "answer": "yes"} for name in "ab")))
    with ModelServer(default=main_fails_on_b) as server:
        with pytest.warns(RoundpenWarning, match="Falling back"):
            job = await run_job(tasks, agent(server, "spare"), tmp_path / "job")
        with pytest.raises(SetupError, match=r"has changed.*fallbacks"):
            await run_job(tasks, agent(server, "other"), tmp_path / "job")
    assert job.warnings == ["b: The fallback model spare gave 1 of the replies in place of main."]
    assert [path for path in job.path.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()] == []


def test_only_the_name_of_a_headers_variable_goes_through_a_cluster():
    with ModelServer() as server:
        for agent in (load_config(as_config(server, "spare")), as_object(server, "spare")):
            with pytest.raises(SetupError, match="header's value"):
                pickle_without_keys(agent)
    assert b"${GATE}" in pickle_without_keys(load_config({"model": {"headers": {"X-Gate": "${GATE}"}}}))
