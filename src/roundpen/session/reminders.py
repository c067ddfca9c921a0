"""What the model is told, unasked, to keep a run on course."""

import math
import re
from itertools import takewhile

from roundpen.clients.replies import known_reason
from roundpen.core.client import Reply
from roundpen.core.errors import ModelError
from roundpen.core.messages import UserMessage
from roundpen.core.text import clip, printable
from roundpen.session.model import EMPTY
from roundpen.session.prompts import how_to_finish
from roundpen.session.state import AgentState
from roundpen.tools.code import SILENT_CELL

MAX_FAILED_REPLIES = 5
TASK_REPEATED = 2000

_SILENCE = f"[{SILENT_CELL}]"
_FAILED = "Your reply could not be used:"
_FILE_NAME_OR_BULLET = re.compile(r"\S{1,200}\.[a-z]\w*|^ *\d+[.)] ", re.MULTILINE)


def warn_of_limits(state: AgentState) -> None:
    run, max_turns = state.run, state.agent.max_turns
    left = max_turns - run.turn + 1
    if left == 1 and run.turn > 1:
        state.tell_model("This is your last turn. Finish now, with what you have.")
    elif left == min(math.ceil(max_turns / 5), 5) and run.turn > 1:
        state.tell_model(f"You have {left} turns left. Save your outputs and finish soon.")
    if (spent := run.tracker.nearly_spent()) and run.first_time("budget"):
        state.tell_model(f"The budget is nearly used up ({spent}). Save your outputs and finish now.")


def task_again(state: AgentState) -> list[UserMessage]:
    """The task, for a model that has just got results and may be about to answer.

    By then a small model has lost sight of the form that was asked for. Those with native tools do not need this, and
    their servers cache and sign a conversation that only grows.
    """
    if state.client.supports("tools") or state.agent.has_typed_result:
        return []
    conversation = state.conversation
    latest = takewhile(lambda message: message.role != "assistant", reversed(conversation.messages))
    results = [message for message in latest if message.role == "tool"]
    if any(each.is_error for each in results) or all(each.content == _SILENCE for each in results):
        return []
    opening = "If the task is not done yet, go on. If it is, give" if state.has_turns_left() else "Give"
    reminder = (
        f"[{opening} the answer now, in exactly the form that the task asks for. Where it shows a template, copy the "
        "template and replace only its placeholders with your values. "
        f"The task was: {clip(conversation.task, TASK_REPEATED)}]"
    )
    return [UserMessage(content=reminder)]


def objection_to(reply: Reply, state: AgentState) -> str | None:
    """Why a reply with no call is not the final answer, if it is not."""
    reason = known_reason(reply.finish_reason)
    if reason == "content_filter":
        said = reply.finish_detail or (
            "" if reply.message.content == EMPTY else clip(reply.message.content, 200)
        )
        raise ModelError(
            f"The provider's content filter stopped the reply{_in_brackets(said)}. "
            "Reword the task, or use another model.",
            fault="refusal",
        )
    if reason in ("bad_call", None):
        return _objection_to_a_failure(reply, state)
    if reason == "length":
        advice = _objection_to_a_guess("", state) or "Try again, more briefly."
        return f"Your reply was cut off at the length limit. {advice}"
    if reply.message.content == EMPTY:
        return "Your reply was empty. Go on with the task, or give your final answer."
    if state.agent.has_typed_result:
        return f"A reply in text does not end this task. {how_to_finish(state)}"
    return _objection_to_a_guess(reply.message.content, state)


def _objection_to_a_failure(reply: Reply, state: AgentState) -> str:
    """Ask again after a bad call or an unknown finish reason, but not for ever."""
    if reply.finish_reason == "bad_call":
        problem = f"the provider could not parse the tool call{_in_brackets(reply.finish_detail)}"
    else:
        problem = f"the provider ended it for an unknown reason{_in_brackets(reply.finish_reason)}"
    latest = takewhile(
        lambda message: message.role == "assistant" or message.content.startswith(_FAILED),
        reversed(state.conversation.messages),
    )
    if sum(message.role == "assistant" for message in latest) >= MAX_FAILED_REPLIES:
        raise ModelError(
            f"{MAX_FAILED_REPLIES} replies in a row could not be used. In the last, {problem}. Use another model.",
            fault="reply" if reply.finish_reason == "bad_call" else "service",
        )
    return f"{_FAILED} {problem}. Nothing was run. Try again."


def _in_brackets(text: str | None) -> str:
    return f" ({printable(' '.join(clip(text, 1600).split()))})" if text else ""


def _objection_to_a_guess(answer: str, state: AgentState) -> str | None:
    """Small models, which are the ones without native tools, state results that they never saw."""
    if state.client.supports("tools") or not state.has_inputs:
        return None
    seen = [each.content for stretch in state.conversation.history for each in stretch if each.role == "tool"]
    if not seen and state.run.first_time("guess"):
        return "You have run no code on the files yet. Write a ```python block that computes and prints the answer."
    is_unseen = set(seen) == {_SILENCE} and re.search(r"\b\d", _FILE_NAME_OR_BULLET.sub("", answer))
    if is_unseen and state.has_turns_left() and state.run.first_time("unseen"):
        return "Your code has printed nothing, so that number is a guess. Write a ```python block that prints it."
    return None
