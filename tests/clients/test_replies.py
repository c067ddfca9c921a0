import json

import pytest

from roundpen import Agent, AssistantMessage, Reply, Request, UserMessage, tool
from tests.support.model_server import Raw, Say, call, usage
from tests.support.providers import Anthropic, Gemini, Groq, Mistral, OpenRouter, Strict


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
        return (await server.connect(**options).generate(Request([UserMessage(content="Hi")]))).usage


@pytest.mark.parametrize(
    ("more", "counts"),
    [
        ({"total_tokens": 3400}, (1000, 2400, 2300)),
        ({"total_tokens": 3400, "prompt_tokens_details": {"cached_tokens": 500}}, (1000, 2400, 2300)),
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
