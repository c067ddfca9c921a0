"""The three ways for a sub-agent to get its files from its parent, and to give its outputs back."""

import asyncio
import itertools
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from roundpen.backends.provider import CodeExecToolProvider
from roundpen.core.errors import SetupError
from roundpen.core.modes import ProfileMode
from roundpen.sandbox.bridge import KernelCopy
from roundpen.sandbox.files.plans import TransferPlan, plan_inputs, plan_outputs
from roundpen.sandbox.files.systems import SandboxFiles
from roundpen.sandbox.files.transfer import copy, deliver, upload
from roundpen.sandbox.guest_client import MAX_FORK_BYTES
from roundpen.sandbox.kernel import (
    NEVER_COPIED,
    SavedVariables,
    as_saved,
    list_names,
)
from roundpen.sandbox.results import Transfer
from roundpen.sandbox.sandbox import Sandbox
from roundpen.sandbox.shell_state import ShellState, restore_shell
from roundpen.session.inputs.profile import describe_inputs
from roundpen.session.inputs.profiling import expect_tables
from roundpen.session.io import PreparedSandbox, as_planned, find_inputs, may_preload_from


@dataclass(frozen=True)
class OwnSandboxIO:
    """A fresh sandbox with the named inputs. Outputs land in `folder` of the parent's workspace."""

    parent: Sandbox
    provider: CodeExecToolProvider
    patterns: Sequence[str]
    folder: str

    @asynccontextmanager
    async def open(self) -> AsyncIterator[PreparedSandbox]:
        source = self.parent.files
        plan = plan_inputs(await find_inputs(source, self.patterns), self.parent.workspace)
        async with self.provider.open() as sandbox:
            await expect_tables((entry.path for _, entry in plan.items), sandbox)
            yield PreparedSandbox(sandbox, await upload(plan, source, sandbox.files))

    async def hand_over(self, outputs: TransferPlan, source: SandboxFiles) -> Transfer:
        if not outputs.items:
            return Transfer(omitted=outputs.omitted)
        return await deliver(outputs, source, await self._claim_folder(), self.parent.files)

    async def _claim_folder(self) -> str:
        """The usual name may be taken: by an input, or by a namesake that shares the workspace."""
        for number in itertools.count(1):
            name = self.folder + (f".{number}" if number > 1 else "")
            if await self.parent.files.make_new_folder(name):
                break
        return name


@dataclass(frozen=True)
class ForkedSandboxIO(OwnSandboxIO):
    """A fresh sandbox with a copy of the parent's workspace and variables.

    A kernel that is running a cell can answer nothing, so a cell that calls a fork has made the copy, `kernel`.
    """

    kernel: KernelCopy | None = None
    profile_mode: ProfileMode | None = None

    @asynccontextmanager
    async def open(self) -> AsyncIterator[PreparedSandbox]:
        source, workspace = self.parent.files, self.parent.workspace
        if workspace == "/":
            raise SetupError("A fork copies the workspace, and this one is the whole system. Set a workdir.")
        named = await _in_place(self.parent, self.patterns)
        async with self.provider.open() as sandbox:
            everything = plan_outputs(await source.scan([workspace], exact=True), workspace)
            if not may_preload_from(everything, self.provider) and (modules := await self._parents_imports()):
                await sandbox.kernel.import_ahead(*modules, is_certain=True)
            files = await copy(everything, source, sandbox.files)
            inputs = replace(named if self.patterns else files, omitted=files.omitted)
            shell, _ = await ShellState(self.parent).script()
            differences = await restore_shell(sandbox, shell)
            folder = _new_folder(sandbox)
            try:
                # Until the variables are loaded, the profiler can share the kernel's import of pandas.
                async with asyncio.TaskGroup() as group:
                    profile = group.create_task(self._describe(inputs, sandbox))
                    saved, failures = await self._copy_variables(sandbox, folder)
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
            loaded = await sandbox.kernel.load(folder, saved)
            note = (
                f"You start from a copy of your parent's workspace, shell and Python kernel. {NEVER_COPIED}"
            )
            note += " Files outside the workspace are not copied."
            note += f" Already defined: {list_names(loaded.names)}." if loaded.names else ""
            differences += failures + loaded.differences
            yield PreparedSandbox(sandbox, inputs, [note], differences, profile.result())

    async def _describe(self, inputs: Transfer, child: Sandbox) -> str | None:
        return self.profile_mode and await describe_inputs(inputs, child, self.profile_mode)

    async def _parents_imports(self) -> list[str]:
        if not self.kernel:
            return await self.parent.kernel.imports()
        try:
            return as_saved(self.kernel.saved).imports
        except OSError:
            return []

    async def _copy_variables(self, child: Sandbox, theirs: str) -> tuple[SavedVariables, list[str]]:
        """Copy their files to the folder `theirs`. Returns what was saved, and a sentence on why nothing was."""
        source, ours = self.parent.files, _new_folder(self.parent)
        try:
            if self.kernel:
                ours, saved = self.kernel.folder, as_saved(self.kernel.saved)
            else:
                saved = await self.parent.kernel.save(ours, max_bytes=MAX_FORK_BYTES)
            pickles = plan_outputs(await source.scan([ours]), ours) if saved.files else TransferPlan()
            await copy(pickles.under(theirs), source, child.files)
        except OSError as error:
            return SavedVariables(), [f"No Python variable or setting was copied: {error}."]
        finally:
            if not self.kernel:  # the cell removes its own
                await source.remove(ours)
        return saved, []


@dataclass(frozen=True)
class SharedSandboxIO:
    """The parent's own files, with another shell state and kernel."""

    parent: Sandbox
    patterns: Sequence[str]

    @asynccontextmanager
    async def open(self) -> AsyncIterator[PreparedSandbox]:
        inputs = await _in_place(self.parent, self.patterns)
        async with self.parent.attach() as sandbox:
            yield PreparedSandbox(
                sandbox, inputs, ["Other agents use this workspace too. Leave their files alone."]
            )

    async def hand_over(self, outputs: TransferPlan, source: SandboxFiles) -> Transfer:
        return as_planned(outputs)


def _new_folder(sandbox: Sandbox) -> str:
    return f"{sandbox.scratch}/fork-{secrets.token_hex(4)}"


async def _in_place(parent: Sandbox, patterns: Sequence[str]) -> Transfer:
    """The inputs that the patterns name, where they already are."""
    plan = plan_outputs(await find_inputs(parent.files, patterns), parent.workspace)
    inside = parent.workspace + "/"
    return as_planned(
        TransferPlan(
            [(source, entry._replace(path=source.removeprefix(inside))) for source, entry in plan.items]
        )
    )
