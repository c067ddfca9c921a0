import json
import threading
from contextlib import suppress

import anyio
import httpx2
import pytest

from roundpen import Budget
from roundpen.gateway import gateway as gateway_module
from roundpen.gateway import server as server_module
from tests.gateway.requests import BODIES, CHAT, KEY, MESSAGES, NAMES, RESPONSES, SERVERS, ask
from tests.support.anthropic_server import AnthropicServer
from tests.support.model_server import Fail, ModelServer, Raw, Say
from tests.support.waiting import until

LONG = "word " * 200


async def statuses_at_once(run, count):
    async def one():
        statuses.append((await ask(run)).status_code)

    statuses = []
    async with anyio.create_task_group() as group:
        for _ in range(count):
            group.start_soon(one)
    return sorted(statuses)


async def test_a_refused_request_never_reaches_the_server(serving, monkeypatch):
    monkeypatch.setattr(server_module, "MAX_BODY", 1000)

    async def in_chunks():
        yield b" " * 2000

    async with serving(ModelServer(default="Yes.")) as run:
        replies = [
            await run.http.get("/models"),
            await run.http.post("/embeddings", json={}),
            await run.http.post("/responses/resp_1/cancel", json={}),
            await run.http.post(CHAT, json=BODIES[CHAT], headers={"x-api-key": "another"}),
            await run.http.post(CHAT, content=b"[" * 999),
            await run.http.post(CHAT, content=b'{"messages": [{"role": "user", "content": "\\ud800"}]}'),
            await ask(run, messages=[7]),
            await ask(run, stream=True, stream_options="all"),
            await ask(run, user="x" * 2000),
            await run.http.post(CHAT, content=in_chunks()),
            await ask(run, RESPONSES, tools=[{"type": "web_search"}]),
        ]
    assert [reply.status_code for reply in replies] == [404, 404, 404, 401, 400, 400, 400, 400, 413, 413, 400]
    assert "web_search" in replies[-1].json()["error"]["message"]
    assert (run.server.requests, run.gateway.error, run.gateway.usage.calls) == ([], None, 0)
    assert "no POST /v1/embeddings" in run.gateway.warnings[0]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (CHAT, {"max_tokens": 9, "reasoning_effort": "low", "max_completion_tokens": None}),
        (RESPONSES, {"max_output_tokens": 9, "reasoning": {"effort": "low"}, "store": False}),
        (MESSAGES, {"max_tokens": 9, "output_config": {"effort": "low"}}),
    ],
)
async def test_the_users_settings_replace_the_agents(serving, path, expected):
    settings = {"temperature": 0, "max_tokens": 9, "reasoning_effort": "low"}
    async with serving(SERVERS[path](["Yes."]), NAMES[path], **settings) as run:
        own = {"max_completion_tokens": 500} if path == CHAT else {}
        headers = {"OpenAI-Project": "theirs"}
        await run.http.post(path, json=BODIES[path] | own | {"temperature": 1}, headers=headers)
    [request] = run.server.requests
    assert {name: request.get(name) for name in expected} == expected
    assert (request["temperature"], run.server.headers[0]["OpenAI-Project"]) == (0, None)


async def test_the_users_effort_replaces_one_that_a_message_sets(serving):
    """Claude Code sets it in both places."""
    own = {"output_config": {"effort": "medium"}}
    messages = [{"role": "user", "content": "Hello."} | own]
    async with serving(AnthropicServer(["Yes."]), NAMES[MESSAGES], reasoning_effort="low") as run:
        await ask(run, MESSAGES, messages=messages, **own)
    [request] = run.server.requests
    assert request["output_config"] == request["messages"][0]["output_config"] == {"effort": "low"}


async def test_codexs_tool_search_and_its_messages_between_agents_are_passed_on_and_recorded(serving):
    def namespace(tool):
        return [{"type": "namespace", "name": "all", "tools": [{"type": "function", "name": tool}]}]

    report = [
        {"type": "input_text", "text": "Done."},
        {"type": "encrypted_content", "encrypted_content": "x"},
    ]
    items = [
        {"type": "additional_tools", "role": "developer", "tools": namespace("wait")},
        {"type": "tool_search_call", "call_id": "a", "arguments": {"query": "spawn"}},
        {"type": "tool_search_output", "call_id": "a", "tools": namespace("spawn")},
        {"type": "agent_message", "author": "/root/sub", "recipient": "/root", "content": report},
    ]
    server = SERVERS[RESPONSES](["Yes."])
    server.check = lambda body: None  # it wants a name for every tool
    async with serving(server, NAMES[RESPONSES]) as run:
        await ask(run, RESPONSES, input=items, tools=[{"type": "tool_search", "execution": "client"}])
    assert [request["input"] for request in server.requests] == [items]
    search, _, told = (each.message for each in run.gateway.journal.events() if each.type == "message_added")
    assert (search.tool_calls[0].arguments, told.content) == (
        {"query": "spawn"},
        "Done.\n[encrypted_content]",
    )
    assert [*run.gateway.journal.tools] == ["wait", "spawn", "tool_search"]


async def test_counting_tokens_is_no_turn(serving):
    server = AnthropicServer([Raw(b'{"input_tokens": 12}')])
    server.route = "/v1/messages/count_tokens"
    async with serving(server, "anthropic/real", max_turns=1) as run:
        reply = await run.http.post("/messages/count_tokens?beta=true", json=BODIES[MESSAGES])
    assert (reply.json(), server.requests[0]["model"]) == ({"input_tokens": 12}, "real")
    assert run.gateway.usage.calls == 0


@pytest.mark.parametrize(
    ("limits", "status"),
    [
        ({"max_turns": 3}, "max_turns"),
        ({"budget": Budget(tokens=250)}, "budget_exceeded"),
        ({"budget": Budget(cost=0.0003)}, "budget_exceeded"),
    ],
)
async def test_a_limit_holds_against_requests_made_at_once(serving, limits, status):
    async with serving(ModelServer(default="Yes."), **limits) as run:
        assert await statuses_at_once(run, 20) == [200] * 3 + [402] * 17
    assert (len(run.server.requests), run.gateway.limit[0]) == (3, status)


async def test_only_so_many_calls_are_in_flight(serving, monkeypatch):
    monkeypatch.setattr(gateway_module, "MAX_REQUESTS", 2)
    pair, in_flight, most = threading.Barrier(2, timeout=30), [], []

    def answer(body):
        in_flight.append(body)
        pair.wait()
        most.append(len(in_flight))
        pair.wait()
        in_flight.pop()
        return "Yes."

    async with serving(ModelServer(default=answer)) as run:
        assert await statuses_at_once(run, 6) == [200] * 6
    assert set(most) == {2}


async def test_a_cost_budget_with_no_price_stops_the_run_at_the_first_reply(serving):
    async with serving(ModelServer(default="Yes."), budget=Budget(cost=1), prices=None) as run:
        assert await statuses_at_once(run, 3) == [200, 503, 503]
    assert (run.gateway.error.fault, "price" in str(run.gateway.error)) == ("settings", True)


@pytest.mark.parametrize("path", BODIES)
async def test_a_stream_arrives_as_it_is_written_and_a_client_that_hangs_up_is_billed_in_full(serving, path):
    has_hung_up = threading.Event()

    class Pausing(SERVERS[path]):
        def __enter__(self):
            self._http.RequestHandlerClass = type(
                "Handler", (self._http.RequestHandlerClass,), {"send": send}
            )
            return super().__enter__()

    def send(handler, status, parts, content_type, **_):
        handler.wfile.write(f"HTTP/1.0 200 OK\r\nContent-Type: {content_type}\r\n\r\n".encode() + parts[0])
        has_hung_up.wait(60)
        handler.wfile.write(b"".join(parts[1:]))
        handler.close_connection = True

    async with serving(Pausing([LONG]), NAMES[path]) as run:
        async with run.http.stream("POST", path, json=BODIES[path] | {"stream": True}) as reply:
            assert (reply.status_code, run.gateway.usage.calls) == (200, 0)
        has_hung_up.set()
    assert (run.gateway.usage.total_tokens, run.gateway.warnings) == (100, [])


async def test_usage_that_the_server_does_not_state_is_estimated_and_counts(serving):
    async with serving(ModelServer(default=Say(LONG, usage=None)), budget=Budget(tokens=200)) as run:
        assert await statuses_at_once(run, 2) == [200, 402]
    assert 250 <= run.gateway.usage.total_tokens <= 270
    assert "estimate" in run.gateway.warnings[0]


async def test_the_agent_is_not_blamed_for_the_field_that_the_gateway_adds(serving):
    def answer(body):
        return Fail(422, "Unknown field stream_options.") if "stream_options" in body else "Yes."

    async with serving(ModelServer(default=answer)) as run:
        assert (await ask(run, stream=True)).status_code == 200
    assert run.gateway.usage.calls == 1


async def test_a_call_that_outlasts_the_agent_is_estimated(serving, monkeypatch):
    monkeypatch.setattr(gateway_module, "LAST_CALLS_WAIT", 0)
    async with serving(ModelServer([Say("Late.", delay=600)])) as run, anyio.create_task_group() as group:
        group.start_soon(lambda: ask(run, messages=[{"role": "user", "content": LONG}]))
        await until(lambda: run.server.requests)
        group.cancel_scope.cancel()
    assert (run.gateway.usage.input_tokens, run.gateway.error) == (254, None)


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("failure", "fault"),
    [
        (Fail(503), "service"),
        (Fail(401, f"Incorrect API key: {KEY}"), "settings"),
        (Fail(429, code="insufficient_quota"), "settings"),
        (Fail(400, "The model real does not exist."), "settings"),
    ],
)
async def test_an_outage_or_a_refused_key_is_not_the_agents_failure(serving, path, failure, fault):
    async with serving(SERVERS[path](default=failure), NAMES[path]) as run:
        reply = await ask(run, path)
    assert (reply.status_code, run.gateway.error.fault, run.gateway.stopped.is_set()) == (502, fault, True)
    assert KEY not in reply.text + str(run.gateway.error) + str(run.gateway.warnings)


async def test_a_short_outage_is_retried_unseen(serving):
    async with serving(ModelServer([Fail(500), "Yes."]), max_turns=1) as run:
        assert (await ask(run, stream=True)).text.endswith("data: [DONE]\n\n")
    assert (run.gateway.error, run.gateway.warnings, run.gateway.usage.calls) == (None, [], 1)


@pytest.mark.parametrize("status", [400, 403, 404, 429, 500])
async def test_an_error_that_only_the_agents_request_gets_is_its_own(serving, status):
    def answer(body):
        return Fail(status, f"No, says {KEY}.", code="why") if "user" in body else "OK"

    async with serving(ModelServer(default=answer)) as run:
        reply = await ask(run, user="provoking")
    assert (reply.status_code, reply.json()) == (
        status,
        {"error": {"message": "No, says [key].", "code": "why"}},
    )
    assert run.gateway.error is None
    assert run.gateway.warnings[0] == "A call to /v1/chat/completions failed: No, says [key]."


async def test_a_key_in_a_reply_or_in_a_streams_error_stays_out_of_the_sandbox(serving):
    events = [{"choices": [{"delta": {"content": "So"}}]}, {"error": {"message": KEY, "code": 400}}]
    stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events).replace("/", "\\/")
    async with serving(ModelServer([KEY, Raw(stream.encode(), "text/event-stream")])) as run:
        text = (await ask(run)).text
        with pytest.raises(httpx2.RemoteProtocolError):  # noqa: PT012
            async with run.http.stream("POST", CHAT, json=BODIES[CHAT] | {"stream": True}) as reply:
                async for piece in reply.aiter_text():
                    text += piece
    assert (text.count("[key]"), "0123456789" in text) == (2, False)


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("later", "calls", "is_the_servers"),
    [
        pytest.param([], 1, True, id="the agent ends on it"),
        pytest.param([], 2, False, id="the agent calls again"),
        pytest.param([Say(LONG, drop=True)], 1, False, id="its request always breaks"),
    ],
)
async def test_who_is_to_blame_for_a_stream_that_breaks_off(serving, path, later, calls, is_the_servers):
    async with serving(SERVERS[path]([Say(LONG * 3, drop=True), *later], default="OK"), NAMES[path]) as run:
        for _ in range(calls):
            with suppress(httpx2.RemoteProtocolError):
                await ask(run, path, stream=True)
    assert (run.gateway.error is not None) == is_the_servers
    assert run.gateway.usage.output_tokens > 200
    replies = [event.reply for event in run.gateway.journal.events() if event.type == "model_replied"]
    assert sum(reply.usage.total_tokens for reply in replies) == run.gateway.usage.total_tokens


async def test_the_port_closes_with_the_gateway(serving):
    async with serving(ModelServer()) as run:
        port = run.http.base_url.port
    with pytest.raises(OSError, match="connect"):
        await anyio.connect_tcp("127.0.0.1", port)
