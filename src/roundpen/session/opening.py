"""All that happens in a session before the model is first called."""

import inspect
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import anyio

from roundpen.backends.description import backend_of, settings_of
from roundpen.backends.provider import CodeExecToolProvider, provider_of
from roundpen.core.concurrency import entering, in_background
from roundpen.core.errors import SandboxError, SandboxStartError
from roundpen.core.events import AgentStarted, Event, Listener, NetworkRefused, Notice
from roundpen.core.messages import SystemMessage, ToolCall
from roundpen.sandbox.sandbox import Sandbox
from roundpen.session.cell_calls import offer_tools
from roundpen.session.io import PreparedSandbox, SessionIO
from roundpen.session.prompts import notices_of, system_prompt
from roundpen.session.state import AgentState, SharedState
from roundpen.tools.base import Tool, ToolProvider, check_unique
from roundpen.tools.stubs import instructions_for

LISTENER_WAIT = 10.0


async def open_agent(state: AgentState, io: SessionIO, stack: AsyncExitStack, call: ToolCall | None) -> None:
    """Open the client, the sandbox and the tools on `stack`, and start the conversation."""
    # A client takes long to import its SDK, so the sandbox starts meanwhile.
    opening = await stack.enter_async_context(entering(io.open()))
    await stack.enter_async_context(state.client.connected())
    state.client.check_window()
    opened = await opening()
    state.sandbox, state.has_inputs = opened.sandbox, bool(opened.inputs.files)
    if opened.sandbox and not opened.sandbox.refusals.listener:  # a shared sandbox reports as its owner
        opened.sandbox.refusals.listener = lambda refusal: state.emit(NetworkRefused, **refusal._asdict())

    notes = [*opened.notes, *opened.differences, *await open_tools(state, stack)]
    state.conversation = state.new_conversation()
    stack.callback(state.shared.hooks.agent_closed, state)
    await state.shared.hooks.agent_opened(state, opened)
    if state.resume is None:
        await _introduce(state, opened, notes, call)
        for difference in opened.differences:
            state.emit(Notice, text=difference)
    if copy := state.sandbox and state.sandbox.background_copy:
        copy.start()  # only now, as it would have taken the processor from the profile
        if state.agent.budget and state.agent.budget.seconds:  # those seconds are for the agent's work
            await copy.wait()


async def open_tools(state: AgentState, stack: AsyncExitStack) -> list[str]:
    """Open the agent's tools on `stack`, and return what the model needs to know about them."""
    agent = state.agent
    given = [each for each in agent.tools or () if not isinstance(each, CodeExecToolProvider)]
    tools: list[Tool] = []
    notes = []
    for each in ([provider_of(state.sandbox)] if state.sandbox else []) + given:
        if isinstance(each, ToolProvider):
            tools += await stack.enter_async_context(each.open_tools(state.context()))
            notes.append(each.instructions())
        else:
            tools.append(each)
    tools += agent.finish_tools
    check_unique(tools)
    state.tools = {tool.name: tool for tool in tools}
    offer_tools(state)
    return [*notes, instructions_for(state.stubs)] if state.stubs else notes


async def _introduce(
    state: AgentState, opened: PreparedSandbox, notes: list[str], call: ToolCall | None
) -> None:
    try:
        prompt = SystemMessage(content=await system_prompt(state, opened.inputs, notes, opened.profile))
    except SandboxError as error:
        raise SandboxStartError(str(error)) from error
    provider = opened.sandbox and provider_of(opened.sandbox)
    called_as = state.parent.tools.get(call.name) if state.parent and call else None
    state.emit(
        AgentStarted,
        model=state.agent.client.model_slug,
        tools=tuple(tool.spec for tool in state.tools.values()),
        sandbox=opened.sandbox and dict(opened.sandbox.details),
        inputs=tuple(opened.inputs.paths),
        call_id=call and call.id,
        handoff=getattr(called_as, "mode", None),
        backend=provider and backend_of(provider),
        settings=settings_of(provider) if provider else {},
        instructions=state.agent.system_prompt or "",
        finish_tools=tuple(tool.name for tool in state.agent.finish_tools),
        stubs=state.stubs,
    )
    for text in notices_of(opened.inputs, "inputs"):
        state.emit(Notice, text=text)
    state.add(prompt)


class SandboxOnDemand:
    """Stands for the sandbox of a session that has not needed one yet. Awaiting any method opens it."""

    def __init__(self, state: AgentState, open_sandbox: Callable[[], Awaitable[None]]) -> None:
        self._state, self._open = state, open_sandbox

    def __getattr__(self, name: str) -> Any:
        async def open_and_call(*arguments: Any, **options: Any) -> Any:
            await self._open()
            return await getattr(self._state.sandbox, name)(*arguments, **options)

        if inspect.iscoroutinefunction(getattr(Sandbox, name, None)):
            return open_and_call
        if self._state.sandbox:
            return getattr(self._state.sandbox, name)
        raise AttributeError(
            f"The sandbox of a finished run has no {name} until it is opened. Await one of its methods first."
        )


@asynccontextmanager
async def as_sync_listener(listener: Listener, shared: SharedState) -> AsyncIterator[Listener]:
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
            except Exception as error:
                shared.report_failed_listener(event, error)
        drained.set()

    with send, receive:
        async with in_background(forward):
            try:
                yield send.send_nowait
            finally:
                send.close()
                with anyio.move_on_after(LISTENER_WAIT, shield=True):
                    await drained.wait()
