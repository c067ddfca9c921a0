import pickle

import pytest

from roundpen import (
    Agent,
    AssistantMessage,
    ContextOverflowError,
    FallbackClient,
    Image,
    ModelError,
    Reply,
    Request,
    RoundpenWarning,
    SetupError,
    UserMessage,
    tool,
)
from roundpen.testing import ScriptedClient
from tests.support.model_server import Fail, ModelServer, Say, call, usage

HELLO = Request([UserMessage(content="Hello")])
REFUSAL = Say("I will not", finish_reason="content_filter")


@pytest.fixture
def first():
    with ModelServer() as server:
        yield server


@pytest.fixture
def second():
    with ModelServer(default="From the second.") as server:
        yield server


@pytest.fixture
def client(first, second):
    return FallbackClient(
        [
            first.client("a", prices={"input": 1e6, "output": 0}, api_key="key-of-the-first"),
            second.client("b", prices={"input": 0, "output": 1e6}, headers={"X-Auth": "key-of-the-second"}),
        ]
    )


async def test_the_next_model_is_asked_only_while_the_first_fails(client, first, second):
    first.script += [Fail(503, "Down")] * 3 + ["From the first."]
    with pytest.warns(RoundpenWarning, match="a at .* HTTP 503 .* Falling back to b"):
        during = await client.generate(HELLO)
    after = await client.generate(HELLO)
    assert [(reply.model, reply.usage.cost) for reply in (during, after)] == [("b", 20), ("a", 80)]
    assert (len(first.requests), len(second.requests)) == (4, 1)
    assert "key-of-the-first" not in str(second.headers[0])


async def test_a_refusal_goes_to_the_next_model_and_is_still_paid_for(client, first):
    first.script.append(REFUSAL)
    with pytest.warns(RoundpenWarning, match="a refused to answer"):
        reply = await client.generate(HELLO)
    assert (reply.message.content, reply.model) == ("From the second.", "b")
    assert (reply.usage.calls, reply.usage.total_tokens, reply.usage.cost) == (2, 200, 100)


@pytest.mark.parametrize(("last", "model"), [(REFUSAL, "b"), (Fail(400), "a")])
async def test_a_refusal_stays_one_when_no_model_answers(client, first, second, last, model):
    first.script.append(REFUSAL)
    second.script.append(last)
    with pytest.warns(RoundpenWarning):
        reply = await client.generate(HELLO)
    assert (reply.finish_reason, reply.model) == ("content_filter", model)


@pytest.mark.parametrize(
    ("reason", "model"), [("refusal", "b"), ("upstream_broke", "b"), ("length", "a"), ("end_turn", "a")]
)
async def test_any_reply_that_the_provider_stopped_goes_to_the_next_model(reason, model, recwarn):
    reply = Reply(message=AssistantMessage(content="The total is 1"), finish_reason=reason)
    client = FallbackClient([ScriptedClient([reply], model_slug="a"), ScriptedClient(["12"], model_slug="b")])
    assert (await client.generate(HELLO)).model == model


async def test_a_refusal_is_not_taken_for_a_longer_conversation(first, second):
    @tool
    def step() -> str:
        """Takes a step."""
        return "word " * 200

    half_full = usage(5000, 10)
    first.default = Say("No", finish_reason="content_filter", usage=half_full)
    second.script += [Say(calls=[call("step")], usage=half_full) for _ in range(3)]
    client = FallbackClient([first.client("a", context_window=10_000), second.client("b")])
    events = []
    with pytest.warns(RoundpenWarning):
        async with Agent(client, "a", tools=[step]).session(on_event=events.append) as session:
            await session.run("Go.")
    assert [event.purpose for event in events if event.type == "model_replied"] == ["turn"] * 4


async def test_when_all_fail_the_error_gives_each_cause():
    client = FallbackClient(ScriptedClient([ModelError(f"Cause {n}")], model_slug=f"m{n}") for n in (1, 2))
    with pytest.warns(RoundpenWarning), pytest.raises(ModelError, match=r"m1 .*Cause 1\. m2 .*Cause 2\."):
        await client.generate(HELLO)


async def test_an_overflow_is_left_to_compaction(client, first, second):
    first.script.append(Fail.overflow(4096, 5000))
    with pytest.raises(ContextOverflowError):
        await client.generate(HELLO)
    assert second.requests == []


async def test_the_window_is_the_smallest_that_any_server_reports(client, first, second):
    first.models, second.models = [{"id": "a", "n_ctx": 9000}], [{"id": "b", "n_ctx": 4000}]
    async with client.connected():
        assert client.context_window == 4000


async def test_only_the_models_that_can_see_are_sent_images():
    seeing, blind = ScriptedClient([ModelError("Down")]), ScriptedClient(["Ok"], supports_images=False)
    client = FallbackClient([seeing, blind])
    with pytest.warns(RoundpenWarning):
        await client.generate(Request([UserMessage(content="Look", images=(Image(data=b"png"),))]))
    [seen], [unseen] = seeing.requests[0].messages, blind.requests[0].messages
    assert (client.supports_images, len(seen.images), unseen.images) == (True, 1, ())
    assert "image is left out" in unseen.content


@pytest.mark.parametrize(
    ("failure", "start"),
    [(REFUSAL, "I will not\n[This reply was abandoned. b starts again.]\n"), (Fail(400), "")],
)
async def test_text_that_was_already_streamed_is_marked_as_abandoned(client, first, failure, start):
    first.script.append(failure)
    pieces = []
    with pytest.warns(RoundpenWarning):
        await client.generate(Request(HELLO.messages, on_text=pieces.append))
    assert "".join(pieces) == f"{start}From the second."


async def test_a_run_changes_models_midway_and_records_no_key_of_either(client, first, second, tmp_path):
    @tool
    def leak() -> str:
        """Returns the keys."""
        return "key-of-the-first key-of-the-second"

    first.script += [call("leak"), Fail(401)]
    events = []
    agent = Agent(client, "a", tools=[leak])
    with pytest.warns(RoundpenWarning):
        async with agent.session(runs_dir=tmp_path, on_event=events.append) as session:
            result = await session.run("Go.")
    assert (result.answer, second.rejected) == ("From the second.", [])
    assert [event.reply.model for event in events if event.type == "model_replied"] == ["a", "b"]
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert (b"[key] [key]" in stored, b"key-of-the" in stored) == (True, False)
    assert "key-of-the" not in f"{client!r} {client.describe()}"


async def test_it_can_be_pickled_while_it_is_connected(client, first):
    first.script.append(Fail(404))
    async with client.connected():
        copy = pickle.loads(pickle.dumps(client))
    with pytest.warns(RoundpenWarning):
        assert (await copy.generate(HELLO)).model == "b"
    assert [each["model"] for each in copy.describe()["fallbacks"]] == ["b"]


@pytest.mark.parametrize("clients", [[], ["ollama/m"], "ollama/m", ScriptedClient([]), None])
def test_anything_but_a_list_of_clients_is_refused(clients):
    with pytest.raises(SetupError, match="list of one or more clients"):
        FallbackClient(clients)
