import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from roundpen import Agent, ModelError, RoundpenWarning
from roundpen.runs.bundle import RunBundle
from roundpen.testing import ScriptedClient, call
from tests.support.runs import BILL, lines_of


@pytest.fixture
def collector(monkeypatch):
    """What a receiver of OTLP over HTTP got: each span with its resource and the request's headers."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["Content-Length"]))
            )
            for each in request.resource_spans if self.path == "/v1/traces" else ():
                received.extend((span, each.resource, self.headers) for span in each.scope_spans[0].spans)
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.delenv("OTEL_SDK_DISABLED", raising=False)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield received
        server.shutdown()


def lead():
    child = Agent(ScriptedClient([ModelError("Down.")], model_slug="small"), "my-child", tools=[])
    client = ScriptedClient([call("my-child", task="Private."), "Done."], usage=BILL, model_slug="openai/big")
    return Agent(client, "lead", tools=[child.to_tool()])


def attributes(owner):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in owner.attributes}


def test_spans_nest_across_sub_agents_and_reach_the_file_and_the_collector(collector, tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "analysis")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=data")
    run_dir = lead().run_sync("Private.", runs_dir=tmp_path).run_dir
    spans = {span.span_id: span for span, _, _ in collector}

    def path(span):
        return f"{path(spans[span.parent_span_id])} > {span.name}" if span.parent_span_id else span.name

    by_path = {path(span): span for span in spans.values()}
    child = "invoke_agent lead > turn 1 > execute_tool my-child > invoke_agent my-child"
    assert len(by_path) == 9
    assert attributes(by_path[f"{child} > turn 1 > chat small"])["error.type"] == "error"
    chat = attributes(by_path["invoke_agent lead > turn 2 > chat openai/big"])
    assert (chat["gen_ai.usage.input_tokens"], chat["gen_ai.provider.name"]) == (80, "openai")
    assert (by_path[child].status.code, by_path["invoke_agent lead"].status.code) == (2, 0)
    assert "Private" not in str(spans)
    _, resource, headers = collector[0]
    assert (attributes(resource)["service.name"], headers["x-team"]) == ("analysis", "data")

    stored = [
        line["resourceSpans"][0]["scopeSpans"][0]["spans"][0] for line in lines_of(run_dir / "trace.jsonl")
    ]
    assert {span["spanId"] for span in stored} == {span_id.hex() for span_id in spans}
    assert {span.trace_id.hex() for span in spans.values()} == {RunBundle.open(run_dir).manifest.trace_id}


async def test_the_hosts_provider_is_left_alone_and_its_span_is_the_parent(collector):
    before, provider, exported = trace.get_tracer_provider(), TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exported))
    with provider.get_tracer("host").start_as_current_span("request") as outer:
        async with lead().session() as session:
            await session.run("Go.")
    [root] = [span for span, _, _ in collector if span.name == "invoke_agent lead"]
    assert int.from_bytes(root.parent_span_id) == outer.get_span_context().span_id
    assert int.from_bytes(root.trace_id) == outer.get_span_context().trace_id
    assert trace.get_tracer_provider() is before
    assert [span.name for span in exported.get_finished_spans()] == ["request"]


@pytest.mark.parametrize(("name", "value"), [("OTEL_SDK_DISABLED", "true"), ("OTEL_TRACES_EXPORTER", "none")])
def test_the_standard_switches_turn_the_export_off(name, value, collector, monkeypatch):
    monkeypatch.setenv(name, value)
    assert lead().run_sync("Go.").answer == "Done."
    assert collector == []


def test_without_the_extra_the_run_warns_and_still_writes_its_trace(collector, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.resources", None)
    with pytest.warns(RoundpenWarning, match=r"roundpen\[otel\]"):
        run_dir = lead().run_sync("Go.", runs_dir=tmp_path).run_dir
    assert (len(lines_of(run_dir / "trace.jsonl")), collector) == (9, [])
