import pytest

from roundpen import Agent, Budget, Prices, RoundpenWarning, SetupError, tool
from tests.support.agents import play
from tests.support.model_server import Fail, ModelServer, Say, call, usage


@tool
def ping():
    return "pong"


@pytest.mark.parametrize("limit", [0, -1, float("nan"), "5"])
def test_a_limit_is_a_number_above_zero(limit):
    with pytest.raises(SetupError, match="above 0"):
        Budget(tokens=limit)


@pytest.mark.parametrize(
    ("budget", "calls", "reason"),
    [
        (Budget(tokens=500), 5, "500 tokens"),
        (Budget(cost=0.0049), 5, "0.0049 dollars"),
        (Budget(tool_calls=5), 6, "5 tool calls"),
    ],
)
async def test_the_model_is_warned_and_then_the_run_stops(budget, calls, reason):
    priced = {"prices": Prices(input=10, output=10)}
    played = await play([], default=call("ping"), tools=[ping], budget=budget, client=priced)
    assert (played.result.status, len(played.requests), played.results.count("pong")) == (
        "budget_exceeded",
        calls,
        5,
    )
    assert reason in played.result.error
    assert [number for number in range(calls) if "budget" in played.last_words(number)] == [4]


async def test_finishing_costs_no_tool_call():
    played = await play(
        [call("ping"), call("finish", answer="ok")], tools=[ping], budget=Budget(tool_calls=1)
    )
    assert played.result.status == "finished"


@pytest.mark.parametrize(
    ("budget", "reply"), [(Budget(cost=1), Say("ok")), (Budget(tokens=100), Say("ok", usage=None))]
)
async def test_a_limit_that_cannot_be_enforced_says_so(budget, reply):
    with pytest.warns(RoundpenWarning, match="cannot be enforced"):
        played = await play([reply], budget=budget)
    assert (played.result.status, played.result.usage.cost) == ("finished", None)


async def test_one_budget_holds_over_the_whole_tree():
    with ModelServer(default=call("ping")) as server:
        child = Agent(server.client(), "child", tools=[ping])
        played = await play(
            [], default=call("child", task="Go."), tools=[child.to_tool()], budget=Budget(tokens=400)
        )
    assert (played.result.status, played.result.usage.total_tokens) == ("budget_exceeded", 400)
    assert played.result.metadata["child"][0].status == "budget_exceeded"


async def test_a_childs_own_budget_stops_only_the_child():
    with ModelServer(default=call("ping")) as server:
        child = Agent(server.client(), "child", tools=[ping], budget=Budget(tokens=200))
        played = await play([call("child", task="Go."), "ok"], tools=[child.to_tool()])
    assert (played.result.status, played.result.usage.total_tokens) == ("finished", 400)
    assert "budget_exceeded" in played.results[0]


async def test_usage_is_split_by_agent_with_summaries_and_failed_children():
    with ModelServer([call("ping")] * 3 + [Fail(401)]) as server:
        child = Agent(server.client(), "child", tools=[ping])
        script = [
            Say(calls=[call("child", task="Go.")], usage=usage(80, 20)),
            Fail.overflow(4096, 5000),
            "Summary.",
        ]
        played = await play([*script, "ok"], tools=[child.to_tool()])
    assert (played.result.usage.total_tokens, len(played.result.history)) == (600, 2)
    split = {agent: spent.total_tokens for agent, spent in played.result.usage_by_agent.items()}
    assert split == {"lead": 300, "lead/child-1": 300}
