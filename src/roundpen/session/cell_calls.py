"""Tools and sub-agents that a cell calls. Each call goes through `dispatch`, as the model's own do."""

import difflib
import json
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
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
MAX_STORED_FILES = 256 * 1024**2
INTERRUPTED = "Interrupted: this call was cancelled as it ran."


@dataclass(frozen=True, kw_only=True)
class CellContext(CallContext):
    """The context of a call from a cell. For a fork, it has the cell's copy of its kernel."""

    kernel: KernelCopy | None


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
        stub_for(name, tool, is_fork=getattr(tool, "mode", None) == "fork")
        for name, tool in state.offered.items()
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

    def accept(self, requests: Sequence[Request]) -> list[Job]:
        return [partial(self.run, request) for request in requests]

    def tool_name(self, request: Request) -> str:
        """The tool's own name, which Python code may not be able to use."""
        tool = self._state.offered.get(request.name)
        return tool.name if tool else request.name

    async def run(self, request: Request, call_id: str | None = None) -> Answer:
        """`call_id` is given for a call that was under way when its run was interrupted."""
        tool = self._state.offered.get(request.name)
        async with self._one_at_a_time if tool and not tool.parallel else nullcontext():
            call = ToolCall(name=self.tool_name(request), id=call_id or f"call_{secrets.token_hex(8)}")
            started, problem = time.monotonic(), None
            try:
                await self._hooks.before_calls(self._state, [call])
                arguments, shown = await _in_thread_unless(
                    values.is_small([request.arguments]), partial(self._read, request, tool)
                )
            except RoundpenError as error:  # the record cannot be written
                return Answer.error(str(error))
            except NotRun as reason:
                arguments, shown, problem = {}, {}, reason
            call, as_shown = (call.model_copy(update={"arguments": each}) for each in (arguments, shown))
            self._emit(ToolStarted, as_shown, fingerprint=request.fingerprint)
            try:
                result, outcome = (
                    (ToolResult(str(problem), is_error=True), problem.outcome)
                    if problem
                    else await dispatch(call, self._tools, self._context(as_shown, request))
                )
            except BaseException:
                self._finish(as_shown, started, "interrupted", INTERRUPTED)
                raise
            if tool:
                keep_metadata(self._state, tool.name, result)
            with anyio.CancelScope(shield=True):  # the call has had its effect, so it has to be on record
                return await self._conclude(as_shown, started, result, outcome)

    def _context(self, call: ToolCall, request: Request) -> CellContext:
        return CellContext(**vars(self._state.context(call)) | {"from_code": True}, kernel=request.kernel)

    def _read(self, request: Request, tool: Tool | None) -> tuple[dict[str, Any], dict[str, Any]]:
        """A call's arguments as its tool gets them, and as events show them."""
        if tool is None:
            names = ", ".join(self._state.offered)
            raise NotRun(
                "invalid", f"There is no tool {request.name!r} for code to call. The tools are: {names}."
            )
        if tool.name not in self._parameters:
            self._parameters[tool.name] = parameters_of(tool)
        try:
            arguments = _as_declared(
                values.decode_arguments(request.arguments), tool, self._parameters[tool.name]
            )
            return arguments, self._show(arguments)
        except (ValueError, RecursionError) as error:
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

    async def _conclude(self, call: ToolCall, started: float, result: ToolResult, outcome: Outcome) -> Answer:
        child = (
            result.metadata if isinstance(result.metadata, RunResult) and result.value is not ... else None
        )
        # A sub-agent that stopped short has a result too, whose status says so.
        if outcome == "ok" or child:
            value = _value_of(result)
            try:
                pieces = await _in_thread_unless(values.is_flat(value), partial(values.encode_result, value))
            except ValueError as error:
                text = f"{call.name} ran, but its result cannot be passed to code: {error}."
                result, outcome = ToolResult(text), "error"
            else:
                summary = self._clip(result.text or values.summarise(value, pieces), MAX_SUMMARY)
                stored = {"stored_value": await store_value(self._state, pieces)}
                if child and child.files:
                    stored["stored_files"] = await self._store_files(child)
                self._finish(call, started, outcome, summary, **stored)
                return Answer.value(pieces)
        text = self._clip(result.text, MAX_SHOWN) or f"{call.name} failed."
        self._finish(call, started, outcome, text)
        return Answer.error(text, is_invalid=outcome == "invalid")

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

    def _finish(self, call: ToolCall, started: float, outcome: Outcome, text: str, **stored: Any) -> None:
        message = ToolMessage(call_id=call.id, name=call.name, content=text, is_error=outcome != "ok")
        self._emit(
            ToolFinished, call, result=message, outcome=outcome, duration=time.monotonic() - started, **stored
        )

    def _emit(self, kind: type[ToolStarted | ToolFinished], call: ToolCall, **fields: Any) -> None:
        self._state.emit(kind, call=call, parent_call_id=self._cell_id, **fields)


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


def _guess(name: str, known: Sequence[str] | Mapping[str, str]) -> str:
    return "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name, known, 1))


async def _in_thread_unless(is_quick: bool, work: Callable[[], T]) -> T:
    return work() if is_quick else await anyio.to_thread.run_sync(work, abandon_on_cancel=True)
