"""The models that are known to work, and the parameter count of any model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lifemem_local.core.progress import Progress
from lifemem_local.models.download import find_model_path
from lifemem_local.models.language_model import load_language_model, read_model_config


@dataclass(frozen=True)
class CatalogueEntry:
    name: str
    parameters: float  # Rounded, as in its name or model card.


CATALOGUE = (
    CatalogueEntry("HuggingFaceTB/SmolLM2-135M-Instruct", 135e6),
    CatalogueEntry("HuggingFaceTB/SmolLM2-360M-Instruct", 360e6),
    CatalogueEntry("Qwen/Qwen2.5-0.5B-Instruct", 0.5e9),
    CatalogueEntry("Qwen/Qwen3-0.6B", 0.6e9),
    CatalogueEntry("HuggingFaceTB/SmolLM2-1.7B-Instruct", 1.7e9),
    CatalogueEntry("mistralai/Ministral-3-3B-Instruct-2512", 3.4e9),
    CatalogueEntry("Qwen/Qwen3-4B", 4e9),
    CatalogueEntry("Qwen/Qwen3.5-4B", 4e9),
    CatalogueEntry("meta-llama/Llama-3.1-8B-Instruct", 8e9),
    CatalogueEntry("mistralai/Ministral-3-8B-Instruct-2512", 8.4e9),
    CatalogueEntry("Qwen/Qwen3.5-9B", 9e9),
)
# Smallest first. Only the last reads its memories reliably: see benchmarks/typed_lives.py.
RECOMMENDED_MODELS = tuple(entry for entry in CATALOGUE if "/SmolLM2-" in entry.name)


def get_parameter_count(name: str) -> float | None:
    """Count without loading or downloading. None for an absent model outside the catalogue."""
    path = find_model_path(name)
    if path is None:
        return next((entry.parameters for entry in CATALOGUE if entry.name == name), None)
    if path.is_dir():  # Not through `load_language_model`, which would hash the weights.
        return count_parameters(read_model_config(name, path))
    return count_parameters(load_language_model(name, Progress()).config)


def count_parameters(config: Mapping[str, Any]) -> int:
    """Recurrent layers are counted as attention layers, which is close enough for estimates."""
    heads = config["num_attention_heads"] + config["num_key_value_heads"]
    layer_size = 2 * heads * config["head_dim"] + 3 * config["intermediate_size"]
    embedding_rows = config["vocab_size"] * (1 if config["tie_word_embeddings"] else 2)
    return config["hidden_size"] * (config["num_hidden_layers"] * layer_size + embedding_rows)
