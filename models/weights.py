"""Reads a language model's weights under Hugging Face names, from safetensors or GGUF."""

import json
import math
import re
import shutil
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from safetensors.numpy import save

from lifemem_local.core.errors import UserError
from lifemem_local.core.progress import Progress
from lifemem_local.core.types import Floats
from lifemem_local.models.cache import create_cache_entry, get_conversion_directory
from lifemem_local.models.download import list_weight_files, read_json
from lifemem_local.models.gguf_file import Tensor
from lifemem_local.models.gguf_import import load_gguf_weights
from lifemem_local.models.language_model import LanguageModel, raise_unsupported_model
from lifemem_local.models.tensor_layout import get_gguf_names, has_unit_offset, parse_layer_index

NUMPY_DTYPES = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
}


def load_weights(model: LanguageModel) -> dict[str, Tensor]:
    """Return lazy float32 text weights, by names such as "model.layers.3.mlp.up_proj.weight"."""
    if model.gguf:
        return load_gguf_weights(model.gguf, model)
    stored = _read_text_tensors(model)
    quantization = _read_quantization(model)
    weights = {}
    for name in filter(stored.__contains__, get_gguf_names(model)):
        tensor, module = stored[name], name.removesuffix(".weight")
        if tensor.dtype == "U32" and f"{module}.biases" in stored and "bits" in quantization:
            scales, biases = stored[f"{module}.scales"], stored[f"{module}.biases"]
            group_size = (quantization.get(module) or quantization).get("group_size", 64)
            shape = scales.shape[0], scales.shape[1] * group_size
            weights[name] = Tensor(shape, partial(_load_mlx_weight, tensor, scales, biases, shape))
        elif tensor.dtype in NUMPY_DTYPES:
            load = partial(_load_weight, tensor, stored.get(f"{name}_scale_inv"))
            weights[name] = Tensor(tensor.shape, load)
        else:
            raise_unsupported_model(model.name, f'the weight "{name}" in the type {tensor.dtype}')
    if _has_mlx_layout(stored):
        return {name: _undo_mlx_layout(name, weight, model) for name, weight in weights.items()}
    return weights


def count_stored_parameters(directory: Path) -> int:
    """Count the values in the safetensors files of any model, reading only their headers."""
    tensors = (t for file in list_weight_files(directory) for t in _read_safetensors(file).values())
    return sum(math.prod(tensor.shape) for tensor in tensors)


def _strip_multimodal_prefix(name: str) -> str:
    return re.sub(r"^(model\.)?language_model\.", r"\1", name)


def get_training_directory(model: LanguageModel, progress: Progress) -> Path:
    """Return a directory with a plain text model, converting any other format once."""
    if not (
        model.gguf
        or "text_config" in read_json(model.path / "config.json")
        or _read_quantization(model)
        or _has_mlx_layout(_read_text_tensors(model))
    ):
        return model.path
    directory = get_conversion_directory(model.content_hash) / "text"
    with create_cache_entry(directory) as temporary_path:
        if temporary_path:
            temporary_path.mkdir()
            _write_text_model(model, temporary_path, progress)
    return directory


def _write_text_model(model: LanguageModel, directory: Path, progress: Progress) -> None:
    weights = load_weights(model)
    shards: dict[str, str] = {}
    with progress.stage("Unpacking the model", len(weights)) as advance:
        for shard_index, (_, names) in enumerate(groupby(weights, key=parse_layer_index)):
            shard = {name: _to_storage_dtype(weights[name].load()) for name in names}
            file = f"model-{shard_index:05}.safetensors"
            (directory / file).write_bytes(save(shard, metadata={"format": "pt"}))
            shards |= dict.fromkeys(shard, file)
            advance(len(shard))
    index = {"metadata": {}, "weight_map": shards}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    (directory / "config.json").write_text(json.dumps(model.config, indent=1))
    for file_name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        if (model.path / file_name).is_file():
            shutil.copyfile(model.path / file_name, directory / file_name)


def _to_storage_dtype(weight: Floats) -> np.ndarray:
    return np.ascontiguousarray(weight, ml_dtypes.bfloat16 if weight.ndim > 1 else np.float32)


def _read_safetensors(file: Path) -> dict[str, LocalTensor]:
    try:
        tensors = SafetensorsLocal(file).tensors
        ranges = [tensor.data_range for tensor in tensors.values()]
        if max(span.offset + span.size for span in ranges) > file.stat().st_size:
            raise ValueError("it is truncated")
    except ValueError as error:
        raise UserError(f"{file} cannot be read ({error}). Get the model again.") from error
    return tensors


def _load_weight(tensor: LocalTensor, scales: LocalTensor | None) -> Floats:
    stored = tensor.mmap_bytes().view(NUMPY_DTYPES[tensor.dtype])
    weight = np.array(stored, dtype=np.float32).reshape(tensor.shape)
    if scales is not None:  # FP8 weights have one scale per tensor or per block.
        grid = np.atleast_2d(_load_weight(scales, None))
        blocks = weight.reshape(len(grid), -1, grid.shape[1], weight.shape[1] // grid.shape[1])
        blocks *= grid[:, None, :, None]
    return weight


def _read_text_tensors(model: LanguageModel) -> dict[str, LocalTensor]:
    tensors = {
        _strip_multimodal_prefix(name): tensor
        for file in list_weight_files(model.path)
        for name, tensor in _read_safetensors(file).items()
    }
    if model.config["tie_word_embeddings"]:
        tensors.pop("lm_head.weight", None)
    return tensors


def _read_quantization(model: LanguageModel) -> dict[str, Any]:
    """Return config.json's quantization entry, in which MLX may override single modules."""
    config = read_json(model.path / "config.json")
    quantization = config.get("quantization") or config.get("quantization_config") or {}
    return {_strip_multimodal_prefix(key): value for key, value in quantization.items()}


def _load_mlx_weight(
    packed: LocalTensor, scales: LocalTensor, biases: LocalTensor, shape: tuple[int, int]
) -> Floats:
    """Dequantise `level * scale + bias`. Each row is a little-endian stream of unsigned levels."""
    row_count, column_count = shape
    bits = 32 * packed.shape[1] // column_count
    octets = packed.mmap_bytes().reshape(-1, bits)  # Any `bits` bytes hold eight levels.
    weight = np.empty((len(octets), 8), np.float32)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        levels = octets[:, byte] >> shift
        if shift + bits > 8:
            levels |= octets[:, byte + 1] << (8 - shift)
        weight[:, index] = levels & (2**bits - 1)
    groups = weight.reshape(row_count, scales.shape[1], -1)
    groups *= _load_weight(scales, None)[..., None]
    groups += _load_weight(biases, None)[..., None]
    return weight.reshape(shape)


def _has_mlx_layout(tensors: dict[str, LocalTensor]) -> bool:
    """mlx-lm saves Qwen3.5 with convolutions as [channels, kernel, 1], and 1 added to its norms."""
    return any(name.endswith("conv1d.weight") and t.shape[-1] == 1 for name, t in tensors.items())


def _undo_mlx_layout(name: str, weight: Tensor, model: LanguageModel) -> Tensor:
    if name.endswith("conv1d.weight"):
        return Tensor((weight.shape[0], 1, weight.shape[1]), lambda: weight.load().swapaxes(1, 2))
    if has_unit_offset(name, model):
        return Tensor(weight.shape, lambda: weight.load() - 1)
    return weight
