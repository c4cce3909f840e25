"""The memory check counts every model that is loaded at once, against the limit that applies."""

import tomllib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

from lifemem_local import Study
from lifemem_local.config.settings import ModelSettings
from lifemem_local.core.errors import UserError
from lifemem_local.models import hardware
from lifemem_local.models.catalogue import get_parameter_count
from lifemem_local.models.costs import (
    check_memory_requirements,
    choose_weight_bits,
    estimate_helper_bytes,
    estimate_memory_bytes,
)
from lifemem_local.models.weights import load_weights
from tests.tiny_models import tiny_encoder

LARGE_MODEL = ModelSettings("Qwen/Qwen3.5-9B")


@pytest.fixture
def simulate_mac(monkeypatch, use_empty_caches):
    def configure(memory_gib, gpu_limit):
        mlx = SimpleNamespace(device_info=lambda: {"max_recommended_working_set_size": gpu_limit})
        monkeypatch.setattr(hardware, "import_mlx", lambda: mlx)
        monkeypatch.setattr(hardware, "get_total_memory", lambda: memory_gib * 2**30)

    use_empty_caches("mac")
    for name, value in {"is_apple_silicon": True, "has_mlx": True, "has_bfloat16": False}.items():
        monkeypatch.setattr(hardware, name, lambda value=value: value)
    return configure


def test_serving_and_training_memory_are_added(simulate_mac):
    simulate_mac(16, 11.5e9)
    check_memory_requirements(LARGE_MODEL, trains=False)
    with pytest.raises(UserError, match=r"needs at least 1\d\.\d GB of memory") as error:
        check_memory_requirements(LARGE_MODEL, trains=True)
    suggested = str(error.value).split('"')[-2]
    assert 1e9 < get_parameter_count(suggested) < 9e9
    check_memory_requirements(ModelSettings(suggested), trains=True)


def test_helper_models_are_counted(simulate_mac):
    simulate_mac(18, 19e9)
    helper_bytes = estimate_helper_bytes(["tiny/encoder"], "tiny/entailment")
    assert estimate_memory_bytes(9e9, LARGE_MODEL, True, helper_bytes) == pytest.approx(20e9, 0.05)
    check_memory_requirements(LARGE_MODEL, trains=True)
    with pytest.raises(UserError, match="this computer has"):
        check_memory_requirements(LARGE_MODEL, True, helper_bytes)


def test_a_local_helper_model_is_measured(tmp_path):
    weights = load_file(tiny_encoder(tmp_path) / "model.safetensors")
    assert estimate_helper_bytes([str(tmp_path)] * 2) == sum(4 * w.size for w in weights.values())


def test_the_gpu_limit_applies_unless_the_gpu_is_off(simulate_mac):
    simulate_mac(24, 17e9)
    with pytest.raises(UserError, match=r"macOS allows 17\.0 GB \(model\.gpu = false"):
        check_memory_requirements(LARGE_MODEL, trains=True)
    check_memory_requirements(replace(LARGE_MODEL, gpu=False), trains=True)


@pytest.mark.parametrize(
    ("memory_gib", "study_model", "agent_model"),
    [(16, "1.7B", "1.7B"), (8, "360M", "1.7B"), (1, "135M", "135M")],
)
def test_init_and_new_choose_a_model_that_fits(
    simulate_mac, tmp_path, memory_gib, study_model, agent_model
):
    simulate_mac(memory_gib, memory_gib * 2**30 * 2 / 3)
    study = Study.init(template="add-health", out=tmp_path)
    name = tomllib.loads(study.draft.study.read_text())["model"]["name"]
    assert study_model in name and name in study.draft.guesses[-1]
    assert ("misreads" in study.draft.guesses[-1]) == (study_model != "1.7B")
    with Study.open(tmp_path / "agents") as agents:
        agents.new("nurse", "You are a nurse.")
    with Study.open(tmp_path / "agents") as agents:
        assert agent_model in agents.settings.model.name


def test_mlx_quantizes_only_as_far_as_memory_requires(simulate_mac):
    simulate_mac(16, 11.5e9)
    assert [choose_weight_bits(count, "mlx") for count in (1.7e9, 4e9, 8e9)] == [16, 8, 4]
    assert choose_weight_bits(8e9, "torch") == 32


def test_parameter_count_matches_the_weights(get_model):
    model = get_model("qwen2")
    expected = sum(np.prod(weight.shape) for weight in load_weights(model).values())
    assert get_parameter_count(model.name) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("system", "machine", "has_mlx", "expected"),
    [
        ("darwin", "arm64", True, "mlx"),
        ("darwin", "arm64", False, "torch"),
        ("darwin", "x86_64", True, "torch"),
        ("linux", "arm64", True, "torch"),
    ],
)
def test_mlx_is_the_default_only_on_apple_silicon(monkeypatch, system, machine, has_mlx, expected):
    monkeypatch.setattr(hardware, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(hardware.platform, "machine", lambda: machine)
    monkeypatch.setattr(hardware, "find_spec", lambda name: has_mlx)
    assert hardware.choose_backend("auto") == expected
    assert hardware.choose_backend("torch") == "torch"
