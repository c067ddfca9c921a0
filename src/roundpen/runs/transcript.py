"""A journal, read as a tree: agents, their runs, each run's turns, and each turn's calls.

Resume, replay, reports and exports all read a journal through this. A turn that was interrupted and resumed
comes out as one turn.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from roundpen.core import events
from roundpen.core.client import Reply
from roundpen.core.errors import SetupError
from roundpen.core.events import AgentStarted, ContextCompacted, Event, MessageAdded, RunFinished, RunStarted
from roundpen.core.messages import Image, Message, ToolCall, UserMessage
from roundpen.core.usage import Usage
from roundpen.runs.redaction import altered_calls

#: Deeper agents are left out, so that code which walks the tree cannot run out of stack.
MAX_DEPTH = 32
LAST_TIME = 1e11

#: What happens around the replies and the calls. A `ModelReplied` here is a summary.
Aside = (
    MessageAdded
    | events.ModelReplied
    | ContextCompacted
    | events.Notice
    | events.NetworkRefused
    | events.AgentResumed
    | events.TaskUndone
    | events.RunBranched
)


class Position(NamedTuple):
    """A moment in an agent's work: after so many of its turns, and so many actions of the user."""

    turns: int
    actions: int


class Action(NamedTuple):
    """An action of the user, the event that told the model of it, and the number of turns before it."""

    action: events.UserAction
    event: MessageAdded
    after_turns: int


@dataclass
class Call:
    """A call has no `end` if the journal stops before its result. `child` is the sub-agent that it started.

    `is_altered` says that an API key was taken out of its recorded arguments. A cell's `cell_calls` are those
    that its code made.
    """

    request: ToolCall
    start: events.ToolStarted | None = None
    end: events.ToolFinished | None = None
    child: "Transcript | None" = None
    is_altered: bool = False
    cell_calls: list["Call"] = field(default_factory=list)

    @property
    def outcome(self) -> str:
        return self.end.outcome if self.end else "no_result"

    @property
    def has_run(self) -> bool:
        return self.outcome in ("ok", "error")

    @property
    def has_ended(self) -> bool:
        return self.outcome not in ("no_result", "interrupted")

    @property
    def output(self) -> str:
        return self.end.result.content if self.end else ""

    @property
    def images(self) -> tuple[Image, ...]:
        return self.end.result.images if self.end else ()

    def text(self, argument: str) -> str | None:
        value = self.request.arguments.get(argument)
        return value if isinstance(value, str) else None


@dataclass
class Turn:
    """One model call and what came of it. `task` counts the agent's tasks from 1.

    `before` and `after` are on either side of the reply. `messages` are those that joined the conversation after
    the results and within the turn. `end` is set if a run ended with this turn.
    """

    number: int
    task: int
    clock: float
    model_seconds: float = 0.0
    tool_seconds: float = 0.0
    replied: events.ModelReplied | None = None
    calls: list[Call] = field(default_factory=list)
    before: list[Aside] = field(default_factory=list)
    after: list[Aside] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    is_finished: bool = False
    end: RunFinished | None = None

    @property
    def reply(self) -> Reply:
        assert self.replied
        return self.replied.reply

    @property
    def calls_that_ran(self) -> list[Call]:
        return [call for call in self.calls if call.has_run]

    @property
    def all_calls(self) -> list[Call]:
        """The model's calls, each followed by those of its code."""
        return [each for call in self.calls for each in (call, *call.cell_calls)]

    @property
    def children(self) -> list["Transcript"]:
        return [call.child for call in self.all_calls if call.child]

    def waiting_call(self, id: str | None) -> Call | None:
        return next((call for call in self.calls if call.request.id == id and call.end is None), None)

    def spend_until(self, time: float) -> None:
        elapsed, self.clock = max(time - self.clock, 0.0), time
        if self.replied:
            self.tool_seconds += elapsed
        else:
            self.model_seconds += elapsed


@dataclass
class Spent:
    """What counts against a budget, sub-agents included."""

    usage: dict[str, Usage] = field(default_factory=lambda: defaultdict(Usage))
    tool_calls: int = 0
    seconds: float = 0.0


@dataclass
class TaskRun:
    """The work on one task. Its `turns` include a last one whose model call failed or was cut short.

    `number` counts the agent's tasks from 1, undone ones too, and `position` is where the agent stood before it.
    """

    start: RunStarted
    number: int
    position: Position
    end: RunFinished | None = None
    opening: list[Aside] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    spent: Spent = field(default_factory=Spent)

    @property
    def status(self) -> str:
        return self.end.status if self.end else "unfinished"

    @property
    def last_reply(self) -> Turn | None:
        return next((turn for turn in reversed(self.turns) if turn.replied), None)


@dataclass
class Transcript:
    """One agent. `timeline` is all that shaped its conversation, and `turns` are those that got a reply.

    `usage` is the agent's own, without that of its `children`.
    """

    start: AgentStarted
    opening: list[Aside] = field(default_factory=list)
    runs: list[TaskRun] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    timeline: list[RunStarted | MessageAdded | Turn | ContextCompacted] = field(default_factory=list)
    actions: list[Action] = field(default_factory=list)
    children: dict[str, "Transcript"] = field(default_factory=dict)
    usage: Usage = field(default_factory=Usage)
    spent: Spent = field(default_factory=Spent)
    #: Its `system_prompt`, if the record says, and its system message, if a resume has changed that.
    instructions: str | None = None
    new_system_message: str | None = None
    #: How many tasks it has had. Those that were undone are in none of the lists above.
    tasks: int = 0
    #: The tools that its code could call, and the calls of the user's cells, by each cell's id.
    stubs: tuple[events.Stub, ...] = ()
    user_cells: dict[str, list[Call]] = field(default_factory=dict)
    _cell_calls: dict[str | None, Call] = field(default_factory=dict)
    _clock: float | None = None

    @property
    def path(self) -> str:
        return self.start.agent

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def finish_tools(self) -> tuple[str, ...]:
        return self.start.finish_tools or tuple(tool.name for tool in self.start.tools[-1:])

    @property
    def position(self) -> Position:
        return Position(len(self.turns), len(self.actions))

    @property
    def last_run(self) -> TaskRun | None:
        return self.runs[-1] if self.runs else None

    @property
    def end(self) -> RunFinished | None:
        return self.runs[-1].end if self.runs else None

    @property
    def calls(self) -> list[Call]:
        return [call for turn in self.turns for call in turn.calls]

    @property
    def total_usage(self) -> Usage:
        return sum((agent.usage for agent in self.walk()), Usage())

    def calls_of(self, cell: ToolCall) -> list[Call]:
        """The calls that a cell's code made, be it the model's or the user's."""
        of_model = (call.cell_calls for call in self.calls if call.request is cell)
        return next(of_model, self.user_cells.get(cell.id, []))

    def walk(self) -> Iterator["Transcript"]:
        """This agent and all those below it."""
        yield self
        for child in self.children.values():
            yield from child.walk()

    def _take_in(self, event: Event) -> None:
        run = self.last_run
        turn = run.turns[-1] if run and run.turns else None
        if isinstance(event, events.ModelReplied):
            self.usage += event.reply.usage
        match event:
            case RunStarted(resumed=True) if run:
                _set_end(run, None)
            case RunStarted():
                self.tasks += 1
                self.runs.append(TaskRun(event, self.tasks, self.position))
                self.timeline.append(event)
            case RunFinished() if run:
                _set_end(run, event)
                self._clock = None
                if turn and not turn.replied:
                    turn.spend_until(event.time)
            case events.TurnStarted() if turn and turn.number == event.turn:  # taken up again
                turn.clock, turn.messages, turn.is_finished = event.time, [], False
                for each in (each for each in turn.calls if each.outcome == "interrupted"):
                    each.start = each.end = None
            case events.TurnStarted() if run:
                run.turns.append(Turn(event.turn, run.number, event.time))
            case events.ModelReplied(purpose="turn") if run and turn:
                self._add_reply(run, turn, event)
            case events.ToolStarted(parent_call_id=str(cell)):
                self._start_cell_call(event, cell, turn)
            case events.ToolFinished(parent_call_id=str()):
                if call := self._cell_calls.get(event.call.id):
                    call.end = event
            case events.ToolStarted() if turn and (call := turn.waiting_call(event.call.id)):
                call.start = event
            case events.ToolFinished() if turn and (call := turn.waiting_call(event.call.id)):
                turn.spend_until(event.time)
                call.end = event
            case events.TurnFinished() if turn:
                turn.is_finished = True
            case events.TaskUndone() if run:
                self._undo(event)
            case events.RunBranched() if run:  # its budgets start afresh
                self.spent, run.spent, self._clock = Spent(), Spent(), None
                self._add_aside(event, run, turn)
            case _ if isinstance(event, Aside):
                self._add_aside(event, run, turn)

    def _start_cell_call(self, event: events.ToolStarted, cell_id: str, turn: Turn | None) -> None:
        """A call that was interrupted starts again under its id."""
        if (call := self._cell_calls.get(event.call.id)) is None:
            call = self._cell_calls[event.call.id] = Call(event.call)
            cell = turn.waiting_call(cell_id) if turn else None
            (cell.cell_calls if cell else self.user_cells.setdefault(cell_id, [])).append(call)
        call.start, call.end = event, None

    def _undo(self, event: events.TaskUndone) -> None:
        """The files that the user has added since the task began are kept."""
        undone = self.runs.pop()
        turns, actions = undone.position
        files = [each.event for each in self.actions[actions:] if each.action.kind == "files"]
        del self.turns[turns:], self.actions[actions:]
        del self.timeline[next(place for place, each in enumerate(self.timeline) if each is undone.start) :]
        run = self.last_run
        asides: list[Aside] = [event, *files]
        for aside in asides:
            self._add_aside(aside, run, run.turns[-1] if run and run.turns else None)

    def _add_reply(self, run: TaskRun, turn: Turn, event: events.ModelReplied) -> None:
        if turn.replied:  # a refused reply was asked for again under the same number
            run.turns.append(turn := Turn(turn.number, turn.task, turn.clock))
        turn.spend_until(event.time)
        turn.replied, altered = event, altered_calls(event)
        turn.calls = [Call(call, is_altered=call.id in altered) for call in event.reply.message.tool_calls]
        self.turns.append(turn)
        self.timeline.append(turn)

    def _add_aside(self, event: Aside, run: TaskRun | None, turn: Turn | None) -> None:
        if isinstance(event, MessageAdded) and event.action:
            self.actions.append(Action(event.action, event, len(self.turns)))
        if isinstance(event, events.AgentResumed):
            self.instructions, self.new_system_message = event.instructions, event.system_message
            self.stubs = tuple({stub.name: stub for stub in (*self.stubs, *event.stubs)}.values())
        elif isinstance(event, MessageAdded) and turn and turn.replied and not turn.is_finished:
            turn.messages.append(event.message)
        elif isinstance(event, MessageAdded | ContextCompacted):
            self.timeline.append(event)
        match event:
            case MessageAdded(message=UserMessage(images=[_, *_]), is_task=False, action=None):
                return  # it repeats the images of the results
        opening = run.opening if run else self.opening
        (opening if turn is None else turn.after if turn.replied else turn.before).append(event)

    def _count(self, event: Event, by: "Transcript") -> None:
        """Add an event of this agent, or of the sub-agent `by`, to what it has spent."""
        elapsed = 0.0 if self._clock is None else max(event.time - self._clock, 0.0)
        if self._clock is not None or (by is self and isinstance(event, RunStarted)):
            self._clock = event.time
        for spent in (self.spent, *(run.spent for run in self.runs[-1:])):
            spent.seconds += elapsed
            if isinstance(event, events.ModelReplied):
                spent.usage[event.agent] += event.reply.usage
            elif isinstance(event, events.ToolFinished) and event.outcome in ("ok", "error"):
                spent.tool_calls += event.call.name not in by.finish_tools


def read_transcript(journal: Iterable[Event]) -> Transcript | None:
    """The root agent, or None if it never started. An event that has no place in the tree is passed over."""
    agents: dict[str, Transcript] = {}
    for event in journal:
        if not (0 <= event.time < LAST_TIME and 0 <= getattr(event, "duration", 0) < LAST_TIME):
            raise SetupError(f"The run's journal is damaged: a {event.type} event has an impossible time.")
        if isinstance(event, AgentStarted):
            _add_agent(event, agents)
        elif agent := agents.get(path := event.agent):
            if isinstance(event, events.AgentResumed) and "/" not in path:
                for each in agents.values():
                    each._clock = None  # the time that no process was running is not spent
            while path in agents:
                agents[path]._count(event, by=agent)
                path = path.rpartition("/")[0]
            agent._take_in(event)
    return next(iter(agents.values()), None)


def _add_agent(event: AgentStarted, agents: dict[str, Transcript]) -> None:
    """An agent starts over if its process died before it had done anything."""
    path = event.agent
    earlier, parent = agents.get(path), agents.get(path.rpartition("/")[0])
    agent = Transcript(
        event,
        usage=earlier.total_usage if earlier else Usage(),
        instructions=event.instructions,
        stubs=event.stubs,
    )
    if parent and path.count("/") <= MAX_DEPTH:
        parent.children[path] = agents[path] = agent
        of_model = parent.turns[-1].waiting_call(event.call_id) if parent.turns else None
        if call := of_model or parent._cell_calls.get(event.call_id):
            call.child = agent
    elif earlier or not agents:
        agents[path] = agent


def _set_end(run: TaskRun, end: RunFinished | None) -> None:
    run.end = end
    if turn := run.last_reply:
        turn.end = end
