"""Putting an agent's conversation, accounts and place in its run back as its transcript has them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from roundpen.agent.delegation import SubAgent
from roundpen.agent.state import State
from roundpen.core.events import ContextCompacted, MessageAdded, Notice, RunStarted, ToolFinished, ToolStarted
from roundpen.core.messages import Message, SystemMessage, ToolMessage, UserMessage
from roundpen.runs.transcript import Transcript, Turn
from roundpen.sandbox.places import Snapshot

ALTERED = (
    "This call was not run. The run was interrupted, and the call's record has [key] in the place of a text that "
    "was also an API key. Send it again, whole."
)
TOO_EARLY = (
    "Not finished. The run was interrupted, and not everything is as it was when this call was written. Check the "
    "results, and finish again."
)


@dataclass(frozen=True)
class Resumption:
    """An agent that is ready to go on. `baseline` is its workspace before it did anything.

    `has_differences` says that the new sandbox is known to differ from the old one.
    """

    past: Transcript
    baseline: Snapshot | None
    has_differences: bool = False

    def restore(self, state: State) -> None:
        """Give the agent its whole conversation back, when its session opens."""
        self._rebuild_conversation(state, None)
        self._count_delegations(state, self.past.turns)

    def go_on(self, state: State, task: Sequence[Message]) -> bool:
        """Take up the last run, unless `task` is another one. Returns whether it did."""
        past, run = self.past, state.run
        if past.run is None or not is_last_task(task, past, state):
            return False
        run.ledger.carry(past.run_spent.usage, past.run_spent.tool_calls, past.run_spent.seconds)
        run.baseline, run.turn = self.baseline, past.run_turns[-1].number if past.run_turns else 0
        if turn := unfinished_turn(past):
            run.unfinished = turn
            self._rebuild_conversation(state, turn)
            self._count_delegations(state, past.turns[:-1])
            run.labels = _labels(state, turn)
        state.emit(RunStarted, task=past.run.task, max_turns=state.agent.max_turns, resumed=True)
        if turn:
            self._refuse_doubtful_calls(state, turn)
        if past.timeline[-1] is past.run:  # it died before the task had joined the conversation
            state.add(message := UserMessage(content=past.run.task), is_task=True)
            state.conversation.pin_task([message])
        return True

    def _refuse_doubtful_calls(self, state: State, turn: Turn) -> None:
        """Answer those calls of a turn that was cut short which must not run as they were recorded."""
        calls = turn.reply.message.tool_calls
        settled = {id for id, each in turn.results.items() if each.outcome != "interrupted"}
        reasons = dict.fromkeys(turn.altered - settled - turn.children.keys(), ALTERED)
        if reasons or (self.has_differences and len(calls) > 1):
            reasons = {call.id: TOO_EARLY for call in calls if call.name == self.past.finish_tool} | reasons
        for call in (call for call in calls if call.id in reasons):
            result = ToolMessage(call_id=call.id, name=call.name, content=reasons[call.id], is_error=True)
            turn.results[call.id] = ToolFinished(
                agent=state.path, result=result, outcome="invalid", duration=0
            )
            state.emit(ToolStarted, call=call)
            state.tree.emit(turn.results[call.id])
            state.emit(Notice, text=f"The recorded {call.name} call of {state.path}: {result.content}")

    def _rebuild_conversation(self, state: State, unfinished: Turn | None) -> None:
        conversation = state.conversation = state.new_conversation()
        task: list[Message] = []
        for item in self.past.timeline:
            task = [*task, item.message] if isinstance(item, MessageAdded) and item.is_task else []
            if isinstance(item, MessageAdded):
                conversation.add(item.message)
            elif isinstance(item, ContextCompacted):
                # Pinned messages are known by identity, which a trip through the journal does not keep.
                pinned = list(conversation.pinned)
                same = [pinned.pop(pinned.index(each)) if each in pinned else each for each in item.messages]
                conversation.replace(same, new_stretch=item.summarised)
            elif isinstance(item, Turn):
                conversation.calibrate(item.reply.prompt_tokens)
                conversation.add(item.reply.message)
                for message in () if item is unfinished else (*_results(item, state), *item.after):
                    conversation.add(message)
            if task:
                conversation.pin_task(task)
        if (text := self.past.new_system_message) is not None:
            first = SystemMessage(content=text)
            conversation.replace([first, *conversation.messages[1:]], new_stretch=False)
            conversation.pinned[:1] = [first]

    def _count_delegations(self, state: State, turns: Sequence[Turn]) -> None:
        state.delegations.clear()
        for turn in turns:
            state.delegations.update(call.name for call in turn.calls_that_ran if _is_child(call.name, state))
            for child in turn.children.values():
                _count_up_to(child.label, state)


def is_last_task(task: Sequence[Message], past: Transcript, state: State) -> bool:
    """Whether a resumed agent is asked to go on with its last task: it is given none, or that one again."""
    hide_keys = state.tree.recorder.redactor.without_keys
    return not task or (
        past.run is not None and past.run.task in (task[-1].content, hide_keys(task[-1].content))
    )


def renew_instructions(past: Transcript, state: State) -> str | None:
    """Put the resuming agent's `system_prompt` in its transcript. If it differs, returns a notice for the user."""
    old, new = past.instructions, state.agent.system_prompt or ""
    hide_keys = state.tree.recorder.redactor.without_keys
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
    if not past.run_turns or (turn := past.run_turns[-1]).reply.finish_reason == "content_filter":
        return None
    has_finished = any(
        each.outcome == "ok" and each.result.name == past.finish_tool for each in turn.results.values()
    )
    is_answer = not (turn.reply.message.tool_calls or turn.after)
    return turn if has_finished or is_answer or not turn.is_finished else None


def _results(turn: Turn, state: State) -> Iterator[ToolMessage]:
    keeps_images = state.client_supports("images") and not state.agent.text_only_tool_responses
    for call in turn.reply.message.tool_calls:
        if finished := turn.results.get(call.id):
            yield finished.result if keeps_images else finished.result.model_copy(update={"images": ()})
        else:
            yield ToolMessage(call_id=call.id, name=call.name, content="Interrupted.", is_error=True)


def _labels(state: State, turn: Turn) -> dict[str, str]:
    """The name of each sub-agent of a turn: the one that it had, or would have got."""
    labels = {call_id: child.label for call_id, child in turn.children.items()}
    for call in turn.reply.message.tool_calls:
        if _is_child(call.name, state) and call.id not in labels:
            names = (f"{call.name}-{number}" for number in count(state.delegations[call.name] + 1))
            labels[call.id] = next(name for name in names if name not in labels.values())
    for label in labels.values():
        _count_up_to(label, state)
    return labels


def _count_up_to(label: str, state: State) -> None:
    name, _, number = label.rpartition("-")
    state.delegations[name] = max(state.delegations[name], int(number) if number.isdecimal() else 0)


def _is_child(tool: str, state: State) -> bool:
    return isinstance(state.tools.get(tool), SubAgent)
