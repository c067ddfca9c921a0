"""Putting on record what a call gave the sandbox, so that a resume or a replay need not make the call again."""

from collections.abc import Mapping, Sequence
from typing import Any

from roundpen.core.errors import SetupError
from roundpen.runs.stored_values import BY_HASH
from roundpen.sandbox import values
from roundpen.session.state import AgentState


def is_recorded(state: AgentState) -> bool:
    return state.shared.hooks.run_dir is not None and state.shared.hooks.redactor.mode == "none"


async def store_value(state: AgentState, pieces: Sequence[Any]) -> str | None:
    """Store an encoded value, unless it holds a key. Returns what its event has to say to find it again."""
    if not is_recorded(state):
        return None
    if values.is_small(pieces):
        text = values.small_as_text(pieces)
        return None if state.shared.hooks.redactor.holds_a_key(text) else text
    try:
        digest = await state.shared.hooks.keep_variables(pieces)
    except SetupError as error:
        state.warn_user(f"{error} The result of a call is not on record.")
        return None
    return digest and BY_HASH + digest


async def store_files(state: AgentState, files: Mapping[str, bytes]) -> str | None:
    return await store_value(state, values.encode_result(files)) if files and is_recorded(state) else None
