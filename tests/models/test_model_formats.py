"""Each family trains and serves from every supported format, and others are rejected."""

import shutil

import numpy as np
import pytest

from lifemem_local.config.settings import AdapterSettings
from lifemem_local.core.errors import UserError
from lifemem_local.core.progress import Progress
from lifemem_local.inference.adapter_file import write_adapter
from lifemem_local.models.gguf_file import write_gguf
from lifemem_local.models.language_model import load_language_model
from lifemem_local.models.weights import get_training_directory, load_weights
from lifemem_local.prompts import ChatTokenizer
from lifemem_local.training.backend import load_backend
from lifemem_local.training.examples import Example, WaveTrainingSet
from lifemem_local.training.personal_adapter import PersonalTrainer
from tests.inference.helpers import (
    edit_json,
    make_prompts,
    make_random_lora,
    predict_reference,
    predict_served,
)
from tests.inference.published import MULTIMODAL_PREFIXES, make_multimodal_checkpoint
from tests.tiny_models import FAMILIES


def train_adapter(model, prompt):
    trainer = PersonalTrainer(
        load_backend(model, "torch"), AdapterSettings(learning_rate=0.002), seed=1
    )
    return trainer.update(
        None, WaveTrainingSet((Example(prompt.tokens, ChatTokenizer(model).letters[1:2]),), "")
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_users_gguf_is_trained_and_served_like_its_original(
    family, get_model, start_server, tmp_path
):
    original = get_model(family)
    file = shutil.copy(start_server(original).ensure_base_file(), tmp_path / "my model.gguf")
    model = load_language_model(str(file), Progress())
    prompts = make_prompts(model)
    assert prompts == make_prompts(original)
    lora, server = train_adapter(model, prompts[0]), start_server(model, "Q8_0")
    assert server.ensure_base_file() == file
    expected = predict_reference(original, prompts, lora)
    assert expected[1] > predict_reference(original, prompts[:1])[1] + 0.03
    np.testing.assert_allclose(predict_served(server, prompts, lora), expected, atol=3e-3)
    unpacked = get_training_directory(model, Progress())  # In bfloat16.
    np.testing.assert_allclose(
        predict_reference(model, prompts, lora, unpacked), expected, atol=0.02
    )


@pytest.mark.parametrize("quantization", ["Q8_0", "Q4_K_M"])
def test_a_quantised_gguf_is_trained_on_its_own_values(quantization, get_model, start_server):
    model = load_language_model(
        str(start_server(get_model(), quantization).ensure_base_file()), Progress()
    )
    prompts, lora = make_prompts(model), make_random_lora(model, answer_only=True, first_layer=1)
    expected = predict_reference(model, prompts, lora, get_training_directory(model, Progress()))
    np.testing.assert_allclose(
        predict_served(start_server(model), prompts, lora), expected, atol=0.04
    )


@pytest.mark.parametrize("family", MULTIMODAL_PREFIXES)
def test_multimodal_checkpoint_loads_text_weights(family, get_model, start_server, tmp_path):
    original = get_model(family)
    model = make_multimodal_checkpoint(
        original, family, tmp_path / "model", fp8=family == "ministral3"
    )
    for name, weight in load_weights(original).items():
        np.testing.assert_allclose(load_weights(model)[name].load(), weight.load(), 0.07, 1e-4)
    prompts = make_prompts(model)
    lora = train_adapter(model, prompts[0])
    expected = predict_reference(model, prompts, lora, get_training_directory(model, Progress()))
    np.testing.assert_allclose(
        predict_served(start_server(model), prompts, lora), expected, atol=0.02
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma3_text"}, 'architecture "gemma3_text"'),
        ({"model_type": "qwen3_moe"}, 'architecture "qwen3_moe"'),
        ({"quantization_config": {"quant_method": "awq"}}, 'packed by "awq"'),
        ({"quantization": {"bits": 4, "lm_head": {"mode": "mxfp4"}}}, 'packed by "mxfp4"'),
        ({"sliding_window": 128}, "sliding-window"),
        ({"rope_scaling": {"type": "dynamic"}}, '"dynamic" position scaling'),
        ({"hidden_act": "gelu"}, 'activation "gelu"'),
        ({"text_config": {"model_type": "llama"}}, "no vocab_size"),
    ],
)
def test_unsupported_models_are_refused_by_name(changes, message, get_model, tmp_path):
    directory = shutil.copytree(get_model().path, tmp_path / "model")
    edit_json(directory / "config.json", **changes)
    with pytest.raises(UserError, match=f"{message}.*Set model.name"):
        load_language_model(str(directory), Progress())


def test_unsupported_files_are_refused(get_model, tmp_path):
    write_gguf(tmp_path / "gemma.gguf", "gemma3", {}, {})
    write_gguf(tmp_path / "part.gguf", "llama", {"split.count": 2}, {})
    write_gguf(tmp_path / "mixture.gguf", "llama", {"llama.expert_count": 8}, {})
    write_adapter(make_random_lora(get_model()), get_model(), tmp_path / "adapter.gguf")
    (tmp_path / "page.gguf").write_text("<html>Not found</html>")
    (tmp_path / "empty.gguf").touch()
    messages = {
        "gemma": 'architecture "gemma3"',
        "part": "one part of a model",
        "mixture": "mixture of experts",
        "adapter": "is not a model",
        "page": "not a whole GGUF",
        "empty": "not a whole GGUF",
        "absent": "There is no model",
    }
    for name, message in messages.items():
        with pytest.raises(UserError, match=message):
            load_language_model(str(tmp_path / f"{name}.gguf"), Progress())


def test_a_gguf_with_unknown_weights_is_rejected(get_model, start_server, tmp_path):
    content = start_server(get_model()).ensure_base_file().read_bytes()
    (tmp_path / "fused.gguf").write_bytes(content.replace(b"blk.1.attn_q.", b"blk.1.att_qk."))
    with pytest.raises(UserError, match=r'unknown weight, "blk\.1\.att_qk'):
        get_training_directory(
            load_language_model(str(tmp_path / "fused.gguf"), Progress()), Progress()
        )
