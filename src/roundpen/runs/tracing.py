"""Spans for agents, turns, model calls and tools, named as OpenTelemetry's GenAI conventions have it."""

import secrets
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from roundpen.core import events
from roundpen.core.events import Event
from roundpen.core.usage import Usage
from roundpen.runs.redaction import Redactor

INTERNAL, CLIENT = 1, 3
UNSET, ERROR = 0, 2

Attribute = str | int | float | list[str]


@dataclass
class Span:
    trace_id: str
    parent_id: str | None
    name: str
    kind: int
    start: float
    attributes: dict[str, Attribute]
    span_id: str = field(default_factory=lambda: secrets.token_hex(8))
    end: float = 0.0

    @property
    def failed(self) -> bool:
        return "error.type" in self.attributes

    def as_otlp(self) -> dict[str, Any]:
        """One export request in OTLP's JSON, as the Collector's file receiver reads them."""
        span = {
            "traceId": self.trace_id,
            "spanId": self.span_id,
            "parentSpanId": self.parent_id or "",
            "name": self.name,
            "kind": self.kind,
            "startTimeUnixNano": str(int(self.start * 1e9)),
            "endTimeUnixNano": str(int(self.end * 1e9)),
            "attributes": _attributes(self.attributes),
            "status": {"code": ERROR if self.failed else UNSET},
        }
        resource = {"attributes": _attributes({"service.name": "roundpen"})}
        scope = {"scope": {"name": "roundpen"}, "spans": [span]}
        return {"resourceSpans": [{"resource": resource, "scopeSpans": [scope]}]}


@dataclass
class _Agent:
    name: str
    model: str
    parent_id: str | None
    #: The service that gave its latest reply.
    provider: str | None = None
    #: Its open spans, outermost first: the run, the turn and the model call.
    stack: list[Span] = field(default_factory=list)
    calls: dict[str, Span] = field(default_factory=dict)


class Tracer:
    """A listener that gives each span to its `sinks` as the span ends."""

    def __init__(self, run_id: str, redactor: Redactor, trace_id: str | None = None) -> None:
        host_trace, host_span = _span_of_the_host_program()
        self.trace_id = trace_id or host_trace or secrets.token_hex(16)
        self.sinks: list[Callable[[Span], None]] = []
        self._parent_id = host_span if self.trace_id == host_trace else None
        self._run_id, self._redactor = run_id, redactor
        self._agents: dict[str, _Agent] = {}

    def span_id(self, agent: str, call_id: str | None = None) -> str | None:
        """The id of an open call's span, or else of the agent's innermost."""
        known = self._agents.get(agent)
        span = known and (known.calls.get(call_id or "") or (known.stack[-1] if known.stack else None))
        return span.span_id if span else self._parent_id

    def __call__(self, event: Event) -> None:
        if isinstance(event, events.AgentStarted | events.AgentResumed):
            parent, _, name = event.agent.rpartition("/")
            name = name.rpartition("-")[0] if parent else name
            self._agents[event.agent] = _Agent(name, event.model, self.span_id(parent, event.call_id))
        elif agent := self._agents.get(event.agent):
            self._start(agent, event)
            self._finish(agent, event)

    def _start(self, agent: _Agent, event: Event) -> None:
        match event:
            case events.RunStarted():
                facts = {"agent.name": agent.name, "agent.id": event.agent, "conversation.id": self._run_id}
                span = self._span(
                    agent, event, "invoke_agent", agent.name, facts | {"request.model": agent.model}
                )
                span.attributes["gen_ai.input.messages"] = self._message("user", event.task)
                agent.stack.append(span)
            case events.TurnStarted():
                span = self._span(agent, event, None, f"turn {event.turn}", {})
                span.attributes["roundpen.turn"] = event.turn
                agent.stack.append(span)
            case events.ModelStarted():
                self._close(agent, event, depth=2, error="ModelError")  # one that was refused as too large
                facts = {"request.model": agent.model}
                facts |= {"provider.name": agent.provider} if agent.provider else {}
                span = self._span(agent, event, "chat", agent.model, facts)
                span.kind, span.attributes["roundpen.purpose"] = CLIENT, event.purpose
                agent.stack.append(span)
            case events.ToolStarted(call=call):
                name = self._redactor.redact(call.name, "name")
                facts = {"tool.name": name, "tool.call.id": call.id, "tool.type": "function"}
                facts["tool.call.arguments"] = self._json(self._redactor.redact(call.arguments, "arguments"))
                span = agent.calls[call.id] = self._span(agent, event, "execute_tool", name, facts)
                span.parent_id = self.span_id(event.agent, event.parent_call_id)

    def _finish(self, agent: _Agent, event: Event) -> None:
        match event:
            case events.ToolFinished(result=result) if result.call_id in agent.calls:
                span = agent.calls.pop(result.call_id)
                span.attributes["gen_ai.tool.call.result"] = self._text(result.content)
                self._end(span, event, None if event.outcome == "ok" else event.outcome)
            case events.ModelReplied(reply=reply) if agent.stack and agent.stack[-1].kind == CLIENT:
                model = reply.model or agent.model
                # A custom client may name no provider, but have one in its model's name.
                agent.provider = reply.provider or (model.partition("/")[0] if "/" in model else None)
                if agent.provider:
                    agent.stack[-1].attributes["gen_ai.provider.name"] = agent.provider
                agent.stack[-1].attributes |= _usage(reply.usage) | {
                    "gen_ai.response.model": model,
                    "gen_ai.response.finish_reasons": [reply.finish_reason],
                    "gen_ai.output.messages": self._message("assistant", reply.message.content),
                }
                self._end(agent.stack.pop(), event, None)
            case events.TurnFinished():
                self._close(agent, event, depth=1, error=None)
            case events.RunFinished() if agent.stack:
                error = None if event.status == "finished" else event.status
                agent.stack[0].attributes |= {
                    "roundpen.status": event.status,
                    "gen_ai.output.messages": self._message("assistant", event.answer or event.error or ""),
                }
                self._close(agent, event, depth=0, error=error)

    def _span(
        self, agent: _Agent, event: Event, operation: str | None, of: str, facts: dict[str, str]
    ) -> Span:
        facts = {"operation.name": operation, **facts} if operation else facts
        attributes: dict[str, Attribute] = {f"gen_ai.{name}": value for name, value in facts.items()}
        parent_id = agent.stack[-1].span_id if agent.stack else agent.parent_id
        name = f"{operation} {of}" if operation else of
        return Span(self.trace_id, parent_id, name, INTERNAL, event.time, attributes)

    def _close(self, agent: _Agent, event: Event, *, depth: int, error: str | None) -> None:
        while len(agent.stack) > depth:
            self._end(agent.stack.pop(), event, error)

    def _end(self, span: Span, event: Event, error: str | None) -> None:
        span.end = event.time
        span.attributes |= {"error.type": error} if error else {}
        for sink in self.sinks:
            sink(span)

    def _message(self, role: str, text: str) -> str:
        return self._json(
            [{"role": role, "parts": [{"type": "text", "content": self._redactor.redact(text)}]}]
        )

    def _text(self, text: str) -> str:
        return str(self._redactor.without_keys(self._redactor.redact(text)))

    def _json(self, data: Any) -> str:
        return self._redactor.encode(data).decode().rstrip()


def _usage(usage: Usage) -> dict[str, Attribute]:
    cost: dict[str, Attribute] = {} if usage.cost is None else {"roundpen.cost": usage.cost}
    return cost | {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
    }


def _span_of_the_host_program() -> tuple[str | None, str | None]:
    """A program that traces has imported the API already. Its provider is only ever read."""
    api = sys.modules.get("opentelemetry.trace")
    context = api.get_current_span().get_span_context() if api else None
    if context and context.is_valid:
        return f"{context.trace_id:032x}", f"{context.span_id:016x}"
    return None, None


def _attributes(attributes: dict[str, Attribute]) -> list[dict[str, Any]]:
    return [{"key": key, "value": _value(value)} for key, value in attributes.items()]


def _value(value: Attribute) -> dict[str, Any]:
    if isinstance(value, list):
        return {"arrayValue": {"values": [_value(each) for each in value]}}
    if isinstance(value, int):
        return {"intValue": str(value)}
    return {"doubleValue": value} if isinstance(value, float) else {"stringValue": value}
