"""Putting an agent's conversation, accounts and place in its run back as its transcript has them."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from roundpen.core.events import ContextCompacted, MessageAdded, Notice, RunStarted, ToolFinished, ToolStarted
from roundpen.core.messages import Message, SystemMessage, ToolMessage, UserMessage
from roundpen.runs.transcript import Call, Transcript, Turn
from roundpen.sandbox.bridge import Bridge, not_undone
from roundpen.sandbox.files.systems import Snapshot
from roundpen.session.state import AgentState
from roundpen.session.subagents.tool import SubAgent

ALTERED = (
    "This call was not run. The run was interrupted, and the call's record has [key] in the place of a text that "
    "was also an API key. Send it again, whole."
)
TOO_EARLY = (
    "Not finished. The run was interrupted, and not everything is as it was when this call was written. Check the "
    "results, and finish again."
)


@dataclass(frozen=True)
class ResumeState:
    """An agent that is ready to go on. `baseline` is its workspace before it did anything.

    `has_differences` says that the new sandbox is known to differ from the old one.
    """

    past: Transcript
    baseline: Snapshot | None
    has_differences: bool = False
    interrupted_cells: Mapping[str, Callable[[Any], Bridge]] = field(default_factory=dict)

    def restore(self, state: AgentState) -> None:
        """Give the agent its whole conversation back, when its session opens."""
        self._rebuild_conversation(state, None)
        self._count_delegations(state, self.past.turns)

    def resume(self, state: AgentState, task: Sequence[Message]) -> bool:
        """Take up the last run, unless `task` is another one. Returns whether it did."""
        past, run, last = self.past, state.run, self.past.last_run
        if last is None or not is_last_task(task, past, state):
            if last and last.end is None:  # what it has written is yet to be handed over
                run.baseline = self.baseline
            return False
        run.tracker.carry(last.spent.usage, last.spent.tool_calls, last.spent.seconds)
        run.baseline, run.turn = self.baseline, last.last_reply.number if last.last_reply else 0
        if turn := unfinished_turn(past):
            run.unfinished = turn
            self._rebuild_conversation(state, turn)
            self._count_delegations(state, past.turns[:-1])
            run.labels, run.interrupted_cells = _labels(state, turn), dict(self.interrupted_cells)
        state.emit(RunStarted, task=last.start.task, max_turns=state.agent.max_turns, resumed=True)
        if turn:
            self._refuse_doubtful_calls(state, turn)
        has_task = last.turns or any(isinstance(each, MessageAdded) and each.is_task for each in last.opening)
        if not has_task:  # it died before the task had joined the conversation
            state.add(message := UserMessage(content=last.start.task), is_task=True)
            state.conversation.pin_task([message])
        return True

    def _refuse_doubtful_calls(self, state: AgentState, turn: Turn) -> None:
        """Answer those calls of a turn that was cut short which must not run as they were recorded."""
        altered = [
            call
            for call in turn.calls
            if call.is_altered and not call.child and call.outcome in ("no_result", "interrupted")
        ]
        is_doubtful = altered or (self.has_differences and len(turn.calls) > 1)
        for call in turn.calls:
            request = call.request
            if call in altered or (is_doubtful and request.name in self.past.finish_tools):
                reason = _with_finished_calls(ALTERED, call) if call in altered else TOO_EARLY
                result = ToolMessage(call_id=request.id, name=request.name, content=reason, is_error=True)
                call.end = ToolFinished(
                    agent=state.path, call=request, result=result, outcome="invalid", duration=0
                )
                state.emit(ToolStarted, call=request)
                state.shared.emit(call.end)
                state.emit(Notice, text=f"The recorded {request.name} call of {state.path}: {reason}")

    def _rebuild_conversation(self, state: AgentState, unfinished: Turn | None) -> None:
        conversation = state.conversation = state.new_conversation()
        task: list[Message] = []
        for item in self.past.timeline:
            task = [*task, item.message] if isinstance(item, MessageAdded) and item.is_task else []
            if isinstance(item, MessageAdded):
                conversation.add(item.message, is_sent=item.is_sent)
            elif isinstance(item, ContextCompacted):
                # Pinned messages are known by identity, which a trip through the journal does not keep.
                pinned = list(conversation.pinned)
                same = [pinned.pop(pinned.index(each)) if each in pinned else each for each in item.messages]
                conversation.replace(same, new_stretch=item.summarised)
            elif isinstance(item, Turn):
                conversation.calibrate(item.reply.prompt_tokens)
                conversation.add(item.reply.message)
                for message in () if item is unfinished else (*_results(item, state), *item.messages):
                    conversation.add(message)
            if task:
                conversation.pin_task(task)
        if (text := self.past.new_system_message) is not None:
            first = SystemMessage(content=text)
            conversation.replace([first, *conversation.messages[1:]], new_stretch=False)
            conversation.pinned[:1] = [first]

    def _count_delegations(self, state: AgentState, turns: Sequence[Turn]) -> None:
        state.delegations.clear()
        for turn in turns:
            state.delegations.update(
                name for call in turn.calls_that_ran if _is_child(name := call.request.name, state)
            )
            for child in turn.children:
                _count_up_to(child.name, state)
        for call in (call for calls in self.past.user_cells.values() for call in calls):
            if call.child:
                _count_up_to(call.child.name, state)


def is_last_task(task: Sequence[Message], past: Transcript, state: AgentState) -> bool:
    """Whether a resumed agent is asked to go on with its last task: it is given none, or that one again."""
    hide_keys = state.shared.hooks.redactor.without_keys
    return not task or (
        bool(past.runs) and past.runs[-1].start.task in (task[-1].content, hide_keys(task[-1].content))
    )


def renew_instructions(past: Transcript, state: AgentState) -> str | None:
    """Put the resuming agent's `system_prompt` in its transcript. If it differs, returns a notice for the user."""
    old, new = past.instructions, state.agent.system_prompt or ""
    hide_keys = state.shared.hooks.redactor.without_keys
    first = past.timeline[0]
    if old == hide_keys(new) or not isinstance(first, MessageAdded):
        return None
    if not new:
        return f"{state.path} has no system prompt now, so it keeps the recorded one." if old else None
    # The instructions are whole paragraphs of the system message.
    message = f"{past.new_system_message or first.message.content}\n\n"
    if old is None and f"\n\n{hide_keys(new)}\n\n" in message:
        return None
    if old:
        message = message.replace(f"\n\n{old}\n\n", f"\n\n{new}\n\n", 1).removesuffix("\n\n")
    else:
        message += new if old == "" else f"The instructions below replace any above that differ.\n\n{new}"
    past.instructions, past.new_system_message = new, message
    return f"{state.path} goes on under its new system prompt."


def unfinished_turn(past: Transcript) -> Turn | None:
    """The last turn, if it was cut short or was the one that finished. Acting on it again needs no model."""
    turn = past.last_run and past.last_run.last_reply
    if not turn or turn.reply.finish_reason == "content_filter":
        return None
    has_finished = any(call.outcome == "ok" and call.request.name in past.finish_tools for call in turn.calls)
    is_answer = not (turn.calls or turn.messages)
    return turn if has_finished or is_answer or not turn.is_finished else None


def _results(turn: Turn, state: AgentState) -> Iterator[ToolMessage]:
    keeps_images = state.client.supports("images") and not state.agent.text_only_tool_responses
    for call in turn.calls:
        if finished := call.end:
            yield finished.result if keeps_images else finished.result.model_copy(update={"images": ()})
        else:
            text = _with_finished_calls("Interrupted.", call)
            yield ToolMessage(call_id=call.request.id, name=call.request.name, content=text, is_error=True)


def _with_finished_calls(text: str, cell: Call) -> str:
    """The result of a cell that was killed, and is not taken up again."""
    finished = Counter(call.request.name for call in cell.cell_calls if call.outcome == "ok")
    return f"{text}\n[{not_undone(finished)}]" if finished else text


def _labels(state: AgentState, turn: Turn) -> dict[str, str]:
    """The name of each sub-agent of a turn: the one that it had, or would have got."""
    labels = {call.request.id: call.child.name for call in turn.all_calls if call.child}
    for call in turn.reply.message.tool_calls:
        if _is_child(call.name, state) and call.id not in labels:
            names = (f"{call.name}-{number}" for number in count(state.delegations[call.name] + 1))
            labels[call.id] = next(name for name in names if name not in labels.values())
    # They are not counted, so that a cell's sub-agents that had not yet started get the numbers in between.
    state.labels_taken = set(labels.values())
    return labels


def _count_up_to(label: str, state: AgentState) -> None:
    name, _, number = label.rpartition("-")
    state.delegations[name] = max(state.delegations[name], int(number) if number.isdecimal() else 0)


def _is_child(tool: str, state: AgentState) -> bool:
    return isinstance(state.tools.get(tool), SubAgent)
