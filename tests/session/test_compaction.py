import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundpen import AssistantMessage, ContextOverflowError, RoundpenWarning, ToolCall, ToolMessage, tool
from roundpen.session.compaction import choose
from roundpen.session.conversation import estimate
from tests.support.agents import play
from tests.support.model_server import Fail, Say, call, usage

TASK = "Count the horses in the north field."


@tool
def emit(size: int):
    return "w" * size


class Model:
    """Makes three calls a turn. It counts tokens its own way, and refuses what does not fit."""

    def __init__(self, sizes, window, *, per_token=4, reserved=0, overflow=Fail.overflow):
        self.sizes, self.window, self.per_token = list(sizes), window, per_token
        self.reserved, self.overflow = reserved, overflow
        self.refused = self.summaries = 0

    def __call__(self, request):
        tokens = len(json.dumps([request["messages"], request.get("tools")])) // self.per_token
        if tokens + self.reserved > self.window:
            self.refused += 1
            return self.overflow(self.window, tokens)
        if "tools" not in request:
            self.summaries += 1
            return Say(f"SUMMARY {self.summaries}", usage=usage(tokens, 5))
        if not self.sizes:
            return Say("Done.", usage=usage(tokens, 5))
        size, signature = self.sizes.pop(0), {"reasoning_details": [{"data": f"sig{len(self.sizes)}"}]}
        return Say(
            calls=[call("emit", size=size) for _ in range(3)], usage=usage(tokens, 30), extra=signature
        )


@pytest.mark.parametrize("window", range(1000, 4600, 400))
async def test_every_cut_keeps_the_task_and_the_calls_paired_with_their_results(window):
    model = Model([300, 700, 100, 20_000, 500, 900, 900, 300], window)
    played = await play([], default=model, task=TASK, tools=[emit], client={"context_window": window})
    assert (played.result.answer, model.refused) == ("Done.", 0)
    for request in (request for request in played.requests if "tools" in request):
        assert request["messages"][1]["content"] == TASK
        assert all("reasoning_details" in each for each in request["messages"] if each["role"] == "assistant")
    history = played.result.history
    assert len(history) == model.summaries + 1 > 1
    assert all(f"SUMMARY {number}" in stretch[2].content for number, stretch in enumerate(history[1:], 1))
    assert played.result.usage.calls == len(played.requests)


async def test_one_huge_result_is_shrunk_in_place():
    model = Model([50_000], 4000)
    played = await play([], default=model, tools=[emit], client={"context_window": 4000})
    assert (model.summaries, len(played.result.history)) == (0, 1)
    assert all("left out to fit the context window" in result for result in played.results)


def unexplained(window, tokens):
    return Fail(400, "Too long.", code="context_length_exceeded")


@pytest.mark.parametrize("options", [{}, {"reserved": 2500}, {"per_token": 2}, {"overflow": unexplained}])
async def test_an_overflow_teaches_the_real_window(options):
    model = Model([1200] * 14, 4096, **options)
    played = await play([], default=model, task=TASK, tools=[emit], client={"context_window": 128_000})
    assert played.result.answer == "Done."
    assert 1 <= model.refused <= 4


async def test_a_window_that_nothing_fits_ends_the_run_after_a_bounded_number_of_tries():
    played = await play([call("emit", size=9000)], default=Fail.overflow(4096, 5000), tools=[emit])
    assert isinstance(played.result.exception, ContextOverflowError)
    assert len(played.requests) < 25


async def test_a_server_that_silently_drops_the_start_is_noticed_and_not_believed():
    script = [
        Say(calls=[call("emit", size=16_000) for _ in range(calls)], usage=usage(counted, 5))
        for calls, counted in ((3, 200), (1, 2000))
    ]
    with pytest.warns(RoundpenWarning, match="num_ctx"):
        played = await play([*script, "Summary.", "ok"], tools=[emit], client={"context_window": 20_000})
    assert len(played.result.history) == 2  # which the server's count would never have called for


async def test_cached_tokens_are_not_mistaken_for_dropped_ones():
    cached = usage(2000, 5, prompt_tokens_details={"cached_tokens": 10_000})
    played = await play([call("emit", size=48_000), Say("ok", usage=cached)], tools=[emit])
    assert [event for event in played.events if event.type == "notice"] == []


def turn_of(sizes):
    calls = tuple(ToolCall(name="emit") for _ in sizes)
    results = [
        ToolMessage(call_id=c.id, name="emit", content="w" * n) for c, n in zip(calls, sizes, strict=True)
    ]
    return [AssistantMessage(tool_calls=calls), *results]


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    st.lists(st.lists(st.integers(0, 20_000), max_size=4), min_size=1, max_size=12), st.integers(0, 10_000)
)
def test_what_is_kept_is_whole_recent_turns_within_the_budget(sizes, budget):
    turns = [turn_of(each) for each in sizes]
    older, kept = choose(turns, budget)
    assert older == turns[: len(older)]
    assert [turn[0] for turn in kept] == [turn[0] for turn in turns[len(older) :]]
    assert all(
        [call.id for call in turn[0].tool_calls] == [each.call_id for each in turn[1:]] for turn in kept
    )
    assert sum(estimate(message) for turn in kept for message in turn) <= budget
    assert kept != turns
