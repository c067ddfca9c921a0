"""The loop: ask the model, run what it asks for, and see whether that was the end."""

from collections.abc import Iterable

from roundpen.core.client import Reply
from roundpen.core.errors import ContextOverflowError, ToolError
from roundpen.core.events import ModelReplied, ToolFinished, TurnFinished, TurnStarted
from roundpen.core.messages import UserMessage
from roundpen.session import reminders
from roundpen.session.answer_check import refusal_in
from roundpen.session.calls import run_calls
from roundpen.session.compaction import compact, compact_after, is_past_cutoff
from roundpen.session.finish import FinishParams
from roundpen.session.model import ask_for_turn
from roundpen.session.outputs import review
from roundpen.session.result import Ending
from roundpen.session.state import AgentState

OVERFLOW_RETRIES = 4


async def take_turn(state: AgentState) -> Ending | None:
    """One model call and its tool calls. Returns how the run ended, or None if it goes on."""
    if state.run.unfinished:
        return await _finish_turn(state)
    state.brief_model()
    if ending := limit_reached(state):
        return ending
    state.run.turn += 1
    state.emit(TurnStarted, turn=state.run.turn)
    if is_past_cutoff(state):
        await compact(state)
    while state.inbox:
        state.add(UserMessage(content=state.inbox.popleft()), is_sent=True)
    if reply := state.shared.hooks.recorded_reply(state):
        state.conversation.add(reply.message)
        state.emit(ModelReplied, purpose="turn", reply=reply)
        return await _act_on(reply, state)
    reminders.warn_of_limits(state)
    return await _act_on(await _ask_until_it_fits(state), state)


async def _act_on(reply: Reply, state: AgentState, settled: Iterable[ToolFinished] = ()) -> Ending | None:
    ending = None
    if reply.message.tool_calls:
        ending = await run_calls(state, reply, settled)
    elif objection := reminders.objection_to(reply, state):
        state.tell_model(objection)
    else:
        ending = await _take_as_answer(reply.message.content.strip(), state)

    state.emit(TurnFinished, turn=state.run.turn)
    if state.inbox and not limit_reached(state):  # an answer that has not taken the message in is not final
        return None
    return ending or limit_reached(state)


async def _take_as_answer(answer: str, state: AgentState) -> Ending | None:
    try:
        ending = await review(state, Ending("finished", answer, FinishParams(answer=answer)))
    except ToolError as objection:
        state.tell_model(str(objection))
        return None
    if refusal := refusal_in(ending):
        state.tell_model(refusal)
    return ending


def limit_reached(state: AgentState) -> Ending | None:
    if reason := state.run.tracker.exceeded():
        return Ending("budget_exceeded", error=reason)
    return Ending("max_turns") if state.run.turn >= state.agent.max_turns else None


async def _finish_turn(state: AgentState) -> Ending | None:
    """After a resume: the reply is paid for, and some of its calls may have their results."""
    turn, state.run.unfinished = state.run.unfinished, None
    assert turn
    state.emit(TurnStarted, turn=turn.number)
    return await _act_on(turn.reply, state, (call.end for call in turn.calls if call.end))


async def _ask_until_it_fits(state: AgentState) -> Reply:
    for attempt in range(OVERFLOW_RETRIES):
        try:
            return await ask_for_turn(state, reminders.task_again(state))
        except ContextOverflowError as overflow:
            await compact_after(overflow, state, attempt)
    return await ask_for_turn(state)
