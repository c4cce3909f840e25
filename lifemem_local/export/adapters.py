"""Writes one respondent's adapter in the GGUF, PEFT or mlx-lm format."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from lifemem_local.core.errors import UserError
from lifemem_local.core.files import write_atomically
from lifemem_local.core.progress import Progress
from lifemem_local.core.types import Floats, Lora
from lifemem_local.inference.adapter_file import get_lora_rank, write_adapter
from lifemem_local.models.download import read_json
from lifemem_local.models.language_model import LanguageModel
from lifemem_local.models.weights import get_training_directory
from lifemem_local.prompts import ChatTokenizer

ADAPTER_SUFFIXES = {"gguf": ".gguf", "peft": "-peft", "mlx": "-mlx"}


def write_adapter_export(
    lora: Lora, model: LanguageModel, adapter_format: str, stem: Path, progress: Progress
) -> Path:
    """Write a file for "gguf", or a directory for "peft" and "mlx", and return its path."""
    path = stem.with_name(stem.name + ADAPTER_SUFFIXES[adapter_format])
    if adapter_format == "gguf":
        write_adapter(lora, model, path)
        return path
    if adapter_format == "mlx" and lora.answer_only:
        raise UserError(
            "This adapter is active only at the answer, which mlx-lm's format cannot express, so "
            "it would answer differently there. Export it as gguf or peft."
        )
    # mlx-lm loads a multimodal checkpoint as published. PEFT needs the extracted text model.
    is_published = adapter_format == "mlx" and not model.gguf
    model_directory = model.path if is_published else get_training_directory(model, progress)
    is_hub_model = model_directory == model.path and not Path(model.name).exists()
    write = _write_peft if adapter_format == "peft" else _write_mlx
    write(lora, model, model.name if is_hub_model else str(model_directory), path)
    return path


def _write_peft(lora: Lora, model: LanguageModel, base_model: str, directory: Path) -> None:
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": get_lora_rank(lora),
        "lora_alpha": lora.scale * get_lora_rank(lora),
        "target_modules": sorted(lora.a),
        "inference_mode": True,
    }
    if lora.answer_only:
        config["alora_invocation_tokens"] = [ChatTokenizer(model).last_prompt_token]
    tensors = {
        f"base_model.model.{module}.lora_{factor}.weight": matrix
        for factor, matrices in (("A", lora.a), ("B", lora.b))
        for module, matrix in matrices.items()
    }
    _write_directory(directory, "adapter_model.safetensors", tensors, config)


def _write_mlx(lora: Lora, model: LanguageModel, base_model: str, directory: Path) -> None:
    """mlx-lm adapts each key in every layer. In a layer without stored weights, B stays zero."""
    keys = sorted({module.split(".", 3)[3] for module in lora.a})
    config = {
        "fine_tune_type": "lora",
        "model": base_model,
        "num_layers": model.config["num_hidden_layers"],
        "lora_parameters": {
            "rank": get_lora_rank(lora),
            "scale": lora.scale,
            "dropout": 0,
            "keys": keys,
        },
    }
    is_multimodal = model.is_hybrid or "text_config" in read_json(model.path / "config.json")
    prefix = "language_model." if is_multimodal else ""
    tensors = {
        f"{prefix}{module}.lora_{factor}": matrix.T
        for factor, matrices in (("a", lora.a), ("b", lora.b))
        for module, matrix in matrices.items()
    }
    _write_directory(directory, "adapters.safetensors", tensors, config)


def _write_directory(
    directory: Path, file_name: str, tensors: dict[str, Floats], config: dict[str, Any]
) -> None:
    arrays = {name: np.ascontiguousarray(matrix, np.float32) for name, matrix in tensors.items()}
    with write_atomically(directory / file_name) as temporary_path:
        temporary_path.write_bytes(save(arrays))
    with write_atomically(directory / "adapter_config.json") as temporary_path:
        temporary_path.write_text(json.dumps(config, indent=1))
