import pytest

from tests.clients.dialects import Clients
from tests.models import exported
from tests.serving import ROOT, serving


@pytest.fixture(scope="session")
def clients(server):
    return Clients(server, "tiny")


@pytest.fixture(scope="package")
def agent_server():
    exported("HuggingFaceTB/SmolLM3-3B", "int4")
    with serving("--config", ROOT / "graphs" / "agent.pbtxt") as running:
        yield running
