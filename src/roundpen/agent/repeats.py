"""Noticing a model that repeats itself."""

from collections.abc import Sequence

from roundpen.agent.state import State
from roundpen.core.errors import ModelStuckError
from roundpen.core.messages import ToolCall, ToolMessage

STUCK_AFTER = 5


def notice_repeats(state: State, calls: Sequence[ToolCall], results: Sequence[ToolMessage]) -> None:
    """Point out a turn that failed just as the last one did, and give up on a model that keeps at it."""
    run = state.run
    failure = [(call.name, call.arguments, call.malformed) for call in calls]
    if not all(result.is_error for result in results):
        run.failure, run.repeats = None, 0
        return
    run.failure, run.repeats = failure, run.repeats + 1 if failure == run.failure else 1
    is_polling = any(call.name == "shell" and "command" in call.arguments for call in calls)
    if run.repeats >= STUCK_AFTER and not is_polling:
        raise ModelStuckError(
            f"The model repeated the same failing call to {calls[0].name[:64]!r} {run.repeats} times: "
            f"{results[0].content[-200:]}"
        )
    if run.repeats > 1:
        state.tell_model(
            "That is the same call as last time, and it failed again. Read the error and change it."
        )
