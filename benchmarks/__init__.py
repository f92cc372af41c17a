"""ovserve beside the bare GenAI pipeline and llama.cpp. docs/performance.md gives the method."""

import ovserve  # noqa: F401  (before OpenVINO, to turn its usage reporting off)
