import json

from tests.server.calls import chat, content
from tests.serving import serving

# In the shape that OVMS's exporters write, as a Windows editor would save it.
GRAPH = """# OVMS_GRAPH_QUEUE_MAX_SIZE: AUTO
input_stream: "HTTP_REQUEST_PAYLOAD:input"
output_stream: "HTTP_RESPONSE_PAYLOAD:output"
node: {
  name: "LLMExecutor"
  calculator: "HttpLLMCalculator"
  input_stream: "LOOPBACK:loopback"
  input_stream: "HTTP_REQUEST_PAYLOAD:input"
  input_side_packet: "LLM_NODE_RESOURCES:llm"
  input_side_packet: "LLM_NODE_EXECUTION_CONTEXTS:llm_ctx"
  output_stream: "LOOPBACK:loopback"
  output_stream: "HTTP_RESPONSE_PAYLOAD:output"
  input_stream_info: { tag_index: 'LOOPBACK:0', back_edge: true }
  node_options: {
    [type.googleapis.com / mediapipe.LLMCalculatorOptions]: {
      max_num_seqs:256, device: "CPU", models_path: "./", plugin_config: '{}',
      enable_prefix_caching: True, cache_size: 0, max_tokens_limit: 12,
    }
  }
  input_stream_handler {
    input_stream_handler: "SyncSetInputStreamHandler",
    options {
      [mediapipe.SyncSetInputStreamHandlerOptions.ext] { sync_set { tag_index: "LOOPBACK:0" } }
    }
  }
}
"""


def test_an_ovms_repository_runs_unchanged_under_ovms_flags(tiny_model, tmp_path):
    folder = tmp_path / "org/model"
    folder.mkdir(parents=True)
    for file in tiny_model.iterdir():
        (folder / file.name).symlink_to(file)
    (folder / "graph.pbtxt").write_text(GRAPH, encoding="utf-8-sig", newline="\r\n")
    entries = [
        {"name": "org/model", "base_path": "org/model"},
        {"name": "resnet", "base_path": "r"},
    ]
    config = json.dumps({"model_config_list": [{"config": each} for each in entries]}, indent=1)
    (tmp_path / "config.json").write_text(config, encoding="utf-8-sig", newline="\r\n")

    flags = ["--rest_workers", 4, "--metrics_enable", "--allowed_media_domains", "example.com"]
    with serving("--config_path", tmp_path / "config.json", *flags) as server:
        question = ("org/model", "What is the capital of France?")
        assert "Paris" in content(chat(server, *question, temperature=0, stream=True))
        assert chat(server, *question, ignore_eos=True).json()["usage"]["completion_tokens"] == 12
        assert chat(server, *question, max_tokens=13).json()["error"]["param"] == "max_tokens"
        assert set(server.http.get("/v1/config").json()) == {"org/model", "resnet"}
        assert "--rest_workers has no effect" in server.log
