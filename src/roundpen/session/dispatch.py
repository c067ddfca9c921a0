"""The one path of a call, whether the model or a cell made it: validation, approval, the budget, and the tool."""

import difflib
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from pydantic import ValidationError

from roundpen.core.events import Outcome
from roundpen.core.messages import ToolCall
from roundpen.session.state import AgentState, CallContext, logger
from roundpen.tools.base import ResultWithFiles, Tool, ToolResult, call_either, failure_of


class NotRun(Exception):
    def __init__(self, outcome: Outcome, reason: str) -> None:
        super().__init__(reason)
        self.outcome = outcome


async def dispatch(
    call: ToolCall,
    tools: Mapping[str, Tool],
    context: CallContext,
    admit: Callable[[Any], Awaitable[object]] | None = None,
) -> tuple[ToolResult, Outcome]:
    """Run a call of one of `tools`. Whatever goes wrong is in the result.

    `admit` is for a finish tool. It gets the validated parameters, and takes the place of approval and the budget.
    """
    state = context.state
    try:
        tool, parameters = _understand(call, tools)
        await (admit(parameters) if admit else _get_permission(state, call))
        result = await tool.execute(parameters, context, in_thread=state.agent.run_sync_in_thread)
        if isinstance(result, ResultWithFiles) and state.sandbox:
            for path, content in result.files.items():
                await state.sandbox.write_file_bytes(path, content)
    except NotRun as reason:
        return ToolResult(str(reason), is_error=True), reason.outcome
    except (Exception, SystemExit) as error:
        logger.debug("The tool %s raised %s.", call.name[:64], type(error).__name__)
        result = failure_of(call.name, error)
    return result, "error" if result.is_error else "ok"


def keep_metadata(state: AgentState, tool: str, result: ToolResult) -> None:
    returned = state.run.metadata.setdefault(tool, [])
    if result.metadata is not None:
        returned.append(result.metadata)


def _understand(call: ToolCall, tools: Mapping[str, Tool]) -> tuple[Tool, Any]:
    if call.malformed is not None:
        logger.debug("A call of %s had arguments that were cut off or malformed.", call.name[:64])
        is_block = call.malformed.startswith("```")
        fault = "its block has no closing ```" if is_block else "are not a valid JSON object"
        raise NotRun(
            "invalid",
            f"This call was not run: its arguments were cut off, or {fault}. Send it again, complete, and in "
            "smaller parts if it was long.",
        )
    if (tool := tools.get(call.name)) is None:
        guess = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(call.name, tools, 1))
        raise NotRun("invalid", f"Unknown tool {call.name[:64]!r}.{guess} The tools are: {', '.join(tools)}.")
    try:
        return tool, tool.validate(call.arguments)
    except ValidationError as error:
        problems = [
            f"{'.'.join(map(str, each['loc'])) or 'arguments'}: {each['msg']}" for each in error.errors()
        ]
        raise NotRun("invalid", f"Invalid arguments for {call.name}. {'; '.join(problems[:10])}.") from None


async def _get_permission(state: AgentState, call: ToolCall) -> None:
    for approve in state.approvers:
        verdict = await call_either(partial(approve, call), in_thread=state.agent.run_sync_in_thread)
        if isinstance(verdict, str) or not verdict:
            raise NotRun("refused", f"The user refused this call, so it was not run. {verdict or ''}".strip())
    if not state.run.tracker.take_tool_call():
        raise NotRun("refused", "This call was not run: the budget of tool calls is used up.")
