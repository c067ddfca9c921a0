from roundpen import AssistantMessage, Reply, ToolCall, ToolMessage, Usage
from roundpen.core import events
from roundpen.runs.transcript import MAX_DEPTH, read_transcript

CALL = ToolCall(name="python", arguments={"code": "1"}, id="a")


def started(agent, time=0):
    return events.AgentStarted(agent=agent, time=time, model="m", tools=(), sandbox=None, inputs=())


def finished(time, outcome):
    result = ToolMessage(call_id="a", name="python", content=outcome)
    return events.ToolFinished(agent="lead", time=time, call=CALL, result=result, outcome=outcome, duration=1)


def test_a_resumed_turn_is_one_turn_without_the_time_between():
    reply = Reply(message=AssistantMessage(tool_calls=(CALL,)))
    root = read_transcript(
        [
            started("lead"),
            events.RunStarted(agent="lead", time=0, task="Go.", max_turns=3),
            events.TurnStarted(agent="lead", time=0, turn=1),
            events.ModelReplied(agent="lead", time=2, purpose="turn", reply=reply),
            finished(3, "interrupted"),
            events.RunFinished(
                agent="lead", status="cancelled", answer=None, error=None, files=(), usage=Usage()
            ),
            events.AgentResumed(agent="lead", time=1000, model="m", sandbox=None),
            events.RunStarted(agent="lead", time=1000, task="Go.", max_turns=3, resumed=True),
            events.TurnStarted(agent="lead", time=1000, turn=1),
            finished(1004, "ok"),
        ]
    )
    (run,), (turn,) = root.runs, root.turns
    assert run.status == "unfinished"
    assert [call.outcome for call in turn.calls] == ["ok"]
    assert (turn.model_seconds, turn.tool_seconds) == (2, 5)
    assert [event.type for event in turn.after] == ["agent_resumed"]


def test_events_with_no_place_are_passed_over():
    chain = [started("lead" + "/x" * depth) for depth in range(2000)]
    root = read_transcript([finished(0, "ok"), *chain, started("other"), finished(1, "ok")])
    assert len(list(root.walk())) == MAX_DEPTH + 1
    assert root.turns == []
