"""Collecting a run's files, however it ended."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from roundpen.agent.exchange import Exchange
from roundpen.agent.prompts import list_omissions, notices_of
from roundpen.agent.result import Ending
from roundpen.agent.state import State
from roundpen.core.errors import SandboxError, describe
from roundpen.core.events import Notice
from roundpen.guest.tree import NOT_OUTPUTS
from roundpen.sandbox.places import SandboxFiles, Snapshot
from roundpen.sandbox.plans import Plan, plan_changes, plan_outputs
from roundpen.sandbox.results import Transfer


async def collect(state: State, exchange: Exchange, ending: Ending) -> tuple[Ending, Transfer]:
    """Hand the outputs over. A run whose sandbox took them with it did not finish, whatever the model said."""
    if state.sandbox is None or state.run.baseline is None:
        return ending, Transfer()
    files = SandboxFiles(state.sandbox.seat)
    try:
        plan = await plan_for_ending(files, ending.paths, state.run.baseline)
        outputs = await exchange.hand_over(plan, files)
    except (SandboxError, OSError) as error:
        if ending.status != "error":
            ending = replace(
                ending,
                status="error",
                error=f"The outputs were not saved. {describe(error)}",
                exception=error,
            )
        return ending, Transfer(omitted={".": str(error)})
    for text in notices_of(outputs, "outputs"):
        state.emit(Notice, text=text)
    return ending, outputs


def after_delivery(ending: Ending, outputs: Transfer) -> Ending:
    """A run has finished only if all of its outputs arrived. Otherwise it is an error, and keeps its answer."""
    failed = {path: reason for path, reason in outputs.omitted.items() if reason not in NOT_OUTPUTS}
    if ending.status != "finished" or not failed:
        return ending
    return replace(ending, status="error", error=f"Not all outputs were delivered: {list_omissions(failed)}.")


async def plan_for_ending(files: SandboxFiles, named: Sequence[str], baseline: Snapshot) -> Plan:
    with suppress(FileNotFoundError):  # gone since it was checked, so the changed files are the next best
        if named:
            return plan_outputs(await files.scan(named), files.seat.workspace)
    return plan_changes(baseline, await files.snapshot(), files.seat.workspace)
