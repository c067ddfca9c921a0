"""Noticing a model that repeats itself."""

import re
from collections.abc import Sequence

from roundpen.core.errors import ModelStuckError
from roundpen.core.messages import ToolCall, ToolMessage
from roundpen.session.state import AgentState

#: Turns in a row with the same failing calls that end the run.
STUCK_AFTER = 5
#: Turns in a row that only repeat earlier calls and get the earlier results: the model is told, and then stopped.
LOOP_WARNINGS, LOOP_LIMIT = (2, 11), 16
#: Calls that take this many seconds, or that speak of waiting, may be waiting for a job.
WAITING_TIME = 1.0
_WAITING = re.compile(r"(?<![a-z])(sleep|wait)(?![a-z])")
#: A long result is saved under a new name each time.
_SCRATCH_FILE = re.compile(r"/roundpen-\w{8}/\S+")


def notice_repeats(
    state: AgentState, calls: Sequence[ToolCall], results: Sequence[ToolMessage], seconds: float
) -> None:
    """Point out a turn that brought nothing new, and give up on a model that keeps at it."""
    asked = repr([(call.name, call.arguments, call.malformed) for call in calls])
    was_told = _notice_same_failure(state, asked, calls, results)
    run = state.run
    got = [(_SCRATCH_FILE.sub("", each.content), *(image.data for image in each.images)) for each in results]
    if (turn := hash((asked, *got))) not in run.turns_seen:
        run.turns_seen.add(turn)
        run.idle_turns = 0
    elif seconds < WAITING_TIME and not _WAITING.search(asked.replace("\\n", " ")):
        run.idle_turns += 1
        if run.idle_turns >= LOOP_LIMIT:
            raise ModelStuckError(
                f"For {run.idle_turns} turns the model only repeated earlier calls, such as "
                f"{calls[0].name[:64]!r}, and got the same results."
            )
        if run.idle_turns in LOOP_WARNINGS and not was_told:
            state.tell_model(
                "You are repeating yourself: you made the same call before, and got the same result. Do "
                "something else, or finish. If you are waiting for a job, sleep between the checks."
            )


def _notice_same_failure(
    state: AgentState, asked: str, calls: Sequence[ToolCall], results: Sequence[ToolMessage]
) -> bool:
    """Deal with a turn that failed just as the last one did. Returns whether this was one."""
    run = state.run
    if not all(result.is_error for result in results):
        run.failure, run.repeats = None, 0
        return False
    run.failure, run.repeats = asked, run.repeats + 1 if asked == run.failure else 1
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
    return run.repeats > 1
