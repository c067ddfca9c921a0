"""Checkpoints of an agent's sandbox. `Checkpointer` decides when to take one, and `SandboxSnapshotter` takes it.

One is taken while the model thinks, and before any of its calls can change the sandbox.
"""

import errno
import os
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial

import anyio

from roundpen.core.concurrency import in_background
from roundpen.core.errors import SandboxError, describe
from roundpen.core.events import Event, ModelReplied, Notice, TurnFinished, UserAction
from roundpen.core.messages import ToolCall
from roundpen.core.text import format_size
from roundpen.runs.checkpoints import Checkpoint, CheckpointStore, SavedFile
from roundpen.runs.redaction import Redactor
from roundpen.runs.transcript import Position
from roundpen.sandbox.files.loose_files import abandon, being_written
from roundpen.sandbox.files.plans import TransferPlan
from roundpen.sandbox.files.systems import MAX_FILES, Entry, HostFiles, Snapshot
from roundpen.sandbox.files.transfer import copy
from roundpen.sandbox.kernel import SavedVariables, list_names
from roundpen.sandbox.sandbox import Sandbox
from roundpen.sandbox.shell_state import ShellState, restore_shell
from roundpen.session.state import AgentState

MAX_FILE_BYTES = 1024**3
MAX_VARIABLE_BYTES = 256 * 1024**2
PICKLING_TIME = 30.0
#: File times move in steps of up to this many seconds, and a change within one step would not show.
CLOCK_STEP = 0.01
HOLDS_A_KEY = "it holds an API key"
FILE_TOOLS = ("read_file", "write_file", "edit_file", "view_image")
LEAVE_THE_KERNEL_ALONE, LEAVE_THE_SHELL_ALONE = ("shell", *FILE_TOOLS), ("python", *FILE_TOOLS)
FREE_SECONDS = 2.0
SHARE = 0.1


class Checkpointer:
    """For one agent. One that is skipped or fails loses nothing: a resume runs the calls since the last again.

    `turns` counts the agent's replies in the session, and `is_mid_turn` says that the last is not dealt with.
    `actions` counts those of the user.
    """

    def __init__(self, state: AgentState, snapshotter: "SandboxSnapshotter") -> None:
        self.snapshotter = snapshotter
        self.turns, self.actions, self.is_mid_turn = 0, 0, False
        #: A sub-agent has handed its work over, and that is not to be done twice.
        self.is_urgent = False
        self._state, self._overhead = state, OverheadLimit()
        self._taken: anyio.Event | None = None

    def take_in(self, event: Event) -> None:
        if isinstance(event, ModelReplied) and event.purpose == "turn":
            self.turns, self.is_mid_turn = self.turns + 1, True
        elif isinstance(event, TurnFinished):
            self.is_mid_turn = False

    @asynccontextmanager
    async def during_turn(self) -> AsyncIterator[None]:
        assert self._state.sandbox
        for loss in self._state.sandbox.kernel.take_losses():
            self._state.tell_model(loss)
        if self._state.run.unfinished or not self._is_due:
            yield
            return
        self._taken = anyio.Event()
        async with in_background(partial(self._take, self.turns, is_between_tasks=self._state.run.turn == 0)):
            yield
            await self.wait()

    async def wait(self) -> None:
        if self._taken and not self._taken.is_set():
            with self._overhead.waiting():
                await self._taken.wait()

    async def at_stop(self) -> None:
        """A run that stopped short is likely to be resumed."""
        assert self._state.sandbox
        if self._is_due and not (self.is_mid_turn or self._state.sandbox.lacks_inputs):
            await self._take(self.turns, is_between_tasks=True)

    async def user_acted(self, action: UserAction) -> None:
        """A cell of the user's is saved at once, since running it again may give other values."""
        self.actions += 1
        if action.kind != "files":
            await self.snapshotter.expect([ToolCall(name="python")])
        if action.kind == "code" and not self.is_mid_turn:
            await self._take(self.turns, is_between_tasks=True)

    @property
    def _is_due(self) -> bool:
        return self.turns > self.snapshotter.last.turns and (self.is_urgent or self._overhead.has_room)

    async def _take(self, turns: int, *, is_between_tasks: bool) -> None:
        self.is_urgent = False
        try:
            with suppress(SandboxError):  # the next call will find it gone, and say so
                await self.snapshotter.take(Position(turns, self.actions), is_between_tasks=is_between_tasks)
        except Exception as error:
            if self._state.run.first_time("checkpoint"):
                self._state.emit(
                    Notice, text=f"A checkpoint was not saved: {describe(error)}. The run goes on."
                )
        finally:
            if self._taken:
                self._taken.set()


class SandboxSnapshotter:
    """Only what differs from `start`, the workspace with its inputs, is kept; and only what is new is copied."""

    def __init__(self, sandbox: Sandbox, start: Snapshot, store: CheckpointStore, redactor: Redactor) -> None:
        self.last = Checkpoint(turns=0)
        self._sandbox, self._files = sandbox, sandbox.files
        self._start, self.store, self._shell = start, store, ShellState(sandbox, redactor.holds_a_key)
        self._pickles = f"{sandbox.scratch}/checkpoint"
        self._copied: dict[Entry, str] = {}
        self._shell_moved = self._kernel_moved = False

    async def expect(self, calls: Sequence[ToolCall]) -> None:
        """Learn what these calls, which are about to run, may change."""
        for call in calls:
            self._kernel_moved |= call.name not in LEAVE_THE_KERNEL_ALONE
            self._shell_moved |= call.name not in LEAVE_THE_SHELL_ALONE

    async def take(self, position: Position, *, is_between_tasks: bool) -> None:
        """Nothing else may run in the sandbox meanwhile. If this fails, the last checkpoint stands."""
        try:
            parts: dict[str, object] = {**position._asdict(), "is_between_tasks": is_between_tasks}
            parts["incomplete"] = tuple(await being_written(self._files))
            if self._kernel_moved:
                parts |= {"variables": await self._save_variables(), "python": ""}
            if self._shell_moved:
                parts["shell"], parts["secret_exports"] = await self._shell.script()
            checkpoint = self.last.model_copy(update=parts | await self._save_files())
            await anyio.to_thread.run_sync(self.store.commit, checkpoint)
        except OSError:
            await anyio.to_thread.run_sync(self.store.abandon)
            raise
        self.last, self._kernel_moved, self._shell_moved = checkpoint, False, False

    async def restore(self, checkpoint: Checkpoint) -> list[str]:
        """Bring a sandbox that is at its start to `checkpoint`. Returns sentences on how its kernel differs."""
        replaced = [path for path in (*checkpoint.files, *checkpoint.left_out) if path in self._start]
        await self._remove([*checkpoint.removed, *replaced])
        items = [
            (str(self.store.objects / (file.sha256 or "")), _entry(path, file))
            for path, file in checkpoint.files.items()
        ]
        items += [
            (str(path), Entry(f"{self._pickles}/{path.name}", "file", path.stat().st_size))
            for path in (self.store.objects / digest for digest in {*checkpoint.variables.files.values()})
        ]
        await copy(TransferPlan(items), HostFiles(), self._files, strict=True)
        now = await self._files.snapshot(exact=True)
        self._copied = {
            now[path]: file.sha256 for path, file in checkpoint.files.items() if file.sha256 and path in now
        }
        await anyio.sleep(CLOCK_STEP)

        differences = await restore_shell(self._sandbox, checkpoint.shell)
        if names := ", ".join(checkpoint.secret_exports):
            differences.append(
                f"These exports of the shell did not survive, as they hold an API key: {names}."
            )
        loaded = await self._sandbox.kernel.load(self._pickles, checkpoint.variables)
        if checkpoint.python:
            await self._sandbox.run_python(checkpoint.python)
        if lost := await abandon(self._files, checkpoint.incomplete):
            differences.append(
                f"These files were still being written, and may be cut short: {list_names(lost)}."
            )
        self.last = checkpoint
        return differences + loaded.differences

    async def _save_files(self) -> dict[str, object]:
        now, seen_at = await self._files.snapshot(exact=True), anyio.current_time()
        if len(now) >= MAX_FILES:
            raise OSError(errno.EFBIG, f"the workspace holds over {MAX_FILES:,} files")
        changed = [
            entry
            for path, entry in now.items()
            if entry != self._start.get(path) and "__pycache__" not in path.split("/")
        ]
        left_out = {entry.path: entry.detail for entry in changed if entry.kind == "omitted"}
        room, wanted = MAX_FILE_BYTES, []
        for entry in sorted(
            (entry for entry in changed if entry.kind == "file"), key=lambda entry: entry.size
        ):
            if (room := room - entry.size) < 0:
                left_out[entry.path] = f"past a checkpoint's limit of {format_size(MAX_FILE_BYTES)}"
            else:
                wanted.append(entry)

        copied = {entry: digest for entry in wanted if (digest := self._copied.get(entry)) in self.store.held}
        if new := [entry for entry in wanted if entry not in copied]:
            digests, failures = await self._fetch(
                {f"{self._sandbox.workspace}/{each.path}": each for each in new}
            )
            copied |= {entry: digests[entry.path] for entry in new if entry.path in digests}
            left_out |= failures
            await anyio.sleep_until(seen_at + CLOCK_STEP)
        self._copied = {entry: digest for entry, digest in copied.items() if digest}
        files = {each.path: _saved(each, copied.get(each)) for each in changed if each.path not in left_out}
        removed = tuple(path for path in self._start if path not in now)
        return {"files": files, "removed": removed, "left_out": left_out}

    async def _save_variables(self) -> SavedVariables:
        memory_mb = self._sandbox.settings.memory_mb
        # The pickles pass through the sandbox's own memory.
        limit = min(MAX_VARIABLE_BYTES, (memory_mb or MAX_VARIABLE_BYTES) * 1024**2 // 8)
        saved, failures = None, dict[str, str]()
        try:
            saved = await self._sandbox.kernel.save(self._pickles, max_bytes=limit, timeout=PICKLING_TIME)
            if new := {*saved.files.values()} - self.store.held:
                listing = await self._files.scan([self._pickles])
                entries = {f"{self._pickles}/{each.path}": each for each in listing[0][1] if each.path in new}
                _, failures = await self._fetch(entries)
        finally:
            if saved is None or saved.files:
                await self._files.remove(self._pickles)
        lost = {
            name: failures.get(digest)
            for name, digest in saved.files.items()
            if digest not in self.store.held
        }
        if any(reason != HOLDS_A_KEY for reason in lost.values()):
            raise OSError("the variables could not be copied out of the sandbox")
        kept = {name: digest for name, digest in saved.files.items() if name not in lost}
        return saved.model_copy(update={"files": kept, "skipped": saved.skipped | lost})

    async def _fetch(self, sources: Mapping[str, Entry]) -> tuple[dict[str, str], dict[str, str]]:
        """Copy files into the store. By each entry's path, returns its digest or why it has none."""
        names = {
            f"{self.store.incoming}/{number}": entry.path for number, entry in enumerate(sources.values())
        }
        items = [
            (source, entry._replace(path=to, mode=0))
            for to, (source, entry) in zip(names, sources.items(), strict=True)
        ]
        arrived = await copy(TransferPlan(items), self._files, HostFiles())
        for full in (errno.ENOSPC, errno.EDQUOT):
            if os.strerror(full) in arrived.omitted.values():
                raise OSError(full, os.strerror(full))
        digests = await anyio.to_thread.run_sync(self.store.admit, arrived.paths)
        refused = {
            path: arrived.omitted.get(to, HOLDS_A_KEY) for to, path in names.items() if to not in digests
        }
        return {names[to]: digest for to, digest in digests.items()}, refused

    async def _remove(self, paths: Sequence[str]) -> None:
        if paths:
            names = b"\0".join(map(os.fsencode, paths))
            result = await self._sandbox.run_command("xargs -0 rm -rf --", cwd=".", input=names)
            if result.exit_code:
                raise OSError(result.stderr.strip()[-300:])


def _saved(entry: Entry, digest: str | None) -> SavedFile:
    facts = {"kind": entry.kind, "size": entry.size, "mode": entry.mode, "mtime_ns": entry.mtime_ns}
    return SavedFile.model_validate(facts | {"sha256": digest, "target": entry.detail})


def _entry(path: str, file: SavedFile) -> Entry:
    return Entry(path, file.kind, file.size, file.mode, file.mtime_ns, detail=file.target)


class OverheadLimit:
    """Counts the time that a run waits. What is done while the model thinks costs nothing."""

    def __init__(self) -> None:
        self._started, self._waited = time.monotonic(), 0.0

    @property
    def has_room(self) -> bool:
        return self._waited < FREE_SECONDS + SHARE * (time.monotonic() - self._started)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        since = time.monotonic()
        try:
            yield
        finally:
            self._waited += time.monotonic() - since
