"""`audit.jsonl`: a line for each tool call, and for each connection that a sandbox was refused."""

from datetime import UTC, datetime
from typing import Any

from roundpen.core.events import CallRedone, Event, NetworkRefused, ToolFinished, ToolStarted
from roundpen.core.messages import ToolCall
from roundpen.runs.bundle import AUDIT
from roundpen.runs.tracing import Tracer
from roundpen.runs.writer import BundleWriter

SUMMARY_LENGTH = 200


class AuditLog:
    """A listener. It hears each event before `tracer` does, while a call's span is still open."""

    def __init__(self, writer: BundleWriter, tracer: Tracer) -> None:
        self._writer, self._tracer = writer, tracer
        self._under_way: dict[tuple[str, str], ToolStarted] = {}

    def __call__(self, event: Event) -> None:
        match event:
            case ToolStarted():
                self._under_way[event.agent, event.call.id] = event
            case ToolFinished() if start := self._under_way.pop((event.agent, event.call.id), None):
                summary = self._summary(event.result.content)
                self._write_call("tool_call", start, event.call, event.outcome, event.duration, summary)
            case CallRedone():
                self._write_call(event.type, event, event.call, event.outcome, event.duration)
            case NetworkRefused():
                facts = event.model_dump(include={"host", "port", "reason"})
                self._write(event.type, event, self._writer.redactor.redact(facts))

    def write_unfinished(self, start: ToolStarted) -> None:
        """Enter a call that was running when its process died."""
        self._write_call("tool_call", start, start.call, "interrupted", None)

    def _write_call(
        self,
        kind: str,
        at: Event,
        call: ToolCall,
        outcome: str,
        duration: float | None,
        summary: str | None = None,
    ) -> None:
        redact = self._writer.redactor.redact
        facts = {
            "tool": redact(call.name, "name"),
            "call_id": call.id,
            **({"parent_call_id": parent} if (parent := getattr(at, "parent_call_id", None)) else {}),
            "arguments": redact(call.model_dump(mode="json", include={"arguments"}))["arguments"],
            **({} if call.malformed is None else {"malformed": redact(call.malformed)}),
            "outcome": outcome,
            "duration": duration,
            "result_summary": summary,
        }
        self._write(kind, at, facts)

    def _summary(self, result: str) -> str:
        """Keys are removed before the text is cut, since half a key would not be recognised."""
        redactor = self._writer.redactor
        text = " ".join(redactor.without_keys(redactor.redact(result)).split())
        return text if len(text) <= SUMMARY_LENGTH else f"{text[: SUMMARY_LENGTH - 3]}..."

    def _write(self, kind: str, at: Event, facts: dict[str, Any]) -> None:
        head = {"type": kind, "time": datetime.fromtimestamp(at.time, UTC).isoformat(), "agent": at.agent}
        span_id = self._tracer.span_id(at.agent, facts.get("call_id"))
        self._writer.append(AUDIT, head | facts | {"trace_id": self._tracer.trace_id, "span_id": span_id})
