"""A journal as a tree to show: agents, their runs, each run's turns, and each turn's calls.

Unlike the transcript that a resume reads, it keeps what only people want: times, notices and summaries.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from roundpen.core import events
from roundpen.core.errors import SetupError
from roundpen.core.messages import Image, ToolCall, UserMessage
from roundpen.core.usage import Usage
from roundpen.runs.redaction import altered_calls

MAX_DEPTH = 16
LAST_TIME = 1e11

#: What happens around the replies and the calls. A `ModelReplied` here is a summary.
Aside = (
    events.MessageAdded
    | events.ModelReplied
    | events.ContextCompacted
    | events.Notice
    | events.NetworkRefused
    | events.AgentResumed
)


@dataclass
class Call:
    """A call has no `end` if the journal stops before its result. `child` is the sub-agent that it started.

    `is_altered` says that an API key was taken out of its recorded arguments.
    """

    request: ToolCall
    end: events.ToolFinished | None = None
    child: "AgentNode | None" = None
    is_altered: bool = False

    @property
    def outcome(self) -> str:
        return self.end.outcome if self.end else "no_result"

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
    """`before` and `after` are on either side of the reply. A turn that was resumed is still one turn."""

    number: int
    clock: float
    model_seconds: float = 0.0
    tool_seconds: float = 0.0
    replied: events.ModelReplied | None = None
    calls: list[Call] = field(default_factory=list)
    before: list[Aside] = field(default_factory=list)
    after: list[Aside] = field(default_factory=list)

    def spend_until(self, time: float) -> None:
        elapsed, self.clock = max(time - self.clock, 0.0), time
        if self.replied:
            self.tool_seconds += elapsed
        else:
            self.model_seconds += elapsed


@dataclass
class Run:
    start: events.RunStarted
    end: events.RunFinished | None = None
    opening: list[Aside] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)

    @property
    def status(self) -> str:
        return self.end.status if self.end else "unfinished"


@dataclass
class AgentNode:
    """`usage` is the agent's own, without that of its `children`."""

    start: events.AgentStarted
    opening: list[Aside] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    children: dict[str, "AgentNode"] = field(default_factory=dict)
    usage: Usage = field(default_factory=Usage)

    @property
    def path(self) -> str:
        return self.start.agent

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def finish_tool(self) -> str | None:
        return self.start.tools[-1].name if self.start.tools else None

    @property
    def turns(self) -> list[Turn]:
        return [turn for run in self.runs for turn in run.turns]

    @property
    def calls(self) -> list[Call]:
        return [call for turn in self.turns for call in turn.calls]

    @property
    def total_usage(self) -> Usage:
        return sum((agent.usage for agent in self.walk()), Usage())

    def walk(self) -> Iterator["AgentNode"]:
        yield self
        for child in self.children.values():
            yield from child.walk()


def grow(journal: Iterable[events.Event]) -> AgentNode | None:
    """The root agent, or None if it never started. An event that has no place in the tree is passed over."""
    root = None
    agents: dict[str, AgentNode] = {}
    for event in journal:
        if not (0 <= event.time < LAST_TIME and 0 <= getattr(event, "duration", 0) < LAST_TIME):
            raise SetupError(f"The run's journal is damaged: a {event.type} event has an impossible time.")
        if not isinstance(event, events.AgentStarted):
            if agent := agents.get(event.agent):
                _add_to_agent(agent, event)
            continue
        # An agent starts over if its process died before it had done anything.
        earlier, parent = agents.get(event.agent), agents.get(event.agent.rpartition("/")[0])
        agent = AgentNode(event, usage=earlier.total_usage if earlier else Usage())
        if root is None or root is earlier:
            root = agents[event.agent] = agent
        elif parent and event.agent.count("/") <= MAX_DEPTH:
            parent.children[event.agent] = agents[event.agent] = agent
            if call := _waiting_call(parent, event.call_id):
                call.child = agent
    return root


def _add_to_agent(agent: AgentNode, event: events.Event) -> None:
    run = agent.runs[-1] if agent.runs else None
    turn = run.turns[-1] if run and run.turns else None
    if isinstance(event, events.ModelReplied):
        agent.usage += event.reply.usage
    match event:
        case events.RunStarted(resumed=True) if run:
            run.end = None
        case events.RunStarted():
            agent.runs.append(Run(event))
        case events.RunFinished() if run:
            run.end = event
            if turn and not turn.replied:
                turn.spend_until(event.time)
        case events.TurnStarted() if turn and turn.number == event.turn:
            turn.clock = event.time
            for each in turn.calls:
                each.end = None if each.outcome == "interrupted" else each.end
        case events.TurnStarted() if run:
            run.turns.append(Turn(event.turn, event.time))
        case events.ModelReplied(purpose="turn") if turn:
            turn.spend_until(event.time)
            turn.replied, altered = event, altered_calls(event)
            turn.calls = [
                Call(call, is_altered=call.id in altered) for call in event.reply.message.tool_calls
            ]
        case events.ToolFinished() if turn and (call := _waiting_call(agent, event.result.call_id)):
            turn.spend_until(event.time)
            call.end = event
        case events.MessageAdded(message=UserMessage(images=[_, *_]), is_task=False):
            pass  # it repeats the images of the results
        case _ if isinstance(event, Aside):
            place = run.opening if run else agent.opening
            (place if turn is None else turn.after if turn.replied else turn.before).append(event)


def _waiting_call(agent: AgentNode, call_id: str | None) -> Call | None:
    turns = agent.runs[-1].turns if agent.runs else []
    calls = turns[-1].calls if turns else []
    return next((call for call in calls if call.request.id == call_id and call.end is None), None)
