"""The live state of one agent in one session. Everything in the loop takes it as an argument."""

import logging
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import anyio

from roundpen.agent.conversation import Conversation
from roundpen.agent.ledger import Ledger
from roundpen.agent.records.recorder import Recorder
from roundpen.core.errors import RoundpenWarning, SetupError
from roundpen.core.events import Event, Listener, MessageAdded, Notice
from roundpen.core.messages import Message, ToolCall, UserMessage
from roundpen.core.tools import Tool, ToolContext
from roundpen.sandbox.places import Snapshot
from roundpen.sandbox.sandbox import Sandbox

if TYPE_CHECKING:
    from roundpen.agent.agent import Agent
    from roundpen.agent.records.resumption import Resumption
    from roundpen.runs.transcript import Turn

logger = logging.getLogger("roundpen")
logger.addHandler(logging.NullHandler())


class Tree:
    """What an agent shares with all the sub-agents below it."""

    def __init__(
        self, max_depth: int, max_children: int, listeners: list[Listener], recorder: Recorder | None = None
    ) -> None:
        if max_depth < 0 or max_children < 1:
            raise SetupError("max_depth must be 0 or more, and max_children 1 or more.")
        self.listeners = listeners
        self.recorder = recorder or Recorder()
        self.warned: set[str] = set()
        # A pool for each depth cannot deadlock: who holds a place only ever waits for a deeper one.
        self.places: dict[int, anyio.Semaphore] = defaultdict(lambda: anyio.Semaphore(max_children))

    def emit(self, event: Event) -> None:
        for listener in self.listeners:
            try:
                listener(event)
            except Exception as error:
                self.log_failure(event, error)

    def log_failure(self, event: Event, error: Exception) -> None:
        """An exception may quote the event, so a redacted session logs only its type."""
        details = error if self.recorder.redactor.mode == "none" else None
        message = "A listener failed on a %s event, with %s. The run goes on."
        logger.error(message, event.type, type(error).__name__, exc_info=details)


@dataclass
class Run:
    """The part of the state that starts afresh with each task. `baseline` is the workspace at its start."""

    ledger: Ledger
    baseline: Snapshot | None = None
    turn: int = 0
    metadata: dict[str, list[Any]] = field(default_factory=dict)
    #: The warnings and reminders that are given only once.
    told: set[str] = field(default_factory=set)
    #: The last turn's failed calls, and how many turns in a row have been just the same.
    failure: object = None
    repeats: int = 0
    #: A hash of each turn's calls and results, and how many turns in a row have had one that was seen before.
    turns_seen: set[int] = field(default_factory=set)
    idle_turns: int = 0
    #: After a resume: the turn that was cut short, and the names that its sub-agents had, by their calls' ids.
    unfinished: "Turn | None" = None
    labels: dict[str, str] = field(default_factory=dict)

    def first_time(self, topic: str) -> bool:
        is_new = topic not in self.told
        self.told.add(topic)
        return is_new


@dataclass
class State:
    agent: "Agent"
    path: str
    tree: Tree
    parent: "State | None"
    run: Run
    sandbox: Sandbox | None = None
    has_inputs: bool = False
    tools: dict[str, Tool] = field(default_factory=dict)
    conversation: Conversation = field(default_factory=Conversation)
    #: How often each sub-agent has been called.
    delegations: Counter[str] = field(default_factory=Counter)
    #: Set from the opening of a resumed session until its first run.
    resumption: "Resumption | None" = None

    @property
    def depth(self) -> int:
        return self.parent.depth + 1 if self.parent else 0

    @property
    def approvers(self) -> list[Callable[[ToolCall], Any]]:
        own = [self.agent.approve] if self.agent.approve else []
        above = self.parent.approvers if self.parent else []
        return above + [each for each in own if each not in above]

    def client_supports(self, feature: str) -> bool:
        return bool(getattr(self.agent.client, f"supports_{feature}", True))

    def new_conversation(self) -> Conversation:
        return Conversation(
            [tool.spec for tool in self.tools.values()] if self.client_supports("tools") else ()
        )

    def emit(self, kind: type[Event], **fields: Any) -> None:
        if self.tree.listeners:
            self.tree.emit(kind(agent=self.path, **fields))

    def add(self, message: Message, *, is_task: bool = False) -> None:
        self.conversation.add(message)
        self.emit(MessageAdded, message=message, is_task=is_task)

    def tell_model(self, text: str) -> None:
        self.add(UserMessage(content=text))

    def warn_user(self, text: str) -> None:
        if text not in self.tree.warned:
            self.tree.warned.add(text)
            self.emit(Notice, text=text)
            warnings.warn(text, RoundpenWarning, stacklevel=2)

    def context(self, call: ToolCall | None = None) -> "CallContext":
        budget = self.run.ledger.nearest_budget
        return CallContext(sandbox=self.sandbox, agent_path=self.path, budget=budget, state=self, call=call)


@dataclass(frozen=True, kw_only=True)
class CallContext(ToolContext):
    """What the agent's own tools need beyond the public context."""

    state: State = field(repr=False)
    call: ToolCall | None
