"""The points at which a session lets a record be kept of it."""

import os
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio

from roundpen.agent.result import RunResult
from roundpen.core.errors import SetupError
from roundpen.core.messages import ToolCall
from roundpen.core.tools import ToolResult
from roundpen.runs import otlp
from roundpen.runs.manifest import Redaction, new_run_id
from roundpen.runs.redaction import Redactor, check_redaction, stricter
from roundpen.runs.tracing import Tracer

if TYPE_CHECKING:
    from roundpen.agent.agent import Agent
    from roundpen.agent.exchange import Exchange, Opened
    from roundpen.agent.records.finished import FinishedRun
    from roundpen.agent.state import State

#: Seconds that the end of a session waits for a collector to take the last spans.
EXPORT_WAIT = 5.0


class Recorder:
    """Serves one tree of agents. This one only sends spans, if asked to; `BundleRecorder` writes a bundle."""

    def __init__(
        self, *, redaction: Redaction = "none", trace_redaction: Redaction = "metadata_only"
    ) -> None:
        check_redaction(redaction, trace_redaction)
        self.run_id = new_run_id()
        self.run_dir: Path | None = None
        #: What the session was asked, from which a resume can ask it again.
        self.request: dict[str, Any] = {}
        #: Set by `open` in a session that resumes a run which has finished.
        self.finished: FinishedRun | None = None
        self.redactor = Redactor(redaction)
        self._for_spans = Redactor(
            stricter(redaction, trace_redaction), self.redactor.keys, self.redactor.tools
        )

    @asynccontextmanager
    async def open(self, root: "State", exchange: "Exchange") -> AsyncIterator["Exchange"]:
        """Around all else in the session. Yields the exchange that the root is to use."""
        async with AsyncExitStack() as stack:
            if otlp.is_asked_for():
                self.redactor.add_keys(keys_of(root.agent))
                tracer = Tracer(self.run_id, self._for_spans)
                await self._export(tracer, root, stack)
                root.tree.listeners.insert(0, tracer)
            yield exchange

    async def agent_opened(self, state: "State", opened: "Opened") -> None:
        """An agent's sandbox and tools are ready, and nothing has run."""
        self.redactor.tools.update(state.tools)

    @asynccontextmanager
    async def turn(self, state: "State") -> AsyncIterator[None]:
        """Around each turn."""
        yield

    async def before_calls(self, state: "State", calls: Sequence[ToolCall]) -> None:
        """The model has replied, and its calls are about to run."""

    async def after_call(self, state: "State", call: ToolCall, result: ToolResult) -> None:
        """A tool has run."""

    async def run_ended(self, state: "State", result: RunResult) -> None:
        """The run's last event is out."""

    @contextmanager
    def paused(self, root: "State") -> Iterator[None]:
        """Keep the block's events out of the record. The session's own listener still gets them."""
        yield

    def agent_closed(self, state: "State") -> None:
        """Its sandbox is about to go."""

    async def _export(self, tracer: Tracer, root: "State", stack: AsyncExitStack) -> None:
        try:
            exporter = await anyio.to_thread.run_sync(otlp.Exporter)
        except SetupError as error:  # the variables may be meant for another program
            root.warn_user(f"No spans are sent. {error}")
            return
        tracer.sinks.append(exporter)

        @stack.push_async_callback
        async def close() -> None:
            with anyio.move_on_after(EXPORT_WAIT, shield=True):
                await anyio.to_thread.run_sync(exporter.close, abandon_on_cancel=True)


def agents_in(root: "Agent") -> Iterator["Agent"]:
    """An agent and all the sub-agents below it."""
    yield root
    for tool in root.tools or ():
        child: Any = getattr(tool, "agent", None)
        if hasattr(child, "client"):
            yield from agents_in(child)


def redaction_of(root: "Agent") -> Redaction:
    """A tree of agents writes one record, so the strictest mode that any of them asks for holds for all."""
    modes = [agent.redaction or "none" for agent in agents_in(root)]
    check_redaction(*modes)
    return stricter(*modes)


def keys_of(root: "Agent") -> Iterator[str]:
    """Every API key that a tree of agents may know."""
    yield from (key for name, key in os.environ.items() if name.upper().endswith(("_API_KEY", "_API_TOKEN")))
    for agent in agents_in(root):
        for holder in (agent.client, *(agent.tools or ())):
            yield from getattr(holder, "_secrets", list)()
            if isinstance(key := getattr(holder, "api_key", None), str):
                yield key
