"""What every client does, through its real SDK."""

import asyncio
import json
import pickle
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import anyio
import pytest
from pydantic import BaseModel

import roundpen
from roundpen import (
    AssistantMessage,
    ContextOverflowError,
    Image,
    ModelError,
    Request,
    RoundpenWarning,
    SystemMessage,
    ToolMessage,
    ToolSpec,
    UserMessage,
)
from tests.support.anthropic_server import AnthropicServer
from tests.support.model_server import Fail, ModelServer, Say, call, usage
from tests.support.responses_server import ResponsesServer
from tests.support.waiting import until

KEY = "sk-planted-0123456789"
HELLO = [SystemMessage(content="Be brief."), UserMessage(content="Hello")]
SHELL = ToolSpec(
    name="shell",
    description="Run a command.",
    parameters={"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]},
)


@dataclass
class Route:
    model: str
    server_type: type
    reasoning: dict

    def client(self, server, **options):
        url = server.origin if self.server_type is AnthropicServer else server.url
        return roundpen.create_client(self.model, **{"base_url": url, "retry_delays": [0, 0], **options})


THOUGHT = "First I should look at the files."
FIELD = {"reasoning_content": THOUGHT}
ITEM = {
    "type": "reasoning",
    "id": "rs_1",
    "summary": [{"type": "summary_text", "text": THOUGHT}],
    "encrypted_content": "b3BhcXVl",
}
BLOCKS = [
    {"type": "thinking", "thinking": THOUGHT, "signature": "c2lnbmVk"},
    {"type": "redacted_thinking", "data": "aGlkZGVu"},
]
ROUTES = {
    "chat": Route("openai/gpt-4o", ModelServer, FIELD),
    "responses": Route("responses/gpt-4o", ResponsesServer, {"reasoning": [ITEM]}),
    "litellm-openai": Route("litellm/openai/gpt-4o", ModelServer, FIELD),
    "litellm-anthropic": Route("anthropic/claude-haiku-4-5", AnthropicServer, {"reasoning": BLOCKS}),
    "aisuite": Route("aisuite/openai:gpt-4o", ModelServer, FIELD),
}


@pytest.fixture(params=ROUTES)
def route(request):
    return ROUTES[request.param]


@pytest.fixture
def server(route):
    with route.server_type() as server:
        yield server
    assert server.rejected == []


@pytest.fixture(params=["whole", "streamed"])
def client(request, route, server):
    return route.client(server, stream=request.param == "streamed")


def results(message, **fields):
    return [ToolMessage(call_id=c.id, name=c.name, content="a.csv", **fields) for c in message.tool_calls]


async def test_a_reply_has_text_tokens_latency_and_cost(client, server):
    server.script.append(Say("Grüße, 世界", delay=0.01))
    reply = await client.generate(Request(HELLO))
    assert (reply.message.content, reply.finish_reason) == ("Grüße, 世界", "stop")
    assert (reply.usage.input_tokens, reply.usage.output_tokens, reply.usage.calls) == (80, 20, 1)
    assert reply.latency >= 0.01
    assert reply.usage.cost == pytest.approx({"gpt": 400e-6, "cla": 180e-6}[server.requests[0]["model"][:3]])
    assert client.context_window == {"gpt": 128_000, "cla": 200_000}[server.requests[0]["model"][:3]]


async def test_text_arrives_in_pieces_without_the_thinking(route, server):
    server.script.append("<think>Let me see.</think>\nThe answer comes in several pieces.")
    pieces = []
    reply = await route.client(server).generate(Request(HELLO, on_text=pieces.append))
    assert len(pieces) > 1
    assert "".join(pieces) == reply.message.content == "The answer comes in several pieces."
    assert reply.message.reasoning == "Let me see."


async def test_calls_and_reasoning_go_back_unchanged_after_being_stored(route, client, server):
    calls = [call("shell", command="ls -l 'é'"), call("shell", command="pwd")]
    server.script += [Say("Looking.", calls=calls, extra=route.reasoning), "Done."]
    reply = await client.generate(Request(HELLO, tools=[SHELL]))
    message = AssistantMessage.model_validate_json(reply.message.model_dump_json())
    assert [c.arguments for c in message.tool_calls] == [{"command": "ls -l 'é'"}, {"command": "pwd"}]
    assert (message.content, message.reasoning, reply.finish_reason) == ("Looking.", THOUGHT, "tool_calls")

    await client.generate(Request([*HELLO, message, *results(message)], tools=[SHELL]))
    sent = server.requests[1]
    if route.server_type is ResponsesServer:
        assert sent["input"][2] == ITEM
    elif route.server_type is AnthropicServer:
        assert sent["messages"][1]["content"][:2] == BLOCKS
    else:
        assert sent["messages"][2]["reasoning_content"] == THOUGHT
    assert "Run a command." in json.dumps(sent["tools"])


async def test_cached_tokens_are_priced_once(route, server):
    billed = usage(1000, 10, prompt_tokens_details={"cached_tokens": 900})
    server.default = Say("Hi", usage=billed)
    for stream in (False, True):
        client = route.client(server, stream=stream, prices={"input": 10, "cached": 1, "output": 100})
        used = (await client.generate(Request(HELLO))).usage
        assert (used.input_tokens, used.cached_tokens) == (1000, 900)
        assert used.cost == pytest.approx((100 * 10 + 900 * 1 + 10 * 100) / 1e6)


async def test_a_reply_that_is_cut_off_says_so(client, server):
    server.script.append(Say("The ans", finish_reason="length"))
    assert (await client.generate(Request(HELLO))).finish_reason == "length"


async def test_transient_failures_are_retried(client, server):
    server.script += [Fail(429), Say("Never heard to its end. " * 20, drop=True), "Hi"]
    assert (await client.generate(Request(HELLO))).message.content == "Hi"
    assert len(server.requests) == 3


async def test_the_sdk_adds_no_retries_of_its_own(client, server):
    server.default = Fail(503, "Overloaded")
    with pytest.raises(ModelError, match=r"HTTP 503 after 3 attempts: .*Overloaded"):
        await client.generate(Request(HELLO))
    assert len(server.requests) == 3


async def test_retry_after_replaces_the_delay(route, server):
    server.script += [Fail(429, headers={"Retry-After": "0.05"}), "Hi"]
    reply = await route.client(server, retry_delays=[1000]).generate(Request(HELLO))
    assert reply.latency >= 0.05


@pytest.mark.parametrize("failure", [Fail(400, "Bad"), Fail(429, "No credit", code="insufficient_quota")])
async def test_lasting_failures_are_not_retried(route, server, failure):
    server.default = failure
    with pytest.raises(ModelError, match=failure.error["message"]):
        await route.client(server).generate(Request(HELLO))
    assert len(server.requests) == 1


async def test_overflow_has_the_servers_figures(client, server):
    server.script.append(Fail(400, "prompt is too long: 5000 tokens > 4096 maximum"))
    with pytest.raises(ContextOverflowError) as caught:
        await client.generate(Request(HELLO))
    assert (caught.value.context_window, caught.value.prompt_tokens) == (4096, 5000)


async def test_the_key_is_sent_and_never_shown(route, server):
    server.script.append(Fail(401, f"Incorrect API key provided: {KEY}"))
    client = route.client(server, api_key=KEY)
    with pytest.raises(ModelError, match="Check the API key") as caught:
        await client.generate(Request(HELLO))
    assert KEY in str(server.headers[0])
    assert KEY not in "".join(traceback.format_exception(caught.value)) + repr(client)


async def test_headers_are_sent_and_never_shown(route, server):
    server.script.append(Fail(403, f"The gateway does not know {KEY}"))
    client = route.client(server, headers={"X-Gateway": f"Bearer {KEY}\n"})
    with pytest.raises(ModelError, match="does not know") as caught:
        await client.generate(Request(HELLO))
    assert server.headers[0].get_all("X-Gateway") == [f"Bearer {KEY}"]
    shown = [*traceback.format_exception(caught.value), repr(client), json.dumps(client.describe())]
    assert KEY not in "".join(shown) + json.dumps(server.requests)


@pytest.mark.parametrize(
    ("value", "echoed"), [("abc123", "abc123"), (f"sid={KEY}; theme=dark", KEY), (f"Bearer {KEY}", KEY)]
)
async def test_no_part_of_a_secret_header_is_shown(value, echoed):
    with ModelServer([Fail(401, f"bad token {echoed}")]) as server, pytest.raises(ModelError) as caught:
        await server.client(headers={"X-Gateway-Key": value}).generate(Request(HELLO))
    assert "bad token [key]." in str(caught.value)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "model", [*(route.model for route in ROUTES.values()), "litellm/groq/m", "litellm/together_ai/m"]
)
async def test_keys_and_headers_follow_a_redirect_only_within_their_server(model, stream):
    route = next((each for each in ROUTES.values() if each.model == model), Route(model, ModelServer, {}))
    with route.server_type() as first, route.server_type(["Hi"]) as second:
        first.script += [Fail(307, headers={"Location": to + first.route}) for to in ("", second.origin)]
        client = route.client(first, api_key=KEY, headers={"X-Team": KEY}, stream=stream)
        assert (await client.generate(Request(HELLO))).message.content == "Hi"
    assert [str(headers).count(KEY) for headers in first.headers + second.headers] == [2, 2, 0]


async def test_a_reply_names_its_model_and_provider(route, server):
    server.default = "Hi"
    client = route.client(server)
    reply = await client.generate(Request(HELLO))
    provider = "anthropic" if route.server_type is AnthropicServer else "openai"
    assert (reply.model, reply.provider) == (client.model_slug, provider)


async def test_a_description_has_the_settings_and_outlasts_what_the_client_learns(route, server):
    server.script += [Fail(400, "This model does not support image input"), "Hi"]
    client = route.client(server, temperature=0, api_key=KEY)
    before = client.describe()
    with pytest.warns(RoundpenWarning):
        await client.generate(Request([UserMessage(content="Look", images=[Image(data=b"picture")])]))
    assert client.describe() == before != route.client(server, temperature=1).describe()
    assert KEY not in json.dumps([before, route.client(server, extra_body={"api_key": KEY}).describe()])


async def test_a_providers_key_does_not_go_to_another_server(route, server, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, KEY)
    server.script.append("Hi")
    await route.client(server).generate(Request(HELLO))
    assert KEY not in str(server.headers[0])


async def test_sampling_is_sent_only_when_set(route, server):
    server.default = "Hi"
    await route.client(server).generate(Request(HELLO))
    await route.client(server, temperature=0, max_tokens=77).generate(Request(HELLO))
    plain, tuned = server.requests
    assert not {"temperature", "top_p", "frequency_penalty", "presence_penalty", "reasoning_effort"} & set(
        plain
    )
    assert tuned["temperature"] == 0
    assert [tuned[name] for name in tuned if name.startswith("max_")] == [77]


async def test_a_response_format_is_passed_on(route, server):
    class Verdict(BaseModel):
        is_guilty: bool

    server.default = '{"is_guilty": true}'
    reply = await route.client(server).generate(Request(HELLO, response_format=Verdict))
    assert "is_guilty" in json.dumps(server.requests[0])
    assert roundpen.extract_json(reply, Verdict).is_guilty


async def test_images_are_sent_until_the_server_refuses_them(route, server):
    server.script += [
        call("shell", command="plot"),
        Fail(400, "This model does not support image input"),
        "A",
        "B",
    ]
    client = route.client(server)
    message = (await client.generate(Request(HELLO, tools=[SHELL]))).message
    request = Request([*HELLO, message, *results(message, images=[Image(data=b"picture")])], tools=[SHELL])
    with pytest.warns(RoundpenWarning, match="takes no images.*does not support image input"):
        assert (await client.generate(request)).message.content == "A"
    assert (await client.generate(request)).message.content == "B"
    assert ["cGljdHVyZQ==" in json.dumps(body) for body in server.requests[1:]] == [True, False, False]
    assert "cannot see images" in json.dumps(server.requests[-1])
    assert not client.supports_images


async def test_text_tool_calling_sends_no_tools(route, server):
    server.script += ["```bash\nls\n```", "One file."]
    client = route.client(server, tool_calling="text")
    message = (await client.generate(Request(HELLO, tools=[SHELL]))).message
    assert [(c.name, c.arguments) for c in message.tool_calls] == [("shell", {"command": "ls"})]
    await client.generate(Request([*HELLO, message, *results(message)], tools=[SHELL]))
    assert not any(body.get("tools") for body in server.requests)
    assert r"```bash\nls\n```" in json.dumps(server.requests[1])


async def test_a_call_can_be_cancelled(client, server):
    server.script += [Say("Late", delay=1000), "Hi"]
    async with client.connected():
        async with anyio.create_task_group() as group:
            group.start_soon(client.generate, Request(HELLO))
            await until(lambda: server.requests)
            group.cancel_scope.cancel()
        assert (await client.generate(Request(HELLO))).message.content == "Hi"


async def test_an_error_in_on_text_comes_out_as_itself(route, server):
    def on_text(piece):
        raise ConnectionError("the caller's own")

    server.default = "Hi"
    with pytest.raises(ConnectionError, match="the caller's own"):
        await route.client(server).generate(Request(HELLO, on_text=on_text))
    assert len(server.requests) == 1


def test_one_client_serves_many_tasks_loops_and_threads(route, server):
    server.default = lambda body: json.dumps(body).partition("<<")[2].partition(">>")[0]
    client = route.client(server)

    async def ask(name):
        requests = [Request([UserMessage(content=f"<<{name}{n}>>")]) for n in range(3)]
        return [reply.message.content for reply in await asyncio.gather(*map(client.generate, requests))]

    with ThreadPoolExecutor(2) as pool:
        answers = list(pool.map(lambda name: asyncio.run(ask(name)), "abcd"))
    assert answers == [[f"{name}{n}" for n in range(3)] for name in "abcd"]


async def test_a_client_in_use_pickles_without_a_key_from_the_environment(route, server, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    server.default = "Hi"
    client = route.client(server, api_key_env="MY_KEY")
    async with client.connected():
        await client.generate(Request(HELLO))
        pickled = pickle.dumps(client)
    assert KEY.encode() not in pickled
    await pickle.loads(pickled).generate(Request(HELLO))
    assert KEY in str(server.headers[1])


async def test_a_history_with_calls_can_be_sent_without_tools(route, server):
    server.script += [call("shell", command="ls"), "A summary."]
    client = route.client(server)
    message = (await client.generate(Request(HELLO, tools=[SHELL]))).message
    reply = await client.generate(Request([*HELLO, message, *results(message), HELLO[1]]))
    assert reply.message.content == "A summary."


async def test_the_client_drives_a_whole_sandboxed_run(route, server, tmp_path):
    (tmp_path / "numbers.txt").write_text("19 23")
    code = "total = sum(map(int, open('numbers.txt').read().split()))\n"
    code += "print(total, file=open('sum.txt', 'w'))\ntotal * 1001"
    server.script += [
        Say(calls=[call("python", code=code)], extra=route.reasoning),
        call("finish", answer="Summed.", paths=["sum.txt"]),
    ]
    agent = roundpen.Agent(route.client(server), "adder")
    async with agent.session(input_files=tmp_path / "numbers.txt", output_dir=tmp_path / "out") as session:
        result = await session.run("Add the numbers.")
    assert (result.status, result.answer, result.usage.input_tokens) == ("finished", "Summed.", 160)
    assert (tmp_path / "out/sum.txt").read_text() == "42\n"
    assert "42042" in json.dumps(server.requests[1])
    assert THOUGHT in json.dumps(server.requests[1])
