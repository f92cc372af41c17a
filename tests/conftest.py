import pytest
from hypothesis import HealthCheck, settings

import ovserve  # noqa: F401  (before OpenVINO, to turn its usage reporting off)
from tests.models import exported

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
    return exported("HuggingFaceTB/SmolLM2-135M-Instruct")
