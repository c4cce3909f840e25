import shutil
from threading import Thread

import pytest
from huggingface_hub import close_session, constants

from tests.models.hub import CHAT, ENCODER, MockHub
from tests.tiny_models import tiny_encoder


@pytest.fixture
def use_empty_caches(tmp_path, monkeypatch):
    """Each call switches to the caches of another simulated computer."""

    def switch_caches(computer):
        monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / computer / "ollama"))
        monkeypatch.setenv("LIFEMEM_CACHE", str(tmp_path / computer / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / computer / "hub"))

    return switch_caches


@pytest.fixture
def hub(get_model, use_empty_caches, tmp_path, monkeypatch):
    directory = tmp_path / "published"
    shutil.copytree(get_model().path, directory / CHAT)
    tiny_encoder(directory / ENCODER)
    use_empty_caches("online")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    for variable in "NO_PROXY", "no_proxy":
        monkeypatch.setenv(variable, "127.0.0.1")
    close_session()  # The client reads proxy variables when it is created.
    with MockHub(directory, monkeypatch) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
    close_session()
