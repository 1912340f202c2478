import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from fanfold.testing import Call, Refuse, Shell
from tests.running import NATIVE, fanfold, run, task_file

READ = {"read_only": True, "isolation": "process"}


def values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


@pytest.fixture
def collector(monkeypatch):
    """An OTLP/HTTP receiver. While `answers` is clear, it takes requests and leaves them hanging."""
    got = SimpleNamespace(spans=[], raw=b"", services=set(), answers=threading.Event())
    got.answers.set()

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            got.raw += (body := self.rfile.read(int(self.headers["content-length"])))
            for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
                got.services.add(values(batch.resource.attributes)["service.name"])
                got.spans += [span for scope in batch.scope_spans for span in scope.spans]
            if got.answers.is_set():
                self.send_response(200)
                self.end_headers()
            got.answers.wait()

    def below(parent, name):
        above = parent.span_id if parent else b""
        return [span for span in got.spans if span.parent_span_id == above and span.name.startswith(name)]

    got.below = below
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield got
        got.answers.set()
        server.shutdown()


async def test_spans_nest_as_the_agents_do_with_usage_and_no_text(repo, collector, scripted):
    def script(request):
        if "CHILD" in request.prompt:
            return "PRIVATE answer" if request.step else Call("Write", file_path="x", content="PRIVATE")
        steps = [
            Call("Agent", description="look", prompt="CHILD PRIVATE", subagent_type="explore"),
            Shell("echo PRIVATE | tee made"),
            "PRIVATE summary",
        ]
        return steps[request.step]

    scripted(script)
    result = await run({"lead": {"prompt": "PRIVATE prompt", "check": "test -e made"}}, model=NATIVE)
    (root,) = collector.below(None, "invoke_workflow")
    (lead,) = collector.below(root, "invoke_agent lead")
    (child,) = collector.below(lead, "invoke_agent lead/look")
    assert {span.trace_id for span in collector.spans} == {root.trace_id}
    assert values(root.attributes)["fanfold.run"] == result["run"] and collector.services == {"fanfold"}
    assert values(lead.attributes).items() >= {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.id": result["tasks"][0]["id"],
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "gpt-4o-mini",
        "gen_ai.usage.input_tokens": 300,
        "gen_ai.usage.output_tokens": 60,
        "fanfold.merge": "merged",
    }.items()  # fmt: skip
    calls = collector.below(lead, "chat gpt-4o-mini")
    assert [values(call.attributes)["gen_ai.usage.input_tokens"] for call in calls] == [100] * 3
    assert [span.name for span in collector.below(lead, "execute")] == [
        "execute_tool Agent",
        "execute_tool Bash",
    ]
    assert values(collector.below(child, "execute_tool Write")[0].attributes)["error.type"] == "denied"
    (check,) = collector.below(lead, "check")
    assert child.end_time_unix_nano < check.start_time_unix_nano < check.end_time_unix_nano
    assert check.end_time_unix_nano < lead.end_time_unix_nano < root.end_time_unix_nano
    assert not lead.status.code and b"PRIVATE" not in collector.raw


async def test_a_failure_has_its_code_and_not_its_words(repo, collector):
    await run({"bad": {"prompt": "echo PRIVATE > a", "check": "cat a; exit 7"}})
    (root,) = collector.below(None, "invoke_workflow")
    (agent,) = collector.below(root, "invoke_agent bad")
    assert values(agent.attributes)["error.type"] == "check_failed"
    assert values(collector.below(agent, "check")[0].attributes)["process.exit.code"] == 7
    assert root.status.code == agent.status.code == root.status.STATUS_CODE_ERROR
    assert b"PRIVATE" not in collector.raw


async def test_after_a_fallback_the_model_is_the_one_that_answered(repo, collector, scripted):
    scripted(lambda request: "Fine." if request.model == "gpt-4o" else Refuse(401, "No."))
    await run({"a": "Say"}, model=NATIVE, fallback="openai-chat:gpt-4o", **READ)
    assert [span.name for span in collector.spans if span.name.startswith("chat")] == ["chat gpt-4o"]


@pytest.mark.parametrize("name, value", [("OTEL_SDK_DISABLED", "True"), ("OTEL_TRACES_EXPORTER", "none")])
async def test_tracing_can_be_turned_off(repo, collector, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert (await run({"a": "true"}, **READ))["status"] == "done" and not collector.raw


async def test_a_missing_extra_or_exporter_is_a_notice(repo, collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
    assert "no exporter for http/json" in " ".join((await run({"a": "true"}, **READ))["notices"])
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    result = await run({"a": "true"}, **READ)
    assert result["status"] == "done" and "[otel]" in " ".join(result["notices"])


@pytest.mark.thorough
def test_a_collector_that_never_answers_does_not_hold_the_run(repo, collector, tmp_path, monkeypatch):
    collector.answers.clear()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "3600")
    done = fanfold("run", task_file(tmp_path, {"a": "touch a"}), "--json")
    assert (
        json.loads(done.stdout)["status"] == "done" and "spans may be lost" in done.stderr and collector.raw
    )


PROGRAM = """
import asyncio, sys
from fanfold import Fleet

async def main():
    async with Fleet(worker="shell", read_only=True) as fleet:
        await fleet.agent("true", name="a")

asyncio.run(main())
assert not [name for name in sys.modules if name.startswith("opentelemetry")]

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(sys.argv[1] + "/v1/traces")))
trace.set_tracer_provider(provider)
with trace.get_tracer("program").start_as_current_span("request"):
    asyncio.run(main())
"""


@pytest.mark.thorough
def test_nothing_is_imported_until_a_program_sets_a_provider_and_then_it_gets_the_spans(repo, collector):
    env = dict(os.environ)
    subprocess.run(
        [sys.executable, "-c", PROGRAM, env.pop("OTEL_EXPORTER_OTLP_ENDPOINT")], env=env, check=True
    )
    (request,) = collector.below(None, "request")
    (root,) = collector.below(request, "invoke_workflow")
    assert collector.below(root, "invoke_agent a")
