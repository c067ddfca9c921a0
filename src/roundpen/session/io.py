"""Where a session's sandbox and inputs come from, and where its outputs go."""

import difflib
import glob
import os
import tempfile
import warnings
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import anyio

from roundpen.backends.provider import CodeExecToolProvider
from roundpen.core.errors import InputNotFoundError, RoundpenWarning, SetupError
from roundpen.core.validation import StrPath
from roundpen.runs.bundle import check_is_no_record
from roundpen.sandbox.files.background import copying_large_files
from roundpen.sandbox.files.loose_files import flush_open_files
from roundpen.sandbox.files.plans import TransferPlan, plan_inputs
from roundpen.sandbox.files.systems import FileSystem, HostFiles, Listing, SandboxFiles
from roundpen.sandbox.files.transfer import cannot_copy, deliver, upload
from roundpen.sandbox.results import CopiedFile, Transfer
from roundpen.sandbox.sandbox import Sandbox, as_texts
from roundpen.session.inputs.profiling import expect_tables


@dataclass(frozen=True)
class PreparedSandbox:
    """A sandbox with its inputs in it, and `notes` on it for the model."""

    sandbox: Sandbox | None = None
    inputs: Transfer = field(default_factory=Transfer)
    notes: Sequence[str] = ()
    #: How a fork differs from its parent. Both the model and the user are told.
    differences: Sequence[str] = ()
    #: The description of the inputs for the prompt, if it has been made already.
    profile: str | None = None


class SessionIO(Protocol):
    def open(self) -> AbstractAsyncContextManager[PreparedSandbox]: ...

    async def hand_over(self, outputs: TransferPlan, source: SandboxFiles) -> Transfer: ...


class HostIO:
    """The root of a tree: its inputs come from the host, and its outputs go back there."""

    def __init__(
        self,
        provider: CodeExecToolProvider | None,
        input_files: StrPath | Iterable[StrPath] | None,
        output_dir: StrPath | None,
        *,
        is_recorded: bool = False,
    ) -> None:
        self._provider = provider
        #: For a record, the SHA-256 of each input as it was copied, by its path on the host.
        self._digests: dict[str, str] | None = {} if is_recorded else None
        try:
            self._patterns = [] if input_files is None else as_texts(input_files)
        except TypeError as error:
            raise SetupError(f"input_files must hold only paths: {error}.") from None
        self._output_dir = None if output_dir is None else os.path.abspath(os.path.expanduser(output_dir))
        if self._output_dir:
            check_is_no_record(self._output_dir)
        if self._patterns and provider is None:
            raise SetupError(
                "There are input files but no sandbox to put them in. Add one to the agent's tools."
            )
        if provider and output_dir is None and not is_recorded:
            warning = "This session has no output_dir, so the files that the agent makes will be lost."
            warnings.warn(warning, RoundpenWarning, stacklevel=3)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[PreparedSandbox]:
        if self._provider is None:
            yield PreparedSandbox()
            return
        plan = await self.plan()
        if self._output_dir:
            await anyio.to_thread.run_sync(_check_writable, self._output_dir)
        async with (
            self._provider.open() as sandbox,
            copying_large_files(self._may_wait(plan), sandbox.files, self._digests) as background,
        ):
            await expect_tables((entry.path for _, entry in plan.items), sandbox)
            rest = [item for item in plan.items if not (background and item[0] in background.inputs)]
            await upload_inputs(TransferPlan(rest), sandbox, self._digests)
            yield PreparedSandbox(sandbox.waiting_for(background), as_planned(plan))

    def _may_wait(self, plan: TransferPlan) -> TransferPlan:
        """The inputs that need not be there yet when the sandbox starts."""
        assert self._provider
        return TransferPlan() if may_preload_from(plan, self._provider) else plan

    async def plan(self) -> TransferPlan:
        return plan_inputs(await find_inputs(HostFiles(), self._patterns))

    @property
    def request(self) -> dict[str, Any]:
        """Its paths, in a form that means the same in any directory."""
        here = glob.escape(os.getcwd())
        patterns = (each if os.path.lexists(each) else os.path.expanduser(each) for each in self._patterns)
        inputs = [
            os.path.abspath(each if os.path.lexists(each) else os.path.join(here, each)) for each in patterns
        ]
        return {"inputs": inputs, "output_dir": self._output_dir}

    async def hand_over(self, outputs: TransferPlan, source: SandboxFiles) -> Transfer:
        if self._output_dir is None:
            return Transfer()
        return await deliver(outputs, source, self._output_dir, None, move_aside=True)


def as_planned(plan: TransferPlan) -> Transfer:
    """The transfer that a plan stands for, where its files need no copy or are still on their way."""
    files = [
        CopiedFile(source, entry.path, entry.size) for source, entry in plan.items if entry.kind == "file"
    ]
    return Transfer(files=files, omitted=dict(plan.omitted))


def may_preload_from(plan: TransferPlan, provider: CodeExecToolProvider) -> bool:
    """Whether a kernel may run one of these files as it starts. It then needs all of them to be there."""
    return bool(provider.preload) and any(path.endswith(".py") for path, _ in plan.items)


async def upload_inputs(
    plan: TransferPlan, sandbox: Sandbox, digests: dict[str, str] | None = None
) -> Transfer:
    try:
        return await upload(plan, HostFiles(digests=digests), sandbox.files)
    except OSError as error:
        raise SetupError(cannot_copy(error)) from error


async def find_inputs(place: FileSystem, patterns: Sequence[str]) -> Listing:
    if "" in patterns:
        raise SetupError("An input's path is empty. For the whole folder, pass '.'.")
    if isinstance(place, SandboxFiles):  # a sub-agent gets all that its parent has written
        await flush_open_files(place)
    try:
        return await place.scan(patterns) if patterns else []
    except FileNotFoundError as error:
        is_on_host = isinstance(place, HostFiles)
        meant = await anyio.to_thread.run_sync(_names_close_to, error.filename) if is_on_host else []
        advice = "".join(f" Did you mean {name!r}?" for name in meant)
        raise InputNotFoundError(f"No file matches the input {error.filename!r}.{advice}") from None


def _names_close_to(path: str) -> list[str]:
    folder, name = os.path.split(path)
    beside = glob.glob("*", root_dir=folder or None)
    return [os.path.join(folder, each) for each in difflib.get_close_matches(name, beside, n=1, cutoff=0.8)]


def _check_writable(folder: str) -> None:
    """Find out now, not when the run has been paid for."""
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise SetupError(f"Cannot use {folder} as the output folder: {reason}.") from None
