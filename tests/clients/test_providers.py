"""One long run against the strict stand-in of each provider, through the real SDKs."""

import json

import pytest

from roundpen import Agent, Image, Tool, ToolResult, tool
from tests.support.model_server import Fail, Say, call, usage
from tests.support.provider_rules import picture, signatures_in, sizes_of
from tests.support.providers import PROVIDERS, Anthropic, OpenAI, OpenRouter

PRICES = {"input": 2, "cached": 0.1, "output": 10}
BOOK_SCHEMA = {
    "type": "object",
    "properties": {"isbn": {"type": "string"}, "authors": {"type": "array"}},
    "anyOf": [{"required": ["isbn"]}, {"required": ["authors"]}],
}
FIND_BOOK = Tool(
    name="find_book", description="Find a book.", parameters=BOOK_SCHEMA, executor=lambda _: "Found."
)


@tool
def chart(width: int) -> ToolResult:
    """Draw a chart."""
    return ToolResult(["Drawn.", Image(data=picture(width))])


@tool
def page(number: int) -> str:
    """Read a page."""
    return f"Page {number}. " + "word " * 400


def scripted(server, turns):
    """Play `turns`, and answer each request for a summary. Return a list that gets each reply's input tokens."""
    turns, billed = iter(turns), []

    def answer(body):
        turn = next(turns) if body.get("tools") else "Charts are drawn, and pages are read."
        if isinstance(turn, Fail):
            return turn
        billed.append(len(json.dumps(body)) // 4)
        used = usage(billed[-1], 20, prompt_tokens_details={"cached_tokens": 50})
        return Say(turn, usage=used) if isinstance(turn, str) else Say(calls=turn, usage=used)

    server.default = answer
    return billed


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stand_in", PROVIDERS)
async def test_a_long_run_is_never_refused(stand_in, stream, tmp_path):
    events = []
    with stand_in() as server:
        billed = scripted(
            server,
            [
                [call("find_book", isbn="1"), call("chart", width=9000)],
                server.rate_limited(0.01),
                *([call("chart", width=100 + 3 * turn + n) for n in range(3)] for turn in range(3)),
                *([call("page", number=number)] for number in range(10)),
                Fail(400, "The account is suspended."),
                [call("page", number=10)],
                [call("chart", width=77)],
                [call("finish", answer="First.")],
                [call("find_book", authors=["Anon"])],
                "Second.",
            ],
        )

        def session(**options):
            client = server.connect(stream=stream, context_window=6000, prices=PRICES)
            agent = Agent(client, "reader", tools=[FIND_BOOK, chart, page], max_turns=18)
            return agent.session(on_event=events.append, **options)

        async with session(runs_dir=tmp_path) as first:
            broken = await first.run("Read the book.")
        assert "The account is suspended" in broken.error
        async with session(resume=broken.run_dir) as second:
            results = [await second.run(), await second.run("And its author?")]

    assert [(each.status, each.answer) for each in results] == [
        ("finished", "First."),
        ("finished", "Second."),
    ]
    # Behind a base URL, each of the two clients has to be told once that the model needs the other route.
    assert len(server.rejected) == (2 if stand_in is OpenAI else 0), server.rejected
    assert "context_compacted" in {event.type for event in events}
    assert "turns left" in json.dumps(server.requests)
    assert [event.outcome for event in events if event.type == "tool_finished"] == ["ok"] * 25
    sizes = [sizes_of(body) for body in server.requests]
    assert [(2000, 4)] in sizes
    assert any(each[-1:] == [(108, 20)] for each in sizes)
    assert sizes[-1][-1] == (77, 20)
    if stand_in in (Anthropic, OpenRouter):
        assert len(signatures_in(server.requests[-1])) >= 2

    replies = [event.reply for event in events if event.type == "model_replied"]
    assert [reply.usage.input_tokens for reply in replies] == billed
    assert {(r.usage.cached_tokens, r.usage.output_tokens, r.provider) for r in replies} == {
        (50, 20, server.provider)
    }
    costs = [((tokens - 50) * 2 + 50 * 0.1 + 20 * 10) / 1e6 for tokens in billed]
    assert [reply.usage.cost for reply in replies] == pytest.approx(costs)
    spans = (broken.run_dir / "trace.jsonl").read_text()
    assert f'"gen_ai.provider.name","value":{{"stringValue":"{server.provider}"}}' in spans.replace(" ", "")
