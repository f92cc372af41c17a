"""OpenTelemetry traces. Spans are made after a request, from its timings, so runs pay nothing."""

import time
from collections.abc import Mapping
from typing import Any


class Tracer:
    """Needs the `tracing` extra."""

    def __init__(self, endpoint: str) -> None:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        self._provider = TracerProvider(resource=Resource.create({"service.name": "ovserve"}))
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer = self._provider.get_tracer("ovserve")

    def record(
        self,
        name: str,
        *,
        started: float,
        headers: Mapping[str, str],
        attributes: Mapping[str, Any],
        nodes: Mapping[str, tuple[float, float]],
        failed: bool,
    ) -> None:
        """Trace a request that has just ended. Times are from `time.perf_counter`."""
        from opentelemetry import propagate, trace

        epoch = time.time() - time.perf_counter()

        def nanoseconds(moment: float) -> int:
            return int((epoch + moment) * 1e9)

        request = self._tracer.start_span(
            name,
            context=propagate.extract(headers),
            kind=trace.SpanKind.SERVER,
            attributes=attributes,
            start_time=nanoseconds(started),
        )
        parent = trace.set_span_in_context(request)
        for node, (start, end) in nodes.items():
            span = self._tracer.start_span(node, context=parent, start_time=nanoseconds(start))
            span.end(nanoseconds(end))
        if failed:
            request.set_status(trace.StatusCode.ERROR)
        request.end()

    def close(self) -> None:
        self._provider.shutdown()
