"""llama.cpp gives what transformers gives, for every family and kind of adapter."""

import numpy as np
import pytest

from lifemem_local.inference.server import Request
from lifemem_local.prompts import ChatTokenizer
from tests.inference.helpers import (
    compute_reference_logits,
    make_prompts,
    make_random_lora,
    predict_reference,
    predict_served,
)
from tests.tiny_models import FAMILIES

TOLERANCE = 3e-3  # The attention cache is float16.


@pytest.mark.parametrize("family", FAMILIES)
def test_served_probabilities_match_transformers(family, get_model, start_server):
    model = get_model(family)
    server, prompts = start_server(model), make_prompts(model)
    last = model.config["num_hidden_layers"] - 1
    adapters = [
        None,
        make_random_lora(model),
        make_random_lora(model, answer_only=True),
        make_random_lora(model, answer_only=True, first_layer=last),
    ]
    expected = [predict_reference(model, prompts, lora) for lora in adapters]
    for lora, expected_row in zip(adapters, expected, strict=True):
        np.testing.assert_allclose(
            predict_served(server, prompts, lora), expected_row, atol=TOLERANCE
        )
    for index, one in enumerate(expected):
        assert all(np.abs(one - other).max() > 5 * TOLERANCE for other in expected[:index])


@pytest.mark.parametrize("family", ["llama", "ministral3", "qwen3_5"])
def test_prompts_longer_than_a_batch_and_the_original_context(family, get_model, start_server):
    model = get_model(family)
    server, prompts = (
        start_server(model),
        make_prompts(model, "You said that you had a job. " * 60)[:2],
    )
    assert len(prompts[0].tokens) > 512
    for lora in make_random_lora(model), make_random_lora(model, answer_only=True, first_layer=1):
        expected = predict_reference(model, prompts, lora)
        np.testing.assert_allclose(predict_served(server, prompts, lora), expected, atol=TOLERANCE)


@pytest.mark.parametrize(
    ("quantization", "error"),
    [("Q8_0", 0.04), ("BF16", 0.02), ("F16", 0.01), ("Q4_0", 0.3), ("Q4_K_M", 0.3)],
)
def test_quantised_models_stay_close(quantization, error, get_model, start_server):
    model = get_model()
    server, prompts = start_server(model, quantization), make_prompts(model)
    for lora in make_random_lora(model), make_random_lora(model, answer_only=True, first_layer=1):
        expected = predict_reference(model, prompts, lora)
        np.testing.assert_allclose(predict_served(server, prompts, lora), expected, atol=error)


@pytest.mark.parametrize("family", ["ministral3", "qwen3_5"])
def test_dequantized_model_matches_q8_0(family, get_model, start_server, monkeypatch):
    model = get_model(family)
    prompts, lora = make_prompts(model), make_random_lora(model, answer_only=True, first_layer=1)
    answers = []
    for fast in False, True:
        monkeypatch.setattr("lifemem_local.models.hardware.has_bfloat16", lambda fast=fast: fast)
        answers.append(predict_served(start_server(model, "Q8_0"), prompts, lora))
    assert 0 < np.abs(answers[0] - answers[1]).max() < 0.04


def test_option_mass_is_relative_to_the_whole_vocabulary(get_model, start_server):
    model = get_model()
    server, prompt, lora = start_server(model), make_prompts(model)[1], make_random_lora(model)
    for adapter, reference_lora in (lora, lora), (make_random_lora(model, 0, True, 1), None):
        weights = np.exp(compute_reference_logits(model.path, prompt.tokens, reference_lora))
        share = weights[list(ChatTokenizer(model).letters[:3])].sum() / weights.sum()
        ((prediction,),) = server.predict_option_probabilities([Request([prompt], adapter)])
        assert prediction.option_mass == pytest.approx(share, rel=0.01)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5"])
def test_greedy_text_matches_transformers(family, get_model, start_server):
    model = get_model(family)
    prompts, lora = [prompt.tokens for prompt in make_prompts(model)], make_random_lora(model)
    replies = start_server(model).generate_many(prompts, lora, 4)
    assert max(map(len, replies)) == 4
    for tokens, reply in zip(prompts, replies, strict=True):
        for length, token in enumerate(reply):
            logits = compute_reference_logits(model.path, tokens + reply[:length], lora)
            assert logits[token] > logits.max() - 0.02
