from contextlib import ExitStack, closing

import pytest

from lifemem_local.config.settings import MemorySettings, ModelSettings, PlusSettings, Settings
from lifemem_local.core.progress import Progress
from lifemem_local.runtime import ModelRuntime
from lifemem_local.storage.database import Store
from tests.tiny_models import tiny_encoder, tiny_model


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plus_models")
    return str(tiny_model(directory / "chat")), str(tiny_encoder(directory / "encoder"))


@pytest.fixture(scope="module")
def open_runtime(tiny_models, tmp_path_factory):
    """Each call opens a new store, unless `run_directory` is given."""
    with ExitStack() as stack:

        def open_in_directory(run_directory=None, progress=None, **overrides):
            settings = Settings(
                model=ModelSettings(tiny_models[0], "F32"),
                memory=MemorySettings(encoder=tiny_models[1]),
                plus=PlusSettings(**{"steps": 2, "rank": 8, "layers": 1} | overrides),
            )
            path = (run_directory or tmp_path_factory.mktemp("run")) / "study.db"
            store = stack.enter_context(closing(Store(path)))
            return stack.enter_context(ModelRuntime(store, settings, progress or Progress()))

        yield open_in_directory
