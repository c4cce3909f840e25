"""Converts the base model to the GGUF files that llama.cpp serves."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, dequantize

from lifemem_local.core.progress import Progress
from lifemem_local.models.gguf_file import Tensor, read_gguf, write_gguf
from lifemem_local.models.gguf_metadata import (
    RECURRENT_LAYERS_KEY,
    build_model_metadata,
    compute_llama3_divisors,
    get_architecture_metadata,
)
from lifemem_local.models.gguf_tokenizer import build_tokenizer_metadata
from lifemem_local.models.language_model import LanguageModel
from lifemem_local.models.tensor_layout import (
    get_gguf_names,
    parse_layer_index,
    renumber_layer,
    to_gguf_layout,
)
from lifemem_local.models.weights import NUMPY_DTYPES, load_weights

ALIGNMENT = {"general.alignment": 64}  # At the usual 32, a vector load may span two cache lines.


def convert_to_gguf(
    model: LanguageModel,
    quantization: str,
    path: Path,
    quantize: Callable[[Path, Path], None],
    progress: Progress,
) -> None:
    """Write `model` to `path`. `quantize(source, target)` calls llama.cpp in the worker process."""
    kind = quantization if quantization in NUMPY_DTYPES else "BF16"
    tensors = {
        get_gguf_names(model)[name]: _convert_tensor(name, weight, kind, model)
        for name, weight in load_weights(model).items()
    }
    if (rope := model.config["rope_parameters"])["rope_type"] == "llama3":
        tensors["rope_freqs.weight"] = Tensor.of(
            compute_llama3_divisors(rope, model.config["head_dim"])
        )
    metadata = (
        {"general.type": "model"} | build_model_metadata(model) | build_tokenizer_metadata(model)
    )
    unquantized_path = path if kind == quantization else path.with_name("unquantised.gguf")
    with progress.stage("Converting the model, once", len(tensors) + 1) as advance:
        write_gguf(unquantized_path, model.architecture, metadata, tensors, advance)
        if unquantized_path != path:
            quantize(unquantized_path, path)
        advance(1)


def _convert_tensor(name: str, weight: Tensor, kind: str, model: LanguageModel) -> Tensor:
    if len(weight.shape) != 2:  # Norms, biases and convolutions stay exact.
        kind = "F32"
    shape = weight.shape[::2] if len(weight.shape) == 3 else weight.shape
    return Tensor(shape, partial(_load_converted, name, weight, kind, model), kind)


def _load_converted(name: str, weight: Tensor, kind: str, model: LanguageModel) -> np.ndarray:
    return to_gguf_layout(name, weight.load(), model).astype(NUMPY_DTYPES[kind], copy=False)


def dequantize_to_bf16(source: Path, path: Path, progress: Progress) -> None:
    """Copy the Q8_0 model at `source` to `path`, with its values stored as bfloat16."""
    metadata, tensors = read_gguf(source)
    copied = {key: metadata[key] for key in metadata if not key.startswith(("GGUF.", "general."))}
    for name, tensor in tensors.items():
        if tensor.kind == "Q8_0":
            tensors[name] = Tensor(tensor.shape, partial(_load_as_bf16, tensor), "BF16")
    with progress.stage("Converting the model to bfloat16, once", len(tensors)) as advance:
        write_gguf(path, metadata["general.architecture"], copied | ALIGNMENT, tensors, advance)


def _load_as_bf16(tensor: Tensor) -> np.ndarray:
    return dequantize(tensor.load(), GGMLQuantizationType.Q8_0).astype(NUMPY_DTYPES["BF16"])


def extract_top_layers(
    source: Path, model: LanguageModel, first_layer: int, letters: Sequence[int], path: Path
) -> None:
    """Write a model of the layers from `first_layer` up, whose vocabulary is only `letters`."""
    metadata, tensors = read_gguf(source)
    layers = model.config["num_hidden_layers"]
    head = tensors.get("output.weight", tensors["token_embd.weight"])
    letter_rows = head.load()[list(letters)]
    top = {"token_embd.weight": Tensor((len(letters), head.shape[1]), letter_rows.view, head.kind)}
    for name, tensor in tensors.items():
        if (layer := parse_layer_index(name)) is not None and first_layer <= layer < layers:
            top[renumber_layer(name, first_layer)] = tensor
        elif name in ("output_norm.weight", "rope_freqs.weight"):
            top[name] = tensor
    keys = get_architecture_metadata(metadata) | {
        "block_count": layers - first_layer,
        "vocab_size": len(letters),
    }
    keys.pop("nextn_predict_layers", None)
    if model.is_hybrid:
        keys[RECURRENT_LAYERS_KEY] = [
            kind != "full_attention" for kind in model.config["layer_types"][first_layer:]
        ]
    prefixed = {f"{model.architecture}.{key}": value for key, value in keys.items()}
    write_gguf(
        path, model.architecture, prefixed | ALIGNMENT | {"tokenizer.ggml.model": "none"}, top
    )
