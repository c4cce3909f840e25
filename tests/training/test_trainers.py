"""Properties of both trainers, on either back end."""

from dataclasses import replace

import numpy as np
import pytest

from lifemem_local.training import personal_adapter, prompt_cache
from lifemem_local.training import shared_basis as basis_module
from lifemem_local.training.optimizer import build_learning_rate_schedule
from lifemem_local.training.personal_adapter import PersonalTrainer
from lifemem_local.training.shared_basis import Basis
from tests.training import samples
from tests.training.samples import ADAPTER, flatten

both_backends = pytest.mark.parametrize("library", ["torch", "mlx"])
both_layer_types = pytest.mark.parametrize("family", ["llama", "qwen3_5"])


@both_backends
def test_an_adapter_does_not_depend_on_others_or_on_restarts(get_backend, library):
    backend, training_set = get_backend("llama", library), samples.make_training_set()
    trainer = PersonalTrainer(backend, ADAPTER, 1)
    first = trainer.update(None, training_set)
    before = flatten(first.a, first.b)
    second = trainer.update(first, training_set)
    other = trainer.update(None, samples.make_training_set(5))
    again = trainer.update(None, training_set)
    resumed = PersonalTrainer(backend, ADAPTER, 1).update(again, training_set)
    np.testing.assert_array_equal(flatten(first.a, first.b), before)
    np.testing.assert_array_equal(flatten(again.a, again.b), before)
    np.testing.assert_array_equal(flatten(resumed.a, resumed.b), flatten(second.a, second.b))
    assert not np.allclose(flatten(other.a, other.b), before, atol=1e-3)


def test_stability_penalty_reduces_parameter_delta(get_backend):
    start = samples.make_lora(get_backend())

    def measure_delta(stability):
        adapter = replace(ADAPTER, stability=stability, epochs=5)
        end = PersonalTrainer(get_backend(), adapter, 1).update(start, samples.make_training_set())
        return samples.compute_relative_error(flatten(end.a, end.b), flatten(start.a, start.b))

    assert measure_delta(10) < measure_delta(0) / 2


@both_layer_types
def test_smaller_packs_change_nothing(get_backend, family, monkeypatch):
    def compute_results():
        trainer, basis = samples.make_basis_trainer(get_backend(family))
        predictions = [trainer.predict(basis, prompt, samples.make_codes(5)) for prompt in range(6)]
        return samples.compute_personal_gradient(get_backend(family))[1], np.hstack(predictions)

    expected_results = compute_results()
    monkeypatch.setattr(personal_adapter, "choose_pack_size", lambda backend: 32)
    monkeypatch.setattr(prompt_cache, "choose_pack_size", lambda backend: 32)
    monkeypatch.setattr(basis_module, "PREDICTION_BATCH_SIZE", 2)
    for actual, expected in zip(compute_results(), expected_results, strict=True):
        assert samples.compute_relative_error(actual, expected) < 1e-4


@both_layer_types
def test_the_loss_of_a_mixed_batch_is_the_weighted_mean_of_its_answers(get_backend, family):
    trainer, basis = samples.make_basis_trainer(get_backend(family))
    batch, total, losses = samples.make_batch(), 0, []
    for row, prompt in enumerate(batch.prompts):
        logits = trainer.predict(basis, prompt, batch.codes[row])
        offered = np.s_[row, :, : logits.shape[1]]
        logits = logits + batch.offsets[offered]
        logits -= np.logaddexp.reduce(logits, axis=1, keepdims=True)
        total -= (batch.targets[offered] * logits).sum(axis=1) @ batch.weights[row]
    trainer.fit([batch], basis, [0.0], on_step=losses.append)
    assert losses == [pytest.approx(total / batch.weights.sum(), rel=1e-4)]


def test_a_basis_generalizes_to_unseen_coefficients(get_backend):
    trainer, _ = samples.make_basis_trainer(get_backend())
    codes = samples.make_codes(300)
    answers = (codes[:, 2] > 0).astype(int)
    batch = basis_module.Batch(
        np.array([0]), codes[None, :200], np.eye(2)[None, answers[:200]], np.ones((1, 200))
    )
    basis = trainer.fit(
        [batch] * 40, trainer.initial(samples.RANK, 1), build_learning_rate_schedule(0.02, 40)
    )
    assert np.mean(trainer.predict(basis, 0, codes[200:]).argmax(axis=1) == answers[200:]) > 0.85


def test_basis_round_trip_ignores_other_arrays(get_backend):
    _, basis = samples.make_basis_trainer(get_backend())
    restored = Basis.from_arrays(basis.arrays() | {"codes": np.ones(3)})
    np.testing.assert_array_equal(flatten(restored.a, restored.b), flatten(basis.a, basis.b))
    assert restored.rank == samples.RANK


def test_learning_rate_warms_up_then_decays_and_is_never_zero():
    assert build_learning_rate_schedule(6, 7, warmup=0.3) == pytest.approx([3, 6, 5, 4, 3, 2, 1])
    assert build_learning_rate_schedule(6, 1) == [6]
