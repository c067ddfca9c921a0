"""Keeping a session's record in a run bundle."""

import os
import shutil
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio

from roundpen.agent.exchange import Exchange, Opened
from roundpen.agent.finish import DEFAULT_FINISH
from roundpen.agent.prompts import list_omissions
from roundpen.agent.records.checkpointing import Checkpointer
from roundpen.agent.records.facts import config_hash, versions
from roundpen.agent.records.inputs import RecordedInputs, list_inputs
from roundpen.agent.records.provenance import Provenance
from roundpen.agent.records.recorder import Recorder, keys_of
from roundpen.agent.result import RunResult
from roundpen.agent.state import State
from roundpen.core import events
from roundpen.core.errors import RoundpenError, describe
from roundpen.core.events import Event
from roundpen.core.messages import ToolCall
from roundpen.core.tasks import uninterrupted
from roundpen.core.tools import ToolResult
from roundpen.core.usage import Usage
from roundpen.runs import otlp
from roundpen.runs.artifacts import INCOMING, add_outputs
from roundpen.runs.audit import AuditLog
from roundpen.runs.bundle import ARTIFACTS, JOURNAL, TRACE, RunBundle, sha256_of
from roundpen.runs.checkpoints import CheckpointStore
from roundpen.runs.keeper import Keeper
from roundpen.runs.manifest import InputFile, Manifest, OutputFile, Redaction
from roundpen.runs.settings import backend_of
from roundpen.runs.tracing import Tracer
from roundpen.runs.writer import BundleWriter, cannot_write
from roundpen.sandbox.places import SandboxFiles
from roundpen.sandbox.plans import Plan
from roundpen.sandbox.results import CopiedFile, Transfer
from roundpen.sandbox.sandbox import StrPath
from roundpen.sandbox.transfer import deliver

if TYPE_CHECKING:
    from roundpen.agent.agent import Agent


class BundleRecorder(Recorder):
    """Writes a bundle: a new folder under `runs_dir`, or with `exact` that very folder."""

    def __init__(
        self,
        runs_dir: StrPath,
        *,
        exact: bool = False,
        redaction: Redaction = "none",
        trace_redaction: Redaction = "metadata_only",
        checkpoints: bool = True,
    ) -> None:
        super().__init__(redaction=redaction, trace_redaction=trace_redaction)
        folder = Path(os.path.abspath(os.path.expanduser(runs_dir)))
        self.run_dir = self.folder = folder if exact else folder / self.run_id
        self._takes_checkpoints = checkpoints and redaction == "none"
        self._writer = BundleWriter(self.folder, self.redactor)
        self._usage: dict[str, Usage] = defaultdict(Usage)
        self._provenance = Provenance()
        self._checkpointers: dict[str, Checkpointer] = {}
        self._runs = 0
        self._inputs: RecordedInputs | None = None
        #: Whether the root's last turn called anything but the finish tool.
        self._last_turn_worked = False
        self._manifest: Manifest
        self._saved: Manifest | None = None
        self._tracer: Tracer

    def exchange(
        self, agent: "Agent", input_files: StrPath | Iterable[StrPath] | None, output_dir: StrPath | None
    ) -> RecordedInputs:
        """The exchange for the root agent, whose inputs this recorder lists."""
        self._inputs = RecordedInputs(agent.sandbox, input_files, output_dir)
        self.request = self._inputs.request
        return self._inputs

    @asynccontextmanager
    async def open(self, root: State, exchange: Exchange) -> AsyncIterator[Exchange]:
        self.redactor.add_keys(keys_of(root.agent))
        async with AsyncExitStack() as stack:
            stack.callback(self._writer.close)
            await self._start(root)
            self._audit = AuditLog(self._writer, self._tracer)
            self._tracer.sinks.append(lambda span: self._writer.append(TRACE, span.as_otlp()))
            self._root, self._listeners = root, (self._journal, self._audit, self._tracer)
            root.tree.listeners[:0] = self._listeners
            try:
                if otlp.is_asked_for():
                    await self._export(self._tracer, root, stack)
                yield _Archiving(exchange, self, root)
            except Exception as error:
                self._close("error", describe(error))
                raise
            finally:
                self._close("cancelled", None)
                await self._save_manifest(root)

    async def agent_opened(self, state: State, opened: Opened) -> None:
        if state.parent is None:
            await self._record_sandbox(state, opened)
        await self._prepare(state)

    async def _prepare(self, state: State) -> None:
        self.redactor.tools.update(state.tools)
        sandbox = state.sandbox
        # A shared sandbox is its parent's to keep, and the files of a whole system cannot be listed.
        if self._takes_checkpoints and sandbox and not sandbox.seat.number and sandbox.workspace != "/":
            start = await SandboxFiles(sandbox.seat).snapshot(exact=True)
            store = CheckpointStore(self.folder, state.path, self.redactor.keys)
            self._checkpointers[state.path] = Checkpointer(
                state, Keeper(sandbox, start, store, self.redactor)
            )

    @contextmanager
    def paused(self, root: State) -> Iterator[None]:
        listeners = root.tree.listeners
        root.tree.listeners = [each for each in listeners if each not in self._listeners]
        try:
            yield
        finally:
            root.tree.listeners = listeners

    def agent_closed(self, state: State) -> None:
        self._checkpointers.pop(state.path, None)

    @asynccontextmanager
    async def turn(self, state: State) -> AsyncIterator[None]:
        if state.parent is None and self._manifest.status != "running":
            self._update(status="running", error=None, finished_at=None)
            await self._save_manifest(state)
        if state.parent is None:
            self._last_turn_worked = False
            if state.run.turn == 0:
                self._provenance.seen = state.run.baseline
        self._check_writable()
        checkpointer = self._checkpointers.get(state.path)
        async with checkpointer.during_turn() if checkpointer else nullcontext():
            yield

    async def before_calls(self, state: State, calls: Sequence[ToolCall]) -> None:
        if checkpointer := self._checkpointers.get(state.path):
            await checkpointer.wait()
            await checkpointer.keeper.expect(calls)
        self._check_writable()

    async def after_call(self, state: State, call: ToolCall, result: ToolResult) -> None:
        if checkpointer := self._checkpointers.get(state.path):
            checkpointer.is_urgent |= isinstance(result.metadata, RunResult)
        if state.parent is None:
            self._last_turn_worked |= call.name != (state.agent.finish_tool or DEFAULT_FINISH).name
            await self._provenance.after_call(state, call, result)

    async def run_ended(self, state: State, result: RunResult) -> None:
        if state.parent is None:
            await self._save_manifest(state)
        # Without a checkpoint, a further task would start by running the code of the last turn again.
        may_be_needed = result.status != "finished" or (state.parent is None and self._last_turn_worked)
        if may_be_needed and (checkpointer := self._checkpointers.get(state.path)):
            await checkpointer.at_stop()

    async def archive(self, outputs: Plan, source: SandboxFiles) -> Transfer:
        """Put a run's outputs in `artifacts/`. The files that they replace are kept in `earlier/`."""
        incoming = self.folder / INCOMING

        def describe_file(file: CopiedFile) -> OutputFile:
            return OutputFile(
                path=os.path.relpath(file.path, incoming),
                size=os.path.getsize(file.path),
                sha256=sha256_of(file.path),
                run=self._runs,
                written_by=self._provenance.writers.get(os.path.relpath(file.source, source.seat.workspace)),
            )

        def add(files: Sequence[CopiedFile]) -> None:
            bundle, new = RunBundle(self.folder, self._manifest), list(map(describe_file, files))
            self._update(**add_outputs(bundle, new, self._runs, self.redactor.without_keys))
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

    async def _start(self, root: State) -> None:
        self._tracer = Tracer(self.run_id, self._for_spans)

        def create() -> Manifest:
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
            )
            return self._writer.create(manifest)

        self._manifest = await anyio.to_thread.run_sync(create)

    async def _record_sandbox(self, root: State, opened: Opened) -> None:
        def inputs() -> dict[str, tuple[InputFile, ...]]:
            return self._inputs.for_manifest(opened) if self._inputs else {"inputs": list_inputs(opened)}

        if opened.sandbox:
            seat = opened.sandbox.seat
            fields = await anyio.to_thread.run_sync(inputs, abandon_on_cancel=True)
            self._update(sandbox={"backend": backend_of(seat.provider), **seat.details}, **fields)
            await self._save_manifest(root)

    def _journal(self, event: Event) -> None:
        if not isinstance(event, events.TextStreamed):  # the reply follows, whole
            record = event.model_dump(mode="json")
            if isinstance(event, events.ModelReplied):
                record["altered_calls"] = [
                    call["id"]
                    for call in record["reply"]["message"]["tool_calls"]
                    if self.redactor.without_keys(call["arguments"]) != call["arguments"]
                ]
            self._writer.append(JOURNAL, self.redactor.redact(record))
            self._take_in(event)

    def _take_in(self, event: Event) -> None:
        if checkpointer := self._checkpointers.get(event.agent):
            checkpointer.take_in(event)
        if isinstance(event, events.ModelReplied):
            self._usage[event.agent] += event.reply.usage
        elif event.agent != self._manifest.agent:
            return
        elif isinstance(event, events.RunStarted):
            self._runs += not event.resumed
        elif isinstance(event, events.FilesWritten):
            self._provenance.take_in(event)
        elif isinstance(event, events.RunFinished):
            self._update(status=event.status, error=event.error, finished_at=datetime.now(UTC))

    def _close(self, status: str, error: str | None) -> None:
        if self._manifest.status == "running":
            self._update(status=status, error=error, finished_at=datetime.now(UTC))

    def _update(self, **fields: Any) -> None:
        self._manifest = self._manifest.model_copy(update=fields)

    async def _save_manifest(self, root: State) -> None:
        self._update(usage=sum(self._usage.values(), Usage()), usage_by_agent=dict(self._usage))
        failure = self._writer.flush()
        try:
            if (manifest := self._manifest) != self._saved:
                with anyio.CancelScope(shield=True):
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
    """An exchange whose outputs go to the bundle too."""

    exchange: Exchange
    recorder: BundleRecorder
    root: State

    def open(self) -> AbstractAsyncContextManager[Opened]:
        return self.exchange.open()

    async def hand_over(self, outputs: Plan, source: SandboxFiles) -> Transfer:
        given = await self.exchange.hand_over(outputs, source)
        kept = await self.recorder.archive(outputs, source)
        if not (given.files or given.omitted):
            return kept
        if lost := {path: reason for path, reason in kept.omitted.items() if path not in given.omitted}:
            self.root.warn_user(
                f"These outputs were delivered, but are not in the record: {list_omissions(lost)}."
            )
        return given
