"""The run bundle of an agent that has no model, in the form that every reader of bundles knows."""

import os
import secrets
from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import roundpen
from roundpen.backends.description import backend_of
from roundpen.backends.provider import provider_of
from roundpen.bench.base import TaskEnvironment, digest_of
from roundpen.core import events
from roundpen.core.client import Reply
from roundpen.core.messages import AssistantMessage, ToolCall, ToolMessage, UserMessage
from roundpen.core.text import clip
from roundpen.core.usage import Usage
from roundpen.runs.bundle import ARTIFACTS, JOURNAL, sha256_of
from roundpen.runs.manifest import Manifest, OutputFile, new_run_id
from roundpen.runs.redaction import Redactor
from roundpen.runs.writer import BundleWriter
from roundpen.sandbox.results import Transfer

if TYPE_CHECKING:
    from roundpen.bench.solvers.script import ScriptSolver, SolverResult

MAX_OUTPUT = 200_000
STATUSES: dict[str, events.Status] = {"finished": "finished", "timeout": "budget_exceeded", "error": "error"}


def record_script(
    folder: Path,
    solver: "ScriptSolver",
    stage: TaskEnvironment,
    outcome: "SolverResult",
    outputs: Transfer,
    started: float,
) -> None:
    sandbox = stage.sandbox
    manifest = Manifest(
        run_id=new_run_id(),
        status=STATUSES[outcome.ending],
        started_at=datetime.fromtimestamp(started, UTC),
        finished_at=datetime.now(UTC),
        agent=solver.name.replace("/", "-"),
        model="none",
        config_hash=digest_of(solver.describe()),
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
        for event in _events(manifest, stage, outcome):
            writer.append(JOURNAL, event.model_dump(mode="json"))
        if failure := writer.flush():
            raise failure


def _events(manifest: Manifest, stage: TaskEnvironment, outcome: "SolverResult") -> Iterator[events.Event]:
    agent, start, inputs = manifest.agent, manifest.started_at.timestamp(), tuple(stage.inputs.paths)
    yield events.AgentStarted(
        agent=agent, time=start, model="none", tools=(), sandbox=manifest.sandbox, inputs=inputs
    )
    yield events.RunStarted(agent=agent, time=start, task=stage.prompt, max_turns=1)
    yield events.MessageAdded(agent=agent, time=start, message=UserMessage(content=stage.prompt))
    error = None
    if outcome.ran:
        command, result = outcome.ran
        error = {"timeout": "Out of time.", "error": f"Exit code {result.exit_code}."}.get(outcome.ending)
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
    answer = outcome.answer and clip(outcome.answer, MAX_OUTPUT)
    files = tuple(each.path for each in manifest.outputs)
    yield events.RunFinished(
        agent=agent, status=STATUSES[outcome.ending], answer=answer, error=error, files=files, usage=Usage()
    )
