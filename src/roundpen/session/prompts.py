"""The system prompt. It is short, since a small model reads slowly, and what varies most comes last."""

import asyncio
from collections.abc import Iterable, Iterator
from datetime import date
from typing import get_args

from roundpen.core.modes import ProfileMode
from roundpen.sandbox.replies import KernelFacts
from roundpen.sandbox.results import Transfer
from roundpen.sandbox.sandbox import Sandbox
from roundpen.session.inputs.libraries import versions_in, with_version
from roundpen.session.inputs.profile import GROUPS_LISTED, describe_inputs
from roundpen.session.inputs.profile import list_omissions as list_omissions
from roundpen.session.state import AgentState


async def system_prompt(
    state: AgentState, inputs: Transfer, notes: Iterable[str], profile: str | None = None
) -> str:
    agent, sandbox = state.agent, state.sandbox
    undescribed = inputs if profile is None else Transfer()
    conditions, made = await _examine(sandbox, undescribed, profile_mode(state)) if sandbox else ("", "")
    parts = [
        f"You are an agent that completes a task on its own, in at most {agent.max_turns} turns. {_how_to_end(state)}",
        conditions,
        f"Today is {date.today()}.",
        *notes,
        agent.system_prompt,
        profile or made,
    ]
    return "\n\n".join(part for part in parts if part)


def profile_mode(state: AgentState) -> ProfileMode:
    """The strictest `profile_inputs` of an agent and those above it, whose files it may be handed."""
    above = [profile_mode(state.parent)] if state.parent else []
    return min([state.agent.profile_inputs, *above], key=get_args(ProfileMode).index)


async def _examine(sandbox: Sandbox, inputs: Transfer, mode: ProfileMode) -> tuple[str, str]:
    """Describe the sandbox and the inputs. The inputs are profiled while the kernel starts."""
    try:
        async with asyncio.TaskGroup() as group:
            python = group.create_task(sandbox.kernel.describe())
            profile = group.create_task(describe_inputs(inputs, sandbox, mode))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return _conditions(sandbox, python.result()), profile.result()


def how_to_finish(state: AgentState) -> str:
    return f"When you are done, call {' or '.join(f'`{tool.name}`' for tool in state.agent.finish_tools)}."


def _how_to_end(state: AgentState) -> str:
    if state.agent.has_typed_result:
        return how_to_finish(state)
    if not state.client.supports("tools"):
        return "When you are done, reply with the answer in the form that the task asks for."
    return "When you are done, call `finish` with the answer, in the form that the task asks for" + (
        ", and your output files." if state.sandbox else "."
    )


def _conditions(sandbox: Sandbox, python: KernelFacts) -> str:
    provider, versions = sandbox.settings, versions_in(python.distributions)
    libraries = [with_version(module, versions) for module in python.packages[:50]]
    packages = f"with {', '.join(libraries)}" if libraries else "with no data packages"
    if provider.network in ("none", "open"):
        network = "no network access" if provider.network == "none" else "network access"
    else:
        network = f"network access only to {', '.join(provider.network or ())}"
    sentences = [
        f"Your sandbox has Python {python.python} {packages}, and {network}.",
        f"Work in {sandbox.workspace}: files that you save there are handed over.",
        f"Calls time out after {provider.timeout:g} s.",
        f"Memory is limited to {provider.memory_mb} MB." if provider.memory_mb else "",
        f"Read-only data is at {', '.join(mounts)}." if (mounts := provider.resolved_mounts()) else "",
        "Get every result by running code that prints it; never guess one.",
    ]
    return " ".join(filter(None, sentences))


def notices_of(transfer: Transfer, kind: str) -> Iterator[str]:
    """What the user should know of a transfer of "inputs" or "outputs"."""
    if transfer.omitted:
        yield f"Left out of the {kind}: {list_omissions(transfer.omitted)}"
    for path, new in list(transfer.renamed.items())[:GROUPS_LISTED]:
        yield f"{path} is saved as {new}, because its own name belongs to an input, a folder or .git."
    for path, new in list(transfer.moved_aside.items())[:GROUPS_LISTED]:
        yield f"A different {path} was in the output folder. It is now at {new}"
    if len(transfer.moved_aside) > GROUPS_LISTED:
        yield f"{len(transfer.moved_aside) - GROUPS_LISTED:,} more files were moved to the same hidden folder."
