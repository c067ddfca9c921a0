"""A journal, read as what each agent did. A turn that was interrupted and resumed comes out as one turn."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from roundpen.core import events
from roundpen.core.client import Reply
from roundpen.core.events import AgentStarted, ContextCompacted, Event, MessageAdded, RunFinished, RunStarted
from roundpen.core.messages import Message, ToolCall
from roundpen.core.usage import Usage
from roundpen.runs.redaction import altered_calls


@dataclass
class Turn:
    """A reply and what came of it. `results` and `children` go by the ids of its calls.

    `after` are the messages that followed the results, and `end` is set if a run ended with this turn.
    `task` counts the agent's tasks from 1. `altered` are the calls that the journal does not hold whole.
    """

    number: int
    reply: Reply
    task: int
    altered: set[str]
    started: dict[str, events.ToolStarted] = field(default_factory=dict)
    results: dict[str, events.ToolFinished] = field(default_factory=dict)
    children: dict[str, "Transcript"] = field(default_factory=dict)
    after: list[Message] = field(default_factory=list)
    is_finished: bool = False
    end: RunFinished | None = None

    @property
    def calls_that_ran(self) -> list[ToolCall]:
        ran = {id for id, finished in self.results.items() if finished.outcome in ("ok", "error")}
        return [call for call in self.reply.message.tool_calls if call.id in ran]


@dataclass
class Spent:
    """What counts against a budget, sub-agents included."""

    usage: dict[str, Usage] = field(default_factory=lambda: defaultdict(Usage))
    tool_calls: int = 0
    seconds: float = 0.0


@dataclass
class Transcript:
    """One agent. `timeline` is all that shaped its conversation, in order."""

    start: AgentStarted
    timeline: list[RunStarted | MessageAdded | Turn | ContextCompacted] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    spent: Spent = field(default_factory=Spent)
    #: These four are about its last run.
    run: RunStarted | None = None
    run_turns: list[Turn] = field(default_factory=list)
    run_spent: Spent = field(default_factory=Spent)
    end: RunFinished | None = None
    #: Its `system_prompt`, if the record says, and its system message, if a resume has changed that.
    instructions: str | None = None
    new_system_message: str | None = None
    _tasks: int = 0
    _turn_number: int = 0
    _clock: float | None = None

    @property
    def path(self) -> str:
        return self.start.agent

    @property
    def finish_tool(self) -> str | None:
        return self.start.tools[-1].name if self.start.tools else None

    @property
    def label(self) -> str:
        return self.path.rpartition("/")[2]

    def walk(self) -> Iterator["Transcript"]:
        """This agent and all those below it."""
        yield self
        for turn in self.turns:
            for child in turn.children.values():
                yield from child.walk()

    def _take_in(self, event: Event) -> None:
        turn = self.run_turns[-1] if self.run_turns else None
        is_open = turn is not None and not turn.is_finished
        match event:
            case RunStarted(resumed=True):
                self.end = None
                if turn:
                    turn.end = None
            case RunStarted():
                self.run, self.run_turns, self.run_spent, self.end = event, [], Spent(), None
                self.timeline.append(event)
                self._tasks += 1
            case events.TurnStarted():
                self._turn_number = event.turn
                if turn and turn.number == event.turn:  # taken up again
                    turn.results = {
                        id: each for id, each in turn.results.items() if each.outcome != "interrupted"
                    }
                    turn.after, turn.is_finished = [], False
            case events.ModelReplied(purpose="turn"):
                turn = Turn(self._turn_number, event.reply, self._tasks, altered_calls(event))
                for turns in (self.timeline, self.turns, self.run_turns):
                    turns.append(turn)
            case MessageAdded() if turn and is_open:
                turn.after.append(event.message)
            case MessageAdded() | ContextCompacted():
                self.timeline.append(event)
            case events.ToolStarted() if turn:
                turn.started[event.call.id] = event
            case events.ToolFinished() if turn:
                turn.started.pop(event.result.call_id, None)
                turn.results[event.result.call_id] = event
            case events.TurnFinished() if turn:
                turn.is_finished = True
            case RunFinished():
                self.end, self._clock = event, None
                if turn:
                    turn.end = event

    def _count(self, event: Event, by: "Transcript") -> None:
        elapsed = 0.0 if self._clock is None else max(event.time - self._clock, 0.0)
        if self._clock is not None or (by is self and isinstance(event, RunStarted)):
            self._clock = event.time
        for spent in (self.spent, self.run_spent):
            spent.seconds += elapsed
            if isinstance(event, events.ModelReplied):
                spent.usage[event.agent] += event.reply.usage
            elif isinstance(event, events.ToolFinished) and event.outcome in ("ok", "error"):
                spent.tool_calls += event.result.name != by.finish_tool


def read_transcript(journal: Iterable[Event]) -> Transcript | None:
    """The root agent's, or None if it never started. In `Turn.started` stay the calls that never ended."""
    agents: dict[str, Transcript] = {}
    for event in journal:
        if isinstance(event, AgentStarted):
            agents[event.agent] = Transcript(event, instructions=event.instructions)
            if (parent := agents.get(event.agent.rpartition("/")[0])) and parent.turns:
                parent.turns[-1].children[event.call_id or ""] = agents[event.agent]
        elif isinstance(event, events.AgentResumed):
            if agent := agents.get(event.agent):
                agent.instructions, agent.new_system_message = event.instructions, event.system_message
            for each in () if "/" in event.agent else agents.values():
                each._clock = None  # the time that no process was running is not spent
        elif agent := agents.get(path := event.agent):
            while path in agents:
                agents[path]._count(event, by=agent)
                path = path.rpartition("/")[0]
            agent._take_in(event)
    return next(iter(agents.values()), None)
