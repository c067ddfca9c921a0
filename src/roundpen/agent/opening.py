"""All that happens in a session before the model is first called."""

import inspect
import math
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import anyio

from roundpen.agent.conversation import Conversation
from roundpen.agent.exchange import Exchange
from roundpen.agent.finish import DEFAULT_FINISH
from roundpen.agent.prompts import list_omissions, system_prompt
from roundpen.agent.state import State, logger
from roundpen.core.errors import SandboxError, SandboxStartError
from roundpen.core.events import AgentStarted, Event, Listener, Notice
from roundpen.core.messages import SystemMessage
from roundpen.core.tasks import in_background
from roundpen.core.tools import Tool, ToolProvider, check_unique
from roundpen.sandbox.provider import CodeExecToolProvider

LISTENER_WAIT = 10.0


async def open_agent(state: State, exchange: Exchange, stack: AsyncExitStack, call_id: str | None) -> None:
    """Open the client, the sandbox and the tools on `stack`, and start the conversation."""
    agent = state.agent
    if connected := getattr(agent.client, "connected", None):
        await stack.enter_async_context(connected())
    opened = await stack.enter_async_context(exchange.open())
    state.sandbox, state.has_inputs = opened.sandbox, bool(opened.inputs.files)

    given = [each for each in agent.tools or () if not isinstance(each, CodeExecToolProvider)]
    tools: list[Tool] = []
    notes = list(opened.notes)
    for each in ([opened.sandbox.seat.provider] if opened.sandbox else []) + given:
        if isinstance(each, ToolProvider):
            tools += await stack.enter_async_context(each.open_tools(state.context()))
            notes.append(each.instructions())
        else:
            tools.append(each)
    tools.append(agent.finish_tool or DEFAULT_FINISH)
    check_unique(tools)
    state.tools = {tool.name: tool for tool in tools}

    try:
        prompt = SystemMessage(content=await system_prompt(state, opened.inputs, notes))
    except SandboxError as error:
        raise SandboxStartError(str(error)) from error
    state.conversation = Conversation([tool.spec for tool in tools] if state.client_supports("tools") else ())
    state.emit(
        AgentStarted,
        model=agent.client.model_slug,
        tools=tuple(tool.spec for tool in tools),
        sandbox=opened.sandbox and dict(opened.sandbox.seat.details),
        inputs=tuple(opened.inputs.paths),
        call_id=call_id,
    )
    if opened.inputs.omitted:
        state.emit(Notice, text=f"Left out of the inputs: {list_omissions(opened.inputs.omitted)}")
    state.add(prompt)


@asynccontextmanager
async def as_sync_listener(listener: Listener) -> AsyncIterator[Listener]:
    """An async listener gets its events in order, from a queue, so that it never holds up the run."""
    if not (inspect.iscoroutinefunction(listener) or inspect.iscoroutinefunction(type(listener).__call__)):
        yield listener
        return
    send, receive = anyio.create_memory_object_stream[Event](math.inf)
    drained = anyio.Event()

    async def forward() -> None:
        async for event in receive:
            try:
                await listener(event)  # type: ignore[misc]
            except Exception:
                logger.exception("A listener failed on a %s event. The run goes on.", event.type)
        drained.set()

    with send, receive:
        async with in_background(forward):
            try:
                yield send.send_nowait
            finally:
                send.close()
                with anyio.move_on_after(LISTENER_WAIT, shield=True):
                    await drained.wait()
