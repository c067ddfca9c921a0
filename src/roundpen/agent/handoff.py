"""The three ways for a sub-agent to get its files from its parent, and to give its outputs back."""

import itertools
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from roundpen.agent.exchange import Opened, find_inputs
from roundpen.core.errors import SetupError
from roundpen.runs.shell_state import ShellState, restore_shell
from roundpen.sandbox.places import SandboxFiles
from roundpen.sandbox.plans import Plan, plan_inputs, plan_outputs
from roundpen.sandbox.provider import CodeExecToolProvider
from roundpen.sandbox.results import CopiedFile, Transfer
from roundpen.sandbox.sandbox import Sandbox
from roundpen.sandbox.transfer import copy, deliver, upload
from roundpen.sandbox.variables import (
    NEVER_COPIED,
    Loaded,
    importing_like,
    list_names,
    load_variables,
    save_variables,
)

MAX_VARIABLE_BYTES = 2 * 1024**3


@dataclass(frozen=True)
class Own:
    """A fresh sandbox with the named inputs. Outputs land in `folder` of the parent's workspace."""

    parent: Sandbox
    provider: CodeExecToolProvider
    patterns: Sequence[str]
    folder: str

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Opened]:
        source = SandboxFiles(self.parent.seat)
        plan = plan_inputs(await find_inputs(source, self.patterns), self.parent.workspace)
        async with self.provider.open() as sandbox:
            yield Opened(sandbox, await upload(plan, source, SandboxFiles(sandbox.seat)))

    async def hand_over(self, outputs: Plan, source: SandboxFiles) -> Transfer:
        if not outputs.items:
            return Transfer(omitted=outputs.omitted)
        return await deliver(outputs, source, await self._claim_folder(), self.parent.seat)

    async def _claim_folder(self) -> str:
        """The usual name may be taken: by an input, or by a namesake that shares the workspace."""
        for number in itertools.count(1):
            name = self.folder + (f".{number}" if number > 1 else "")
            if await SandboxFiles(self.parent.seat).make_new_folder(name):
                break
        return name


@dataclass(frozen=True)
class Fork(Own):
    """A fresh sandbox with a copy of the parent's workspace and variables."""

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Opened]:
        source, workspace = SandboxFiles(self.parent.seat), self.parent.workspace
        if workspace == "/":
            raise SetupError("A fork copies the workspace, and this one is the whole system. Set a workdir.")
        named = await _in_place(self.parent, self.patterns)
        async with self.provider.open() as sandbox:
            async with importing_like(self.parent.seat, sandbox.seat):
                everything = plan_outputs(await source.scan([workspace], exact=True), workspace)
                files = await copy(everything, source, SandboxFiles(sandbox.seat))
                shell, _ = await ShellState(self.parent).script()
                differences = await restore_shell(sandbox, shell)
                loaded = await self._copy_variables(sandbox)
            note = f"You start from a copy of your parent's files, shell and Python kernel. {NEVER_COPIED}"
            note += f" Already defined: {list_names(loaded.names)}." if loaded.names else ""
            inputs = replace(named if self.patterns else files, omitted=files.omitted)
            yield Opened(sandbox, inputs, [note], differences + loaded.differences)

    async def _copy_variables(self, child: Sandbox) -> Loaded:
        source = SandboxFiles(self.parent.seat)
        ours, theirs = (f"{each.seat.scratch}/fork-{secrets.token_hex(4)}" for each in (self.parent, child))
        try:
            saved = await save_variables(self.parent.seat, ours, max_bytes=MAX_VARIABLE_BYTES)
            pickles = plan_outputs(await source.scan([ours]), ours) if saved.files else Plan()
            await copy(pickles.under(theirs), source, SandboxFiles(child.seat))
        except OSError as error:
            return Loaded([], [f"No Python variable or setting was copied: {error}."])
        finally:
            await source.remove(ours)
        return await load_variables(child.seat, theirs, saved)


@dataclass(frozen=True)
class Shared:
    """The parent's own files, with another shell state and kernel."""

    parent: Sandbox
    patterns: Sequence[str]

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Opened]:
        inputs = await _in_place(self.parent, self.patterns)
        async with self.parent.seat.another() as seat:
            yield Opened(
                Sandbox(seat), inputs, ["Other agents use this workspace too. Leave their files alone."]
            )

    async def hand_over(self, outputs: Plan, source: SandboxFiles) -> Transfer:
        return _uncopied(outputs)


async def _in_place(parent: Sandbox, patterns: Sequence[str]) -> Transfer:
    """The inputs that the patterns name, where they already are."""
    plan = plan_outputs(await find_inputs(SandboxFiles(parent.seat), patterns), parent.workspace)
    inside = parent.workspace + "/"
    return _uncopied(
        Plan([(source, entry._replace(path=source.removeprefix(inside))) for source, entry in plan.items])
    )


def _uncopied(plan: Plan) -> Transfer:
    files = [
        CopiedFile(source, entry.path, entry.size) for source, entry in plan.items if entry.kind == "file"
    ]
    return Transfer(files=files, omitted=plan.omitted)
