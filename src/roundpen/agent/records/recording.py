"""Keeping a session's record in a run bundle."""

import os
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import anyio

from roundpen.agent.exchange import Exchange, Opened
from roundpen.agent.records.checkpointing import Checkpointer
from roundpen.agent.records.facts import config_hash, list_inputs, versions
from roundpen.agent.records.provenance import Provenance
from roundpen.agent.records.recorder import Recorder, keys_of
from roundpen.agent.result import RunResult
from roundpen.agent.state import State
from roundpen.core import events
from roundpen.core.errors import RoundpenError, describe
from roundpen.core.events import Event
from roundpen.core.messages import ToolCall
from roundpen.core.tools import ToolResult
from roundpen.core.usage import Usage
from roundpen.runs import otlp
from roundpen.runs.audit import AuditLog
from roundpen.runs.bundle import ARTIFACTS, JOURNAL, TRACE, sha256_of
from roundpen.runs.checkpoints import CheckpointStore
from roundpen.runs.keeper import Keeper
from roundpen.runs.manifest import Manifest, OutputFile, Redaction
from roundpen.runs.settings import backend_of
from roundpen.runs.tracing import Tracer
from roundpen.runs.writer import BundleWriter, cannot_write
from roundpen.sandbox.places import SandboxFiles
from roundpen.sandbox.plans import Plan
from roundpen.sandbox.results import Transfer
from roundpen.sandbox.sandbox import StrPath
from roundpen.sandbox.transfer import deliver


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
        self._manifest: Manifest
        self._tracer: Tracer

    @asynccontextmanager
    async def open(self, root: State, exchange: Exchange) -> AsyncIterator[Exchange]:
        self.redactor.add_keys(keys_of(root.agent))
        async with AsyncExitStack() as stack:
            stack.callback(self._writer.close)
            await self._start(root)
            self._audit = AuditLog(self._writer, self._tracer)
            self._tracer.sinks.append(lambda span: self._writer.append(TRACE, span.as_otlp()))
            root.tree.listeners[:0] = [self._journal, self._audit, self._tracer]
            try:
                if otlp.is_asked_for():
                    await self._export(self._tracer, root, stack)
                yield _Archiving(exchange, self)
            except Exception as error:
                self._close("error", describe(error))
                raise
            finally:
                self._close("cancelled", None)
                await self._save_manifest(root)

    async def agent_opened(self, state: State, opened: Opened) -> None:
        await super().agent_opened(state, opened)
        if state.parent is None:
            await self._root_opened(state, opened)
        sandbox = state.sandbox
        # A shared sandbox is its parent's to keep, and the files of a whole system cannot be listed.
        if self._takes_checkpoints and sandbox and not sandbox.seat.number and sandbox.workspace != "/":
            start = await SandboxFiles(sandbox.seat).snapshot(exact=True)
            store = CheckpointStore(self.folder, state.path, self.redactor.keys)
            self._checkpointers[state.path] = Checkpointer(
                state, Keeper(sandbox, start, store, self.redactor)
            )

    def agent_closed(self, state: State) -> None:
        self._checkpointers.pop(state.path, None)

    @asynccontextmanager
    async def turn(self, state: State) -> AsyncIterator[None]:
        if state.parent is None and self._manifest.status != "running":
            self._update(status="running", error=None, finished_at=None)
            await self._save_manifest(state)
        if state.parent is None and state.run.turn == 0:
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
            await self._provenance.after_call(state, call, result)

    async def run_ended(self, state: State, result: RunResult) -> None:
        if state.parent is None:
            await self._save_manifest(state)
        if result.status != "finished" and (checkpointer := self._checkpointers.get(state.path)):
            await checkpointer.at_stop()

    async def archive(self, outputs: Plan, source: SandboxFiles) -> Transfer:
        """Put a run's outputs in `artifacts/`, in place of any that it saved when it was interrupted."""
        folder = self.folder / ARTIFACTS
        kept = await deliver(outputs, source, str(folder), None)

        def list_outputs() -> tuple[OutputFile, ...]:
            files = {file.path: file for file in self._manifest.outputs}
            stale = {path for path, file in files.items() if file.run == self._runs}
            for file in kept.files:
                path = os.path.relpath(file.path, folder)
                writer = self._provenance.writers.get(os.path.relpath(file.source, source.seat.workspace))
                facts: dict[str, Any] = {"size": os.path.getsize(file.path), "sha256": sha256_of(file.path)}
                files[path] = OutputFile(path=path, run=self._runs, written_by=writer, **facts)
                stale.discard(path)
            for present in [each for each in folder.rglob("*") if str(each.relative_to(folder)) in stale]:
                present.unlink()
            return tuple(file for path, file in files.items() if path not in stale)

        self._update(outputs=await anyio.to_thread.run_sync(list_outputs))
        return kept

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

    async def _root_opened(self, root: State, opened: Opened) -> None:
        if opened.sandbox:
            seat = opened.sandbox.seat
            inputs = await anyio.to_thread.run_sync(list_inputs, opened, abandon_on_cancel=True)
            self._update(sandbox={"backend": backend_of(seat.provider), **seat.details}, inputs=inputs)
            await self._save_manifest(root)

    def _journal(self, event: Event) -> None:
        if not isinstance(event, events.TextStreamed):  # the reply follows, whole
            self._writer.append(JOURNAL, self.redactor.redact(event.model_dump(mode="json")))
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
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(self._writer.write_manifest, self._manifest)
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

    def open(self) -> AbstractAsyncContextManager[Opened]:
        return self.exchange.open()

    async def hand_over(self, outputs: Plan, source: SandboxFiles) -> Transfer:
        given = await self.exchange.hand_over(outputs, source)
        kept = await self.recorder.archive(outputs, source)
        return given if given.files or given.omitted else kept
