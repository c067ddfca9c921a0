"""Leading a new recorded session through the tasks of an old one."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

import anyio

from roundpen.core.client import Reply
from roundpen.core.errors import SetupError
from roundpen.core.events import AgentStarted, Event, FilesWritten, ToolFinished
from roundpen.core.messages import AssistantMessage, Message, UserMessage
from roundpen.core.usage import Usage
from roundpen.recording.comparison import compare_outputs
from roundpen.recording.input_changes import compare_inputs
from roundpen.recording.inputs import Item, NewInputs
from roundpen.recording.recorder import BundleRecorder
from roundpen.recording.repair.briefing import briefing
from roundpen.recording.repair.steps import Reason, Step, Steps, step_of, steps_of
from roundpen.recording.replay import Replay, transcript_to_replay
from roundpen.recording.rerun import TOOLS, Redone
from roundpen.recording.stale.tracker import OldResults, messages_from_user
from roundpen.runs.bundle import VARIABLES, RunBundle
from roundpen.runs.transcript import Action, TaskRun, Transcript
from roundpen.sandbox.files.plans import TransferPlan
from roundpen.session import user_actions
from roundpen.session.io import PreparedSandbox
from roundpen.session.prompts import profile_mode
from roundpen.session.session import Session
from roundpen.session.settings import AgentSettings, SessionOptions
from roundpen.session.state import AgentState
from roundpen.tools.base import ToolResult


class RepairingRecorder(BundleRecorder):
    """Writes a new bundle under `runs_dir`, or else beside `parent`. Making one blocks."""

    parent: RunBundle
    _inputs: NewInputs

    def __init__(
        self, parent: RunBundle, options: SessionOptions, on_call: Callable[[Redone], object] | None
    ) -> None:
        if options.redaction != "none":
            raise SetupError(
                "A repair is recorded in full, so the agent that makes it can have no redaction."
            )
        super().__init__(options.runs_dir or parent.path.parent, options)
        self.parent, self._past, self._on_call = parent, transcript_to_replay(parent), on_call
        self.result = Replay()
        self._old = OldResults(parent, self._past)
        self._written: dict[str, set[str]] = defaultdict(set)
        for event in parent.events():
            if isinstance(event, FilesWritten):
                self._written[event.call_id].update(event.paths)
        #: The steps of each agent that has not left the rest to its model yet, and the turn that it is in.
        self._steps: dict[str, Steps] = {}
        self._turn_of: dict[str, int] = {}
        #: The inputs that the recorded run was given later, by the number of turns before them.
        self._later: dict[int, list[Item]] = {}

    def io_for(self, agent: AgentSettings, options: SessionOptions) -> NewInputs:
        if agent.sandbox is None:
            raise SetupError("This run had a sandbox, so the agent that repairs it needs one.")
        self._inputs = NewInputs(agent.sandbox, self.parent, options.input_files, options.output_dir)
        self.request = self._inputs.request
        return self._inputs

    async def repair(self, session: Session) -> None:
        """Do each recorded task in the open session, until one does not finish. `result` says how it went."""
        root, past, result = self._root, self._past, self.result
        agent, done = root.agent, 0
        assert root.sandbox
        root.sandbox.files.originals.update(
            file.source for file in self.parent.manifest.inputs if file.source
        )
        await self._compare(0, self._inputs.by_turn[0])
        for runs in _tasks(past):
            last = runs[-1].position.turns + sum(turn.replied is not None for turn in runs[-1].turns)
            until = last + (runs[-1] is past.last_run)  # what the user did after the last task goes with it
            actions = [each for each in past.actions if done <= each.after_turns < until]
            await self._give_again(actions, until)
            steps = self._steps[root.path] = self._steps_for(runs, actions, range(done, last + 1))
            root.agent = agent
            result.repaired = await session.run(_task_of(runs, past))
            result.files = list(dict.fromkeys([*result.files, *result.repaired.files]))
            result.moved_aside = result.repaired.moved_aside | result.moved_aside
            outside = (each.step.call.name for each in steps.left if each.reason is Reason.OUTSIDE)
            result.not_run += [
                name for name in dict.fromkeys(outside) if name not in (*TOOLS, *result.not_run)
            ]
            if result.repaired.status != "finished":
                break
            done = last
        made = {name: str(path) for name, path in RunBundle(self.folder, self._manifest).artifacts.items()}
        result.outputs = await anyio.to_thread.run_sync(compare_outputs, self.parent, made)

    def recorded_reply(self, state: AgentState) -> Reply | None:
        if (steps := self._steps.get(state.path)) is None:
            return None
        state.run.expected_outputs, self._turn_of[state.path] = steps.outputs, state.run.turn
        if calls := steps.next_calls(state.tools):
            state.agent = replace(
                state.agent, max_turns=state.agent.max_turns + 1
            )  # the limit is the model's
            # What the model said along with the calls is about the old data, and is left out.
            plain = tuple(call.model_copy(update={"provider_data": {}}) for call in calls)
            return Reply(
                message=AssistantMessage(tool_calls=plain), usage=Usage(), finish_reason="tool_calls"
            )
        del self._steps[state.path]
        state.tell_model(briefing(steps, [] if profile_mode(state) == "none" else self.result.input_changes))
        return None

    async def _record_sandbox(self, root: AgentState, opened: PreparedSandbox) -> None:
        by_turn = self._inputs.by_turn
        self._later = {turns: by_turn.pop(turns) for turns in sorted(by_turn) if turns}
        await super()._record_sandbox(root, opened)

    def _take_in(self, event: Event) -> None:
        super()._take_in(event)
        if isinstance(event, AgentStarted):
            caller = self._steps.get(event.agent.rpartition("/")[0])
            if caller and (step := caller.running.get(event.call_id or "")) and (child := step.child):
                turns = deque(steps_of(child, turn, {}) for turn in child.turns)
                self._steps[event.agent] = Steps(turns, child.end.named if child.end else (), self._old)
        steps = self._steps.get(event.agent)
        if steps and isinstance(event, ToolFinished) and (step := steps.running.get(event.call.id)):
            steps.take_in(step, event)
            self._report(step, event)

    def _report(self, step: Step, finished: ToolFinished) -> None:
        result = ToolResult(finished.result.content, is_error=finished.result.is_error)
        turn = self._turn_of[finished.agent]
        redone = Redone(finished.agent, turn, step.call, step.recorded, result, finished.duration)
        self.result.calls.append(redone)
        if self._on_call:
            self._on_call(redone)

    def _steps_for(self, runs: Sequence[TaskRun], actions: Sequence[Action], turns: range) -> Steps:
        past, manifest = self._past, self.parent.manifest
        steps: deque[list[Step]] = deque()
        for number in turns:
            steps += (step_of(past, each) for each in actions if each.after_turns == number)
            if number + 1 in turns:
                steps.append(steps_of(past, past.turns[number], self._written))
        cells = {past.actions.index(each) + 1 for each in actions}
        outputs = [file for file in manifest.outputs_of(0) if file.action in cells]
        outputs += [file for run in runs for file in manifest.outputs_of(run.number)]
        return Steps(steps, tuple(dict.fromkeys(file.path for file in outputs)), self._old)

    async def _give_again(self, actions: Sequence[Action], until: int) -> None:
        """Give the agent the files and the variables that the user did, up to a turn of the recorded run."""
        root, sandbox = self._root, self._root.sandbox
        assert sandbox
        for turns in [each for each in self._later if each < until]:
            items = self._later.pop(turns)
            await user_actions.add_planned(root, sandbox, TransferPlan(items))
            await self._compare(turns, items)
        for action, event, _ in (each for each in actions if each.action.kind == "variables"):
            stored = self.parent.file(f"{VARIABLES}/{action.sha256}")
            values = [await anyio.Path(stored).read_bytes()] if stored else []
            if not values or await self.keep_variables(values) != action.sha256:
                raise SetupError(f"The variables {', '.join(action.names)} of this run are not on record.")
            await sandbox.kernel.set(values)
            root.add(event.message, action=action)
            await self.user_acted(root, action)

    async def _compare(self, turns: int, items: Sequence[Item]) -> None:
        root = self._root
        assert root.sandbox
        changes = await compare_inputs(
            self.parent, self._past, turns, items, root.sandbox, shows_values=profile_mode(root) == "values"
        )
        self.result.input_changes += changes.sentences
        self._old.figures.add(changes.then, changes.now)


def _tasks(root: Transcript) -> Iterator[list[TaskRun]]:
    """The tasks, each with those before it that got no answer, as the task that a branch left does not."""
    runs = []
    for run in root.runs:
        runs.append(run)
        if run is root.last_run or (run.end and run.end.answer is not None):
            yield runs
            runs = []


def _task_of(runs: Sequence[TaskRun], root: Transcript) -> list[Message]:
    """All that the user said for these tasks, in one message, after any history that came with the task."""
    messages = [message for run in runs for message in messages_from_user(root, run)]
    said = list(takewhile(lambda each: each.role == "user", reversed(messages)))[::-1]
    if len(said) < 2:
        return messages
    images = tuple(image for each in said for image in getattr(each, "images", ()))
    return [
        *messages[: -len(said)],
        UserMessage(content="\n\n".join(each.content for each in said), images=images),
    ]
