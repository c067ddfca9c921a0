"""What the model is told, unasked, to keep a run on course."""

import math
import re

from roundpen.agent.model import EMPTY
from roundpen.agent.state import State
from roundpen.core.client import Reply
from roundpen.core.errors import ModelError
from roundpen.sandbox.code_tools import SILENT_CELL

_FILE_NAME_OR_BULLET = re.compile(r"\S{1,200}\.[a-z]\w*|^ *\d+[.)] ", re.MULTILINE)


def warn_of_limits(state: State) -> None:
    run, max_turns = state.run, state.agent.max_turns
    left = max_turns - run.turn + 1
    if left == 1 and run.turn > 1:
        state.tell_model("This is your last turn. Finish now, with what you have.")
    elif left == min(math.ceil(max_turns / 5), 5) and run.turn > 1:
        state.tell_model(f"You have {left} turns left. Save your outputs and finish soon.")
    if (spent := run.ledger.nearly_spent()) and run.first_time("budget"):
        state.tell_model(f"The budget is nearly used up ({spent}). Save your outputs and finish now.")


def objection_to(reply: Reply, state: State) -> str | None:
    """Why a reply with no call is not the final answer, if it is not."""
    if reply.finish_reason == "content_filter":
        raise ModelError("The provider's content filter stopped the reply.")
    if reply.finish_reason == "length":
        return "Your reply was cut off at the length limit. Try again, more briefly."
    if reply.message.content == EMPTY:
        return "Your reply was empty. Go on with the task, or give your final answer."
    if finish := state.agent.finish_tool:
        return f"A reply in text does not end this task. When you are done, call `{finish.name}`."
    if state.has_inputs and not state.client_supports("tools"):
        return _objection_to_a_guess(reply.message.content, state)
    return None


def _objection_to_a_guess(answer: str, state: State) -> str | None:
    """Small models, which are the ones without native tools, state results that they never saw."""
    seen = [each.content for stretch in state.conversation.history for each in stretch if each.role == "tool"]
    if not seen and state.run.first_time("guess"):
        return "You have run no code on the files yet. Write a ```python block that computes and prints the answer."
    is_unseen = set(seen) == {f"[{SILENT_CELL}]"} and re.search(r"\b\d", _FILE_NAME_OR_BULLET.sub("", answer))
    has_a_turn = state.run.turn < state.agent.max_turns and not state.run.ledger.exceeded()
    if is_unseen and has_a_turn and state.run.first_time("unseen"):
        return "Your code has printed nothing, so that number is a guess. Write a ```python block that prints it."
    return None
