"""Whether a run is traced, and where its spans go. OpenTelemetry is imported only if it is."""

import logging
import os
import sys
import threading
from collections.abc import Callable
from contextlib import AsyncExitStack
from queue import SimpleQueue
from typing import TYPE_CHECKING

from fanfold.core.cancellation import in_thread
from fanfold.core.errors import UsageError, needs_extra
from fanfold.core.events import Emit, Noticed
from fanfold.core.text import one_line

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter
    from opentelemetry.trace import TracerProvider

EXIT_SECONDS = 3
_QUEUED_SPANS = 32_768  # Stopping a run ends all its spans at once, and the SDK would keep 2,048.
_OTLP = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}

_Job = Callable[[], object]


async def start_tracing(emit: Emit, stack: AsyncExitStack) -> Emit | None:
    """If traces are wanted, a listener that turns events into spans until `stack` closes."""
    if not (_exporters() or "opentelemetry.trace" in sys.modules):
        return None
    try:
        found = await in_thread(_provider)
    except Exception as error:  # An exporter may raise anything for a bad setting.
        why = f"they need {needs_extra('otel')}" if isinstance(error, ImportError) else one_line(str(error))
        emit(Noticed(f"OTEL_* variables ask for traces, but none are sent: {why}"))
        return None
    if not found:
        return None
    from fanfold.telemetry.spans import Spans

    provider, shut_down = found
    sender = _Sender(shut_down)
    spans = Spans(provider.get_tracer("fanfold"), sender.do)
    stack.push_async_callback(in_thread, sender.close)
    stack.callback(spans.abandon)
    return spans.note


def _otlp_setting(name: str) -> str:
    return _setting(f"EXPORTER_OTLP_TRACES_{name}") or _setting(f"EXPORTER_OTLP_{name}")


def _setting(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()


def _exporters() -> list[str]:
    named = _setting("TRACES_EXPORTER") or ("otlp" if _otlp_setting("ENDPOINT") else "")
    names = [name.strip() for name in named.split(",") if name.strip()]
    return [] if "none" in names or _setting("SDK_DISABLED") == "true" else names


def _provider() -> "tuple[TracerProvider, _Job] | None":
    """A tracer provider and how to shut it down. One that the program has set is used, and left running."""
    from opentelemetry import trace

    if not isinstance(theirs := trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return theirs, lambda: None
    if not (names := _exporters()):
        return None
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    named = _setting("SERVICE_NAME") or "service.name" in _setting("RESOURCE_ATTRIBUTES")
    resource = Resource.create({} if named else {"service.name": "fanfold"})
    own = TracerProvider(resource=resource, shutdown_on_exit=False)
    if not (log := logging.getLogger("opentelemetry.exporter")).level:
        log.setLevel(logging.ERROR)  # Or each retry would print a paragraph into the live view.
    room = None if _setting("BSP_MAX_QUEUE_SIZE") else _QUEUED_SPANS
    for exporter in [_exporter(name) for name in names]:
        own.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=room))
    return own, own.shutdown


def _exporter(name: str) -> "SpanExporter":
    from importlib.metadata import entry_points

    from opentelemetry.sdk.trace.export import ConsoleSpanExporter

    if name == "console":
        return ConsoleSpanExporter(out=sys.stderr)  # Standard output is the report's.
    if name == "otlp":
        protocol = _otlp_setting("PROTOCOL") or "http/protobuf"
        name = _OTLP.get(protocol, protocol)
    for point in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = point.load()()
        return exporter
    raise UsageError(
        "no_exporter", f"no exporter for {name} is installed. The `otel` extra has http/protobuf."
    )


class _Sender:
    """Ends spans in a daemon thread, since a provider may export synchronously when a span ends."""

    def __init__(self, last: _Job) -> None:
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, args=[last], name="fanfold-traces", daemon=True)
        self._thread.start()

    def do(self, job: _Job) -> None:
        self._jobs.put(job)

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join(EXIT_SECONDS)
        if self._thread.is_alive():
            logging.getLogger("fanfold").warning(
                "fanfold: the trace collector did not answer in %d s, so spans may be lost.", EXIT_SECONDS
            )

    def _work(self, last: _Job) -> None:
        while job := self._jobs.get():
            job()
        last()
