"""Giving a finished run's result again from its record, with no sandbox, no model and no code."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import anyio

from roundpen.core.errors import SetupError
from roundpen.core.events import Notice, RunFinished, RunStarted
from roundpen.core.messages import Message
from roundpen.core.text import clip
from roundpen.recording.inputs import SameInputs, entry_for, top_of
from roundpen.recording.resume.state import is_last_task
from roundpen.runs.bundle import RunBundle, sha256_of
from roundpen.runs.transcript import Transcript
from roundpen.sandbox.files.plans import TransferPlan
from roundpen.sandbox.results import CopiedFile, Transfer
from roundpen.session.finish import FinishParams
from roundpen.session.prompts import notices_of
from roundpen.session.result import Ending
from roundpen.session.state import AgentState


@dataclass(frozen=True)
class FinishedRun:
    """A bundle whose last task, the one numbered `task`, ended with `end`."""

    bundle: RunBundle
    past: Transcript
    task: int
    end: RunFinished
    inputs: SameInputs

    async def answers(self, state: AgentState, task: Sequence[Message]) -> bool:
        """Whether the recorded result is what is asked for. The same task on new inputs is a further task."""
        if not is_last_task(task, self.past, state):
            return False
        unused = await self._unused(await self.inputs.given())
        known = {top_of(file.path) for file in self.inputs.recorded}
        known |= {top_of(file.path) for file in self.bundle.manifest.outputs}
        new = [path for path in unused if "/" not in path or top_of(path) not in known]
        if new and not task:
            raise SetupError(f"This run has finished, so the new input {new[0]!r} needs a task. Give one.")
        return not new

    async def repeat(self, state: AgentState) -> tuple[Ending, Transfer]:
        """Put the recorded outputs in the output folder, and return them with the recorded ending."""
        ending, spent, given = self._ending(state), self.past.runs[-1].spent, await self.inputs.given()
        state.run.tracker.carry(spent.usage, spent.tool_calls, spent.seconds)
        state.emit(
            RunStarted, task=self.past.runs[-1].start.task, max_turns=state.agent.max_turns, resumed=True
        )
        if unused := await self._unused(given):
            names = clip(", ".join(unused), 500)
            state.emit(
                Notice, text=f"This is the recorded result, so these new inputs were not used: {names}"
            )
        plan = await anyio.to_thread.run_sync(plan_recorded_outputs, self.bundle, self.task)
        plan = replace(plan, omitted=self.end.omitted | plan.omitted)
        outputs = await self.inputs.hand_over_recorded(plan, given) or Transfer(
            files=[CopiedFile(source, source, entry.size) for source, entry in plan.items],
            omitted=plan.omitted,
        )
        for text in notices_of(outputs, "outputs"):
            state.emit(Notice, text=text)
        return ending, outputs

    async def _unused(self, given: TransferPlan) -> list[str]:
        items = await anyio.to_thread.run_sync(self.inputs.not_on_record, given.items)
        return [entry.path for _, entry in items if entry.kind == "file"]

    def _ending(self, state: AgentState) -> Ending:
        tools, calls = {tool.name: tool for tool in state.agent.finish_tools}, self.past.turns[-1].calls
        accepted = (each.request for each in calls if each.outcome == "ok")
        parameters: Any = FinishParams(answer=self.end.answer or "")
        try:
            if call := next((each for each in accepted if each.name in self.past.finish_tools), None):
                parameters = tools.get(call.name, state.agent.finish_tools[0]).validate(call.arguments)
        except ValueError as error:
            raise SetupError(f"The recorded result does not fit this agent's finish tool: {error}") from None
        ending = Ending("finished", self.end.answer, parameters, self.end.named, claims=self.end.claims or ())
        return (
            ending
            if state.agent.output_type is None
            else replace(ending, output=getattr(parameters, "output", None))
        )


def plan_recorded_outputs(bundle: RunBundle, task: int) -> TransferPlan:
    """The files that a task ended with, under their names. One that is no longer whole is omitted. This blocks."""
    plan = TransferPlan()
    for output in bundle.manifest.outputs_of(task):
        if (found := bundle.artifact(output)) and sha256_of(found.path) == output.sha256:
            plan.items.append((str(found.path), entry_for(found.path, found.name)))
        else:
            plan.omitted[output.path] = "its copy in the record was changed or removed"
    return plan
