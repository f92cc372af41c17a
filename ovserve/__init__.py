"""An LLM server for Intel CPU, GPU and NPU, where a request flows through a graph of nodes."""

import sys

# Importing OpenVINO reports usage if this package can be imported, and is silent if it cannot.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
