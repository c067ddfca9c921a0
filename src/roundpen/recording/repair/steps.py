"""One agent's recorded steps for one task: which of them run as they are, and which are left to the model."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum

from roundpen.core.events import ToolFinished
from roundpen.core.messages import ToolCall, ToolMessage
from roundpen.recording.rerun import TOOLS
from roundpen.recording.stale.effects import Effects, names_any
from roundpen.recording.stale.tracker import Dependencies, OldContent, OldResults
from roundpen.runs.transcript import Action, Transcript, Turn
from roundpen.session.subagents.tool import SubAgent
from roundpen.tools.base import Tool, ToolResult


class Reason(Enum):
    """Why a step is left to the model, in the words that it is told."""

    STALE = "it holds results from the old data"
    DEPENDS = "it has to follow an earlier step of this list"
    OUTSIDE = "it acts outside the sandbox, so make sure that the task needs it again"
    ALTERED = "its record has [key] in the place of an API key"
    AFTER_FAILURE = "it comes after the step that failed"


@dataclass(frozen=True)
class Step:
    """A recorded call, with its `recorded` result and the files that it `wrote`. `child` is the sub-agent it ran.

    `calls_tools` marks a cell that called tools on the host.
    """

    call: ToolCall
    recorded: ToolMessage
    is_altered: bool = False
    calls_tools: bool = False
    child: Transcript | None = None
    wrote: frozenset[str] = frozenset()


@dataclass(frozen=True)
class LeftStep:
    step: Step
    reason: Reason
    old: OldContent


def steps_of(agent: Transcript, turn: Turn, written: Mapping[str, set[str]]) -> list[Step]:
    """`written` has the files that each call wrote, by the call's id."""
    return [
        Step(
            call.request,
            call.end.result,
            call.is_altered,
            bool(call.cell_calls),
            call.child,
            frozenset(written.get(call.request.id, ())),
        )
        for call in turn.calls_that_ran
        if call.end and call.request.name not in agent.finish_tools
    ]


def step_of(agent: Transcript, cell: Action) -> list[Step]:
    """A cell that the user ran is a step like the model's."""
    action = cell.action
    if action.result is None:
        return []
    call = ToolCall(name="python", arguments={"code": action.code})
    return [Step(call, action.result, action.is_altered, bool(agent.user_cells.get(action.result.call_id)))]


@dataclass
class Steps:
    """The steps run turn by turn until one fails. One that is stale is left out, with all that has to follow it.

    So the model is needed only once, after all that can run has run. `outputs` are the files that the task made.
    """

    turns: deque[list[Step]]
    outputs: tuple[str, ...]
    old: OldResults
    left: list[LeftStep] = field(default_factory=list)
    has_failed: bool = False
    #: The steps of the turn under way, by their calls' ids.
    running: dict[str, Step] = field(default_factory=dict)
    #: What the steps that were left out would have written, and what they will read.
    _missing: Dependencies = field(default_factory=Dependencies)
    _needed: Effects = field(default_factory=Effects)

    def next_calls(self, tools: Mapping[str, Tool]) -> list[ToolCall]:
        """The calls of the next turn that can run. None are returned once the rest is up to the model."""
        self.running = {}
        while self.turns and not self.running:
            left = []
            for step in self.turns.popleft():
                old, effects = self.old.held_by(step.call), self._missing.effects_of(step.call)
                if reason := self._reason_to_leave(step, old, effects, tools):
                    left.append(LeftStep(step, reason, old))
                    self._leave(left[-1], effects)
                else:
                    self.running[step.call.id] = step
                    self._missing.note_run(effects)
            self._note_not_run(each.step for each in left)
        return [step.call for step in self.running.values()]

    def take_in(self, step: Step, finished: ToolFinished) -> None:
        """A step that failed in the recorded run too is only one of its failed tries."""
        self.old.add(step.recorded, ToolResult(finished.result.content, is_error=finished.result.is_error))
        is_as_recorded = finished.outcome == "error" and step.recorded.is_error
        self.has_failed |= finished.outcome != "ok" and not is_as_recorded

    def _reason_to_leave(
        self, step: Step, old: OldContent, effects: Effects, tools: Mapping[str, Tool]
    ) -> Reason | None:
        name = step.call.name
        if step.is_altered:
            return Reason.ALTERED
        is_inside = name in TOOLS or (step.child and isinstance(tools.get(name), SubAgent))
        if step.calls_tools or not is_inside:
            return Reason.OUTSIDE
        if old:
            return Reason.STALE
        if self.has_failed:
            return Reason.AFTER_FAILURE
        is_too_early = (
            self._missing.are_used_by(effects)
            or (effects.binds | effects.changes) & self._needed.reads
            or names_any({*effects.saves, *step.wrote}, {*self._missing.files, *self._needed.words})
            or (step.child and (self._missing.variables or self._missing.files))
        )
        return Reason.DEPENDS if is_too_early else None

    def _leave(self, left: LeftStep, effects: Effects) -> None:
        self.left.append(left)
        self._missing.add(effects, {*effects.saves, *left.step.wrote, *left.old.typed})
        self._missing.add_missing_imports(effects)
        self._needed.reads |= effects.reads
        self._needed.words |= effects.words

    def _note_not_run(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if step.call.name in TOOLS or step.child:
                self.old.add_unrepeated(step.call, step.recorded.content)
