"""What the models of a session were shown and what they typed, in order. `runs/claims.py` searches it for sources.

It is built from events, so a live session and a journal give the same. Taking in an event only keeps a reference to
its text. Nothing is read until there is a figure to look for.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from roundpen.core import events
from roundpen.core.claims import SourceKind
from roundpen.core.messages import ToolCall

#: How many characters of long results are kept whole. Past that, the oldest are kept only as the model saw them.
MAX_UNCUT = 32 * 1024**2
FILE_WRITERS = ("write_file", "edit_file")
#: The results of these tools only say that the call was made.
SILENT_TOOLS = (*FILE_WRITERS, "view_image")
PROFILE_START = "The input files are in the working directory."


class Place(NamedTuple):
    """The call that a text belongs to."""

    task: int
    turn: int
    tool: str
    call_id: str


@dataclass
class Shown:
    """A text that can be a source. `uncut` is all of a result that the model saw only a part of."""

    agent: str
    kind: SourceKind
    text: str
    place: Place | None = None
    uncut: str | None = None


@dataclass
class Typed:
    """What a model wrote that can come back in a result: a call's arguments, or a sub-agent's answer."""

    agent: str
    call: ToolCall


Entry = Shown | Typed


@dataclass
class _Agent:
    finish_tools: tuple[str, ...] = ()
    tasks: int = 0
    turn: int = 0
    #: The ids of the calls in its last reply. Any other call was made by code, and the model never sees its result.
    asked: set[str] = field(default_factory=set)
    #: The ids of those that started a sub-agent, whose report only repeats that agent's words.
    delegated: set[str | None] = field(default_factory=set)
    #: Its last finish call, if that named a variable in place of typing the answer.
    computed_by: Place | None = None


class Evidence:
    """`has_dropped` says that some long result is no longer kept whole."""

    def __init__(self) -> None:
        self.has_dropped = False
        self._entries: list[Entry] = []
        self._agents: dict[str, _Agent] = defaultdict(_Agent)
        self._long: deque[Shown] = deque()
        self._uncut_size = 0
        #: Where each of the root's tasks begins among the entries.
        self._task_starts: list[int] = []

    def entries_for(self, path: str, answer: str) -> list[Entry]:
        """All that bears on an agent's answer: its own entries, and those of the agents above and below it."""
        entries = [
            entry
            for entry in self._entries
            if f"{entry.agent}/".startswith(f"{path}/") or path.startswith(f"{entry.agent}/")
        ]
        place = self._agents[path].computed_by
        return [*entries, Shown(path, "output", answer, place)] if place else entries

    def take_in(self, event: events.Event) -> None:
        path = event.agent
        agent, is_root = self._agents[path], "/" not in path
        match event:
            case events.AgentStarted():
                agent.finish_tools = event.finish_tools or tuple(tool.name for tool in event.tools[-1:])
                self._agents[path.rpartition("/")[0]].delegated.add(event.call_id)
                self._entries.append(Shown(path, "task", event.instructions or ""))
            case events.AgentResumed():
                self._entries.append(Shown(path, "task", event.instructions or ""))
            case events.RunStarted(resumed=False):
                agent.tasks, agent.computed_by = agent.tasks + 1, None
                if is_root:
                    self._task_starts.append(len(self._entries))
            case events.MessageAdded():
                self._entries += _told(event, is_root)
            case events.TurnStarted():
                agent.turn, agent.computed_by = event.turn, None
            case events.ModelReplied(purpose="turn"):
                agent.asked, agent.delegated = {call.id for call in event.reply.message.tool_calls}, set()
            case events.ToolStarted(call=call) if call.id in agent.asked:
                if call.name not in agent.finish_tools:
                    self._entries.append(Typed(path, call))
                elif call.arguments.get("variable") and "answer" not in call.arguments:
                    agent.computed_by = Place(agent.tasks, agent.turn, call.name, call.id)
            case events.ToolFinished(call=call, outcome="ok" | "error") if call.id in agent.asked:
                if call.id not in agent.delegated and call.name not in (*SILENT_TOOLS, *agent.finish_tools):
                    place = Place(agent.tasks, agent.turn, call.name, call.id)
                    self._add_result(Shown(path, "output", event.result.content, place, event.uncut))
            case events.RunFinished(answer=str(answer)) if not is_root:
                self._entries.append(
                    Shown(path, "output", answer, agent.computed_by)
                    if agent.computed_by
                    else Typed(path, ToolCall(name="finish", arguments={"answer": answer}))
                )
            case events.TaskUndone() if self._task_starts:
                start = self._task_starts.pop()  # the files that the user has added since are kept
                self._entries[start:] = [
                    entry
                    for entry in self._entries[start:]
                    if isinstance(entry, Shown) and entry.agent == path and PROFILE_START in entry.text
                ]

    def _add_result(self, result: Shown) -> None:
        self._entries.append(result)
        if result.uncut:
            self._long.append(result)
            self._uncut_size += len(result.uncut)
        while self._uncut_size > MAX_UNCUT:
            oldest = self._long.popleft()
            self._uncut_size -= len(oldest.uncut or "")
            oldest.uncut, self.has_dropped = None, True


def _told(event: events.MessageAdded, is_root: bool) -> Iterator[Shown]:
    """What a message adds. Roundpen's own reminders add nothing, and nor does a task that a model wrote."""
    message, action = event.message, event.action
    if action and action.result:
        yield Shown(event.agent, "output", action.result.content)
    elif action:
        yield Shown(event.agent, "input", message.content)
    elif event.is_task or event.is_sent:
        if is_root and message.role != "assistant":
            yield Shown(event.agent, "task", message.content)
    elif message.role == "system":
        yield Shown(event.agent, "input", "".join(message.content.partition(PROFILE_START)[1:]))


def texts_in(value: Any) -> Iterator[str]:
    """Each text and number in a call's arguments."""
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from texts_in(each)
    else:
        yield str(value)
