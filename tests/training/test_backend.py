import os
import subprocess
import sys

import pytest

from lifemem_local.core.errors import UserError
from lifemem_local.core.progress import Progress
from lifemem_local.models import costs
from lifemem_local.models.language_model import load_language_model
from lifemem_local.training import backend
from tests.tiny_models import tiny_model


@pytest.mark.parametrize(("choice", "library"), [("torch", "torch"), ("mlx", "mlx.core")])
def test_the_setting_overrides_the_choice(get_model, choice, library):
    assert pytest.importorskip(library) is backend.load_backend(get_model("llama"), choice).xp


def test_missing_mlx_error_names_the_setting(get_model, monkeypatch):
    monkeypatch.setattr(backend, "has_mlx", lambda: False)
    with pytest.raises(UserError, match='backend = "auto"'):
        backend.load_backend(get_model("llama"), "mlx")


def test_a_truncated_weights_file_is_named(tmp_path):
    file = tiny_model(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"model\.safetensors"):
        backend.load_backend(load_language_model(str(tmp_path), Progress()))


def test_planning_imports_no_back_end():
    modules = ", ".join(
        f"lifemem_local.training.{name}" for name in ("personal_adapter", "shared_basis")
    )
    script = f"import sys, {modules}; print({{'torch', 'mlx', 'transformers'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize("gpu", [True, False])
def test_mlx_device_cache_limit_and_environment(get_model, monkeypatch, gpu):
    mx, devices = pytest.importorskip("mlx.core"), []
    monkeypatch.setattr(mx, "is_available", lambda device: True)
    monkeypatch.setattr(mx, "set_default_device", devices.append)
    monkeypatch.delenv("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", raising=False)
    mx.set_cache_limit(2**40)
    backend.load_backend(get_model("llama"), "mlx", gpu=gpu)
    assert devices == [mx.gpu if gpu else mx.cpu]
    assert mx.set_cache_limit(costs.MLX_CACHE_BYTES) == costs.MLX_CACHE_BYTES
    assert os.environ["AGX_RELAX_CDM_CTXSTORE_TIMEOUT"] == "1"
