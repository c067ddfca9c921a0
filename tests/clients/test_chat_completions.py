import gc
import json
import socket
import subprocess
import sys

import pytest

from roundpen import (
    ChatCompletionsClient,
    Image,
    ModelError,
    Request,
    SetupError,
    SystemMessage,
    ToolMessage,
    UserMessage,
)
from tests.support.model_server import Call, Fail, ModelServer, Raw, Say, call
from tests.support.waiting import until

HELLO = [UserMessage(content="Hello")]
KEY = "sk-planted-0123456789"


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


def sse(*deltas, end="data: [DONE]\n\n"):
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    return Raw(
        ("".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + end).encode(), "text/event-stream"
    )


def answered(message):
    return [
        *HELLO,
        message,
        *(ToolMessage(call_id=c.id, name=c.name, content="ok") for c in message.tool_calls),
    ]


def test_making_a_client_imports_no_sdk():
    code = """if True:
        import sys, roundpen
        for name in ("m", "responses/m", "litellm/openai/m", "aisuite/openai:m"):
            roundpen.create_client(name, base_url="http://127.0.0.1:1/v1")
        print(sorted({"openai", "litellm", "aisuite", "genai_prices", "httpx2"} & set(sys.modules)))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_openai_itself_needs_a_key():
    with pytest.raises(SetupError, match="Set OPENAI_API_KEY"):
        ChatCompletionsClient("gpt-5")


async def test_the_usual_key_goes_to_the_url_that_it_is_paired_with(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\r\n")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/")
    server.default = "Hi"
    for client in (ChatCompletionsClient("m"), server.client()):
        await client.generate(Request(HELLO))
    assert [headers["Authorization"] for headers in server.headers] == [f"Bearer {KEY}"] * 2


@pytest.mark.parametrize("name", ["Authorization", "authorization"])
async def test_a_header_replaces_the_sdks_own(server, name):
    server.default = "Hi"
    await server.client(headers={name: "Basic abc"}).generate(Request(HELLO))
    assert server.headers[0].get_all("Authorization") == ["Basic abc"]


async def test_no_other_openai_variable_goes_to_another_server(server, monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Token: {KEY}\nauthorization: Bearer {KEY}")
    monkeypatch.setenv("OPENAI_ORG_ID", KEY)
    monkeypatch.setenv("OPENAI_PROJECT_ID", KEY)
    server.default = "Hi"
    await server.client(api_key="mine").generate(Request(HELLO))
    assert KEY not in str(server.headers[0])
    assert server.headers[0]["Authorization"] == "Bearer mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"base_url": "localhost:8000"}, "Write it like http://"),
        ({"base_url": "http://localhost:port"}, "not a base URL"),
        ({"tool_calling": "xml"}, "'native' or 'text'"),
        ({"context_window": 0}, "above 0"),
        ({"temperature": "hot"}, "must be a number"),
        ({"retry_delays": 3}, "list of seconds"),
        ({"prices": {"input": 1}}, "prices must be"),
        ({"prices": {"input": 1, "output": -1}}, "0 or more"),
        ({"temprature": 1}, "no option 'temprature'"),
        ({"api_key": "sk-\u2026abc"}, "Copy it again"),
        ({"headers": "X-Key: 1"}, "must be a dict"),
        ({"headers": {"X-Key: 1": ""}}, "no colon"),
        ({"headers": {"X-Key": "a\nb"}}, "header X-Key must be one line"),
        ({"api_key_env": "NO_SUCH_KEY"}, "Set NO_SUCH_KEY"),
    ],
)
def test_a_bad_option_is_named(server, options, message):
    with pytest.raises(SetupError, match=message):
        server.client(**options)


@pytest.mark.parametrize("suffix", ["/", "/chat/completions", " \n", "?api-version=1"])
async def test_a_url_works_as_it_was_pasted(server, suffix):
    server.default = "Hi"
    assert (
        await server.client(base_url=server.url + suffix).generate(Request(HELLO))
    ).message.content == "Hi"


async def test_a_url_without_v1_gets_a_hint_that_hides_its_password(server):
    client = server.client(base_url=server.origin.replace("//", "//me:hunter2@"))
    with pytest.raises(ModelError, match="usually ends in /v1") as caught:
        await client.generate(Request(HELLO))
    assert "hunter2" not in f"{caught.value} {client!r}"


async def test_a_server_that_is_down_is_reported():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        client = ChatCompletionsClient(
            "m", base_url=f"http://127.0.0.1:{bound.getsockname()[1]}", retry_delays=[0]
        )
        with pytest.raises(ModelError, match=r"after 2 attempts.*server is running"):
            await client.generate(Request(HELLO))


async def test_a_silent_server_times_out(server):
    server.default = Say("Late", delay=1000)
    with pytest.raises(ModelError, match="Timeout"):
        await server.client(timeout=0.1, retry_delays=[]).generate(Request(HELLO))


async def test_a_web_page_is_not_taken_for_a_reply(server):
    server.default = Raw(b"<html>\x1b[2JSign in</html>", "text/html")
    with pytest.raises(ModelError, match="check the base URL") as caught:
        await server.client().generate(Request(HELLO))
    assert "\x1b" not in str(caught.value)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "broken",
    [
        sse({"content": "Half"}, end=""),
        sse({"content": "Half"}, end='data: {"error": {"message": "Overloaded", "code": 502}}\n\n'),
        Raw(b'{"error": {"message": "Overloaded", "code": 503}}'),
        Raw(b'{"choices": []}'),
        Raw(b'{"choices": [{"mess'),
    ],
)
async def test_a_failure_inside_a_successful_response_is_retried(server, broken):
    server.script += [broken, "Whole"]
    assert (await server.client(stream=True).generate(Request(HELLO))).message.content == "Whole"


async def test_streaming_follows_the_request_unless_it_is_forced(server):
    server.default = "Hi"
    for stream, on_text in [(None, None), (None, len), (True, None), (False, len)]:
        await server.client(stream=stream).generate(Request(HELLO, on_text=on_text))
    assert [body.get("stream", False) for body in server.requests] == [False, True, True, False]


async def test_plain_json_answers_a_streaming_request():
    with ModelServer(["Hi"], streams=False) as server:
        assert (await server.client(stream=True).generate(Request(HELLO))).message.content == "Hi"


@pytest.mark.parametrize(
    ("refusal", "gone"),
    [
        (Fail(422, "Extra inputs are not permitted: stream_options"), "stream_options"),
        (Fail(400, "Your organization must be verified to stream.", param="stream"), "stream"),
        (Fail(400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead."), "max_tokens"),
    ],
)
async def test_a_refused_field_is_not_sent_again(server, refusal, gone):
    server.script += [refusal, "A", "B"]
    client = server.client(stream=True, max_tokens=5, retry_delays=[])
    for _ in range(2):
        await client.generate(Request(HELLO))
    assert [gone in body for body in server.requests] == [True, False, False]


@pytest.mark.parametrize("stream", [False, True])
async def test_odd_calls_leave_a_valid_history(server, stream):
    shapes = [
        {"n": 1},
        json.dumps('{"n": 1}'),
        "",
        None,
        "[]",
        '{"command":"touch ran; echo ab',
        '{"n": "\\ud83d"}',
    ]
    server.script += [
        Say("\ud83d", calls=[Call("f", raw, id=id) for raw in shapes]) for id in ("", "same", "same")
    ]
    server.script.append("Done")
    client, history = server.client(stream=stream), list(HELLO)
    for _ in range(3):
        message = (await client.generate(Request(history))).message
        assert [c.arguments for c in message.tool_calls] == [
            {"n": 1},
            {"n": 1},
            {},
            {},
            {},
            {},
            {"n": "\ufffd"},
        ]
        assert [c.malformed for c in message.tool_calls if c.malformed] == [shapes[5]]
        history += answered(message)[1:]
    assert (await client.generate(Request(history))).message.content == "Done"


@pytest.mark.parametrize("stream", [False, True])
async def test_provider_fields_return_only_to_the_model_that_wrote_them(server, stream):
    signature = {"extra_content": {"google": {"thought_signature": "c2ln"}}}
    details = {"reasoning_details": [{"type": "reasoning.encrypted", "data": "AA", "index": 0}] * 2}
    server.script += [Say(calls=[Call("f", "{}", extra=signature)], extra=details), "A", "B"]
    history = answered((await server.client(stream=stream).generate(Request(HELLO))).message)
    await server.client().generate(Request(history))
    await server.client("other").generate(Request(history))
    same, other = (body["messages"][1] for body in server.requests[1:])
    assert same.items() >= details.items()
    assert same["tool_calls"][0].items() >= signature.items()
    assert set(other) | set(other["tool_calls"][0]) == {
        "role",
        "content",
        "tool_calls",
        "id",
        "type",
        "function",
    }


async def test_a_stream_is_put_together_in_every_dialect(server):
    def piece(arguments, name=None, **fields):
        return {"tool_calls": [{"function": {"name": name, "arguments": arguments}, **fields}]}

    def detail(**fields):
        return {"reasoning_details": [{"type": "reasoning.text", "index": 0, **fields}]}

    server.script.append(
        sse(
            *(detail(text="Hm"), detail(text="m."), detail(signature="c2ln")),
            {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Think."}]}]},
            *({"content": "\ud83d"}, {"content": "\ude00\u2028"}),
            *(piece('{"n"', "a", index=0, id="1"), piece("{", "b", index=1, id="2")),
            *(piece(": 1}", index=0), piece("}", "b", index=1, id="2")),
            *(piece("{}", "c", index=0, id="3"), piece("{}", "d"), piece("{}", "e")),
        )
    )
    message = (await server.client(stream=True).generate(Request(HELLO))).message
    assert (message.content, message.reasoning) == ("😀\u2028", "Think.")
    assert [(c.name, c.arguments, c.malformed) for c in message.tool_calls] == [
        ("a", {"n": 1}, None),
        *((name, {}, None) for name in "bcde"),
    ]
    assert message.provider_data == {"mock": detail(text="Hmm.", signature="c2ln")}


async def test_a_refusal_is_the_text_of_a_filtered_reply(server):
    server.script.append(Say(extra={"refusal": "I cannot."}))
    reply = await server.client().generate(Request(HELLO))
    assert (reply.message.content, reply.finish_reason) == ("I cannot.", "content_filter")


async def test_images_follow_all_the_results_of_their_turn(server):
    server.script += [[call("f"), call("g")], "Seen"]
    client = server.client()
    history = answered((await client.generate(Request(HELLO))).message)
    history[2] = history[2].model_copy(update={"images": (Image(data=b"x"),)})
    await client.generate(Request(history))
    assert server.requests[1]["messages"][4]["content"][1]["image_url"]["url"] == "data:image/png;base64,eA=="


async def test_claude_behind_a_gateway_gets_cache_marks(server):
    server.default = "Hi"
    messages = [SystemMessage(content="Rules"), *HELLO, *HELLO]
    await server.client("anthropic/claude-sonnet-4.5").generate(Request(messages))
    assert ["cache_control" in str(message) for message in server.requests[0]["messages"]] == [
        True,
        False,
        True,
    ]


async def test_every_setting_reaches_the_server(server):
    server.default = "{}"
    settings = {"top_p": 0.9, "frequency_penalty": 0.1, "presence_penalty": -0.2, "reasoning_effort": "low"}
    await server.client(**settings, extra_body={"seed": 7}).generate(Request(HELLO, response_format="json"))
    assert (
        server.requests[0].items()
        >= (settings | {"seed": 7, "response_format": {"type": "json_object"}}).items()
    )


@pytest.mark.parametrize(
    ("models", "given", "window"),
    [
        ([{"id": "other", "max_model_len": 1}, {"id": "mock", "max_model_len": 4096}], None, 4096),
        ([{"id": "model.gguf", "meta": {"n_ctx": 8192, "n_ctx_train": 32768}}], None, 8192),
        ([{"id": "mock", "context_length": 4096}], 1000, 1000),
        ([{"id": "mock"}], None, 128_000),
    ],
)
async def test_the_window_is_the_users_or_else_the_servers(models, given, window):
    with ModelServer(models=models) as server:
        client = server.client(context_window=given)
        async with client.connected():
            assert client.context_window == window


@pytest.mark.parametrize("stream", [False, True])
async def test_a_connection_is_reused_while_held_and_closed_after(server, stream):
    server.default = "Hi"
    client = server.client(stream=stream)
    async with client.connected():
        for _ in range(3):
            async with client.connected():
                await client.generate(Request(HELLO))
        assert (server.connections, server.open_connections) == (1, 1)
    await until(lambda: not server.open_connections)
    gc.collect()


async def test_one_damaged_image_does_not_blind_the_client(server):
    server.script += [Fail(400, "You uploaded an unsupported image."), "Hi"]
    client = server.client()
    await client.generate(Request([UserMessage(content="Look", images=[Image(data=b"x")])]))
    assert "the server refused it" in server.requests[1]["messages"][0]["content"]
    assert client.supports_images
