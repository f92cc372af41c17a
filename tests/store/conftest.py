import pytest

from tests.store.hub import Hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on loopback, and empty caches, for this test and the processes it starts."""
    with Hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.address)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hf" / "hub"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield hub


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OVMS_MODEL_REPOSITORY_PATH", str(tmp_path / "store"))
    return tmp_path / "store"
