"""Solvers that call no model: their base class, the oracle, and the one that does nothing.

What they did is written as an ordinary run bundle, so that reports and other readers need no special case.
"""

import os
import secrets
import time
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import anyio

import roundpen
from roundpen.backends.description import backend_of
from roundpen.backends.profiles import default_sandbox
from roundpen.backends.provider import CodeExecToolProvider, provider_of
from roundpen.bench.base import Solver, SolverResult, TaskEnvironment, TrialContext
from roundpen.bench.digests import digest_of
from roundpen.core import events
from roundpen.core.client import Reply
from roundpen.core.messages import AssistantMessage, ToolCall, ToolMessage, UserMessage
from roundpen.core.text import clip
from roundpen.core.usage import Usage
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
STATUSES: dict[str, events.Status] = {"finished": "finished", "timeout": "budget_exceeded", "error": "error"}


class ScriptSolver(Solver):
    """A solver that calls no model. A subclass writes `_act`, and this class saves the outputs and the record."""

    async def solve(
        self, environment: TaskEnvironment, context: TrialContext, timeout: float | None
    ) -> SolverResult:
        files = environment.sandbox.files if environment.sandbox and environment.keeps_outputs else None
        started, before = time.time(), await files.snapshot() if files else {}
        solved, outputs = await self._act(environment, timeout or LONGEST_COMMAND), Transfer()
        if files and solved.ran:
            changes = plan_changes(before, await files.snapshot(), files.workspace)
            outputs = await deliver(changes, files, str(context.folder / ARTIFACTS), None)
        await anyio.to_thread.run_sync(
            record_script, context.folder, self.name, self.describe(), environment, solved, outputs, started
        )
        return solved

    @abstractmethod
    async def _act(self, environment: TaskEnvironment, timeout: float) -> SolverResult:
        """Work on the task for at most `timeout` seconds."""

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

    async def _act(self, environment: TaskEnvironment, timeout: float) -> SolverResult:
        return await environment.run_solution(timeout)


class Nop(ScriptSolver):
    """Does nothing. It should score 0."""

    name = "nop"

    async def _act(self, environment: TaskEnvironment, timeout: float) -> SolverResult:
        return SolverResult("finished")


def record_script(
    folder: Path,
    name: str,
    description: dict[str, Any],
    environment: TaskEnvironment,
    solved: SolverResult,
    outputs: Transfer,
    started: float,
) -> None:
    """Write the run bundle of a solver that called no model. Its command, if any, appears as one shell call."""
    sandbox = environment.sandbox
    manifest = Manifest(
        run_id=new_run_id(),
        status=STATUSES[solved.ending],
        started_at=datetime.fromtimestamp(started, UTC),
        finished_at=datetime.now(UTC),
        agent=name.replace("/", "-"),
        model="none",
        config_hash=digest_of(description),
        versions={"roundpen": roundpen.__version__},
        sandbox={"backend": backend_of(provider_of(sandbox)), **sandbox.details} if sandbox else None,
        trace_id=secrets.token_hex(16),
        outputs=tuple(
            OutputFile(
                path=os.path.relpath(file.path, folder / ARTIFACTS),
                size=file.size,
                sha256=sha256_of(file.path),
            )
            for file in outputs.files
        ),
    )
    with closing(BundleWriter(folder, Redactor("none"))) as writer:
        writer.create(manifest)
        for event in _events(manifest, environment, solved):
            writer.append(JOURNAL, event.model_dump(mode="json"))
        if failure := writer.flush():
            raise failure


def _events(manifest: Manifest, environment: TaskEnvironment, solved: SolverResult) -> Iterator[events.Event]:
    agent, start, inputs = manifest.agent, manifest.started_at.timestamp(), tuple(environment.inputs.paths)
    yield events.AgentStarted(
        agent=agent, time=start, model="none", tools=(), sandbox=manifest.sandbox, inputs=inputs
    )
    yield events.RunStarted(agent=agent, time=start, task=environment.prompt, max_turns=1)
    yield events.MessageAdded(agent=agent, time=start, message=UserMessage(content=environment.prompt))
    error = None
    if solved.ran:
        command, result = solved.ran
        error = {"timeout": "Out of time.", "error": f"Exit code {result.exit_code}."}.get(solved.ending)
        call = ToolCall(name="shell", arguments={"command": command})
        reply = Reply(message=AssistantMessage(tool_calls=(call,)), usage=Usage(), finish_reason="tool_calls")
        output = clip(result.stdout + result.stderr, MAX_OUTPUT)
        yield events.TurnStarted(agent=agent, time=start, turn=1)
        yield events.ModelReplied(agent=agent, time=start, purpose="turn", reply=reply)
        yield events.ToolStarted(agent=agent, time=start, call=call)
        yield events.ToolFinished(
            agent=agent,
            call=call,
            result=ToolMessage(call_id=call.id, name=call.name, content=output, is_error=bool(error)),
            outcome="error" if error else "ok",
            duration=result.duration,
        )
        yield events.TurnFinished(agent=agent, turn=1)
    answer = solved.answer and clip(solved.answer, MAX_OUTPUT)
    files = tuple(each.path for each in manifest.outputs)
    yield events.RunFinished(
        agent=agent, status=STATUSES[solved.ending], answer=answer, error=error, files=files, usage=Usage()
    )
