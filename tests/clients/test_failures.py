import time
from email.utils import formatdate

import pytest

from roundpen import ContextOverflowError, ModelError, Request, UserMessage
from roundpen.clients.failures import Failure, ServerError
from tests.support.model_server import Fail, ModelServer, Raw
from tests.support.providers import Anthropic, Gemini, Mistral, OpenAI, OpenRouter


async def failure_of(answer):
    with ModelServer(default=answer) as server, pytest.raises(ModelError) as caught:
        await server.client().generate(Request([UserMessage(content="Hello")]))
    return caught.value, len(server.requests)


@pytest.mark.parametrize(
    ("message", "window", "prompt"),
    [
        (
            "maximum context length is 8192 tokens. However, your messages resulted in 9000 tokens.",
            8192,
            9000,
        ),
        (
            "maximum context length is 4096 tokens. However, you requested 5000 tokens "
            "(4000 in the messages, 1000 in the completion).",
            4096,
            4000,
        ),
        (
            "maximum context length is 4096 tokens. However, your request has 5000 input tokens.",
            4096,
            5000,
        ),
        ("prompt is too long: 210,000 tokens > 200,000 maximum", 200_000, 210_000),
        ("input length and `max_tokens` exceed context limit: 190000 + 20000 > 200000", 200_000, 190_000),
        (
            "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576).",
            1_048_576,
            1_200_000,
        ),
        ("Your input exceeds the context window of this model.", None, None),
        ("Context size has been exceeded.", None, None),
    ],
)
def test_overflow_is_recognised_by_its_words(message, window, prompt):
    error = Failure.of(ServerError({"message": message, "code": 400})).as_error("m", attempts=1, secrets=[])
    assert isinstance(error, ContextOverflowError)
    assert (error.context_window, error.prompt_tokens) == (window, prompt)


@pytest.mark.parametrize(
    ("answer", "figures"),
    [
        (Fail.overflow(4096, 5000), (4096, 5000)),
        (Fail(400, "No.", code="context_length_exceeded"), (None, None)),
        (Fail(500, "Context size has been exceeded."), (None, None)),
    ],
)
async def test_overflow_is_recognised_by_its_code_and_not_retried(answer, figures):
    error, requests = await failure_of(answer)
    assert (error.context_window, error.prompt_tokens, requests) == (*figures, 1)


@pytest.mark.parametrize(
    ("status", "expected"), [(408, 3), (409, 3), (500, 3), (529, 3), (402, 1), (422, 1), (501, 1)]
)
async def test_only_transient_statuses_are_retried(status, expected):
    error, requests = await failure_of(Fail(status))
    assert (type(error), requests) == (ModelError, expected)


async def test_a_wait_too_long_to_sit_out_is_reported():
    later = formatdate(time.time() + 3000, usegmt=True)
    error, requests = await failure_of(Fail(429, headers={"Retry-After": later}))
    assert requests == 1
    assert "asks for a wait of" in str(error)


async def test_a_model_without_tools_is_pointed_to_text_calls():
    error, _ = await failure_of(Fail(400, "gemma:2b does not support tools"))
    assert "--tool-calling text" in str(error)


async def test_an_error_that_the_caller_is_handling_does_not_count():
    try:
        raise ConnectionError("maximum context length is 10")
    except ConnectionError:
        error, requests = await failure_of(Fail(400, "Bad"))
    assert (type(error), requests) == (ModelError, 1)


def test_delays_have_jitter_and_run_out():
    failure = Failure.of(ConnectionError())
    delays = {failure.delay([1, 4], 1) for _ in range(20)}
    assert len(delays) > 1
    assert all(3 <= delay <= 5 for delay in delays)
    assert failure.delay([1, 4], 2) is None


@pytest.mark.parametrize(
    ("error", "seconds"),
    [
        (Gemini.rate_limited(45.8).error, 45.8),
        ({"code": 429, "message": "Quota exceeded. Please retry in 58.9s."}, 58.9),
        ({"code": "rate_limit_exceeded", "message": "Please try again in 1m3.5s."}, 63.5),
        ({"code": "rate_limit_exceeded", "message": "Please try again in 20ms."}, 0.02),
    ],
)
def test_a_wait_in_the_body_replaces_the_delay(error, seconds):
    failure = Failure.of(ServerError([{"error": error}]))
    assert failure.status == 429
    assert seconds <= failure.delay([1000], 0) <= 1.1 * seconds


@pytest.mark.parametrize(
    ("stand_in", "answer", "expected"),
    [
        (Gemini, Gemini.rate_limited(1, "RequestsPerDayPerProject"), "quota for today is used up"),
        (Gemini, Gemini.rate_limited(3000), "asks for a wait of 3000 s"),
        (
            Gemini,
            Fail(400, "API key not valid. Please pass a valid API key."),
            "Check the API key in MY_KEY.",
        ),
        (Anthropic, Fail(401, "invalid x-api-key"), "401: invalid x-api-key. Check the API key in MY_KEY."),
        (Anthropic, Fail(404, "model: claude-x"), "404: model: claude-x. Check the model's name against"),
        (OpenAI, Fail(400, "No such thing.", code="model_not_found"), "Check the model's name against"),
        (OpenAI, Fail(400, "'reasoning.effort' does not support 'minimal'."), "Leave out reasoning_effort"),
        (OpenAI, Fail(429, "Request too large: Limit 30000, Requested 40000."), "context_window below 30000"),
        (OpenAI, Fail(400, "The prompt was filtered.", code="content_filter"), "Reword the task"),
        (Anthropic, Fail(400, "Your credit balance is too low."), "Add credit"),
        (Mistral, Fail(400, "Invalid model: big"), "Check the model's name against"),
        (OpenRouter, Fail(402, "Credit is too low"), "Anthropic says: Credit is too low. Add credit"),
    ],
)
async def test_a_lasting_failure_gives_its_reason_and_its_cure(stand_in, answer, expected, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-planted")
    with stand_in(default=answer) as server, pytest.raises(ModelError) as caught:
        await server.connect(api_key_env="MY_KEY").generate(Request([UserMessage(content="Hello")]))
    assert expected in str(caught.value)
    assert len(server.requests) == 1


async def test_a_rate_limit_that_the_request_fits_is_retried():
    assert (await failure_of(Fail(429, "Limit 30000, Used 29000, Requested 4000.")))[1] == 3


async def test_a_response_with_no_reply_is_retried_and_given_no_status():
    error, requests = await failure_of(Raw(b'{"choices": []}'))
    assert (requests, "failed after 3 attempts: the response holds no message" in str(error)) == (3, True)


async def test_a_setting_that_litellm_refuses_gets_our_advice_and_not_its_own():
    with Anthropic() as server, pytest.raises(ModelError, match="Leave out temperature") as caught:
        await server.connect(temperature=0.2).generate(Request([UserMessage(content="Hello")]))
    assert "drop_params" not in str(caught.value)
