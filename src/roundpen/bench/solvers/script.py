"""Solvers that have no session of Roundpen's: their base class, the oracle, and the one that does nothing.

What they did is written as an ordinary run bundle, so that reports and other readers need no special case.
"""

import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import anyio

import roundpen
from roundpen.backends.description import backend_of
from roundpen.backends.profiles import default_sandbox
from roundpen.backends.provider import CodeExecToolProvider, provider_of
from roundpen.bench.base import Solver, SolverResult, TaskEnvironment, TrialContext
from roundpen.bench.digests import digest_of
from roundpen.core import events
from roundpen.core.client import Reply
from roundpen.core.errors import describe
from roundpen.core.messages import AssistantMessage, ToolCall, ToolMessage, UserMessage
from roundpen.core.text import clip
from roundpen.core.usage import Usage
from roundpen.gateway.journal import Journal
from roundpen.runs.bundle import ARTIFACTS, JOURNAL, sha256_of
from roundpen.runs.manifest import Manifest, OutputFile, new_run_id
from roundpen.runs.redaction import Redactor
from roundpen.runs.writer import BundleWriter
from roundpen.sandbox.files.plans import plan_changes
from roundpen.sandbox.files.transfer import deliver
from roundpen.sandbox.results import Transfer

#: A command needs some timeout. This one holds when neither the task nor the job sets one.
LONGEST_COMMAND = 24 * 3600.0
MAX_OUTPUT = 200_000


class ScriptSolver(Solver):
    """A solver with no session of Roundpen's. A subclass acts within `_recorded`, which writes its run bundle."""

    async def _recorded(
        self,
        environment: TaskEnvironment,
        context: TrialContext,
        act: Callable[[], Awaitable[SolverResult]],
        journal: Journal | None = None,
    ) -> SolverResult:
        """Call `act` and save its outputs. The record is written even if it fails, since its calls were paid for."""
        files = environment.sandbox.files if environment.sandbox and environment.keeps_outputs else None
        record = ScriptRecord(self.name.replace("/", "-"), self.describe(), environment, journal)
        try:
            before = await files.snapshot() if files else {}
            record.solved = await act()
            if files and record.solved.ran:
                changes = plan_changes(before, await files.snapshot(), files.workspace)
                record.outputs = await deliver(changes, files, str(context.folder / ARTIFACTS), None)
        except Exception as error:
            record.solved = replace(record.solved, ending="error", reason=describe(error))
            raise
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(record.write, context.folder, context.redactor, context.usage)
        return record.solved

    def describe(self) -> dict[str, Any]:
        return {"kind": self.name}

    async def sandbox(self) -> CodeExecToolProvider:
        return await anyio.to_thread.run_sync(lambda: self._default_sandbox)

    @cached_property
    def _default_sandbox(self) -> CodeExecToolProvider:
        return default_sandbox()

    def __getstate__(self) -> dict[str, Any]:
        """Leave the default sandbox out of a pickle, since a worker may have other backends than this machine."""
        return {name: value for name, value in vars(self).items() if name != "_default_sandbox"}


class Oracle(ScriptSolver):
    """Runs the task's reference solution. It should score 1."""

    name = "oracle"

    async def solve(
        self, environment: TaskEnvironment, context: TrialContext, timeout: float | None
    ) -> SolverResult:
        act = partial(environment.run_solution, timeout or LONGEST_COMMAND)
        return await self._recorded(environment, context, act)


class Nop(ScriptSolver):
    """Does nothing. It should score 0."""

    name = "nop"

    async def solve(
        self, environment: TaskEnvironment, context: TrialContext, timeout: float | None
    ) -> SolverResult:
        async def do_nothing() -> SolverResult:
            return SolverResult("finished")

        return await self._recorded(environment, context, do_nothing)


@dataclass
class ScriptRecord:
    """What a solver did. The turns are the model calls in `journal`, or else its command as one shell call."""

    agent: str
    description: dict[str, Any]
    environment: TaskEnvironment
    journal: Journal | None
    solved: SolverResult = field(default_factory=lambda: SolverResult("cancelled"))
    outputs: Transfer = field(default_factory=Transfer)
    started: float = field(default_factory=time.time)

    def write(self, folder: Path, redactor: Redactor, usage: Usage) -> None:
        with closing(BundleWriter(folder, redactor)) as writer:
            manifest = writer.create(self._manifest(folder, usage))
            for event in self._events(manifest):
                writer.append(JOURNAL, event.model_dump(mode="json"))
            if failure := writer.flush():
                raise failure

    @property
    def _status(self) -> events.Status:
        return cast(
            events.Status, "budget_exceeded" if self.solved.ending == "timeout" else self.solved.ending
        )

    @property
    def _error(self) -> str | None:
        return "Out of time." if self.solved.ending == "timeout" else self.solved.reason

    def _manifest(self, folder: Path, usage: Usage) -> Manifest:
        sandbox = self.environment.sandbox
        return Manifest(
            run_id=new_run_id(),
            status=self._status,
            started_at=datetime.fromtimestamp(self.started, UTC),
            finished_at=datetime.now(UTC),
            agent=self.agent,
            model=self.journal.model if self.journal else "none",
            config_hash=digest_of(self.description),
            versions={"roundpen": roundpen.__version__},
            sandbox={"backend": backend_of(provider_of(sandbox)), **sandbox.details} if sandbox else None,
            usage=usage,
            usage_by_agent={self.agent: usage} if self.journal else {},
            trace_id=secrets.token_hex(16),
            outputs=tuple(
                OutputFile(
                    path=Path(file.path).relative_to(folder / ARTIFACTS).as_posix(),
                    size=file.size,
                    sha256=sha256_of(file.path),
                )
                for file in self.outputs.files
            ),
        )

    def _events(self, manifest: Manifest) -> Iterator[events.Event]:
        agent, start, prompt, journal = self.agent, self.started, self.environment.prompt, self.journal
        yield events.AgentStarted(
            agent=agent,
            time=start,
            model=manifest.model,
            tools=tuple(journal.tools.values()) if journal else (),
            sandbox=manifest.sandbox,
            inputs=tuple(self.environment.inputs.paths),
            command=self.description["command"] if journal else None,
        )
        max_turns = self.description.get("max_turns") or max(manifest.usage.calls, 1)
        yield events.RunStarted(agent=agent, time=start, task=prompt, max_turns=max_turns)
        if not manifest.usage.calls:
            yield events.MessageAdded(agent=agent, time=start, message=UserMessage(content=prompt))
        yield from journal.events() if journal else self._as_shell_call()
        if journal and self.solved.ran and (stderr := self.solved.ran[1].stderr.strip()):
            yield events.Notice(
                agent=agent, text=f"The command's standard error:\n{clip(stderr, MAX_OUTPUT)}"
            )
        yield events.RunFinished(
            agent=agent,
            status=self._status,
            answer=self.solved.answer,
            error=self._error,
            files=tuple(each.path for each in manifest.outputs),
            usage=manifest.usage,
        )

    def _as_shell_call(self) -> Iterator[events.Event]:
        if not self.solved.ran:
            return
        (command, result), agent, start = self.solved.ran, self.agent, self.started
        call, has_failed = ToolCall(name="shell", arguments={"command": command}), self._status != "finished"
        reply = Reply(message=AssistantMessage(tool_calls=(call,)), usage=Usage(), finish_reason="tool_calls")
        output = clip(result.stdout + result.stderr, MAX_OUTPUT)
        yield events.TurnStarted(agent=agent, time=start, turn=1)
        yield events.ModelReplied(agent=agent, time=start, purpose="turn", reply=reply)
        yield events.ToolStarted(agent=agent, time=start, call=call)
        yield events.ToolFinished(
            agent=agent,
            call=call,
            result=ToolMessage(call_id=call.id, name=call.name, content=output, is_error=has_failed),
            outcome="error" if has_failed else "ok",
            duration=result.duration,
        )
        yield events.TurnFinished(agent=agent, turn=1)
