import pytest

from roundpen import Prices, Request, Usage, UserMessage
from roundpen.clients.chat_format import read_usage
from roundpen.clients.prices import find_listing
from tests.support.model_server import ModelServer, Say, usage


@pytest.mark.parametrize(
    "reported",
    [
        usage(1000, 10, prompt_tokens_details={"cached_tokens": 900}, completion_tokens_details=None),
        usage(1000, 10, prompt_cache_hit_tokens=900, prompt_cache_miss_tokens=100),
        usage(1000, 10, cache_read_input_tokens=900, prompt_tokens_details={"cached_tokens": 900}),
        usage(100, 10, cache_read_input_tokens=900),
        {"input_tokens": 1000, "output_tokens": 10, "input_tokens_details": {"cached_tokens": 900}},
        {"input_tokens": 100, "output_tokens": 10, "cache_read_input_tokens": 900},
    ],
)
def test_each_token_is_priced_once_in_every_format(reported):
    used = read_usage(reported)
    assert used == Usage(input_tokens=1000, cached_tokens=900, output_tokens=10, calls=1)
    assert Prices(input=2, cached=0.5, output=10).cost(used) == pytest.approx(750e-6)


@pytest.mark.parametrize("completion", [50, 10])
def test_reasoning_is_part_of_the_output(completion):
    used = read_usage(
        usage(100, completion, total_tokens=150, completion_tokens_details={"reasoning_tokens": 40})
    )
    assert (used.output_tokens, used.reasoning_tokens) == (50, 40)


def test_the_table_prices_cache_reads_and_writes():
    used = Usage(input_tokens=1000, cached_tokens=700, cache_write_tokens=200, output_tokens=10)
    expected = (100 * 1 + 700 * 0.1 + 200 * 1.25 + 10 * 5) / 1e6
    assert find_listing("claude-haiku-4-5", provider="anthropic").cost(used) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("model", "reported", "prices", "cost"),
    [
        ("gpt-oss-120b", usage(80, 20), None, None),
        ("deepseek-chat", usage(80, 20), None, None),
        ("gpt-4o", None, None, None),
        ("gpt-4o", usage(80, 20, cost=0.5), None, 0.5),
        ("gpt-4o", usage(80, 20, cost=0.5), Prices(input=0, output=0), 0),
    ],
)
async def test_cost_is_the_users_then_the_servers_and_otherwise_unknown(model, reported, prices, cost):
    with ModelServer([Say("Hi", usage=reported)]) as server:
        reply = await server.client(model, prices=prices).generate(Request([UserMessage(content="Hello")]))
    assert (reply.usage.cost, reply.usage.calls) == (cost, 1)
