"""Running one turn's tool calls. Whatever happens, each call gets a result."""

import difflib
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import anyio
from pydantic import ValidationError

from roundpen.agent.finish import DEFAULT_FINISH, ending_for
from roundpen.agent.outputs import review
from roundpen.agent.repeats import notice_repeats
from roundpen.agent.result import Ending
from roundpen.agent.state import State, logger
from roundpen.core.client import Reply
from roundpen.core.errors import SandboxLostError
from roundpen.core.events import Outcome, ToolFinished, ToolStarted
from roundpen.core.messages import ToolCall, ToolMessage, UserMessage
from roundpen.core.tools import Tool, ToolResult, call_either, failure_of
from roundpen.sandbox.long_results import cut_to_size


class NotRun(Exception):
    def __init__(self, outcome: Outcome, reason: str) -> None:
        super().__init__(reason)
        self.outcome = outcome


@dataclass
class Job:
    call: ToolCall
    tool: Tool | None
    is_finish: bool
    is_cut_off: bool
    #: For a finish, a call of the same turn that failed. The model wrote its answer without knowing that.
    failed_before: ToolCall | None = None
    started: float | None = None
    result: ToolResult | None = None
    message: ToolMessage | None = None
    ending: Ending | None = None


async def run_calls(state: State, reply: Reply, settled: Iterable[ToolFinished] = ()) -> Ending | None:
    """Run the calls, add their results to the conversation in call order, and say whether one finished."""
    calls, finish = reply.message.tool_calls, state.agent.finish_tool or DEFAULT_FINISH
    # A server may close a call's brackets itself, so the last call of a reply that hit the limit is suspect.
    cut = calls[-1] if reply.finish_reason == "length" and state.client_supports("tools") else None
    jobs = [Job(call, state.tools.get(call.name), call.name == finish.name, call is cut) for call in calls]
    _take_as_settled(state, jobs, settled)
    try:
        await state.tree.recorder.before_calls(state, calls)
        started = time.monotonic()
        for batch in _batches([job for job in jobs if job.message is None]):
            if batch[0].is_finish:
                failed = (job.call for job in jobs if job.message and job.message.is_error)
                batch[0].failed_before = next(failed, None)
            await _run_together(state, batch)
            if state.sandbox and state.sandbox.seat.channel.loss:
                raise SandboxLostError(state.sandbox.seat.channel.loss)
            if batch[0].ending:
                return batch[0].ending
    finally:
        results = _add_results(state, jobs)
    notice_repeats(state, calls, results, time.monotonic() - started)
    return None


def _take_as_settled(state: State, jobs: Sequence[Job], settled: Iterable[ToolFinished]) -> None:
    """Keep the results from before a resume. A finish that was accepted runs again, to end the run."""
    known = {each.result.call_id: each for each in settled if each.outcome != "interrupted"}
    for job in jobs:
        if (finished := known.get(job.call.id)) and not (job.is_finish and finished.outcome == "ok"):
            images = finished.result.images if state.client_supports("images") else ()
            job.message = finished.result.model_copy(update={"images": images})


def _batches(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """Calls in order, but the finish last. Neighbours that are safe to run at once share a batch."""
    ordered = sorted(jobs, key=lambda job: job.is_finish)
    for parallel, group in groupby(ordered, lambda job: job.tool and job.tool.parallel and not job.is_finish):
        neighbours = list(group)
        yield from [neighbours] if parallel else ([job] for job in neighbours)


async def _run_together(state: State, batch: Sequence[Job]) -> None:
    if len(batch) == 1:
        await _run(state, batch[0])
        return
    async with anyio.create_task_group() as group:
        for job in batch:
            group.start_soon(_run, state, job)


async def _run(state: State, job: Job) -> None:
    job.started = time.monotonic()
    state.emit(ToolStarted, call=job.call)
    try:
        tool, parameters = _understand(state, job)
        if not job.is_finish:
            await _get_permission(state, job.call)
        ending = await _ending_of(state, job, parameters) if job.is_finish else None
        result = await tool.execute(
            parameters, state.context(job.call), in_thread=state.agent.run_sync_in_thread
        )
    except NotRun as reason:
        _settle(state, job, ToolResult(str(reason), is_error=True), reason.outcome)
        return
    except (Exception, SystemExit) as error:
        logger.debug("The tool %s raised %s.", job.call.name[:64], type(error).__name__)
        result = failure_of(job.call.name, error)
    else:
        job.ending = None if result.is_error else ending
    result = await cut_to_size(result, state.sandbox)
    _settle(state, job, result, "error" if result.is_error else "ok")
    await state.tree.recorder.after_call(state, job.call, result)


async def _ending_of(state: State, job: Job, parameters: Any) -> Ending:
    if job.failed_before:
        raise NotRun(
            "refused",
            f"Not finished: your call to {job.failed_before.name[:64]} in this turn failed, and you wrote the "
            "answer before you saw that. Read its result, and then finish again.",
        )
    ending = await review(state, await ending_for(parameters, state.sandbox))
    # The agent's own finish tool runs next, and may change the files.
    return replace(ending, outputs=None) if state.agent.finish_tool else ending


def _understand(state: State, job: Job) -> tuple[Tool, Any]:
    call = job.call
    if job.is_cut_off or call.malformed is not None:
        logger.debug("A call of %s had arguments that were cut off or malformed.", call.name[:64])
        raise NotRun(
            "invalid",
            "This call was not run: its arguments were cut off, or are not a valid JSON object. Send it again, "
            "complete, and in smaller parts if it was long.",
        )
    if job.tool is None:
        guess = "".join(
            f" Did you mean {name}?" for name in difflib.get_close_matches(call.name, state.tools, 1)
        )
        raise NotRun(
            "invalid", f"Unknown tool {call.name[:64]!r}.{guess} The tools are: {', '.join(state.tools)}."
        )
    try:
        return job.tool, job.tool.validate(call.arguments)
    except ValidationError as error:
        problems = [
            f"{'.'.join(map(str, each['loc'])) or 'arguments'}: {each['msg']}" for each in error.errors()
        ]
        raise NotRun("invalid", f"Invalid arguments for {call.name}. {'; '.join(problems[:10])}.") from None


async def _get_permission(state: State, call: ToolCall) -> None:
    for approve in state.approvers:
        verdict = await call_either(partial(approve, call), in_thread=state.agent.run_sync_in_thread)
        if isinstance(verdict, str) or not verdict:
            raise NotRun("refused", f"The user refused this call, so it was not run. {verdict or ''}".strip())
    if not state.run.ledger.take_tool_call():
        raise NotRun("refused", "This call was not run: the budget of tool calls is used up.")


def _settle(state: State, job: Job, result: ToolResult, outcome: Outcome) -> None:
    text, images = result.text, result.images
    if images and not state.client_supports("images"):
        text, images = f"{text}\n[Images are left out, as you cannot see them.]".strip(), ()
    job.result = result
    job.message = ToolMessage(
        call_id=job.call.id,
        name=job.call.name,
        content=text or ("(an image)" if images else "(no output)"),
        images=images,
        is_error=result.is_error,
    )
    duration = time.monotonic() - job.started if job.started else 0.0
    shown = job.message.model_copy(update={"images": result.images})  # people see what a model cannot
    state.emit(ToolFinished, result=shown, outcome=outcome, duration=duration)


def _add_results(state: State, jobs: Sequence[Job]) -> list[ToolMessage]:
    for job in jobs:
        if job.message is None:
            text = (
                "Interrupted: this call was cancelled as it ran." if job.started else "Interrupted: not run."
            )
            if job.started is None:
                state.emit(ToolStarted, call=job.call)
            _settle(state, job, ToolResult(text, is_error=True), "interrupted")
        if job.tool and job.result:
            returned = state.run.metadata.setdefault(job.tool.name, [])
            if job.result.metadata is not None:
                returned.append(job.result.metadata)
    results = [job.message for job in jobs if job.message]
    set_apart = state.agent.text_only_tool_responses
    for result in results:
        state.conversation.add(result.model_copy(update={"images": ()}) if set_apart else result)
    if set_apart and (images := tuple(image for result in results for image in result.images)):
        names = ", ".join(image.path or "(unnamed)" for image in images)
        state.add(UserMessage(content=f"Images from the tool results above: {names}", images=images))
    return results
