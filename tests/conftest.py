import pytest
from hypothesis import HealthCheck, settings

import ovserve  # noqa: F401  (before OpenVINO, to turn its usage reporting off)
from tests.models import TINY, exported
from tests.serving import model_graph, serving

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model():
    return exported(TINY)


@pytest.fixture(scope="session")
def server(tiny_model, tmp_path_factory):
    """The real 135M model, served as `tiny` with exact arithmetic. Tests must leave it as it is."""
    graph = tmp_path_factory.mktemp("served") / "tiny.pbtxt"
    graph.write_text(model_graph(tiny_model))
    with serving("--config", graph) as running:
        yield running
