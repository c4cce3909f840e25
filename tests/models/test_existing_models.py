"""Models that users already have: hub GGUF files, Ollama models and mlx-lm's directories."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from gguf import GGUFReader

from lifemem_local.config.settings import ModelSettings
from lifemem_local.core.errors import UserError
from lifemem_local.core.progress import Progress
from lifemem_local.inference.server import compute_server_hash
from lifemem_local.models.download import find_model_path, resolve_model
from lifemem_local.models.gguf_file import Tensor, read_gguf, write_gguf
from lifemem_local.models.language_model import load_language_model
from lifemem_local.models.weights import get_training_directory, load_weights
from tests.inference.helpers import (
    compute_option_probabilities,
    make_prompts,
    make_random_lora,
    predict_reference,
    predict_served,
)
from tests.inference.published import make_multimodal_checkpoint
from tests.models.hub import run_models_command


def test_gguf_parser_matches_the_reference_reader(get_model, start_server):
    path = start_server(get_model("qwen3_5"), "Q4_K_M").ensure_base_file()
    (metadata, tensors), reader = read_gguf(path), GGUFReader(path)
    assert metadata == {k: f.contents() for k, f in reader.fields.items() if "GGUF." not in k}
    assert list(tensors) == [tensor.name for tensor in reader.tensors]
    for expected in reader.tensors:
        np.testing.assert_array_equal(tensors[expected.name].load(), expected.data, strict=True)


def test_every_truncation_of_a_gguf_file_is_a_user_error(tmp_path):
    path = tmp_path / "model.gguf"
    write_gguf(path, "llama", {"tokens": ["a", "b"]}, {"w": Tensor.of(np.ones((2, 4), "f4"))})
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(UserError, match="not a whole GGUF"):
            read_gguf(path)


def test_hub_gguf_is_selected_by_file_name_or_quantization(hub):
    repository = hub.directory / "tiny" / "gguf"
    repository.mkdir()
    for stem in "m-Q4_K_M", "m-UD-Q4_K_M", "m.Q8_0", "m-BF16", "mmproj-F16":
        (repository / f"{stem}.gguf").write_text(stem)
    assert resolve_model("tiny/gguf:q4_k_m", Progress()).path.read_text() == "m-Q4_K_M"
    assert resolve_model("tiny/gguf:m.Q8_0.gguf", Progress()).path.read_text() == "m.Q8_0"
    with pytest.raises(UserError, match=r'for "F16".*m-BF16\.gguf'):
        resolve_model("tiny/gguf:F16", Progress())
    assert [name for name in hub.fetched if name] == ["m-Q4_K_M.gguf", "m.Q8_0.gguf"]
    assert "tiny/gguf:m.Q8_0.gguf" in run_models_command("list").output
    blob = find_model_path("hf.co/tiny/gguf:Q8_0").resolve()
    assert run_models_command("remove", "tiny/gguf:Q8_0", "--yes").exit_code == 0
    assert not blob.exists() and find_model_path("tiny/gguf:Q4_K_M")


@pytest.fixture
def install_in_ollama(use_empty_caches):
    """Writes a manifest with the given layer types, and returns the path of their blob."""
    use_empty_caches("laptop")
    directory = Path(os.environ["OLLAMA_MODELS"])

    def install(manifest_name, *layer_types):
        manifest = directory / "manifests" / "registry.ollama.ai" / manifest_name
        blob = directory / "blobs" / f"sha256-{'a' * 64}"
        for path in manifest, blob:
            path.parent.mkdir(parents=True, exist_ok=True)
        layers = [
            {"mediaType": f"application/vnd.ollama.image.{name}", "digest": f"sha256:{'a' * 64}"}
            for name in layer_types
        ]
        manifest.write_text(json.dumps({"layers": layers}))
        return blob

    return install


def write_ollama_dialect(source, target):
    metadata, tensors = read_gguf(source)
    architecture = metadata.pop("general.architecture")
    del metadata["tokenizer.chat_template"]
    metadata |= {f"{architecture}.vision.block_count": 1}
    if architecture == "qwen35":
        kv_heads = metadata["qwen35.attention.head_count_kv"]
        is_recurrent = metadata.pop("qwen35.attention.recurrent_layers")
        metadata["qwen35.attention.head_count_kv"] = tuple(
            0 if r else kv_heads for r in is_recurrent
        )
        metadata["qwen35.rope.dimension_sections"].pop()
    else:
        metadata["mistral3.rope.scaling_beta"] = metadata.pop(
            "mistral3.attention.temperature_scale"
        )
        for ours, theirs in ("yarn_beta", "beta"), ("yarn_log_multiplier", "mscale_all_dim"):
            metadata = {key.replace(ours, theirs): value for key, value in metadata.items()}
    tensors = {name.replace("ssm_dt.bias", "ssm_dt"): tensor for name, tensor in tensors.items()}
    for name in "v.blk.0.attn_q.weight", "mm.0.weight", "mtp.fc.weight":
        tensors[name] = Tensor.of(np.ones((2, 2), "f4"))
    write_gguf(target, architecture, metadata, tensors)


@pytest.mark.parametrize("family", ["qwen3_5", "ministral3"])
def test_an_ollama_model_matches_its_original(family, get_model, start_server, install_in_ollama):
    original, blob = get_model(family), install_in_ollama("library/tiny/latest", "model")
    write_ollama_dialect(start_server(original).ensure_base_file(), blob)
    model = load_language_model("tiny", Progress())
    prompts, lora = make_prompts(model), make_random_lora(model)
    assert prompts == make_prompts(original)
    for name, weight in load_weights(original).items():
        np.testing.assert_allclose(load_weights(model)[name].load(), weight.load(), atol=1e-5)
    expected = predict_reference(original, prompts, lora)
    actual = predict_served(start_server(model), prompts, lora)
    np.testing.assert_allclose(actual, expected, atol=3e-3)
    assert len({compute_server_hash("", ModelSettings("tiny", q)) for q in ("Q8_0", "F16")}) == 1
    assert "tiny:latest" in run_models_command("list").output
    assert run_models_command("remove", "tiny:latest", "--yes").exit_code == 0
    assert blob.exists() and not model.gguf.exists()


@pytest.mark.parametrize(
    ("layer_types", "message"),
    [(["model", "adapter"], "has an adapter"), ([], "no GGUF weights"), (["model"], "ollama pull")],
)
def test_unusable_ollama_models_are_rejected(install_in_ollama, layer_types, message):
    install_in_ollama("owner/tiny/4b", *layer_types)
    with pytest.raises(UserError, match=message):
        find_model_path("owner/tiny:4b")
    assert run_models_command("list").exit_code == 0


@pytest.mark.parametrize(("family", "bits"), [("llama", 4), ("qwen3_5", 8), ("qwen3_5", None)])
def test_an_mlx_directory_matches_mlx_lm(family, bits, get_model, start_server, tmp_path):
    mlx_lm, mx = pytest.importorskip("mlx_lm"), pytest.importorskip("mlx.core")
    source, mixed_bits = get_model(family), {"q_proj": 2, "k_proj": 3, "v_proj": 5, "o_proj": 6}
    if family == "qwen3_5":
        source = make_multimodal_checkpoint(source, family, tmp_path / "source")
        directory = source.path
    else:
        directory = shutil.copytree(source.path, tmp_path / "source")

    def choose_quantization(name, *_):
        module_bits = mixed_bits.get(name.rpartition(".")[2])
        return {"bits": module_bits, "group_size": 32} if module_bits else True

    options = {"quantize": True, "q_bits": bits, "quant_predicate": choose_quantization}
    mlx_lm.convert(str(directory), str(tmp_path / "mlx"), **options if bits else {})
    model = load_language_model(str(tmp_path / "mlx"), Progress())
    network, prompts = mlx_lm.load(str(model.path))[0], make_prompts(model)[:1]
    expected = compute_option_probabilities(
        model,
        prompts,
        lambda tokens: np.array(network(mx.array([tokens]))[0, -1].astype(mx.float32)),
    )
    np.testing.assert_allclose(predict_served(start_server(model), prompts), expected, atol=5e-3)
    actual = predict_reference(model, prompts, None, get_training_directory(model, Progress()))
    np.testing.assert_allclose(actual, expected, atol=0.02)  # The training copy is bfloat16.
