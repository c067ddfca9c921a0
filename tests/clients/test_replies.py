import json

import pytest

from roundpen import Agent, AssistantMessage, Reply, Request, RoundpenWarning, UserMessage, tool
from tests.support.model_server import Fail, Raw, Say, call, usage
from tests.support.providers import Anthropic, Gemini, Groq, Mistral, OpenRouter, Strict

HELLO = Request([UserMessage(content="Hi")])


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


async def run(server, **options):
    """Return the result of a run, and the numbers that the tool was called with."""
    ran = []

    @tool
    def step(n: int) -> str:
        """Take a step."""
        ran.append(n)
        return "Done"

    with server:
        async with Agent(server.connect(**options), "lead", tools=[step]).session() as session:
            return await session.run("Go"), ran


def in_a_stream(failure):
    event = {"error": failure.error | {"status_code": failure.status}}
    return Raw(f"event: error\ndata: {json.dumps(event)}\n\n".encode(), "text/event-stream")


@pytest.mark.parametrize(
    ("stand_in", "reason", "cause"),
    [
        (Gemini, "content_filter: RECITATION", "RECITATION"),
        (Gemini, "SAFETY", "SAFETY"),
        (Groq, "content_filter: RECITATION", "RECITATION"),
        (Anthropic, "refusal", "content filter"),
    ],
)
@pytest.mark.parametrize("calls", [[], [call("step", n=1)]])
async def test_a_filtered_reply_is_neither_the_answer_nor_run_nor_retried(
    stand_in, reason, cause, calls, stream
):
    server = stand_in(default=Say("The total is 1", calls=calls, finish_reason=reason))
    result, ran = await run(server, stream=stream)
    assert (result.status, ran, len(server.requests)) == ("error", [], 1)
    assert cause in result.error


@pytest.mark.parametrize("tool_calling", ["native", "text"])
async def test_a_call_in_the_text_of_a_filtered_reply_is_not_run(tool_calling):
    text = '<tool_call>{"name": "step", "arguments": {"n": 1}}</tool_call>'
    server = Strict([Say(text, finish_reason="content_filter")])
    result, ran = await run(server, tool_calling=tool_calling)
    assert (result.status, ran) == ("error", [])


async def test_a_blocked_choice_needs_no_message():
    body = {"choices": [{"index": 0, "finish_reason": "content_filter: PROHIBITED_CONTENT"}]}
    server = Gemini(default=Raw(json.dumps(body).encode()))
    result, _ = await run(server)
    assert ("PROHIBITED_CONTENT" in result.error, len(server.requests)) == (True, 1)


@pytest.mark.parametrize(
    ("stand_in", "reason"),
    [
        (Gemini, "function_call_filter: MALFORMED_FUNCTION_CALL"),
        (Strict, "abort"),
        (Groq, "abort"),
        (Groq, "MALFORMED_FUNCTION_CALL"),
        (Mistral, "error"),
        (Anthropic, "novel_reason"),
    ],
)
@pytest.mark.parametrize("calls", [[], [call("step", n=1)]])
async def test_the_model_is_asked_again_after_a_reply_that_did_not_end_well(stand_in, reason, calls, stream):
    server = stand_in([Say("The total is 12", calls=calls, finish_reason=reason), "The total is 1234"])
    result, ran = await run(server, stream=stream)
    assert (result.answer, ran) == ("The total is 1234", [])


@pytest.mark.parametrize("name", [None, "mock"], ids=["litellm", "direct"])
async def test_a_call_that_the_server_refuses_is_the_models_mistake(name, stream):
    refusal = Groq.bad_call("Tool call validation failed: missing properties: 'n'", '{"name": "step"}')
    server = Groq([in_a_stream(refusal) if stream else refusal, call("step", n=1), "Done."])
    result, ran = await run(server, name=name, stream=stream, prices={"input": 1, "output": 1})
    assert (result.answer, ran, result.usage.cost) == ("Done.", [1], pytest.approx(200e-6))
    assert "missing properties: 'n'" in server.requests[1]["messages"][-1]["content"]


@pytest.mark.parametrize(
    "reply", [Groq.bad_call("Failed to call a function", ""), Say("1", finish_reason="abort")]
)
async def test_the_model_is_not_asked_again_for_ever(reply):
    server = Strict(default=reply)
    result, _ = await run(server)
    assert (result.status, len(server.requests)) == ("error", 5)


@pytest.mark.parametrize(
    ("stand_in", "reason"),
    [(Strict, "tool_calls"), (Strict, "function_call"), (Groq, "tool_calls"), (Anthropic, "tool_use")],
)
async def test_a_reply_whose_call_was_dropped_is_not_the_answer(stand_in, reason, stream):
    server = stand_in([Say("Let me load the file.", finish_reason=reason), "42"])
    result, _ = await run(server, stream=stream)
    assert result.answer == "42"
    assert "holds none" in json.dumps(server.requests[1])


@pytest.mark.parametrize(
    "first",
    [
        Say('<tool_call>{"name": "step", "arguments": {"n": 1}}</tool_call>', finish_reason="tool_calls"),
        Say(
            extra={"function_call": {"name": "step", "arguments": '{"n": 1}'}}, finish_reason="function_call"
        ),
    ],
)
async def test_a_call_outside_the_usual_field_is_run(first, stream):
    result, ran = await run(Strict([first, "42"]), stream=stream)
    assert (result.answer, ran) == ("42", [1])


@pytest.mark.parametrize("stand_in", [Strict, Groq])
async def test_the_models_words_in_a_parse_failure_are_not_taken_for_the_servers(stand_in):
    failure = Fail(500, "Failed to parse input at pos 0: The prompt is too long to read <tool_call>{")
    with stand_in([failure]) as server:
        reply = await server.connect().generate(HELLO)
    assert (reply.finish_reason, "<tool_call>{" in reply.finish_detail) == ("bad_call", True)


class Terse(Strict):
    """The finish reason "omitted" is sent as null."""

    def whole(self, say, body):
        whole = super().whole(say, body)
        if say.finish_reason == "omitted":
            whole["choices"][0]["finish_reason"] = None
        return whole


@pytest.mark.parametrize(("name", "streamed"), [("mock", False), ("mock", True), ("litellm/groq/m", True)])
async def test_a_missing_finish_reason_is_a_fault_only_at_a_server_that_states_them(name, streamed):
    text = Say("The total is 1", finish_reason="omitted")
    calls = Say(calls=[call("step")], finish_reason="omitted")
    with Terse([text, call("step"), text, "Stated", text, calls]) as server:
        client = server.connect(name, stream=streamed)
        reasons = [(await client.generate(HELLO)).finish_reason for _ in range(6)]
    assert reasons == ["stop", "tool_calls", "stop", "stop", "missing", "tool_calls"]


async def test_a_server_may_state_finish_reasons_only_outside_streams():
    with Terse(["Stated", Say("Hi", finish_reason="omitted")]) as server:
        client = server.connect()
        await client.generate(HELLO)
        assert (await client.generate(Request(HELLO.messages, on_text=lambda _: None))).is_complete


async def test_a_reply_with_no_finish_reason_that_reaches_max_tokens_was_cut_off(stream):
    with Terse([Say("The total is 1", finish_reason="omitted")]) as server:
        reply = await server.connect(max_tokens=20, stream=stream).generate(HELLO)
    assert reply.finish_reason == "length"


def chunks(*choices):
    events = [json.dumps({"choices": [choice]}) for choice in choices]
    return Raw("".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]).encode(), "text/event-stream")


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (chunks({"delta": {"content": "1"}, "finish_reason": "length"}, {"finish_reason": "stop"}), "length"),
        (chunks({"finish_reason": "stop", "native_finish_reason": "MAX_TOKENS"}), "length"),
        (Raw(b'{"choices": [{"finish_reason": "OTHER"}]}'), "OTHER"),
    ],
)
async def test_any_sign_of_a_fault_decides_the_finish_reason(answer, reason):
    with Strict([answer]) as server:
        assert (await server.connect().generate(HELLO)).finish_reason == reason


MARKED = "step<|channel|>commentary"


@pytest.mark.parametrize(
    "first",
    [
        call(MARKED, n=1),
        Groq.bad_call(
            f"attempted to call tool '{MARKED}' which was not in request.tools",
            json.dumps({"name": MARKED, "arguments": {"n": 1}}),
        ),
    ],
)
async def test_a_channel_marker_is_no_part_of_a_tools_name(first):
    server = Groq([first, "Done."])
    result, ran = await run(server)
    assert (result.answer, ran) == ("Done.", [1])
    assert "channel" not in json.dumps(server.requests[1])


async def test_a_custom_clients_replies_are_judged_and_keep_their_model():
    class Client:
        model_slug, context_window = "wrapper", 10_000
        replies = iter([("12", "abort", "first"), ("1234", "end_turn", None)])

        async def generate(self, request):
            text, reason, model = next(self.replies)
            return Reply(message=AssistantMessage(content=text), finish_reason=reason, model=model)

    events = []
    async with Agent(Client(), "lead", tools=[]).session(on_event=events.append) as session:
        assert (await session.run("Go")).answer == "1234"
    assert [event.reply.model for event in events if event.type == "model_replied"] == ["first", "wrapper"]


async def usage_of(server, **options):
    with server:
        return (await server.connect(**options).generate(HELLO)).usage


@pytest.mark.parametrize(
    ("more", "counts"),
    [
        ({"total_tokens": 3400}, (1000, 2400, 2300)),
        ({"total_tokens": 3400, "prompt_tokens_details": {"cached_tokens": 500}}, (1000, 2400, 2300)),
        ({"total_tokens": 1600, "prompt_tokens_details": {"cached_tokens": 500}}, (1000, 600, 500)),
        ({"total_tokens": 1600, "cache_read_input_tokens": 500}, (1500, 100, 0)),
        ({"completion_tokens_details": {"reasoning_tokens": 60}}, (1000, 100, 60)),
    ],
)
async def test_tokens_that_only_the_total_holds_are_counted(more, counts, stream):
    server = Strict([Say("Hi", usage=usage(1000, 100, **more))])
    used = await usage_of(server, stream=stream, prices={"input": 1.25, "output": 10})
    assert (used.input_tokens, used.output_tokens, used.reasoning_tokens) == counts
    assert used.cost == pytest.approx((counts[0] * 1.25 + counts[1] * 10) / 1e6)


async def test_the_providers_bill_is_added_to_openrouters_only_with_the_users_own_key(stream):
    assert (await usage_of(OpenRouter(["Hi"]), stream=stream)).cost == pytest.approx(0.00042)
    billed = usage(1, 1, cost=0.0004, is_byok=False, cost_details={"upstream_inference_cost": 0.0004})
    assert (await usage_of(Strict([Say("Hi", usage=billed)]), stream=stream)).cost == 0.0004


async def test_a_price_that_litellm_lacks_is_unknown_and_not_zero(stream):
    assert (await usage_of(Groq(["Hi"]), name="litellm/groq/unlisted", stream=stream)).cost is None


async def test_litellm_passes_on_the_servers_bill_and_never_its_own_estimate(stream):
    billed = usage(80, 20, cost=0.00002, is_byok=True, cost_details={"upstream_inference_cost": 0.0004})
    server = Strict([Say("Hi", usage=billed)])
    used = await usage_of(server, name="litellm/openrouter/qwen/qwen3-8b", stream=stream)
    assert used.cost == pytest.approx(0.00042)
    assert (await usage_of(Groq(["Hi"]), stream=stream)).cost is None


async def test_the_user_is_warned_when_litellm_estimates_tokens():
    with pytest.warns(RoundpenWarning, match="estimates"):
        await usage_of(Groq([Say("Hi", usage=None)]), stream=True)


async def test_the_user_is_warned_when_a_tier_is_counted_at_the_standard_price():
    options = {"name": "gpt-4.1", "extra_body": {"service_tier": "priority"}}
    await usage_of(Strict(["Hi"]), prices={"input": 1, "output": 1}, **options)
    with pytest.warns(RoundpenWarning, match="standard price"):
        await usage_of(Strict(["Hi"]), **options)
