"""Sending spans to the collector that the standard OTEL_ variables name. No global provider is involved."""

import os
from importlib.util import find_spec

from roundpen.core.errors import SetupError, missing_extra
from roundpen.runs.tracing import CLIENT, Span


def is_asked_for() -> bool:
    exporters = os.environ.get("OTEL_TRACES_EXPORTER", "").lower().replace(" ", "")
    if os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return False
    return "otlp" in exporters.split(",") if exporters else bool(_setting("ENDPOINT"))


class Exporter:
    """A sink for spans, which sends them in batches from a thread. Making and closing one both block."""

    def __init__(self) -> None:
        try:
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import OTELResourceDetector, Resource
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        except ImportError:
            raise missing_extra("Sending spans to OTLP", "otel") from None
        if _setting("PROTOCOL") == "grpc":
            if not find_spec("opentelemetry.exporter.otlp.proto.grpc"):
                raise SetupError(
                    "OTLP over gRPC needs a package: pip install opentelemetry-exporter-otlp-proto-grpc"
                )
            from pkgutil import resolve_name

            exporter = resolve_name(
                "opentelemetry.exporter.otlp.proto.grpc.trace_exporter:OTLPSpanExporter"
            )()
        else:
            exporter = OTLPSpanExporter()
        self._resource = Resource.create({"service.name": "roundpen"}).merge(OTELResourceDetector().detect())
        self._processor = BatchSpanProcessor(exporter)

    def __call__(self, span: Span) -> None:
        from opentelemetry.sdk.trace import ReadableSpan
        from opentelemetry.sdk.util.instrumentation import InstrumentationScope
        from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

        def context(span_id: str) -> SpanContext:
            return SpanContext(
                int(span.trace_id, 16), int(span_id, 16), False, TraceFlags(TraceFlags.SAMPLED)
            )

        self._processor.on_end(
            ReadableSpan(
                span.name,
                context(span.span_id),
                parent=context(span.parent_id) if span.parent_id else None,
                resource=self._resource,
                attributes=span.attributes,
                kind=SpanKind.CLIENT if span.kind == CLIENT else SpanKind.INTERNAL,
                status=Status(StatusCode.ERROR if span.failed else StatusCode.UNSET),
                start_time=int(span.start * 1e9),
                end_time=int(span.end * 1e9),
                instrumentation_scope=InstrumentationScope("roundpen"),
            )
        )

    def close(self) -> None:
        self._processor.shutdown()  # type: ignore[no-untyped-call]


def _setting(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")
