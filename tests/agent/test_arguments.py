"""A wrong argument is named at once, and a client of the user's own needs only the documented members."""

from decimal import Decimal
from types import MappingProxyType

import httpx
import numpy as np
import pytest

from roundpen import (
    Agent,
    AssistantMessage,
    Budget,
    ChatCompletionsClient,
    DockerCodeExecToolProvider,
    E2BCodeExecToolProvider,
    LLMClient,
    LocalCodeExecToolProvider,
    Reply,
    SetupError,
    Tool,
)
from roundpen.testing import ScriptedClient
from tests.support.model_server import ModelServer

CLIENT = ScriptedClient(["Done."])
MAKERS = {
    "agent": lambda **given: Agent(CLIENT, "a", tools=[], **given),
    "session": lambda **given: Agent(CLIENT, "a", tools=[]).session(**given),
    "tool": lambda **given: Tool(
        **{"name": "t", "description": "", "parameters": None, "executor": print} | given
    ),
    "client": lambda **given: ChatCompletionsClient("m", **{"base_url": "http://127.0.0.1:1"} | given),
    "local": LocalCodeExecToolProvider,
    "docker": DockerCodeExecToolProvider,
    "e2b": E2BCodeExecToolProvider,
    "budget": Budget,
}


@pytest.mark.parametrize(
    ("maker", "name", "value"),
    [
        ("agent", "system_prompt", ["Be brief."]),
        ("agent", "context_summarization_cutoff", None),
        ("agent", "finish_tool", print),
        ("agent", "finish_tool", "finish"),
        ("agent", "redaction", "all"),
        ("session", "output_dir", ["out"]),
        ("session", "input_files", 3),
        ("session", "input_files", [3]),
        ("session", "max_depth", None),
        ("session", "max_children", "2"),
        ("session", "runs_dir", True),
        ("tool", "description", None),
        ("tool", "executor", "print"),
        ("client", "api_key", 12345678),
        ("client", "extra_body", "seed=1"),
        ("client", "base_url", 8000),
        ("local", "timeout", None),
        ("local", "env", None),
        ("local", "mounts", 3),
        ("local", "python", 3.12),
        ("docker", "build_timeout", None),
        ("e2b", "api_key", 12345678),
        ("budget", "cost", "5"),
        ("budget", "cost", Decimal("1.5")),
        ("docker", "memory_mb", np.int64(2048)),
    ],
)
def test_a_wrong_argument_is_named(maker, name, value):
    with pytest.raises(SetupError, match=name) as refusal:
        MAKERS[maker](**{name: value})
    assert "12345678" not in str(refusal.value)


@pytest.mark.parametrize(
    ("maker", "name", "value"),
    [
        ("budget", "tokens", 1e6),
        ("budget", "seconds", float("inf")),
        ("docker", "memory_mb", 1.5 * 1024),
        ("local", "env", {"THREADS": 2}),
        ("local", "preload", {"json"}),
        ("agent", "run_sync_in_thread", 0),
    ],
)
def test_a_value_of_a_neighbouring_type_is_kept_as_it_is(maker, name, value):
    assert getattr(MAKERS[maker](**{name: value}), name) is value


def test_numbers_from_numpy_and_other_kinds_of_url_and_mapping_work(tmp_path):
    with ModelServer(["Done."]) as server:
        options = {"temperature": np.float64(0.5), "extra_body": MappingProxyType({"seed": 1})}
        agent = Agent(ChatCompletionsClient("m", base_url=httpx.URL(server.url), **options), "a", tools=[])
        result = agent.run_sync(
            "Go.", runs_dir=tmp_path, max_children=np.int64(4), max_depth=np.inf, redaction=""
        )
    assert (result.answer, server.requests[0]["temperature"], server.requests[0]["seed"]) == ("Done.", 0.5, 1)


class Own:
    model_slug, context_window = "own", 8000

    async def generate(self, request):
        return Reply(message=AssistantMessage(content="Done."))


class Subclass(LLMClient):
    def __init__(self):
        self.model_slug, self.context_window = "own", 8000

    generate = Own.generate


def own(**members):
    return type("Mine", (Own,), members)()


async def is_connected(self):
    return True


@pytest.mark.parametrize(
    "client",
    [
        Subclass(),
        own(connected=True, _secrets={"a": "b"}),
        own(connected=is_connected, describe=lambda self, image: "A horse."),
        own(connected=lambda self: True, describe=lambda self: "A model."),
    ],
)
def test_a_client_may_use_the_optional_names_for_its_own_ends(client, tmp_path):
    assert Agent(client, "a", tools=[]).run_sync("Go.", runs_dir=tmp_path).answer == "Done."


def test_a_client_that_lacks_a_member_is_told_which():
    with pytest.raises(SetupError, match="needs a model_slug"):
        Agent(type("Mine", (), {"generate": Own.generate})(), "a", tools=[])
    with pytest.raises(SetupError, match="Mine needs a context_window"):
        Agent(own(context_window=None), "a", tools=[]).run_sync("Go.")


def test_a_client_that_returns_text_is_asked_for_a_reply():
    async def generate(self, request):
        return "Done."

    result = Agent(own(generate=generate), "a", tools=[]).run_sync("Go.")
    assert "Mine.generate returned a str. It must return a Reply" in result.error


def test_a_subclass_is_built_from_a_config():
    class Analyst(Agent):
        pass

    assert type(Analyst.from_config({"name": "a", "sandbox": False}, client=CLIENT)) is Analyst


def test_a_text_that_says_false_does_not_turn_a_setting_on():
    with pytest.raises(SetupError, match="allow_new_privileges must be True or False"):
        DockerCodeExecToolProvider(allow_new_privileges="false")
