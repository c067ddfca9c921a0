"""What a user does to a session's sandbox between turns. The model is told of each, and each goes on record."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from roundpen.core.errors import SetupError
from roundpen.core.events import Notice, UserAction
from roundpen.core.messages import ToolMessage, UserMessage
from roundpen.core.text import clip, printable
from roundpen.sandbox.files.output_plans import plan_for_ending
from roundpen.sandbox.files.plans import TransferPlan, plan_inputs
from roundpen.sandbox.files.systems import HostFiles
from roundpen.sandbox.results import Transfer
from roundpen.sandbox.sandbox import Sandbox
from roundpen.sandbox.values import Encoded
from roundpen.session.cell_calls import sandbox_for_cell
from roundpen.session.inputs.profile import describe_inputs
from roundpen.session.io import SessionIO, find_inputs, upload_inputs
from roundpen.session.prompts import notices_of, profile_mode
from roundpen.session.state import AgentState
from roundpen.tools.base import ToolResult
from roundpen.tools.code import CODE_TOOLS
from roundpen.tools.long_results import cut_to_size

PYTHON = next(tool for tool in CODE_TOOLS if tool.name == "python")
MAX_DESCRIPTION = 4000


async def set_variables(state: AgentState, sandbox: Sandbox, variables: Encoded) -> None:
    await sandbox.kernel.set(variables.pieces)
    digest = await state.shared.hooks.keep_variables(variables.pieces)
    described = [f"- {name}: {about}" for name, about in variables.descriptions.items()]
    listing = ", ".join(variables.descriptions) if profile_mode(state) == "none" else "\n".join(described)
    text = (
        f"These Python variables are defined for you. Use them as they are:\n{clip(listing, MAX_DESCRIPTION)}"
    )
    action = UserAction(kind="variables", names=tuple(variables.descriptions), sha256=digest)
    await _tell(state, UserMessage(content=printable(text)), action)


async def add_files(state: AgentState, sandbox: Sandbox, patterns: Sequence[str]) -> Transfer:
    return await add_planned(state, sandbox, plan_inputs(await find_inputs(HostFiles(), patterns)))


async def add_planned(state: AgentState, sandbox: Sandbox, plan: TransferPlan) -> Transfer:
    before = await sandbox.files.snapshot()
    if taken := [entry.path for _, entry in plan.items if entry.kind != "folder" and entry.path in before]:
        raise SetupError(f"The workspace already has a file {taken[0]!r}. Give the new one another name.")
    added = await upload_inputs(plan, sandbox)
    await state.shared.hooks.inputs_added(state, plan)
    if state.run.baseline is not None:  # they are no outputs of a run that is under way
        state.run.baseline |= {
            path: entry for path, entry in (await sandbox.files.snapshot()).items() if path not in before
        }
    state.has_inputs = True
    for notice in notices_of(added, "inputs"):
        state.emit(Notice, text=notice)
    text = f"The user has added files.\n{await describe_inputs(added, sandbox, profile_mode(state))}"
    await _tell(state, UserMessage(content=text), UserAction(kind="files", names=tuple(added.paths)))
    return added


async def run_cell(state: AgentState, sandbox: Sandbox, io: SessionIO, code: str) -> ToolResult[Transfer]:
    """Run the user's cell as if the model had called it, and hand over the files that it writes."""
    before = await sandbox.files.snapshot()
    call_id = f"user_{secrets.token_hex(8)}" if state.stubs else "user"  # the calls of its code refer to it
    context = replace(state.context(), sandbox=sandbox_for_cell(state, call_id))
    ran = await cut_to_size(await PYTHON.execute(PYTHON.validate({"code": code}), context), sandbox)
    result = ToolMessage(call_id=call_id, name="python", content=ran.text, is_error=ran.is_error)
    is_altered = state.shared.hooks.redactor.holds_a_key(code)
    text = f"The user ran this cell in your kernel:\n```python\n{code}\n```\nIts result:\n{ran.text}"
    message = UserMessage(content=text, images=ran.images if state.client.supports("images") else ())
    plan = await plan_for_ending(sandbox.files, (), before)
    outputs = await io.hand_over(plan, sandbox.files) if plan.items else Transfer(omitted=plan.omitted)
    action = UserAction(
        kind="code", code=code, result=result, names=tuple(outputs.paths), is_altered=is_altered
    )
    await _tell(state, message, action)
    for notice in notices_of(outputs, "outputs"):
        state.emit(Notice, text=notice)
    return ToolResult(ran.content, outputs, is_error=ran.is_error)


async def _tell(state: AgentState, message: UserMessage, action: UserAction) -> None:
    state.add(message, action=action)
    await state.shared.hooks.user_acted(state, action)
