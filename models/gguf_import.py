"""Recovers the configuration, tokenizer and weights from a user's GGUF file."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, dequantize

from lifemem_local.core.errors import UserError
from lifemem_local.core.types import Floats
from lifemem_local.models.cache import create_cache_entry
from lifemem_local.models.gguf_file import Tensor, read_gguf, write_gguf
from lifemem_local.models.gguf_metadata import build_model_config, get_architecture_metadata
from lifemem_local.models.gguf_tokenizer import PRE_TOKENIZERS, write_tokenizer
from lifemem_local.models.language_model import (
    CONVERTED_GGUF,
    GGUF_ARCHITECTURES,
    LanguageModel,
    raise_unsupported_model,
)
from lifemem_local.models.ollama import convert_ollama_dialect, is_ollama_dialect
from lifemem_local.models.tensor_layout import from_gguf_layout, get_gguf_names, parse_layer_index

# Newer Qwen3.5 files concatenate two weights that have the same input.
_FUSED_WEIGHTS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


def import_gguf(name: str, file: Path, directory: Path) -> None:
    """Validate `file`, and write its configuration and tokenizer in Hugging Face's format.

    A file in Ollama's dialect is also rewritten as `directory / CONVERTED_GGUF`.
    """
    metadata, tensors = read_gguf(file)
    if metadata.get("general.type", "model") != "model":
        raise UserError(f"{file} is not a model. Set model.name to the base model's GGUF file.")
    if metadata.get("split.count", 1) > 1:
        raise UserError(f"{file} is one part of a model. Join them: `llama-gguf-split --merge`.")
    if needs_conversion := is_ollama_dialect(metadata, tensors):
        metadata, tensors = convert_ollama_dialect(metadata, tensors)
    if feature := _find_unsupported_feature(metadata, tensors):
        raise_unsupported_model(name, feature)
    divisors = tensors.get("rope_freqs.weight")
    try:
        config = build_model_config(metadata, divisors.load() if divisors else None)
    except KeyError as error:
        raise_unsupported_model(name, f"no {error} in its GGUF metadata")
    config["tie_word_embeddings"] = "output.weight" not in tensors
    with create_cache_entry(directory) as temporary_path:
        if temporary_path:
            temporary_path.mkdir()
            write_tokenizer(metadata, temporary_path)
            (temporary_path / "config.json").write_text(json.dumps(config, indent=1))
            if needs_conversion:
                architecture = metadata.pop("general.architecture")
                write_gguf(temporary_path / CONVERTED_GGUF, architecture, metadata, tensors)


def _find_unsupported_feature(metadata: dict[str, Any], tensors: dict[str, Tensor]) -> str | None:
    if metadata.get("general.architecture") not in GGUF_ARCHITECTURES.values():
        return f'the architecture "{metadata.get("general.architecture")}"'
    keys = get_architecture_metadata(metadata)
    if keys.get("expert_count"):
        return "a mixture of experts"
    for key in "attention.head_count", "attention.head_count_kv", "feed_forward_length":
        if isinstance(keys.get(key), list):
            return f"a separate {key} for each layer"
    if keys.get("ssm.v_head_reordered") is False:
        return "value heads in an order that llama.cpp does not read"
    if metadata.get("tokenizer.ggml.pre") not in PRE_TOKENIZERS:
        return f'the tokenizer "{metadata.get("tokenizer.ggml.pre")}"'
    for ggml_type, tensor in {tensor.kind: tensor for tensor in tensors.values()}.items():
        try:
            dequantize(np.atleast_2d(tensor.load())[:1], GGMLQuantizationType[ggml_type])
        except NotImplementedError:
            return f"weights of type {ggml_type}"
    return None


def load_gguf_weights(file: Path, model: LanguageModel) -> dict[str, Tensor]:
    """Return lazily dequantised weights, with Hugging Face's names and layout."""
    stored = read_gguf(file)[1]
    for name in list(stored):
        if parts := next(
            (parts for key, parts in _FUSED_WEIGHTS.items() if f".{key}." in name), None
        ):
            stored |= _split_fused_weight(name, stored.pop(name), parts, model)
    valid_names = {*get_gguf_names(model).values(), "rope_freqs.weight"}
    for name in stored:
        # Extra layers are only for speculative decoding.
        if (
            name not in valid_names
            and (parse_layer_index(name) or 0) < model.config["num_hidden_layers"]
        ):
            raise_unsupported_model(model.name, f'a fused or unknown weight, "{name}"')
    return {
        hf_name: Tensor(
            _get_hf_shape(hf_name, stored[gguf_name]),
            partial(_dequantize_weight, hf_name, stored[gguf_name], model),
        )
        for hf_name, gguf_name in get_gguf_names(model).items()
        if gguf_name in stored
    }


def _split_fused_weight(
    name: str, fused: Tensor, parts: tuple[str, str], model: LanguageModel
) -> dict[str, Tensor]:
    second_row_count = model.config["linear_num_value_heads"]
    if parts[1] == "attn_gate":
        second_row_count *= model.config["linear_value_head_dim"]
    arrays = np.split(fused.load(), [fused.shape[0] - second_row_count])
    return {
        f"blk.{name.split('.')[1]}.{part}.weight": Tensor(
            (len(array), fused.shape[1]), array.view, fused.kind
        )
        for part, array in zip(parts, arrays, strict=True)
    }


def _get_hf_shape(name: str, tensor: Tensor) -> tuple[int, ...]:
    return (tensor.shape[0], 1, tensor.shape[1]) if "conv1d" in name else tensor.shape


def _dequantize_weight(name: str, tensor: Tensor, model: LanguageModel) -> Floats:
    values = dequantize(tensor.load(), GGMLQuantizationType[tensor.kind])
    return from_gguf_layout(name, np.array(values), model)
