"""Fixtures for tiny language models, with their servers and training back ends."""

from contextlib import ExitStack, closing
from functools import cache

import pytest

from lifemem_local.config.settings import ModelSettings
from lifemem_local.core.progress import Progress
from lifemem_local.inference.server import Server
from lifemem_local.models.language_model import load_language_model
from lifemem_local.training.architecture import Architecture
from tests.tiny_models import tiny_model


@pytest.fixture(scope="session")
def get_model(tmp_path_factory):
    @cache
    def build_model(family="llama"):
        layers = 4 if family == "qwen3_5" else 2  # So that gradients cross a recurrent layer.
        directory = tiny_model(tmp_path_factory.mktemp(family), family, layers)
        return load_language_model(str(directory), Progress())

    return build_model


@pytest.fixture(scope="session")
def get_backend(get_model):
    """The default precision is float32, so that comparisons can be tight."""

    @cache
    def load_backend(family="llama", library="torch", **options):
        model = get_model(family)
        if library == "torch":
            from lifemem_local.training.torch_backend import TorchBackend, torch

            backend_type, dtype = TorchBackend, torch.float32
        else:
            pytest.importorskip("mlx_lm")
            from lifemem_local.training.mlx_backend import MlxBackend, mx

            backend_type, dtype = MlxBackend, mx.float32
        return backend_type(model.path, Architecture(model.config), **{"dtype": dtype} | options)

    return load_backend


@pytest.fixture
def start_server(tmp_path):
    with ExitStack() as servers:

        def start(model, quantization="F32", **overrides):
            run_directory = tmp_path / "run"
            run_directory.mkdir(exist_ok=True)
            settings = ModelSettings(quantization=quantization, **overrides)
            server = Server(model, settings, run_directory, Progress())
            return servers.enter_context(closing(server))

        yield start
