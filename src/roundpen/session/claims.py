"""Checking the figures of a run's answer, and of the files that its model typed, against what the run showed."""

import re
from contextlib import suppress
from dataclasses import replace

import anyio

from roundpen.core.claims import Claim, unverified
from roundpen.core.errors import SandboxError, ToolError
from roundpen.core.events import Notice
from roundpen.runs.recorded_claims import MAX_DOCUMENT, documents_among
from roundpen.sandbox.files.plans import TransferPlan
from roundpen.session.result import Ending
from roundpen.session.state import AgentState

FIGURES_NAMED = 30


async def ask_for_sources(state: AgentState, ending: Ending) -> None:
    """With `check_claims="ask"`, raise `ToolError` to have the model compute the figures that have no source.

    It is asked once in a task, and only if it has a tool, a turn to use it and a turn to answer.
    """
    run, agent = state.run, state.agent
    can_compute = len(state.tools) > len(agent.finish_tools) and state.has_turns_left(2)
    if agent.check_claims != "ask" or not can_compute or "claims" in run.told:
        return
    if missing := unverified(await _find(state, ending, ending.outputs)):
        run.told.add("claims")
        raise ToolError(
            f"Not finished. No output shows these figures: {', '.join(map(str, missing[:FIGURES_NAMED]))}. Compute "
            "them from the data and print them, without typing them into the code. Then finish again, with any "
            "that were wrong corrected."
        )


async def with_claims(state: AgentState, ending: Ending, outputs: TransferPlan | None) -> Ending:
    """Add the claims to an ending. Where the search met one of its limits, the user is told."""
    if claims := await _find(state, ending, outputs):
        from roundpen.runs.claims import MAX_FIGURES

        if len(claims) == MAX_FIGURES:
            state.emit(Notice, text=f"Sources were looked for only for the first {MAX_FIGURES:,} figures.")
        if state.shared.evidence.has_dropped and unverified(claims):
            text = (
                "The oldest of the long results were searched for sources only as far as the model saw them."
            )
            state.emit(Notice, text=text)
    return replace(ending, claims=tuple(claims))


async def _find(state: AgentState, ending: Ending, outputs: TransferPlan | None) -> list[Claim]:
    answer, files = ending.answer or "", {}
    if outputs and state.sandbox:
        paths = {entry.path: path for path, entry in outputs.items if entry.kind == "file"}
        for name in documents_among(paths):
            with suppress(SandboxError, OSError):  # handing the file over meets this too, and reports it
                files[name] = await state.sandbox.files.excerpt(paths[name], size=MAX_DOCUMENT)
    if not (re.search(r"\d", answer) or any(re.search(rb"\d", data) for data in files.values())):
        return []
    entries = state.shared.evidence.entries_for(state.path, answer)

    def find() -> list[Claim]:
        from roundpen.runs.claims import find_claims  # its patterns take a while to compile

        return find_claims(answer, files, entries, state.shared.hooks.redactor.without_keys)

    return await anyio.to_thread.run_sync(find, abandon_on_cancel=True)
