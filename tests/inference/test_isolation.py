"""No state leaks between requests, and no request can abort llama.cpp."""

from dataclasses import replace

import numpy as np
import pytest

from lifemem_local.core.errors import RunError, UserError
from lifemem_local.inference.adapter_file import read_adapter, write_adapter
from lifemem_local.inference.server import Prompt, Request
from tests.inference.helpers import (
    list_workers,
    make_prompts,
    make_random_lora,
    predict_reference,
    predict_served,
)


@pytest.mark.parametrize(("family", "quantization"), [("llama", "Q8_0"), ("qwen3_5", "F32")])
def test_results_are_independent_of_earlier_requests(family, quantization, get_model, start_server):
    model = get_model(family)
    server = start_server(model, quantization)
    adapters = [
        make_random_lora(model, seed, answer_only, first, rank)
        for answer_only, first in ((False, 0), (True, 0), (True, 1))
        for seed, rank in ((1, 4), (2, 4), (3, 2))
    ]
    asked = [make_prompts(model), make_prompts(model, "You are a man.")[1:]]
    cases = [(prompts, lora) for prompts in asked for lora in adapters]
    first = [predict_served(server, *case) for case in cases]
    worker = list_workers()[-1]
    assert len({answers.tobytes() for answers in first}) == len(cases)
    for index in np.random.default_rng(0).integers(len(cases), size=40):
        np.testing.assert_array_equal(predict_served(server, *cases[index]), first[index])
    assert list_workers()[-1] == worker  # No crash was hidden by a second attempt.


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5"])
def test_batched_prompts_match_individual_prompts(family, get_model, start_server):
    """With repeats, prompts inside others, and more than fit the sequences or the cache."""
    model, rng = get_model(family), np.random.default_rng(1)
    server, sequences = start_server(model, context=256), [(9, 9)]
    for _ in range(110):
        prefix = sequences[rng.integers(len(sequences))]
        prefix = prefix[: max(2, len(prefix) - rng.choice([0, 0, 3]))]
        sequences.append((*prefix, *rng.integers(9, 400, rng.choice([0, 1, 9, 70])).tolist())[:256])
    prompts = [Prompt(tokens, 3) for tokens in sequences]
    assert len(set(sequences)) > 64 and sum(map(len, sequences)) > 256 + 2048
    for lora in make_random_lora(model), make_random_lora(model, answer_only=True, first_layer=1):
        together = predict_served(server, prompts, lora).reshape(-1, 3)
        for index in range(0, len(prompts), 7):
            np.testing.assert_allclose(
                together[index], predict_served(server, [prompts[index]], lora), atol=5e-3
            )
    np.testing.assert_allclose(together[0], predict_reference(model, prompts[:1], lora), atol=5e-3)


def test_adapter_file_round_trip_and_base_model_check(get_model, tmp_path):
    model, path = get_model(), tmp_path / "adapter.gguf"
    lora = make_random_lora(model, answer_only=True)
    write_adapter(lora, model, path)
    actual = read_adapter(path, model)
    np.testing.assert_equal(vars(actual), vars(lora))
    assert path.stat().st_mode & 0o077 == 0
    with pytest.raises(UserError, match="was not trained on"):
        read_adapter(path, replace(model, content_hash="the same shapes, other weights"))
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(UserError, match="not a whole GGUF"):
        read_adapter(path, model)


def test_bad_requests_are_errors_and_never_uniform_answers(get_model, start_server):
    model = get_model()
    server, prompts, lora = (
        start_server(model, context=256),
        make_prompts(model),
        make_random_lora(model),
    )
    with pytest.raises(UserError, match=r"257 tokens.*model\.context"):
        predict_served(server, [Prompt((9,) * 257, 2)])
    with pytest.raises(RunError, match="not numbers"):
        predict_served(server, prompts, replace(lora, b={n: b * np.nan for n, b in lora.b.items()}))
    with pytest.raises(RunError, match="could not load an adapter"):  # A null pointer.
        predict_served(server, prompts, replace(lora, a={n: a[:, :32] for n, a in lora.a.items()}))
    assert list(server.predict_option_probabilities([Request([], lora)])) == [[]]
    expected = predict_reference(model, prompts, lora)
    np.testing.assert_allclose(predict_served(server, prompts, lora), expected, atol=3e-3)
