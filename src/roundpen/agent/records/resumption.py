"""Putting an agent's conversation, accounts and place in its run back as its transcript has them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from roundpen.agent.delegation import SubAgent
from roundpen.agent.state import State
from roundpen.core.events import ContextCompacted, MessageAdded, RunStarted
from roundpen.core.messages import Message, ToolMessage, UserMessage
from roundpen.runs.transcript import Transcript, Turn
from roundpen.sandbox.places import Snapshot


@dataclass(frozen=True)
class Resumption:
    """An agent that is ready to go on. `baseline` is its workspace before it did anything."""

    past: Transcript
    baseline: Snapshot | None

    def restore(self, state: State) -> None:
        """At the opening of its session, when the ledger at hand is the session's own."""
        spent = self.past.spent
        state.run.ledger.carry(spent.usage, spent.tool_calls, spent.seconds)
        self._rebuild_conversation(state, None)
        self._count_delegations(state, self.past.turns)

    def go_on(self, state: State, task: Sequence[Message]) -> bool:
        """Take up the last run, unless `task` is another one. Returns whether it did."""
        past, run = self.past, state.run
        if past.run is None or (task and task[-1].content != past.run.task):
            return False
        run.ledger.carry(past.run_spent.usage, past.run_spent.tool_calls, past.run_spent.seconds)
        run.baseline, run.turn = self.baseline, past.run_turns[-1].number if past.run_turns else 0
        if turn := unfinished_turn(past):
            run.unfinished = turn
            self._rebuild_conversation(state, turn)
            self._count_delegations(state, past.turns[:-1])
            run.labels = _labels(state, turn)
        state.emit(RunStarted, task=past.run.task, max_turns=state.agent.max_turns, resumed=True)
        if past.timeline[-1] is past.run:  # it died before the task had joined the conversation
            state.add(message := UserMessage(content=past.run.task), is_task=True)
            state.conversation.pin_task([message])
        return True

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

    def _count_delegations(self, state: State, turns: Sequence[Turn]) -> None:
        state.delegations.clear()
        for turn in turns:
            state.delegations.update(call.name for call in turn.calls_that_ran if _is_child(call.name, state))
            for child in turn.children.values():
                _count_up_to(child.label, state)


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
