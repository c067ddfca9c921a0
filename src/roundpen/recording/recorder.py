"""Keeping a session's record in a run bundle."""

import hashlib
import json
import os
import platform
import posixpath
import shutil
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
    suppress,
)
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import anyio

from roundpen.backends.description import backend_of, settings_of
from roundpen.backends.provider import CodeExecToolProvider, provider_of
from roundpen.core import events
from roundpen.core.client import ClientAdapter
from roundpen.core.concurrency import uninterrupted
from roundpen.core.errors import RoundpenError, SandboxError, SetupError, describe
from roundpen.core.events import Event, FilesWritten, UserAction
from roundpen.core.messages import ToolCall
from roundpen.core.usage import Usage
from roundpen.core.validation import StrPath
from roundpen.recording.base import Recorder, keys_of
from roundpen.recording.checkpointer import Checkpointer, OverheadLimit, SandboxSnapshotter
from roundpen.recording.inputs import RecordedInputs, list_added, list_inputs
from roundpen.runs import otlp
from roundpen.runs.artifacts import INCOMING, add_outputs
from roundpen.runs.audit import AuditLog
from roundpen.runs.bundle import ARTIFACTS, JOURNAL, TRACE, VARIABLES, RunBundle, sha256_of
from roundpen.runs.checkpoints import CheckpointStore, holds_a_key
from roundpen.runs.manifest import InputFile, Manifest, OutputFile, Writer
from roundpen.runs.recorded_claims import keep_uncut
from roundpen.runs.tracing import Tracer
from roundpen.runs.writer import BundleWriter, as_record, cannot_write
from roundpen.sandbox.files.plans import TransferPlan
from roundpen.sandbox.files.systems import SandboxFiles, Snapshot
from roundpen.sandbox.files.transfer import deliver
from roundpen.sandbox.results import CopiedFile, Transfer
from roundpen.session.io import PreparedSandbox, SessionIO
from roundpen.session.prompts import list_omissions
from roundpen.session.result import RunResult
from roundpen.session.settings import AgentSettings, SessionOptions
from roundpen.session.state import AgentState, RunState
from roundpen.session.subagents.tool import SubAgent
from roundpen.tools.base import Tool, ToolResult

PACKAGES = (
    "roundpen",
    "anyio",
    "pydantic",
    "cloudpickle",
    "openai",
    "litellm",
    "aisuite",
    "docker",
    "e2b",
    "kubernetes",
    "mcp",
)
SETTINGS = (
    "name",
    "system_prompt",
    "max_turns",
    "budget",
    "context_summarization_cutoff",
    "text_only_tool_responses",
    "profile_inputs",
)


class BundleRecorder(Recorder):
    """Writes a bundle: a new folder under `runs_dir`, or with `exact` that very folder."""

    #: The run that this one repairs, or that it branches from after `at_turn` turns.
    parent: RunBundle | None = None
    at_turn: int | None = None

    def __init__(self, runs_dir: StrPath, options: SessionOptions, *, exact: bool = False) -> None:
        super().__init__(options)
        folder = Path(os.path.abspath(os.path.expanduser(runs_dir)))
        self.run_dir = self.folder = folder if exact else folder / self.run_id
        self._takes_checkpoints = options.checkpoints and self.redactor.mode == "none"
        self._writer = BundleWriter(self.folder, self.redactor)
        self._usage: dict[str, Usage] = defaultdict(Usage)
        self._provenance = Provenance()
        self._checkpointers: dict[str, Checkpointer] = {}
        #: The root's counts of tasks, turns and user actions, and the number of its last task that was not undone.
        self._runs = self._turns = self._actions = self._last_task = 0
        #: The number of the task that is under way, or 0 between tasks.
        self._task = 0
        self._inputs: RecordedInputs | None = None
        #: Whether the root's last turn called anything but the finish tool.
        self._last_turn_worked = False
        self._manifest: Manifest
        self._saved: Manifest | None = None
        self._saving = anyio.Lock(fast_acquire=True)
        self._tracer: Tracer

    def io_for(self, agent: AgentSettings, options: SessionOptions) -> RecordedInputs:
        """The root agent's IO, whose inputs this recorder lists."""
        self._inputs = RecordedInputs(agent.sandbox, options.input_files, options.output_dir)
        self.request = self._inputs.request
        return self._inputs

    @asynccontextmanager
    async def open(self, root: AgentState, io: SessionIO) -> AsyncIterator[SessionIO]:
        self.redactor.add_keys(keys_of(root.agent))
        async with AsyncExitStack() as stack:
            stack.callback(self._writer.close)
            await self._start(root)
            self._audit = AuditLog(self._writer, self._tracer)
            self._tracer.sinks.append(lambda span: self._writer.append(TRACE, span.as_otlp()))
            self._root, self._listeners = root, (self._journal, self._audit, self._tracer)
            root.shared.listeners[:0] = self._listeners
            try:
                if otlp.is_asked_for():
                    await self._export(self._tracer, root, stack)
                yield _Archiving(io, self, root)
            except Exception as error:
                self._close("error", describe(error))
                raise
            finally:
                self._close("cancelled", None)
                await self._save_manifest(root)

    async def agent_opened(self, state: AgentState, opened: PreparedSandbox) -> None:
        if state.parent is None:
            await self._record_sandbox(state, opened)
            if opened.sandbox and opened.sandbox.background_copy:  # again, with the copy's hashes
                await opened.sandbox.once_it_has_inputs(lambda _: self._record_sandbox(state, opened))
        await self._prepare(state)

    async def _prepare(self, state: AgentState) -> None:
        self.redactor.tools.update(state.tools)
        sandbox = state.sandbox
        # A shared sandbox is its parent's to keep, and the files of a whole system cannot be listed.
        if self._takes_checkpoints and sandbox and not sandbox.is_attached and sandbox.workspace != "/":
            start: Snapshot = {}

            async def list_start(files: SandboxFiles) -> None:
                start.update(await files.snapshot(exact=True))

            await sandbox.once_it_has_inputs(list_start)
            store = CheckpointStore(self.folder, state.path, self.redactor.keys)
            self._checkpointers[state.path] = Checkpointer(
                state, SandboxSnapshotter(sandbox, start, store, self.redactor)
            )

    @contextmanager
    def paused(self, root: AgentState) -> Iterator[None]:
        listeners = root.shared.listeners
        root.shared.listeners = [each for each in listeners if each not in self._listeners]
        try:
            yield
        finally:
            root.shared.listeners = listeners

    def agent_closed(self, state: AgentState) -> None:
        self._checkpointers.pop(state.path, None)

    @asynccontextmanager
    async def turn(self, state: AgentState) -> AsyncIterator[None]:
        if state.parent is None and self._manifest.status != "running":
            self._update(status="running", error=None, finished_at=None)
            await self._save_manifest(state)
        if state.parent is None:
            self._last_turn_worked = False
            if state.run.turn == 0 and state.sandbox:
                await state.sandbox.once_it_has_inputs(lambda _: self._provenance.start_from(state.run))
        self._check_writable()
        checkpointer = self._checkpointers.get(state.path)
        async with checkpointer.during_turn() if checkpointer else nullcontext():
            yield

    async def before_calls(self, state: AgentState, calls: Sequence[ToolCall]) -> None:
        if checkpointer := self._checkpointers.get(state.path):
            await checkpointer.wait()
            await checkpointer.snapshotter.expect(calls)
        self._check_writable()

    async def after_call(self, state: AgentState, call: ToolCall, result: ToolResult) -> None:
        if checkpointer := self._checkpointers.get(state.path):
            checkpointer.is_urgent |= isinstance(result.metadata, RunResult)
        if state.parent is None:
            self._last_turn_worked |= all(call.name != tool.name for tool in state.agent.finish_tools)
            await self._provenance.after_call(state, call, result)

    async def run_ended(self, state: AgentState, result: RunResult) -> None:
        if state.parent is None:
            await self._save_manifest(state)
        # Without a checkpoint, a further task would start by running the code of the last turn again.
        may_be_needed = result.status != "finished" or (state.parent is None and self._last_turn_worked)
        if may_be_needed and (checkpointer := self._checkpointers.get(state.path)):
            await checkpointer.at_stop()

    async def keep_variables(self, pieces: Sequence[Any]) -> str | None:
        def keep() -> str | None:
            (self.folder / VARIABLES).mkdir(exist_ok=True)
            incoming, digest = self.folder / VARIABLES / f"{INCOMING}-{os.urandom(4).hex()}", hashlib.sha256()
            with incoming.open("wb") as file:
                for piece in pieces:
                    digest.update(piece)
                    file.write(piece)
            if holds_a_key(incoming, self.redactor.keys):
                incoming.unlink()
                return None
            return incoming.replace(incoming.with_name(digest.hexdigest())).name

        try:
            return await anyio.to_thread.run_sync(keep) if self.redactor.mode == "none" else None
        except OSError as error:
            raise SetupError(cannot_write(self.folder, error)) from error

    async def inputs_added(self, state: AgentState, plan: TransferPlan) -> None:
        files, folders = await anyio.to_thread.run_sync(list_added, plan.items, self._turns)
        inputs, empty = self._manifest.inputs, self._manifest.empty_input_folders
        self._update(inputs=(*inputs, *files), empty_input_folders=(*empty, *folders))
        await self._save_manifest(state)

    async def user_acted(self, state: AgentState, action: UserAction) -> None:
        self._actions += state.parent is None
        if checkpointer := self._checkpointers.get(state.path):
            await checkpointer.user_acted(action)

    async def archive(self, outputs: TransferPlan, source: SandboxFiles) -> Transfer:
        """Put a run's outputs in `artifacts/`. The files that they replace are kept in `earlier/`."""
        incoming = self.folder / INCOMING

        def describe_file(file: CopiedFile) -> OutputFile:
            return OutputFile(
                path=Path(file.path).relative_to(incoming).as_posix(),
                size=os.path.getsize(file.path),
                sha256=sha256_of(file.path),
                run=self._task,
                action=0 if self._task else self._actions + 1,
                written_by=self._provenance.writers.get(posixpath.relpath(file.source, source.workspace)),
            )

        def add(files: Sequence[CopiedFile]) -> None:
            bundle, new = RunBundle(self.folder, self._manifest), list(map(describe_file, files))
            self._update(**add_outputs(bundle, new, self._task, self.redactor.without_keys))
            shutil.rmtree(incoming, ignore_errors=True)

        if incoming.exists():  # a process died here
            await anyio.to_thread.run_sync(shutil.rmtree, incoming)
        arrived = await deliver(outputs, source, str(incoming), None)
        await uninterrupted(anyio.to_thread.run_sync(add, arrived.files))
        # The manifest has to list the outputs before the journal says that the run has ended.
        await self._save_manifest(self._root)
        files = [
            replace(file, path=str(self.folder / ARTIFACTS / Path(file.path).relative_to(incoming)))
            for file in arrived.files
        ]
        return replace(arrived, files=files)

    async def _start(self, root: AgentState) -> None:
        self._tracer = Tracer(self.run_id, self._for_spans)
        await anyio.to_thread.run_sync(self._create_bundle, root)

    def _create_bundle(self, root: AgentState) -> None:
        manifest = Manifest(
            run_id=self.run_id,
            started_at=datetime.now(UTC),
            agent=root.path,
            model=root.agent.client.model_slug,
            config_hash=config_hash(root.agent),
            versions=dict(versions()),
            sandbox={"backend": backend_of(root.agent.sandbox)} if root.agent.sandbox else None,
            trace_id=self._tracer.trace_id,
            redaction=self.redactor.mode,
            request=self.redactor.without_keys(self.request),
            parent=self.parent.manifest.run_id if self.parent else None,
            at_turn=self.at_turn,
        )
        # A run takes settings over from its parent, so it is trusted only if that is.
        self._manifest = self._writer.create(manifest, is_own=self.parent is None or self.parent.is_own)

    async def _record_sandbox(self, root: AgentState, opened: PreparedSandbox) -> None:
        def inputs() -> dict[str, tuple[InputFile, ...]]:
            return self._inputs.for_manifest(opened) if self._inputs else {"inputs": list_inputs(opened)}

        if sandbox := opened.sandbox:
            fields = await anyio.to_thread.run_sync(inputs, abandon_on_cancel=True)
            self._update(sandbox={"backend": backend_of(provider_of(sandbox)), **sandbox.details}, **fields)
            await self._save_manifest(root)

    def _journal(self, event: Event) -> None:
        if not isinstance(event, events.TextStreamed):  # the reply follows, whole
            record = as_record(event)
            if isinstance(event, events.ModelReplied):
                record["altered_calls"] = [
                    call["id"]
                    for call in record["reply"]["message"]["tool_calls"]
                    if self.redactor.without_keys(call["arguments"]) != call["arguments"]
                ]
            keep_uncut(self.folder, event, self.redactor)
            self._writer.append(JOURNAL, self.redactor.redact(record))
            self._take_in(event)

    def _take_in(self, event: Event) -> None:
        if checkpointer := self._checkpointers.get(event.agent):
            checkpointer.take_in(event)
        if isinstance(event, events.ModelReplied):
            self._usage[event.agent] += event.reply.usage
            self._turns += (event.agent, event.purpose) == (self._manifest.agent, "turn")
        elif event.agent != self._manifest.agent:
            return
        elif isinstance(event, events.RunStarted):
            self._runs += not event.resumed
            self._task = self._last_task = self._last_task if event.resumed else self._runs
        elif isinstance(event, events.FilesWritten):
            self._provenance.take_in(event)
        elif isinstance(event, events.RunFinished):
            self._task = 0
            self._update(status=event.status, error=event.error, finished_at=datetime.now(UTC))

    def _close(self, status: str, error: str | None) -> None:
        if self._manifest.status == "running":
            self._update(status=status, error=error, finished_at=datetime.now(UTC))

    def _update(self, **fields: Any) -> None:
        self._manifest = self._manifest.model_copy(update=fields)

    async def _save_manifest(self, root: AgentState) -> None:
        self._update(usage=sum(self._usage.values(), Usage()), usage_by_agent=dict(self._usage))
        failure = self._writer.flush()
        try:
            with anyio.CancelScope(shield=True):
                async with self._saving:
                    if (manifest := self._manifest) != self._saved:
                        await anyio.to_thread.run_sync(self._writer.write_manifest, manifest)
                        self._saved = manifest
        except OSError as error:
            failure = error
        if failure:
            root.warn_user(f"{cannot_write(self.folder, failure)} The record is incomplete.")

    def _check_writable(self) -> None:
        """Nothing is paid for, or run, that would not be on the record."""
        if failure := self._writer.flush():
            raise RoundpenError(f"{cannot_write(self.folder, failure)} Make room, then resume the run.")


@dataclass(frozen=True)
class _Archiving:
    """An IO whose outputs go to the bundle too."""

    io: SessionIO
    recorder: BundleRecorder
    root: AgentState

    def open(self) -> AbstractAsyncContextManager[PreparedSandbox]:
        return self.io.open()

    async def hand_over(self, outputs: TransferPlan, source: SandboxFiles) -> Transfer:
        given = await self.io.hand_over(outputs, source)
        kept = await self.recorder.archive(outputs, source)
        if not (given.files or given.omitted):
            return kept
        if lost := {path: reason for path, reason in kept.omitted.items() if path not in given.omitted}:
            self.root.warn_user(
                f"These outputs were delivered, but are not in the record: {list_omissions(lost)}."
            )
        return given


class Provenance:
    """Lists the root's workspace after each call. `writers` has the last to write each path, where it is known."""

    def __init__(self) -> None:
        self.writers: dict[str, Writer] = {}
        self.seen: Snapshot | None = None
        self._overhead = OverheadLimit()

    async def start_from(self, run: RunState) -> None:
        self.seen = run.baseline

    def take_in(self, event: FilesWritten) -> None:
        writer = Writer(agent=event.agent, turn=event.turn, tool=event.tool, call_id=event.call_id)
        self.writers.update(dict.fromkeys(event.paths, writer))

    async def after_call(self, root: AgentState, call: ToolCall, result: ToolResult) -> None:
        if root.sandbox is None or call.name in ("read_file", "view_image"):
            return
        if not self._overhead.has_room:
            # This call may have written anything, and no answer beats a wrong one.
            self.writers, self.seen = {}, None
            return
        with self._overhead.waiting(), suppress(SandboxError, OSError):
            now = await root.sandbox.files.snapshot()
            before, self.seen = now if self.seen is None else self.seen, now
            paths = {
                path for path, entry in now.items() if entry.kind == "file" and entry != before.get(path)
            }
            if isinstance(result.metadata, RunResult):  # a call beside this one may have seen them first
                paths.update(map(os.fspath, result.metadata.files))
            if paths:
                root.emit(
                    FilesWritten, turn=root.run.turn, tool=call.name, call_id=call.id, paths=sorted(paths)
                )


def config_hash(agent: AgentSettings) -> str:
    """The same for two trees of agents with the same model settings, prompts, limits, tools and sandboxes."""
    config = {name: getattr(agent, name) for name in SETTINGS}
    config |= {"call_from_code": agent.call_from_code} if agent.call_from_code else {}  # older hashes stay
    config["model"] = [agent.client.model_slug, ClientAdapter(agent.client).describe()]
    config["tools"] = [_describe(each) for each in (*(agent.tools or ()), *agent.finish_tools)]
    return hashlib.sha256(json.dumps(config, sort_keys=True, default=str).encode()).hexdigest()


def _describe(tool: object) -> Any:
    if isinstance(tool, Tool):
        return [tool.spec.model_dump(), config_hash(tool.agent) if isinstance(tool, SubAgent) else None]
    return [type(tool).__name__, settings_of(tool) if isinstance(tool, CodeExecToolProvider) else None]


def versions() -> Iterator[tuple[str, str]]:
    yield "python", platform.python_version()
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            yield name, metadata.version(name)
