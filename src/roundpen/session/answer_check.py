"""The user's own check of an answer, `Agent(check_answer=...)`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from roundpen.core.errors import ToolError, describe
from roundpen.core.text import clip
from roundpen.session.result import Ending
from roundpen.session.state import AgentState
from roundpen.tools.base import call_either

MAX_OBJECTIONS = 3
MAX_MESSAGE = 4000


async def check_answer(state: AgentState, ending: Ending) -> Ending:
    """Raise `ToolError` to send the check's message to the model, while it has a try left.

    An answer that has not passed is never "finished": the run ends as an error, and keeps the answer's text.
    """
    run, agent = state.run, state.agent
    if agent.check_answer is None:
        return ending
    answer = ending.answer if agent.output_type is None else ending.output
    try:
        message = await _message_of(agent.check_answer, answer, agent.run_sync_in_thread)
    except Exception as error:
        return _failed(ending, f"check_answer failed. {describe(error)}", error)
    if message is None:
        return ending
    if state.has_turns_left() and any(run.first_time(f"check {n}") for n in range(MAX_OBJECTIONS)):
        raise ToolError(f"Not finished. Your answer did not pass a check: {message}")
    return _failed(ending, f"The answer did not pass its check: {message}")


def refusal_in(ending: Ending) -> str | None:
    """What the conversation keeps of a check that ended the run, so that no later turn or resume takes it as passed."""
    if ending.status == "finished":
        return None
    return "Not finished. " + ("Your answer could not be checked." if ending.exception else f"{ending.error}")


async def _message_of(check: Callable[[Any], Any], answer: Any, in_thread: bool) -> str | None:
    try:
        verdict = await call_either(partial(check, answer), in_thread=in_thread)
    except ToolError as objection:
        verdict = str(objection)
    if verdict is None:
        return None
    # False could mean "wrong" or "no objection", so neither is assumed.
    if not (isinstance(verdict, str) and verdict.strip()):
        raise TypeError(f"It must return None or a message, and it returned {verdict!r:.200}.")
    return clip(verdict, MAX_MESSAGE)


def _failed(ending: Ending, reason: str, exception: Exception | None = None) -> Ending:
    return replace(ending, status="error", error=reason, exception=exception, output=None, finish_params=None)
