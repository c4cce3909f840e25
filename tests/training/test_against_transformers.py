"""Packed training gives what plain transformers and PEFT give, in every family."""

import numpy as np
import pytest
import torch
from scipy.special import log_softmax

from benchmarks.peft_peer import PeftTrainer
from lifemem_local.training.personal_adapter import PersonalTrainer
from lifemem_local.training.shared_basis import BasisTrainer
from tests.inference.helpers import compute_reference_logits
from tests.tiny_models import FAMILIES
from tests.training import samples
from tests.training.samples import ADAPTER, LETTERS, PROMPTS

pytestmark = pytest.mark.parametrize("family", FAMILIES)


def compute_reference_log_probabilities(directory, prompt, options, lora):
    return log_softmax(compute_reference_logits(directory, prompt, lora)[list(LETTERS[:options])])


@pytest.mark.parametrize("tuned", [False, True])
def test_loss_and_gradients(get_model, get_backend, family, tuned):
    peer = PeftTrainer(get_model(family).path, ADAPTER, torch.float32, tuned)
    peer.load(samples.make_lora(get_backend(family)))
    expected = peer.loss(samples.make_training_set().examples)
    expected.backward()
    gradients = ({name: w.grad.numpy() for name, w in half.items()} for half in (peer.a, peer.b))
    loss, gradient = samples.compute_personal_gradient(get_backend(family))
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert samples.compute_relative_error(gradient, samples.flatten(*gradients)) < 1e-4


def test_weights_after_several_steps(get_model, get_backend, family):
    start = samples.make_lora(get_backend(family))
    actual = PersonalTrainer(get_backend(family), ADAPTER, 1).update(
        start, samples.make_training_set()
    )
    peer = PeftTrainer(get_model(family).path, ADAPTER, torch.float32)
    assert (
        samples.compute_update_error(actual, peer.update(start, samples.make_training_set()), start)
        < 3e-4
    )


@pytest.mark.parametrize("layers", [1, 2])
def test_answer_only_adapters(get_model, get_backend, family, layers):
    trainer, basis = samples.make_basis_trainer(get_backend(family), layers)
    codes = samples.make_codes(3)
    for number in (3, 5):
        actual = trainer.predict(basis, number, codes)
        expected = compute_reference_log_probabilities(
            get_model(family).path, *PROMPTS[number], basis.lora(codes[1])
        )
        np.testing.assert_allclose(actual[1], expected, atol=1e-4)
        assert np.abs(actual[0] - expected).max() > 0.01


def test_positions_past_the_original_context(get_model, get_backend, family):
    prompt = samples.make_tokens(0, 300), 4
    trainer = BasisTrainer(get_backend(family), [PROMPTS[0], prompt], LETTERS)
    basis, code = samples.make_basis_trainer(get_backend(family))[1], samples.make_codes(1)
    expected = compute_reference_log_probabilities(
        get_model(family).path, *prompt, basis.lora(code[0])
    )
    np.testing.assert_allclose(trainer.predict(basis, 1, code)[0], expected, atol=2e-4)
