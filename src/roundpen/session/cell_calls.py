"""Tools and sub-agents that a cell calls. Each call goes through `dispatch`, as the model's own do."""

import difflib
import json
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import anyio
from pydantic_core import PydanticSerializationError, to_jsonable_python

from roundpen.core.errors import RoundpenError, SandboxError, SetupError
from roundpen.core.events import Outcome, ToolFinished, ToolStarted
from roundpen.core.messages import Image, ToolCall, ToolMessage
from roundpen.core.text import clip, well_formed
from roundpen.sandbox import values
from roundpen.sandbox.bridge import Answer, Bridge, Job, KernelCopy, Request
from roundpen.sandbox.sandbox import Sandbox
from roundpen.session.dispatch import NotRun, dispatch, keep_metadata
from roundpen.session.result import RunResult
from roundpen.session.state import AgentState, CallContext
from roundpen.session.storing import is_recorded, store_files, store_value
from roundpen.tools.base import Tool, ToolResult
from roundpen.tools.code import CODE_TOOLS
from roundpen.tools.long_results import MAX_SHOWN
from roundpen.tools.stubs import RESERVED, parameters_of, python_names, stub_for

T = TypeVar("T")

#: Characters of a result in its event. The code gets all of it.
MAX_SUMMARY = 500
ARGUMENTS_SHOWN = 50
#: JSON takes many times its size in memory.
MAX_JSON = 32 * 1024**2
MAX_STORED_FILES = 256 * 1024**2
INTERRUPTED = "Interrupted: this call was cancelled as it ran."


@dataclass(frozen=True, kw_only=True)
class CellContext(CallContext):
    """The context of a call from a cell. For a fork, it has the cell's copy of its kernel."""

    kernel: KernelCopy | None


@dataclass
class RunningCall:
    """A call as its events show it, and the kinds of request that its tool has made of the sandbox."""

    call: ToolCall
    started: float = field(default_factory=time.monotonic)
    sandbox_requests: set[str] = field(default_factory=set)


def offer_tools(state: AgentState) -> None:
    """Choose the tools that the agent's cells may call, once all its tools are open."""
    chosen = state.agent.call_from_code
    if not chosen:
        return
    if state.sandbox is None:
        raise SetupError(f"{state.agent.name} has call_from_code, but no sandbox in which code could run.")
    barred = {tool.name for tool in (*CODE_TOOLS, *state.agent.finish_tools)}
    names = [name for name in state.tools if name not in barred]
    if not isinstance(chosen, bool):
        if unknown := [name for name in chosen if name not in names]:
            raise SetupError(
                f"call_from_code names {unknown[0]!r}, which is not a tool that code can call."
                f"{_guess(unknown[0], names)} These are: {', '.join(names) or 'none'}."
            )
        names = [name for name in names if name in chosen]
    state.offered = {new: state.tools[name].for_code() for new, name in python_names(names, RESERVED).items()}
    state.stubs = tuple(
        stub_for(name, tool, is_fork=_mode_of(tool) == "fork") for name, tool in state.offered.items()
    )


def sandbox_for_cell(state: AgentState, call_id: str) -> Sandbox | None:
    """The agent's sandbox, for the `python` call with this id. A cell that was interrupted has its record too."""
    live = CellCalls(state, call_id) if state.stubs else None
    with_record = state.run.interrupted_cells.pop(call_id, None)
    bridge = with_record(live) if with_record else live
    return state.sandbox.with_bridge(bridge) if state.sandbox and bridge else state.sandbox


class CellCalls(Bridge):
    """Runs the calls of one cell, reports each as it starts and ends, and has its value put on record."""

    def __init__(self, state: AgentState, cell_id: str) -> None:
        super().__init__(state.stubs)
        self._state, self._cell_id, self._hooks = state, cell_id, state.shared.hooks
        self._tools = {tool.name: tool for tool in state.offered.values()}
        self._parameters: dict[str, dict[str, str]] = {}
        # Tools that are not parallel may share a connection, so none of them runs beside another.
        self._one_at_a_time = anyio.Lock(fast_acquire=True)
        # Equal calls get their recorded results in the order of their starts, which has to be the cell's order.
        self._starting = anyio.Lock(fast_acquire=True)

    def accept(self, requests: Sequence[Request]) -> list[Job]:
        return [self.job_for(request) for request in requests]

    def tool_name(self, request: Request) -> str:
        """The tool's own name, which Python code may not be able to use."""
        tool = self._state.offered.get(request.name)
        return tool.name if tool else request.name

    def job_for(self, request: Request, call_id: str | None = None) -> Job:
        """`call_id` is given for a call that was under way when its run was interrupted."""
        tool, labels = self._state.offered.get(request.name), self._state.run.labels
        call = ToolCall(name=self.tool_name(request), id=call_id or f"call_{secrets.token_hex(8)}")
        if _mode_of(tool) and call.id not in labels:  # the sub-agents of a map are numbered in its order
            labels[call.id] = self._state.new_label(call.name)
        return partial(self._run, call, tool, request)

    async def _run(self, call: ToolCall, tool: Tool | None, request: Request) -> Answer:
        async with self._one_at_a_time if tool and not tool.parallel else nullcontext():
            try:
                async with self._starting:
                    await self._hooks.before_calls(self._state, [call])
                    is_quick = values.is_small([request.arguments])
                    arguments, shown = await _in_thread_unless(is_quick, partial(self._read, request, tool))
            except RoundpenError as error:  # the record cannot be written
                return Answer.error(str(error))
            except NotRun as reason:
                return self._fail(self._start(call, request), str(reason), reason.outcome)
            running = self._start(call.model_copy(update={"arguments": shown}), request)
            try:
                call = call.model_copy(update={"arguments": arguments})
                result, outcome = await dispatch(call, self._tools, self._context(running, request))
            except BaseException:
                self._finish(running, INTERRUPTED, "interrupted")
                raise
            keep_metadata(self._state, call.name, result)
            with anyio.CancelScope(shield=True):  # the call has had its effect, so it has to be on record
                answer = await self._conclude(running, result, outcome)
        return answer

    def _context(self, running: RunningCall, request: Request) -> CellContext:
        state = self._state
        return CellContext(
            sandbox=state.sandbox and state.sandbox.watched_by(running.sandbox_requests.add),
            agent_path=state.path,
            budget=state.run.tracker.nearest_budget,
            from_code=True,
            state=state,
            call=running.call,
            kernel=request.kernel,
        )

    def _read(self, request: Request, tool: Tool | None) -> tuple[dict[str, Any], dict[str, Any]]:
        """A call's arguments as its tool gets them, and as events show them."""
        if tool is None:
            names = ", ".join(self._state.offered)
            raise NotRun(
                "invalid", f"There is no tool {request.name!r} for code to call. The tools are: {names}."
            )
        if values.json_size(request.arguments) > MAX_JSON:
            raise NotRun(
                "invalid",
                f"The arguments hold over {MAX_JSON >> 20} MiB of text and numbers. Pass bytes, an array or a table.",
            )
        if tool.name not in self._parameters:
            self._parameters[tool.name] = parameters_of(tool)
        try:
            arguments = _as_declared(
                values.decode_arguments(request.arguments), tool, self._parameters[tool.name]
            )
            return arguments, self._show(arguments)
        except Exception as error:  # whatever a sandbox sends, the cell goes on
            raise NotRun("invalid", f"Invalid arguments for {tool.name}. {clip(str(error), 2000)}") from None

    def _show(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """As JSON of a bounded size, in which a table or an array is only described."""
        shown = {}
        for name, value in list(arguments.items())[:ARGUMENTS_SHOWN]:
            text = well_formed(values.as_text(value))
            is_short = len(text) <= MAX_SHOWN
            shown[well_formed(name[:200])] = (
                json.loads(text, parse_constant=str)
                if is_short
                else self._clip(well_formed(value) if isinstance(value, str) else text, MAX_SHOWN)
            )
        return shown

    async def _conclude(self, running: RunningCall, result: ToolResult, outcome: Outcome) -> Answer:
        # A sub-agent that stopped short has a value too, whose status says so.
        child = (
            result.metadata if isinstance(result.metadata, RunResult) and result.value is not ... else None
        )
        if outcome != "ok" and not child:
            return self._fail(running, result.text, outcome)
        value = _value_of(result)
        try:
            pieces = await _in_thread_unless(values.is_flat(value), partial(values.encode_result, value))
        except ValueError as error:
            text = f"{running.call.name} ran, but its result cannot be passed to code: {error}."
            return self._fail(running, text, "error")
        self._finish(
            running,
            self._clip(result.text or values.summarise(value, pieces), MAX_SUMMARY),
            outcome,
            stored_value=await store_value(self._state, pieces),
            stored_files=await self._store_files(child) if child else None,
        )
        return Answer.value(pieces, has_failed=outcome != "ok")

    async def _store_files(self, child: RunResult) -> str | None:
        """A resume puts them back from the record, and so need not run the sub-agent's code again."""
        sandbox, files, room = self._state.sandbox, {}, MAX_STORED_FILES
        if sandbox and is_recorded(self._state):
            with suppress(OSError, SandboxError):
                for path in map(str, child.files):
                    files[path] = await sandbox.read_file_bytes(path, max_bytes=room)
                    room -= len(files[path])
                return await store_files(self._state, files)
        return None

    def _clip(self, text: str, limit: int) -> str:
        """Keys go first, since half a key would not be recognised."""
        return clip(self._hooks.redactor.without_keys(text), limit)

    def _start(self, call: ToolCall, request: Request) -> RunningCall:
        self._state.emit(
            ToolStarted, call=call, parent_call_id=self._cell_id, fingerprint=request.fingerprint
        )
        return RunningCall(call)

    def _fail(self, running: RunningCall, text: str, outcome: Outcome) -> Answer:
        """The code gets the very text that is recorded, so that it gets the same when it is run again."""
        text = self._clip(text, MAX_SHOWN) or f"{running.call.name} failed."
        self._finish(running, text, outcome)
        return Answer.error(text, is_invalid=outcome == "invalid")

    def _finish(self, running: RunningCall, text: str, outcome: Outcome, **stored: str | None) -> None:
        call = running.call
        self._state.emit(
            ToolFinished,
            call=call,
            result=ToolMessage(call_id=call.id, name=call.name, content=text, is_error=outcome != "ok"),
            outcome=outcome,
            duration=time.monotonic() - running.started,
            parent_call_id=self._cell_id,
            read_sandbox=bool(running.sandbox_requests - {"files.write"}),
            used_sandbox=bool(running.sandbox_requests - {"files.read"}),
            **stored,
        )


def _as_declared(given: dict[str, Any], tool: Tool, names: Mapping[str, str]) -> dict[str, Any]:
    """Arguments under the tool's own names. One that the tool would ignore is a `ValueError`."""
    arguments = {names.get(name, name): value for name, value in given.items()}
    is_plain_schema = isinstance(tool.parameters, dict)
    takes_others = (
        tool.spec.parameters.get("additionalProperties", is_plain_schema and not names) is not False
    )
    if not takes_others and (unknown := [name for name in arguments if name not in names.values()]):
        raise ValueError(
            f"It has no parameter {unknown[0][:64]!r}.{_guess(unknown[0][:64], names)} "
            f"Its parameters are: {', '.join(names) or 'none'}."
        )
    try:
        return to_jsonable_python(arguments) if is_plain_schema else arguments
    except PydanticSerializationError as error:
        raise ValueError(f"It takes only what JSON can hold. {error}") from None


def _value_of(result: ToolResult) -> Any:
    """Without a value of its own, a result is its text. With pictures it is a list, unless it is just one."""
    if result.value is not ...:
        return result.value
    parts: list[str | Image] = [*filter(None, [result.text]), *result.images]
    return parts if len(parts) > 1 else next(iter(parts), "")


def _mode_of(tool: Tool | None) -> str | None:
    """How a sub-agent gets its sandbox, or None for any other tool."""
    return getattr(tool, "mode", None)


def _guess(name: str, known: Sequence[str] | Mapping[str, str]) -> str:
    return "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name, known, 1))


async def _in_thread_unless(is_quick: bool, work: Callable[[], T]) -> T:
    return work() if is_quick else await anyio.to_thread.run_sync(work, abandon_on_cancel=True)
