"""Exported adapters answer in other programs as they do here."""

import json
import shutil
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.llama_server import start_llama_server
from lifemem_local.config.settings import ModelSettings
from lifemem_local.core.errors import UserError
from lifemem_local.core.progress import Progress
from lifemem_local.export.adapters import write_adapter_export
from lifemem_local.inference.server import Server
from tests.inference.helpers import (
    compute_option_probabilities,
    compute_reference_logits,
    make_prompts,
    make_random_lora,
    predict_served,
)
from tests.inference.published import MULTIMODAL_PREFIXES, make_multimodal_checkpoint

TOLERANCE = 5e-3


@pytest.fixture(scope="module", params=["llama", "qwen3_5"])
def case(request, get_model, tmp_path_factory):
    """An adapter of each kind, and a check against its answers in the product."""
    model, directory = get_model(request.param), tmp_path_factory.mktemp("export")
    prompts = make_prompts(model)[:2]
    adapters = (
        make_random_lora(model, first_layer=1),
        make_random_lora(model, 1, True, first_layer=1),
    )
    with closing(Server(model, ModelSettings(quantization="F32"), directory, Progress())) as server:
        answers = {lora: predict_served(server, prompts, lora) for lora in (*adapters, None)}
    assert all(np.abs(answers[lora] - answers[None]).max() > 4 * TOLERANCE for lora in adapters)

    def export(lora, adapter_format):
        return write_adapter_export(
            lora, model, adapter_format, directory / f"1.5-{lora.answer_only}", Progress()
        )

    def check(lora, logits_after, may_start_early=False):
        actual, expected = (
            compute_option_probabilities(model, prompts, logits_after),
            [answers[lora]],
        )
        if may_start_early:
            early = partial(compute_reference_logits, model.path, lora=lora, answer_tokens=2)
            expected.append(compute_option_probabilities(model, prompts, early))
        assert min(np.abs(actual - candidate).max() for candidate in expected) < TOLERANCE

    return SimpleNamespace(
        model=model, base=server.ensure_base_file(), adapters=adapters, export=export, check=check
    )


@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on PATH")
def test_stock_llama_server_gives_the_same_probabilities(case):
    files = {lora: case.export(lora, "gguf") for lora in case.adapters}
    vocabulary = case.model.config["vocab_size"]
    with start_llama_server(case.base, list(files.values()), vocabulary) as next_token:
        for lora, file in files.items():

            def logits_after(tokens, file=file):
                actual = next_token(tokens, file)
                return np.array([actual[token] for token in range(vocabulary)])

            # At build 9222, it starts an activated adapter a token before the invocation.
            case.check(lora, logits_after, may_start_early=lora.answer_only)


def test_peft_gives_the_same_probabilities(case):
    peft = pytest.importorskip("peft")
    import torch

    for lora in case.adapters:
        network = peft.AutoPeftModelForCausalLM.from_pretrained(case.export(lora, "peft"))
        with torch.no_grad():
            case.check(
                lora,
                lambda tokens, network=network: (
                    network(input_ids=torch.tensor([tokens])).logits[0, -1].numpy()
                ),
            )


@pytest.mark.parametrize("family", ["llama", *MULTIMODAL_PREFIXES])
def test_mlx_lm_gives_the_same_probabilities(family, get_model, start_server, tmp_path):
    mlx_lm = pytest.importorskip("mlx_lm")
    import mlx.core as mx

    model = get_model(family)
    if family in MULTIMODAL_PREFIXES:
        model = make_multimodal_checkpoint(model, family, tmp_path / "model")
    lora, prompts = make_random_lora(model, first_layer=1), make_prompts(model)[:1]
    directory = write_adapter_export(lora, model, "mlx", tmp_path / "adapter", Progress())
    base = json.loads((directory / "adapter_config.json").read_text())["model"]
    network, _ = mlx_lm.load(base, adapter_path=str(directory))
    actual = compute_option_probabilities(
        model, prompts, lambda t: np.array(network(mx.array([t]))[0, -1])
    )
    np.testing.assert_allclose(
        actual, predict_served(start_server(model), prompts, lora), atol=TOLERANCE
    )


def test_mlx_export_rejects_an_answer_only_adapter(get_model, tmp_path):
    lora = make_random_lora(get_model(), answer_only=True)
    with pytest.raises(UserError, match="gguf or peft"):
        write_adapter_export(lora, get_model(), "mlx", tmp_path / "adapter", Progress())
    assert not list(tmp_path.iterdir())
