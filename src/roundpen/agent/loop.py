"""The loop: ask the model, run what it asks for, and see whether that was the end."""

from collections.abc import Iterable

from roundpen.agent import reminders
from roundpen.agent.calls import run_calls
from roundpen.agent.compaction import compact, compact_after, is_past_cutoff
from roundpen.agent.finish import FinishParams
from roundpen.agent.model import ask_for_turn
from roundpen.agent.outputs import review
from roundpen.agent.result import Ending
from roundpen.agent.state import State
from roundpen.core.client import Reply
from roundpen.core.errors import ContextOverflowError, ToolError
from roundpen.core.events import ToolFinished, TurnFinished, TurnStarted

OVERFLOW_RETRIES = 4


async def take_turn(state: State) -> Ending | None:
    """One model call and its tool calls. Returns how the run ended, or None if it goes on."""
    if state.run.unfinished:
        return await _finish_turn(state)
    if ending := limit_reached(state):
        return ending
    state.run.turn += 1
    state.emit(TurnStarted, turn=state.run.turn)
    if is_past_cutoff(state):
        await compact(state)
    reminders.warn_of_limits(state)
    return await _act_on(await _ask_until_it_fits(state), state)


async def _act_on(reply: Reply, state: State, settled: Iterable[ToolFinished] = ()) -> Ending | None:
    ending = None
    if reply.message.tool_calls:
        ending = await run_calls(state, reply, settled)
    elif objection := reminders.objection_to(reply, state):
        state.tell_model(objection)
    else:
        ending = await _take_as_answer(reply.message.content.strip(), state)

    state.emit(TurnFinished, turn=state.run.turn)
    return ending or limit_reached(state)


async def _take_as_answer(answer: str, state: State) -> Ending | None:
    try:
        return await review(state, Ending("finished", answer, FinishParams(answer=answer)))
    except ToolError as objection:
        state.tell_model(str(objection))
        return None


def limit_reached(state: State) -> Ending | None:
    if reason := state.run.ledger.exceeded():
        return Ending("budget_exceeded", error=reason)
    return Ending("max_turns") if state.run.turn >= state.agent.max_turns else None


async def _finish_turn(state: State) -> Ending | None:
    """After a resume: the reply is paid for, and some of its calls may have their results."""
    turn, state.run.unfinished = state.run.unfinished, None
    assert turn
    state.emit(TurnStarted, turn=turn.number)
    return await _act_on(turn.reply, state, turn.results.values())


async def _ask_until_it_fits(state: State) -> Reply:
    for attempt in range(OVERFLOW_RETRIES):
        try:
            return await ask_for_turn(state)
        except ContextOverflowError as overflow:
            await compact_after(overflow, state, attempt)
    return await ask_for_turn(state)
