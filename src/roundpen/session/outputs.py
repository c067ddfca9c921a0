"""Collecting a run's files, however it ended, and making sure that `finished` means that they arrived."""

from dataclasses import replace

from roundpen.core.errors import SandboxError, ToolError, describe
from roundpen.core.events import Notice
from roundpen.sandbox.files.loose_files import find_twins, mentioned_in
from roundpen.sandbox.files.output_plans import plan_for_ending, undelivered
from roundpen.sandbox.results import Transfer
from roundpen.session.answer_check import check_answer
from roundpen.session.claims import ask_for_sources, with_claims
from roundpen.session.io import SessionIO
from roundpen.session.prompts import list_omissions, notices_of
from roundpen.session.result import Ending
from roundpen.session.state import AgentState


async def review(state: AgentState, ending: Ending) -> Ending:
    """Return an answer's ending with a plan of its outputs, or raise `ToolError` to send the model back to work."""
    ending = await _with_plan(state, ending)
    await ask_for_sources(state, ending)
    return await check_answer(state, ending)


async def _with_plan(state: AgentState, ending: Ending) -> Ending:
    """Object to outputs that would not arrive whole.

    The model is told of each only once, and only while it has a turn left. After that the result reports them.
    """
    run = state.run
    if state.sandbox is None or run.baseline is None:
        return ending
    files, named = state.sandbox.files, ending.paths
    try:
        twins = await find_twins(files, named, run.baseline)
        more = await mentioned_in(ending.answer or "", files, run.baseline, in_workspace=bool(named))
        more += twins.values()
        if named and run.expected_outputs:
            more += sorted((await files.snapshot()).keys() & run.expected_outputs)
        ending = replace(ending, paths=tuple(dict.fromkeys([*named, *more])))
        plan = await plan_for_ending(files, ending.paths, run.baseline)
    except (SandboxError, OSError):  # `collect` meets this too, and reports it with the answer
        return ending
    problems = undelivered(plan.omitted) | {
        path: f"it could be {files.workspace}/{path} or {twin}, so give the full path"
        for path, twin in twins.items()
    }
    is_new = [run.first_time(f"output {path}") for path in problems]
    if any(is_new) and state.has_turns_left():
        raise ToolError(
            f"Not finished. These files cannot be handed over as they are: {list_omissions(problems)}. "
            "Fix that, and finish again."
        )
    return replace(ending, outputs=plan)


async def collect(state: AgentState, io: SessionIO, ending: Ending) -> tuple[Ending, Transfer]:
    """Find the claims and hand the outputs over.

    A run whose sandbox took its outputs with it did not finish, whatever the model said.
    """
    if state.sandbox is None or state.run.baseline is None:
        return await with_claims(state, ending, None), Transfer()
    files = state.sandbox.files
    try:
        plan = ending.outputs or await plan_for_ending(files, ending.paths, state.run.baseline)
        ending = await with_claims(state, ending, plan)
        outputs = await io.hand_over(plan, files)
    except (SandboxError, OSError) as error:
        if ending.status != "error":
            ending = replace(
                ending,
                status="error",
                error=f"The outputs were not saved. {describe(error)}",
                exception=error,
            )
        return await with_claims(state, ending, None), Transfer(omitted={".": str(error)})
    for text in notices_of(outputs, "outputs"):
        state.emit(Notice, text=text)
    return ending, outputs


def after_delivery(ending: Ending, outputs: Transfer) -> Ending:
    """A run has finished only if all of its outputs arrived. Otherwise it is an error, and keeps its answer."""
    if ending.status != "finished" or not (failed := undelivered(outputs.omitted)):
        return ending
    return replace(ending, status="error", error=f"Not all outputs were delivered: {list_omissions(failed)}.")
