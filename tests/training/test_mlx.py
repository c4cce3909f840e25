"""MLX trains as PyTorch does."""

from functools import partial

import numpy as np
import pytest
import torch

from lifemem_local.training.optimizer import Parameters
from lifemem_local.training.personal_adapter import PersonalTrainer
from lifemem_local.training.torch_backend import TorchBackend
from tests.tiny_models import FAMILIES
from tests.training import samples

mx = pytest.importorskip("mlx.core")


@pytest.fixture(params=FAMILIES)
def pair(get_backend, request):
    return get_backend(request.param, "mlx"), get_backend(request.param, "torch")


def test_personal_loss_and_gradients(pair):
    (loss, gradient), (expected, expected_gradient) = map(samples.compute_personal_gradient, pair)
    assert loss == pytest.approx(expected, rel=1e-5)
    assert samples.compute_relative_error(gradient, expected_gradient) < 1e-4


def test_personal_weights_after_several_steps(pair):
    start, training_set = samples.make_lora(pair[0]), samples.make_training_set()
    results = (
        PersonalTrainer(side, samples.ADAPTER, 1).update(start, training_set) for side in pair
    )
    assert samples.compute_update_error(*results, start) < 1e-3


def test_basis_loss_gradients_and_weights(pair):
    losses, gradients, results = [], [], []
    for backend in pair:
        trainer, start = samples.make_basis_trainer(backend)
        parameters = Parameters(backend, start.a, start.b)
        objective = partial(trainer.compute_loss, parameters, samples.make_batch())
        loss, gradient = backend.differentiate(objective, parameters.start)
        losses.append(loss.item())
        gradients.append(backend.to_numpy(gradient))
        results.append(trainer.fit([samples.make_batch()] * 4, start, [0.003] * 4))
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert samples.compute_relative_error(*gradients) < 1e-4
    assert samples.compute_update_error(*results, start) < 1e-3


@pytest.mark.parametrize(("family", "bits"), [*((family, 4) for family in FAMILIES), ("llama", 8)])
def test_quantised_weights_train_as_their_rounded_values(
    get_model, get_backend, tmp_path, family, bits
):
    weights = mx.load(str(get_model(family).path / "model.safetensors"))
    for name, weight in weights.items():
        if weight.ndim == 2:
            weights[name] = mx.dequantize(*mx.quantize(weight, 64, bits), 64, bits)
    mx.save_safetensors(str(tmp_path / "model.safetensors"), weights)
    rounded = TorchBackend(tmp_path, get_backend(family).architecture, torch.float32)
    pair = get_backend(family, "mlx", bits=bits), rounded
    (loss, gradient), (expected, expected_gradient) = map(samples.compute_personal_gradient, pair)
    assert loss == pytest.approx(expected, rel=1e-5)
    assert samples.compute_relative_error(gradient, expected_gradient) < 1e-4
    assert (
        samples.compute_relative_error(
            gradient, samples.compute_personal_gradient(get_backend(family))[1]
        )
        > 1e-3
    )
    trainers = map(samples.make_basis_trainer, pair)
    predictions = [trainer.predict(basis, 3, samples.make_codes(4)) for trainer, basis in trainers]
    np.testing.assert_allclose(*predictions, atol=1e-4)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5"])
@pytest.mark.parametrize(("library", "dtype"), [("mlx", mx.bfloat16), ("torch", torch.bfloat16)])
def test_bfloat16_differs_only_by_rounding(get_backend, family, library, dtype):
    pair = get_backend(family, library, dtype=dtype), get_backend(family)
    (loss, gradient), (expected, expected_gradient) = map(samples.compute_personal_gradient, pair)
    assert loss == pytest.approx(expected, rel=0.01)
    assert 1e-4 < samples.compute_relative_error(gradient, expected_gradient) < 0.1
    trainers = map(samples.make_basis_trainer, pair)
    predictions = [trainer.predict(basis, 3, samples.make_codes(4)) for trainer, basis in trainers]
    np.testing.assert_allclose(*np.exp(predictions), atol=0.03)


def test_the_delta_rule_is_stable_where_every_key_is_the_same(get_backend):
    backend, lower = get_backend("qwen3_5", "mlx"), np.tri(256, k=-1)[None] * 0.99
    values = np.random.default_rng(0).normal(size=(1, 256, 3))
    actual = backend.to_numpy(backend.solve(backend.from_numpy(lower), backend.from_numpy(values)))
    np.testing.assert_allclose(actual, np.linalg.solve(lower + np.eye(256), values), atol=1e-3)
