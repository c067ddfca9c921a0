"""The live state of one agent in one session. Everything in the loop takes it as an argument."""

import logging
import traceback
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import anyio

from roundpen.core.client import ClientAdapter, Reply
from roundpen.core.errors import RoundpenWarning, describe
from roundpen.core.events import Event, Listener, MessageAdded, Notice, Stub, UserAction
from roundpen.core.messages import Message, ToolCall, UserMessage
from roundpen.runs.evidence import Evidence
from roundpen.runs.redaction import Redactor
from roundpen.runs.transcript import Turn
from roundpen.sandbox.bridge import Bridge
from roundpen.sandbox.files.plans import TransferPlan
from roundpen.sandbox.files.systems import SandboxFiles, Snapshot
from roundpen.sandbox.results import Transfer
from roundpen.sandbox.sandbox import Sandbox
from roundpen.session.conversation import Conversation
from roundpen.session.io import PreparedSandbox, SessionIO
from roundpen.session.result import Ending, RunResult
from roundpen.session.settings import AgentSettings
from roundpen.session.usage_tracker import UsageTracker
from roundpen.tools.base import Tool, ToolContext, ToolResult

logger = logging.getLogger("roundpen")
logger.addHandler(logging.NullHandler())


class RecordedResult(Protocol):
    """The result of a finished run, which a session that resumes it can give again without running anything."""

    async def answers(self, state: "AgentState", task: Sequence[Message]) -> bool: ...

    async def repeat(self, state: "AgentState") -> tuple[Ending, Transfer]: ...


class SessionHooks(Protocol):
    """The points at which a session lets itself be recorded. One object serves a whole tree of agents."""

    run_id: str
    run_dir: Path | None
    redactor: Redactor
    #: Set by `open` in a session that resumes a run which has finished.
    finished: RecordedResult | None

    def open(self, root: "AgentState", io: SessionIO) -> AbstractAsyncContextManager[SessionIO]:
        """Start recording before the sandbox opens, and stop after it closes. Yields the IO for the root to use."""

    async def agent_opened(self, state: "AgentState", opened: PreparedSandbox) -> None:
        """An agent's sandbox and tools are ready, and nothing has run."""

    def turn(self, state: "AgentState") -> AbstractAsyncContextManager[None]:
        """Entered for each turn."""
        return nullcontext()

    def recorded_reply(self, state: "AgentState") -> Reply | None:
        """A reply to act on in this turn, so that the model is not asked for one."""
        return None

    async def before_calls(self, state: "AgentState", calls: Sequence[ToolCall]) -> None:
        """The model has replied, and its calls are about to run."""
        return

    async def after_call(self, state: "AgentState", call: ToolCall, result: ToolResult) -> None:
        """A tool has run."""
        return

    async def run_ended(self, state: "AgentState", result: RunResult) -> None:
        """The run's last event has been sent."""
        return

    async def keep_variables(self, pieces: Sequence[Any]) -> str | None:
        """Store an encoded value, such as the user's variables, and return its digest if it is on record."""
        return None

    async def inputs_added(self, state: "AgentState", plan: TransferPlan) -> None:
        """The user has added files, which are now in the sandbox."""
        return

    async def user_acted(self, state: "AgentState", action: UserAction) -> None:
        """The user has changed the sandbox, and the model has been told."""
        return

    def paused(self, root: "AgentState") -> AbstractContextManager[None]:
        """Keep the block's events out of the record. The user's listener still gets them."""
        return nullcontext()

    def agent_closed(self, state: "AgentState") -> None:
        """The agent's sandbox is about to close."""
        return


class SharedState:
    """What an agent shares with all the sub-agents below it."""

    def __init__(self, hooks: SessionHooks, listeners: list[Listener], max_children: int) -> None:
        self.hooks, self.listeners = hooks, listeners
        self.evidence = Evidence()
        self.warned: set[str] = set()
        # A pool for each depth cannot deadlock: who holds a slot only ever waits for a deeper one.
        self.slots: dict[int, anyio.Semaphore] = defaultdict(lambda: anyio.Semaphore(max_children))
        self._has_failed_listener = False

    def emit(self, event: Event) -> None:
        self.evidence.take_in(event)
        for listener in self.listeners:
            try:
                listener(event)
            except Exception as error:
                self.report_failed_listener(event, error)

    def report_failed_listener(self, event: Event, error: Exception) -> None:
        """Log each failure, and warn of the first. An exception may quote the event, so redaction hides its text."""
        details = error if self.hooks.redactor.mode == "none" else None
        cause = describe(details) if details else type(error).__name__
        logger.error("A listener failed on the event %s, with %s.", event.type, cause, exc_info=details)
        if self._has_failed_listener:
            return
        self._has_failed_listener = True
        place = traceback.extract_tb(error.__traceback__)[-1]
        text = (
            f"A listener failed on the event {event.type}, at {place.filename}:{place.lineno}, with {cause}. The run "
            "goes on, and further failures are only logged."
        )
        with suppress(RoundpenWarning):  # even where warnings are errors, a listener does not end a run
            warnings.warn(text, RoundpenWarning, stacklevel=2)


@dataclass
class RunState:
    """The part of the state that starts afresh with each task.

    `baseline` is the workspace at its start. It is None while inputs are being copied, as nothing can have run.
    """

    tracker: UsageTracker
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
    unfinished: Turn | None = None
    labels: dict[str, str] = field(default_factory=dict)
    #: In a repair: the files that the recorded task handed over, which the model need not name again.
    expected_outputs: Sequence[str] = ()
    #: For each cell of that turn, a function that puts its recorded calls in front of the live ones.
    interrupted_cells: dict[str, Callable[[Any], Bridge]] = field(default_factory=dict)

    async def take_baseline(self, files: SandboxFiles) -> None:
        self.baseline = await files.snapshot()

    def first_time(self, topic: str) -> bool:
        is_new = topic not in self.told
        self.told.add(topic)
        return is_new


@dataclass
class AgentState:
    agent: AgentSettings
    path: str
    shared: SharedState
    parent: "AgentState | None"
    run: RunState
    sandbox: Sandbox | None = None
    has_inputs: bool = False
    tools: dict[str, Tool] = field(default_factory=dict)
    #: The tools that its cells may call, by their names in Python, and how a kernel is shown them.
    offered: dict[str, Tool] = field(default_factory=dict)
    stubs: tuple[Stub, ...] = ()
    conversation: Conversation = field(default_factory=Conversation)
    #: How often each sub-agent has been called.
    delegations: Counter[str] = field(default_factory=Counter)
    #: After a resume, the names of the sub-agents that the interrupted turn had started.
    labels_taken: set[str] = field(default_factory=set)
    #: After a resume, what the model is told of its new sandbox before its next task or turn.
    briefing: str | None = None
    #: What the user has sent that the model has yet to read. Any thread may add to it.
    inbox: deque[str] = field(default_factory=deque)
    #: Set from the opening of a resumed session until its first run. It takes up the last task, unless it is given
    #: another, and returns whether it did.
    resume: "Callable[[AgentState, Sequence[Message]], bool] | None" = None

    @cached_property
    def client(self) -> ClientAdapter:
        return ClientAdapter(self.agent.client)

    @property
    def depth(self) -> int:
        return self.parent.depth + 1 if self.parent else 0

    @property
    def approvers(self) -> list[Callable[[ToolCall], Any]]:
        own = [self.agent.approve] if self.agent.approve else []
        above = self.parent.approvers if self.parent else []
        return above + [each for each in own if each not in above]

    def has_turns_left(self, turns: int = 1) -> bool:
        """Whether the turn limit and the budget let the model be called again, so that it can mend something."""
        return self.run.turn + turns <= self.agent.max_turns and not self.run.tracker.exceeded()

    def new_label(self, tool: str) -> str:
        """The name for the next sub-agent that this tool starts."""
        while True:
            self.delegations[tool] += 1
            if (label := f"{tool}-{self.delegations[tool]}") not in self.labels_taken:
                return label

    def new_conversation(self) -> Conversation:
        return Conversation(
            [tool.spec for tool in self.tools.values()] if self.client.supports("tools") else ()
        )

    def emit(self, kind: type[Event], **fields: Any) -> None:
        self.shared.emit(kind(agent=self.path, **fields))

    def add(
        self,
        message: Message,
        *,
        is_task: bool = False,
        is_sent: bool = False,
        action: UserAction | None = None,
    ) -> None:
        self.conversation.add(message, is_sent=is_sent)
        self.emit(MessageAdded, message=message, is_task=is_task, is_sent=is_sent, action=action)

    def tell_model(self, text: str) -> None:
        self.add(UserMessage(content=text))

    def brief_model(self) -> None:
        if self.briefing:
            self.tell_model(self.briefing)
            self.briefing = None

    def warn_user(self, text: str) -> None:
        if text not in self.shared.warned:
            self.shared.warned.add(text)
            self.emit(Notice, text=text)
            warnings.warn(text, RoundpenWarning, stacklevel=2)

    def context(self, call: ToolCall | None = None) -> "CallContext":
        budget = self.run.tracker.nearest_budget
        return CallContext(sandbox=self.sandbox, agent_path=self.path, budget=budget, state=self, call=call)


@dataclass(frozen=True, kw_only=True)
class CallContext(ToolContext):
    """What the agent's own tools need beyond the public context."""

    state: AgentState = field(repr=False)
    call: ToolCall | None
