"""Copying large inputs while the model thinks.

All that is done through `Sandbox.waiting_for(copy)` waits until the copy is whole, and fails if the copy did.
"""

import logging
import os
import warnings
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress

import anyio

from roundpen.core.concurrency import in_background
from roundpen.core.errors import RoundpenWarning, SandboxError, SandboxLostError, SandboxStartError, describe
from roundpen.core.text import format_size
from roundpen.guest.archive import open_regular
from roundpen.guest.tree import database_of
from roundpen.sandbox.files.open_inputs import OpenInput
from roundpen.sandbox.files.output_folder import DATABASES
from roundpen.sandbox.files.plans import TransferPlan
from roundpen.sandbox.files.systems import Entry, HostFiles, SandboxFiles
from roundpen.sandbox.files.transfer import cannot_copy, copy

#: Less than this is copied in about the time that the kernel takes to import pandas.
MIN_TOTAL = 128 * 1024**2
MIN_SIZE = 8 * 1024**2
MAX_OPEN = 64

Step = Callable[[SandboxFiles], Awaitable[None]]


class BackgroundCopy:
    """The copy of some inputs into a sandbox. It begins at `start`, or once somebody waits for it."""

    def __init__(
        self, inputs: list[OpenInput], destination: SandboxFiles, digests: dict[str, str] | None
    ) -> None:
        #: By their paths on the host.
        self.inputs = {each.source: each for each in inputs}
        self._destination = destination
        self._source = HostFiles(read=lambda path: self.inputs[path].pieces(), digests=digests)
        self._steps: deque[Step] = deque()
        self._wanted, self._ended, self._reading = anyio.Event(), anyio.Event(), anyio.Lock()
        self._failure: SandboxError | None = SandboxLostError("The sandbox is closed.")

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    def start(self) -> None:
        self._wanted.set()

    def then(self, step: Step) -> None:
        """Have `step` see the sandbox with all its inputs, before anyone who waits for them can change it."""
        self._steps.append(step)

    async def wait(self) -> None:
        self.start()
        if not self.has_ended:
            size = format_size(sum(each.entry.size for each in self.inputs.values()))
            logging.getLogger("roundpen").info("Waiting for the copy of %s of inputs.", size)
            await self._ended.wait()
        if self._failure:
            raise self._failure

    @asynccontextmanager
    async def originals(self) -> AsyncIterator[Mapping[str, OpenInput]]:
        """The inputs that the sandbox still lacks, by their paths there. They stay open during the block."""
        async with self._reading:
            yield {} if self.has_ended else {each.entry.path: each for each in self.inputs.values()}

    async def run(self) -> None:
        try:
            await self._wanted.wait()
            await self._copy()
            while self._steps:
                await self._steps.popleft()(self._destination)
            self._failure = None
        except SandboxError as error:
            self._failure = error
        except Exception as error:
            self._failure = SandboxStartError(f"The inputs could not be copied. {describe(error)}")
        finally:
            self._ended.set()
        async with self._reading:
            for each in self.inputs.values():
                each.file.close()

    async def _copy(self) -> None:
        plan = TransferPlan([(each.source, each.entry) for each in self.inputs.values()])
        try:
            await copy(plan, self._source, self._destination, strict=True)
        except OSError as error:
            raise SandboxStartError(cannot_copy(error)) from error
        for each in self.inputs.values():
            if not each.is_as_listed:
                warning = f"{each.source} grew while it was copied. The copy has its first {each.entry.size:,} bytes."
                warnings.warn(warning, RoundpenWarning, stacklevel=1)


@asynccontextmanager
async def copying_large_files(
    plan: TransferPlan, destination: SandboxFiles, digests: dict[str, str] | None
) -> AsyncIterator[BackgroundCopy | None]:
    """Take on the plan's large files, if it has enough of them. The caller copies the rest."""
    with ExitStack() as stack:
        large = _large_files(plan)
        inputs = await anyio.to_thread.run_sync(_open, large, stack) if large else []
        if not inputs:
            yield None
            return
        background = BackgroundCopy(inputs, destination, digests)
        destination.originals.update(background.inputs)
        async with in_background(background.run):
            yield background


def _large_files(plan: TransferPlan) -> list[tuple[str, Entry]]:
    """Not among them are a database, whose owner may well go on writing to it, and a file with two destinations."""
    if not hasattr(os, "pread"):  # on Windows, which would not let the user delete a file that we hold open
        return []
    with_journal = {database_of(path) for path, _ in plan.items}
    destinations = Counter(path for path, _ in plan.items)
    files = [
        (path, entry)
        for path, entry in plan.items
        if entry.size >= MIN_SIZE
        and destinations[path] == 1
        and not (path.lower().endswith(DATABASES) or path in with_journal or database_of(path))
    ]
    largest = sorted(files, key=lambda item: item[1].size, reverse=True)[:MAX_OPEN]
    return largest if sum(entry.size for _, entry in largest) >= MIN_TOTAL else []


def _open(items: list[tuple[str, Entry]], stack: ExitStack) -> list[OpenInput]:
    """Leave out a file that cannot be read or has already changed. The ordinary copy reports that."""
    inputs = []
    for source, entry in items:
        with suppress(OSError):
            file = stack.enter_context(os.fdopen(open_regular(source, os.O_RDONLY), "rb"))
            inputs.append(OpenInput(source, entry, file))
    return [each for each in inputs if each.is_as_listed]
