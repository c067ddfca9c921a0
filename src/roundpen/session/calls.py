"""Running one turn's tool calls. Whatever happens, each call gets a result."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import anyio

from roundpen.core.client import Reply
from roundpen.core.events import Outcome, ToolFinished, ToolStarted
from roundpen.core.messages import ToolCall, ToolMessage, UserMessage
from roundpen.sandbox.bridge import Bridge
from roundpen.session.answer_check import refusal_in
from roundpen.session.cell_calls import INTERRUPTED, sandbox_for_cell
from roundpen.session.dispatch import NotRun, dispatch, keep_metadata
from roundpen.session.finish import ending_for
from roundpen.session.outputs import review
from roundpen.session.repeats import notice_repeats
from roundpen.session.result import Ending
from roundpen.session.state import AgentState
from roundpen.session.storing import store_files
from roundpen.session.typed_output import with_output
from roundpen.tools.base import ResultWithFiles, Tool, ToolResult
from roundpen.tools.long_results import cut_to_size


@dataclass
class PendingCall:
    call: ToolCall
    tool: Tool | None
    is_finish: bool
    is_cut_off: bool
    #: For a finish, a call of the same turn that failed. The model wrote its answer without knowing that.
    failed_before: ToolCall | None = None
    started: float | None = None
    result: ToolResult | None = None
    #: All the text of a result that was cut to size.
    uncut: str | None = None
    message: ToolMessage | None = None
    ending: Ending | None = None
    #: For a cell, what answers the calls of its code.
    bridge: Bridge | None = None


async def run_calls(state: AgentState, reply: Reply, settled: Iterable[ToolFinished] = ()) -> Ending | None:
    """Run the calls, add their results to the conversation in call order, and say whether one finished."""
    calls, finish = reply.message.tool_calls, {tool.name for tool in state.agent.finish_tools}
    # A server may close a call's brackets itself, so the last call of a reply that hit the limit is suspect.
    cut = calls[-1] if reply.finish_reason == "length" and state.client.supports("tools") else None
    all_pending = [
        PendingCall(call, state.tools.get(call.name), call.name in finish, call is cut) for call in calls
    ]
    _take_as_settled(state, all_pending, settled)
    try:
        if state.sandbox:  # here, the wait is no part of a call's time, and a failed copy is no failed call
            await state.sandbox.wait_for_inputs()
        await state.shared.hooks.before_calls(state, calls)
        started = time.monotonic()
        for batch in _batches([pending for pending in all_pending if pending.message is None]):
            if batch[0].is_finish:
                failed = (
                    pending.call for pending in all_pending if pending.message and pending.message.is_error
                )
                batch[0].failed_before = next(failed, None)
            await _run_together(state, batch)
            if state.sandbox:
                state.sandbox.check_is_alive()
            if batch[0].ending:
                return batch[0].ending
    finally:
        results = _add_results(state, all_pending)
    notice_repeats(state, calls, results, time.monotonic() - started)
    return None


def _take_as_settled(
    state: AgentState, all_pending: Sequence[PendingCall], settled: Iterable[ToolFinished]
) -> None:
    """Keep the results from before a resume. A finish that was accepted runs again, to end the run."""
    known = {each.call.id: each for each in settled if each.outcome != "interrupted"}
    for pending in all_pending:
        if (finished := known.get(pending.call.id)) and not (pending.is_finish and finished.outcome == "ok"):
            images = finished.result.images if state.client.supports("images") else ()
            pending.message = finished.result.model_copy(update={"images": images})


def _batches(all_pending: Sequence[PendingCall]) -> Iterator[list[PendingCall]]:
    """Calls in order, but the finish last. Neighbours that are safe to run at once share a batch."""
    ordered = sorted(all_pending, key=lambda pending: pending.is_finish)
    for parallel, group in groupby(
        ordered, lambda pending: pending.tool and pending.tool.parallel and not pending.is_finish
    ):
        neighbours = list(group)
        yield from [neighbours] if parallel else ([pending] for pending in neighbours)


async def _run_together(state: AgentState, batch: Sequence[PendingCall]) -> None:
    if len(batch) == 1:
        await _run(state, batch[0])
        return
    async with anyio.create_task_group() as group:
        for pending in batch:
            group.start_soon(_run, state, pending)


async def _run(state: AgentState, pending: PendingCall) -> None:
    call, context, ending = pending.call, state.context(pending.call), None
    pending.started = time.monotonic()
    state.emit(ToolStarted, call=call)

    async def admit_finish(parameters: Any) -> None:
        nonlocal ending
        ending = await _ending_of(state, pending, parameters)
        if refusal := refusal_in(ending):  # the agent's own finish tool must not act on such an answer
            pending.ending = ending
            raise NotRun("refused", refusal)

    if call.name == "python":
        context = replace(context, sandbox=sandbox_for_cell(state, call.id))
        pending.bridge = context.sandbox.bridge if context.sandbox else None
    if pending.is_cut_off:
        call = call.model_copy(update={"malformed": ""})
    result, outcome = await dispatch(call, state.tools, context, admit_finish if pending.is_finish else None)
    if outcome not in ("ok", "error"):
        _settle(state, pending, result, outcome)
        return
    pending.ending = ending if outcome == "ok" else None
    whole, result = result, await cut_to_size(result, state.sandbox)
    pending.uncut = None if result is whole else whole.text
    stored = await store_files(state, result.files) if isinstance(result, ResultWithFiles) else None
    _settle(state, pending, result, outcome, stored)
    await state.shared.hooks.after_call(state, pending.call, result)


async def _ending_of(state: AgentState, pending: PendingCall, parameters: Any) -> Ending:
    if pending.failed_before:
        raise NotRun(
            "refused",
            f"Not finished: your call to {pending.failed_before.name[:64]} in this turn failed, and you wrote the "
            "answer before you saw that. Read its result, and then finish again.",
        )
    ending = await ending_for(parameters, state.sandbox)
    if state.agent.output_type is not None:
        ending = await with_output(ending, state.agent.output_type, state.sandbox)
    ending = await review(state, ending)
    # The agent's own finish tool runs next, and may change the files.
    return replace(ending, outputs=None) if state.agent.finish_tool else ending


def _settle(
    state: AgentState,
    pending: PendingCall,
    result: ToolResult,
    outcome: Outcome,
    stored_files: str | None = None,
) -> None:
    text, images = result.text, result.images
    if images and not state.client.supports("images"):
        text, images = f"{text}\n[Images are left out, as you cannot see them.]".strip(), ()
    pending.result = result
    pending.message = ToolMessage(
        call_id=pending.call.id,
        name=pending.call.name,
        content=text or ("(an image)" if images else "(no output)"),
        images=images,
        is_error=result.is_error,
    )
    duration = time.monotonic() - pending.started if pending.started else 0.0
    shown = pending.message.model_copy(update={"images": result.images})  # people see what a model cannot
    state.emit(
        ToolFinished,
        call=pending.call,
        result=shown,
        outcome=outcome,
        duration=duration,
        stored_files=stored_files,
        uncut=pending.uncut,
    )


def _add_results(state: AgentState, all_pending: Sequence[PendingCall]) -> list[ToolMessage]:
    for pending in all_pending:
        if pending.message is None:
            text = INTERRUPTED if pending.started else "Interrupted: not run."
            for note in pending.bridge.notes(has_failed=True) if pending.bridge else ():
                text += f"\n[{note}]"
            if pending.started is None:
                state.emit(ToolStarted, call=pending.call)
            _settle(state, pending, ToolResult(text, is_error=True), "interrupted")
        if pending.tool and pending.result:
            keep_metadata(state, pending.tool.name, pending.result)
    results = [pending.message for pending in all_pending if pending.message]
    set_apart = state.agent.text_only_tool_responses
    for result in results:
        state.conversation.add(result.model_copy(update={"images": ()}) if set_apart else result)
    if set_apart and (images := tuple(image for result in results for image in result.images)):
        names = ", ".join(image.path or "(unnamed)" for image in images)
        state.add(UserMessage(content=f"Images from the tool results above: {names}", images=images))
    return results
