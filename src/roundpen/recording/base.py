"""The simplest recorder, and what every recorder needs to know about a tree of agents."""

import os
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import anyio

from roundpen.core.client import ClientAdapter
from roundpen.core.errors import SetupError
from roundpen.core.modes import Redaction
from roundpen.runs import otlp
from roundpen.runs.manifest import new_run_id
from roundpen.runs.redaction import Redactor, stricter
from roundpen.runs.tracing import Tracer
from roundpen.session.io import PreparedSandbox, SessionIO
from roundpen.session.settings import AgentSettings, SessionOptions
from roundpen.session.state import AgentState, RecordedResult, SessionHooks
from roundpen.session.subagents.tool import SubAgent

#: Seconds that the end of a session waits for a collector to take the last spans.
EXPORT_WAIT = 5.0


class Recorder(SessionHooks):
    """The hooks of a session with no bundle. It only sends spans, if the environment asks for that."""

    def __init__(self, options: SessionOptions) -> None:
        redaction, trace_redaction = options.redaction or "none", options.trace_redaction
        self.run_id = new_run_id()
        self.run_dir: Path | None = None
        self.finished: RecordedResult | None = None
        #: What the session was asked, from which a resume can ask it again.
        self.request: dict[str, Any] = {}
        self.redactor = Redactor(redaction)
        self._for_spans = Redactor(
            stricter(redaction, trace_redaction), self.redactor.keys, self.redactor.tools
        )

    @asynccontextmanager
    async def open(self, root: AgentState, io: SessionIO) -> AsyncIterator[SessionIO]:
        async with AsyncExitStack() as stack:
            if otlp.is_asked_for():
                self.redactor.add_keys(keys_of(root.agent))
                tracer = Tracer(self.run_id, self._for_spans)
                await self._export(tracer, root, stack)
                root.shared.listeners.insert(0, tracer)
            yield io

    async def agent_opened(self, state: AgentState, opened: PreparedSandbox) -> None:
        self.redactor.tools.update(state.tools)

    async def _export(self, tracer: Tracer, root: AgentState, stack: AsyncExitStack) -> None:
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


def agents_in(root: AgentSettings) -> Iterator[AgentSettings]:
    """An agent and all the sub-agents below it."""
    yield root
    for tool in root.tools or ():
        if isinstance(tool, SubAgent):
            yield from agents_in(tool.agent)


def redaction_of(root: AgentSettings) -> Redaction:
    """A tree of agents writes one record, so the strictest mode that any of them asks for holds for all."""
    return stricter(*(agent.redaction or "none" for agent in agents_in(root)))


def keys_of(root: AgentSettings) -> Iterator[str]:
    """Every API key that a tree of agents may know."""
    yield from (key for name, key in os.environ.items() if name.upper().endswith(("_API_KEY", "_API_TOKEN")))
    for agent in agents_in(root):
        yield from ClientAdapter(agent.client).secrets()
        for holder in (agent.client, *(agent.tools or ())):
            if isinstance(key := getattr(holder, "api_key", None), str):
                yield key
