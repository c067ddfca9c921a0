"""One conversation of one agent, from the start of its sandbox to the end."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, Self, cast

import anyio
from pydantic import TypeAdapter

from roundpen.core.concurrency import in_own_task
from roundpen.core.errors import SetupError, describe
from roundpen.core.events import RunFinished, RunStarted
from roundpen.core.messages import Message, Prompt, UserMessage
from roundpen.core.usage import Usage
from roundpen.core.validation import StrPath
from roundpen.sandbox.results import Transfer
from roundpen.sandbox.sandbox import Sandbox, as_texts
from roundpen.sandbox.values import Encoded
from roundpen.session import user_actions
from roundpen.session.io import SessionIO
from roundpen.session.loop import take_turn
from roundpen.session.opening import SandboxOnDemand, as_sync_listener, open_agent
from roundpen.session.outputs import after_delivery, collect
from roundpen.session.result import Ending, RunResult
from roundpen.session.settings import AgentSettings
from roundpen.session.state import (
    AgentState,
    CallContext,
    RecordedResult,
    RunState,
    SharedState,
)
from roundpen.session.usage_tracker import UsageTracker
from roundpen.tools.base import ToolResult

#: Seconds for saving the outputs of a run that was cancelled from outside.
RESCUE_TIME = 60.0


class Session:
    """One conversation of an agent, with one sandbox. Make it with `Agent.session`, and use it with `async with`.

    Entering it starts the sandbox and copies the inputs, and raises `SetupError` if that fails. Large inputs are
    still being copied when it returns. Whatever uses the sandbox waits for them, and fails if that copy does.

    Attributes:
        run_id: The id of the session in its record and its traces.
        run_dir: The folder of its record, if it keeps one.
        result: The result of the last run that ended.
    """

    def __init__(
        self,
        agent: AgentSettings,
        io: SessionIO,
        shared: SharedState,
        *,
        caller: CallContext | None = None,
        label: str = "",
        variables: Encoded | None = None,
    ) -> None:
        parent = caller.state if caller else None
        self.run_id, self.run_dir = shared.hooks.run_id, shared.hooks.run_dir
        self.result: RunResult | None = None
        self._io, self._caller, self._variables = io, caller, variables
        self._tracker = UsageTracker(agent.budget, parent.run.tracker if parent else None)
        path = f"{parent.path}/{label}" if parent else agent.name
        self._state = AgentState(agent, path, shared, parent, RunState(self._tracker))
        self._stack = AsyncExitStack()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_open = self._is_running = self._is_cancelled = False
        self._step_scope: anyio.CancelScope | None = None
        # A session that resumes a finished run opens its agent only when there is more to do.
        self._finished: RecordedResult | None = None
        self._is_deferred, self._opening = False, anyio.Lock()

    @property
    def messages(self) -> list[Message]:
        """The conversation as the model sees it now."""
        return list(self._state.conversation.messages)

    @property
    def usage(self) -> Usage:
        """Tokens and cost used by this session so far, including its sub-agents."""
        return self._tracker.usage

    @property
    def sandbox(self) -> Sandbox | None:
        """The agent's sandbox, for your own commands and files. None if it has no sandbox."""
        if self._is_deferred and self._state.agent.sandbox:
            return cast(Sandbox, SandboxOnDemand(self._state, self._open_deferred))
        return self._state.sandbox

    async def __aenter__(self) -> Self:
        if self._loop:
            raise RuntimeError("A session is opened once. Call agent.session() for another.")
        try:
            self._loop = asyncio.get_running_loop()
        except RuntimeError:
            raise RuntimeError(
                "Roundpen needs asyncio, and no asyncio loop is running. Under trio, call agent.run_sync() in a "
                "thread."
            ) from None
        # A notebook runs each cell in another task, and a task group must end in the task that started it.
        await self._stack.enter_async_context(in_own_task(self._opened()))
        self._is_open = True
        try:
            variables, self._variables = self._variables, None
            if variables and not (
                self._caller and self._state.resume
            ):  # a resumed sub-agent has its own back
                sandbox = await self._sandbox_for_user()
                await user_actions.set_variables(self._state, sandbox.without_waiting(), variables)
        except BaseException:
            await self.__aexit__(None, None, None)
            raise
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._is_open = False
        # What was opened is closed as if all were well, so that none of it wraps the user's exception.
        async with self._stack:
            await self._rescue()

    async def run(self, task: Prompt | None = None) -> RunResult:
        """Work on a task until the run ends. A later run keeps the conversation, the files and the variables.

        Args:
            task: What to do, as text or as messages. A resumed session goes on with its last task if it is given
                none, or that one again. If that task had finished, its recorded result is returned.

        Returns:
            The result. A run that fails or reaches a limit is a result too, so check its `status`.

        Raises:
            ValueError: The task is empty.
            RuntimeError: The session is not open, is busy with another task, or has no task to go on with.
        """
        result = await self.step(task)
        while result is None:
            result = await self.step()
        return result

    async def step(self, task: Prompt | None = None) -> RunResult | None:
        """Take one turn: one model call, and the tool calls that it asks for.

        Args:
            task: A new task. Leave it out to take the next turn of the current one.

        Returns:
            The result if the run has ended, and otherwise None.

        Raises:
            ValueError: The task is empty.
            RuntimeError: The session is not open, is busy with another task, or has no task to go on with.
        """
        self._check_can_step(task)
        messages = [] if task is None else _as_messages(task)
        self._step_scope, ending = anyio.CancelScope(), None
        try:
            if self._finished and await self._finished.answers(self._state, messages):
                return await self._repeat(self._finished)
            self._finished = None
            if self._is_deferred:
                await self._open_deferred()
            if messages and self._is_running and self._is_cancelled:  # between two steps of the last task
                await self._end(self._interruption())
            if messages or not self._is_running:
                self._begin(messages)
            ending = await self._take_turn(self._step_scope)
            return await self._end(ending) if ending else None
        except BaseException:
            await self._rescue(ending)
            raise
        finally:
            self._step_scope = None

    def send(self, text: str) -> None:
        """Tell the agent something while it works. Any thread may call this.

        The model reads it before its next turn, and an answer that it wrote without it is not taken as final. If no
        run is under way, or the run has no turn left, it is read after the next task.

        Args:
            text: The message.

        Raises:
            ValueError: The message is empty.
        """
        if not (isinstance(text, str) and text.strip()):
            raise ValueError("The message is empty. Give it as text.")
        self._state.inbox.append(text)

    async def get(self, name: str) -> Any:
        """Copy a Python variable out of the agent's kernel.

        Numbers, text, bytes, dates, lists, dicts, numpy arrays, and pandas, Polars and Arrow tables can cross, up
        to 2 GiB. A pandas table needs pyarrow on both sides. Nothing is unpickled.

        Args:
            name: The variable's name.

        Returns:
            A copy of its value. A table keeps its types and its index.

        Raises:
            KeyError: There is no such variable.
            TypeError: The value is not data, or needs a library that is not installed.
        """
        return await (await self._opened_sandbox()).kernel.get(name)

    async def list_variables(self) -> dict[str, str]:
        """List the Python variables in the agent's kernel.

        Returns:
            Each variable's type and size in words, by its name.
        """
        return await (await self._opened_sandbox()).kernel.variables()

    async def add_files(self, *paths: StrPath | Iterable[StrPath]) -> Transfer:
        """Add input files between turns. The model is told of them, and a resume or a replay gets them again.

        Args:
            *paths: Files, folders and globs.

        Returns:
            What was copied, and what was left out.

        Raises:
            SetupError: A path matches nothing, or the workspace has a file of that name.
            RuntimeError: The agent is in the middle of a turn.
        """
        patterns = [text for each in paths for text in as_texts(each)]
        if not patterns:
            raise SetupError("Name at least one file to add.")
        return await user_actions.add_files(self._state, await self._sandbox_for_user(), patterns)

    async def run_cell(self, code: str) -> ToolResult[Transfer]:
        """Run your own Python in the agent's kernel, between tasks. The model sees it, and it goes on record.

        Args:
            code: The cell.

        Returns:
            Its output and figures. The files that it wrote are saved like a run's outputs, and are the `metadata`.

        Raises:
            RuntimeError: A run is under way.
        """
        if self._is_running:
            raise RuntimeError("A run is under way. Let it end before you run a cell.")
        return await user_actions.run_cell(self._state, await self._sandbox_for_user(), self._io, code)

    def cancel(self) -> None:
        """Stop the current run, which then returns with its outputs so far. Any thread may call this."""
        if self._is_running and self._loop:
            self._is_cancelled = True
            if scope := self._step_scope:
                self._loop.call_soon_threadsafe(scope.cancel)

    @asynccontextmanager
    async def _opened(self) -> AsyncIterator[None]:
        shared = self._state.shared
        async with AsyncExitStack() as stack:
            if self._caller is None:
                shared.listeners = [
                    await stack.enter_async_context(as_sync_listener(each, shared))
                    for each in shared.listeners
                ]
                self._io = await stack.enter_async_context(shared.hooks.open(self._state, self._io))
                self._finished = shared.hooks.finished
                self._is_deferred = self._finished is not None
            if not self._is_deferred:
                await stack.enter_async_context(self._agent_opened())
            yield

    @asynccontextmanager
    async def _agent_opened(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            await open_agent(self._state, self._io, stack, self._caller.call if self._caller else None)
            yield

    async def _open_deferred(self) -> None:
        """Open the agent of a finished run. If that fails, the session is of no further use."""
        async with self._opening:
            self._check_is_open()
            if self._is_deferred:
                try:
                    await self._stack.enter_async_context(in_own_task(self._agent_opened()))
                except BaseException:
                    self._is_open = False
                    raise
                self._is_deferred, self._state.resume = False, None

    async def _opened_sandbox(self) -> Sandbox:
        self._check_is_open()
        if self._is_deferred:
            await self._open_deferred()
        if self._state.sandbox is None:
            raise SetupError(
                "This agent has no sandbox, so it has no files or variables. Add one to its tools."
            )
        return self._state.sandbox

    async def _sandbox_for_user(self) -> Sandbox:
        """Once the user has changed the sandbox, a recorded result is no longer the answer to any task."""
        if self._step_scope:
            raise RuntimeError(
                "The agent is in the middle of a turn. Wait for it, or tell it something with send()."
            )
        sandbox, self._finished = await self._opened_sandbox(), None
        return sandbox

    async def _repeat(self, finished: RecordedResult) -> RunResult:
        state = self._state
        state.run = RunState(UsageTracker(parent=self._tracker))
        with state.shared.hooks.paused(state):
            result = self._conclude(*await finished.repeat(state))
        self._finished = None
        return result

    def _check_is_open(self) -> None:
        if not self._is_open:
            raise RuntimeError(
                "The session is not open. Use it inside `async with agent.session() as session:`."
            )

    def _check_can_step(self, task: Prompt | None) -> None:
        self._check_is_open()
        if self._step_scope:
            raise RuntimeError("A session runs one task at a time. Open another for work in parallel.")
        if task is None and not (self._is_running or self._state.resume or self._finished):
            raise RuntimeError("No run is under way. Give the first step a task.")

    def _begin(self, messages: Sequence[Message]) -> None:
        state = self._state
        if not self._is_running:
            state.run = RunState(UsageTracker(parent=self._tracker))
            self._is_running, self._is_cancelled = True, False
            resume, state.resume = state.resume, None
            if resume and resume(state, messages):
                return
            if not messages:  # all the tasks of the resumed run were undone
                self._is_running = False
                raise RuntimeError("No run is under way. Give the first step a task.")
            state.emit(RunStarted, task=messages[-1].content, max_turns=state.agent.max_turns)
            state.brief_model()
        for message in messages:
            state.add(message, is_task=True)
        state.conversation.pin_task(messages)

    async def _take_turn(self, scope: anyio.CancelScope) -> Ending | None:
        state = self._state
        with self._tracker.clock_running() as seconds_left, scope:
            scope.deadline = anyio.current_time() + seconds_left
            try:
                if state.sandbox and state.run.baseline is None:
                    await state.sandbox.once_it_has_inputs(state.run.take_baseline)
                async with state.shared.hooks.turn(state):
                    ending = None if self._is_cancelled else await take_turn(state)
                    if ending or not self._is_cancelled:
                        if state.sandbox:  # even an answer from the profile alone depends on the inputs
                            await state.sandbox.wait_for_inputs()
                        return ending
            except Exception as error:
                return Ending("error", error=describe(error), exception=error)
        return self._interruption()

    def _interruption(self) -> Ending:
        reason = None if self._is_cancelled else self._state.run.tracker.exceeded()
        return Ending("budget_exceeded", error=reason) if reason else Ending("cancelled")

    async def _rescue(self, ending: Ending | None = None) -> None:
        """End a run that is being left, with as many of its outputs as there is time for."""
        ending = ending or self._interruption()
        with anyio.move_on_after(RESCUE_TIME, shield=True):
            if self._is_running:
                await self._end(ending)
        if self._is_running:
            self._conclude(
                ending, Transfer(omitted={".": f"not all saved within {RESCUE_TIME:g} s of the cancel"})
            )

    async def _end(self, ending: Ending) -> RunResult:
        result = self._conclude(*await collect(self._state, self._io, ending))
        await self._state.shared.hooks.run_ended(self._state, result)
        return result

    def _conclude(self, ending: Ending, outputs: Transfer) -> RunResult:
        state, tracker = self._state, self._state.run.tracker
        ending = after_delivery(ending, outputs)
        self._is_running = False
        self.result = RunResult(
            status=ending.status,
            answer=ending.answer,
            error=ending.error,
            exception=ending.exception,
            finish_params=ending.finish_params,
            output=ending.output,
            claims=list(ending.claims),
            files=[Path(path) for path in outputs.paths],
            omitted=outputs.omitted,
            renamed=outputs.renamed,
            moved_aside=outputs.moved_aside,
            run_dir=self.run_dir,
            usage=tracker.usage,
            usage_by_agent=dict(tracker.by_agent),
            history=state.conversation.history,
            metadata={**state.run.metadata, "token_usage": tracker.usage},
        )
        state.emit(
            RunFinished,
            status=ending.status,
            answer=ending.answer,
            error=ending.error,
            files=tuple(outputs.paths),
            named=ending.paths,
            omitted=outputs.omitted,
            usage=tracker.usage,
            claims=ending.claims,
        )
        return self.result


async def wake(session: Session) -> None:
    """Start a resumed session's sandbox now, and have it take even its last task as a new one."""
    if session._state.agent.sandbox:
        await session._sandbox_for_user()
    session._finished = None


def take_unread(session: Session) -> list[str]:
    """Take back the messages that came too late for the run that has just ended."""
    inbox = session._state.inbox
    return [inbox.popleft() for _ in range(len(inbox))]


def _as_messages(task: Prompt) -> list[Message]:
    if not task or (isinstance(task, str) and not task.strip()):
        raise ValueError("The task is empty. Say what the agent should do.")
    if isinstance(task, str):
        return [UserMessage(content=task)]
    return TypeAdapter(list[Message]).validate_python(task)
