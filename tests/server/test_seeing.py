import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.server.calls import chat, content
from tests.serving import ROOT, serving, wait_for


def test_metrics_count_what_usage_reports(scripted):
    names = ["prompt_tokens_total", "generation_tokens_total", "time_to_first_token_seconds_count"]

    def counts():
        return [scripted.metric(f"ovserve:{name}", model_name="m") for name in names]

    before = counts()
    usage = chat(scripted, n=2).json()["usage"]
    grown = [now - then for now, then in zip(counts(), before, strict=True)]
    assert grown == [usage["prompt_tokens"], usage["completion_tokens"], 1]
    assert scripted.metric("ovms_requests_accepted", name="m", interface="REST", method="Unary")


def test_unknown_models_add_no_labels(scripted):
    chat(scripted, "made-up")
    assert "made-up" not in scripted.http.get("/metrics").text


def test_the_dashboard_and_the_manual_name_only_real_metrics(scripted):
    chat(scripted)
    served = set(re.findall(r"^# TYPE (\S+)", scripted.http.get("/metrics").text, re.MULTILINE))
    dashboard = (ROOT / "deploy/grafana.json").read_text()
    plotted = set(re.findall(r"(ovserve:\w+?)(?:_bucket|_sum|_count)?\b", dashboard))
    assert len(plotted) > 10
    assert plotted <= served
    manual = (ROOT / "docs/operations.md").read_text(encoding="utf-8")
    assert not [name for name in served if name.removeprefix("ovserve:") not in manual]


def test_one_log_line_per_request_under_the_headers_id_and_no_prompt(scripted):
    for response in chat(scripted, text="my secret"), chat(scripted, "x\ny", text="my secret"):
        request_id = response.headers["X-Request-Id"]
        scripted.wait_for_log(request_id)
        [line] = [line for line in scripted.log.splitlines() if request_id in line]
        assert f"status={response.status_code}" in line
    assert "my secret" not in scripted.log


def test_a_clients_id_is_kept_only_if_plain(scripted):
    assert chat(scripted, headers={"X-Request-Id": "a-1"}).headers["X-Request-Id"] == "a-1"
    assert chat(scripted, headers={"X-Request-Id": 'a "1'}).headers["X-Request-Id"].isalnum()


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.server.spans += [span for scope in resource.scope_spans for span in scope.spans]
        self.send_response(200)
        self.end_headers()


def test_json_logs_at_trace_level_and_a_span_per_node(graph, tmp_path):
    trace_id, parent_id = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as collector:
        collector.spans = []
        threading.Thread(target=collector.serve_forever).start()
        flags = ["--log_format", "json", "--log_level", "TRACE", "--log_path", tmp_path / "log"]
        flags += ["--otlp_traces_endpoint", f"http://127.0.0.1:{collector.server_port}/v1/traces"]
        try:
            with serving("--config", graph(text="Hi"), *flags) as server:
                headers = {"traceparent": f"00-{trace_id}-{parent_id}-01"}
                assert content(chat(server, headers=headers)) == "Hi"
            wait_for(lambda: collector.spans)
        finally:
            collector.shutdown()

    [request] = [span for span in collector.spans if span.name == "chat/completions"]
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == (trace_id, parent_id)
    nodes = [span for span in collector.spans if span.parent_span_id == request.span_id]
    assert any(span.name.endswith("generate") for span in nodes)
    assert all(request.start_time_unix_nano <= span.start_time_unix_nano for span in nodes)

    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert [line["completion_tokens"] for line in lines if "status" in line] == [2]
    for level, words in [("DEBUG", "Hello"), ("DEBUG", "reply"), ("TRACE", "<|im_start|>user")]:
        assert any(line["level"] == level and words in line["message"] for line in lines)
