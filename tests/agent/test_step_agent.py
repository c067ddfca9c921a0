import anyio
import pytest

from roundpen import (
    AssistantMessage,
    Budget,
    ModelError,
    Reply,
    RoundpenWarning,
    SetupError,
    StepAgent,
    Usage,
    extract_fields,
)
from tests.support.model_server import ModelServer


class Model:
    """Answers in order. A step's request holds no earlier reply, so a script could not find its place."""

    model_slug, context_window = "model", 1000

    def __init__(self, *answers, cost=0.25):
        self.answers, self.requests = iter(answers), []
        self.usage = Usage(input_tokens=10, calls=1, cost=cost)

    async def generate(self, request):
        self.requests.append(request)
        await anyio.sleep(0)
        if (answer := next(self.answers, None)) is None:
            await anyio.sleep_forever()
        if isinstance(answer, Exception):
            raise answer
        if isinstance(answer, Reply):
            return answer
        return Reply(message=AssistantMessage(content=answer), usage=self.usage)


class Countdown(StepAgent):
    def create_initial_state(self, start):
        return {"left": start}

    def generate_step_prompt(self, state):
        return f"{state['left']} left"

    def parse_response(self, reply):
        return extract_fields(reply, {"take": r"take (\d+)"}, types={"take": int})["take"]

    def validate_step_result(self, state, step):
        state["left"] -= step  # which must not show in the trace
        return step > 0 and (state["left"] >= 0 or "Too many.")

    def update_state(self, state, step):
        state["left"] -= step
        return state

    def is_solved(self, state):
        return state["left"] == 0


async def test_the_trace_has_every_state_and_the_cost():
    model = Model("take 2", "take 3")
    trace = await Countdown(model, system_prompt="Count.", max_steps=2).execute(5)
    assert list(trace) == [{"left": 5}, {"left": 3}, {"left": 0}]
    assert (trace.status, trace.error, trace.steps) == ("finished", None, [2, 3])
    assert (trace.usage.calls, trace.usage.cost) == (2, 0.5)
    assert [message.content for message in model.requests[1].messages] == ["Count.", "3 left"]


async def test_a_state_that_is_solved_needs_no_call():
    trace = await Countdown(Model()).execute(0)
    assert (len(trace), trace.status, trace.usage.calls) == (1, "finished", 0)


@pytest.mark.parametrize(
    ("invalid", "reason"),
    [
        ("take 9", "Too many."),
        ("take 0", "not valid"),
        ("", "nothing matches"),
        (Reply(message=AssistantMessage(content="take 1"), finish_reason="length"), "cut off"),
        *(
            (Reply(message=AssistantMessage(content="take 2"), finish_reason=reason), shown)
            for reason, shown in [
                ("insufficient_system_resource", "insufficient_system_resource"),
                ("function_call_filter: MALFORMED_FUNCTION_CALL", "MALFORMED_FUNCTION_CALL"),
                ("SAFETY", "SAFETY"),
                ("tool_calls", "holds none"),
            ]
        ),
    ],
)
async def test_an_invalid_step_is_explained_and_never_applied(invalid, reason):
    model = Model(invalid, "take 1", invalid, "take 1")
    trace = await Countdown(model, max_retries=1).execute(start=2)
    assert ([state["left"] for state in trace], trace.usage.calls, len(trace.rejected)) == ([2, 1, 0], 4, 2)
    _, said, correction = model.requests[1].messages
    assert said.content
    assert reason in correction.content
    assert len(model.requests[2].messages) == 1


@pytest.mark.parametrize(
    ("answers", "options", "status", "error"),
    [
        (["take 1"], {"max_steps": 1}, "max_steps", "after 1 steps"),
        (["take 1", "take 9", "take 9"], {"max_retries": 1}, "invalid_step", "2 tries. Too many."),
        (["take 1"], {"budget": Budget(cost=0.25)}, "budget_exceeded", "0.25 dollars"),
        (["take 1"], {"budget": Budget(seconds=0.5)}, "budget_exceeded", "0.5 seconds"),
        (["take 1", ModelError("It is down.")], {}, "error", "It is down."),
    ],
)
async def test_an_early_end_keeps_the_states_so_far(answers, options, status, error):
    trace = await Countdown(Model(*answers), **options).execute(5)
    assert (trace.status, trace[-1], len(trace)) == (status, {"left": 4}, 2)
    assert error in trace.error


async def test_a_cost_limit_without_prices_warns():
    with pytest.warns(RoundpenWarning, match="cannot be enforced"):
        await Countdown(Model("take 1", cost=None), budget=Budget(cost=1)).execute(1)


async def test_executions_at_once_keep_their_own_books():
    agent, calls = Countdown(Model(*["take 1"] * 5)), {}

    async def execute(start):
        calls[start] = (await agent.execute(start)).usage.calls

    async with anyio.create_task_group() as group:
        group.start_soon(execute, 2)
        group.start_soon(execute, 3)
    assert calls == {2: 2, 3: 3}


def test_it_takes_a_config():
    with ModelServer(default="take 1") as server:
        model = {"name": "mock", "base_url": server.url, "temperature": 0.5}
        config = {"model": model, "system_prompt": "Count.", "max_turns": 2}
        assert Countdown(config).execute_sync(3).status == "max_steps"
        assert Countdown.from_config(config, model="other", max_steps=3).execute_sync(3).status == "finished"
    request = server.requests[-1]
    assert (request["model"], request["temperature"]) == ("other", 0.5)
    assert request["messages"][0]["content"] == "Count."


def test_mistakes_in_a_subclass_or_its_limits_are_named():
    class Forgetful(Countdown):
        def update_state(self, state, step): ...

    with pytest.raises(TypeError, match="Return the new state"):
        Forgetful(Model("take 1")).execute_sync(1)
    with pytest.raises(SetupError, match="max_steps must be"):
        Countdown(Model(), max_steps=0)
