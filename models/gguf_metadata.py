"""Converts a Hugging Face model configuration to GGUF metadata, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lifemem_local.core.types import Floats
from lifemem_local.models.language_model import GGUF_ARCHITECTURES, LanguageModel

_SIZE_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
_ROPE_KEYS = {
    "rope_theta": "rope.freq_base",
    "factor": "rope.scaling.factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "llama_4_scaling_beta": "attention.temperature_scale",
}
_ORIGINAL_CONTEXT_KEY = "rope.scaling.original_context_length"
RECURRENT_LAYERS_KEY = "attention.recurrent_layers"


def build_model_metadata(model: LanguageModel) -> dict[str, Any]:
    config, rope = model.config, model.config["rope_parameters"]
    keys = {gguf_key: config[hf_key] for hf_key, gguf_key in _SIZE_KEYS.items() if hf_key in config}
    keys["attention.value_length"] = config["head_dim"]
    keys["rope.dimension_count"] = int(config["head_dim"] * rope.get("partial_rotary_factor", 1))
    keys["rope.freq_base"] = float(rope["rope_theta"])
    if rope["rope_type"] == "yarn":
        keys |= {
            gguf_key: float(rope[hf_key])
            for hf_key, gguf_key in _ROPE_KEYS.items()
            if hf_key in rope
        }
        keys["rope.scaling.type"] = "yarn"
        keys[_ORIGINAL_CONTEXT_KEY] = rope["original_max_position_embeddings"]
    if model.is_hybrid:
        recurrent = [layer_type == "linear_attention" for layer_type in config["layer_types"]]
        keys[RECURRENT_LAYERS_KEY] = recurrent
        keys["full_attention_interval"] = recurrent.index(False) + 1  # For older readers.
        keys["ssm.inner_size"] = config["linear_value_head_dim"] * config["linear_num_value_heads"]
        keys["rope.dimension_sections"] = [*rope.get("mrope_section", (11, 11, 10)), 0][:4]
    return {f"{model.architecture}.{key}": value for key, value in keys.items()}


def get_architecture_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries whose keys have the architecture's prefix, with the prefix removed."""
    prefix = f"{metadata['general.architecture']}."
    return {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}


def build_model_config(metadata: Mapping[str, Any], rope_divisors: Floats | None) -> dict[str, Any]:
    keys = get_architecture_metadata(metadata)
    family = {gguf_key: hf_key for hf_key, gguf_key in GGUF_ARCHITECTURES.items()}[
        metadata["general.architecture"]
    ]
    config = {hf_key: keys[gguf_key] for hf_key, gguf_key in _SIZE_KEYS.items() if gguf_key in keys}
    config |= {"model_type": family, "hidden_act": "silu", "dtype": "bfloat16"}
    config["vocab_size"] = len(metadata["tokenizer.ggml.tokens"])
    config["num_hidden_layers"] -= keys.get("nextn_predict_layers", 0)  # Speculative decoding.
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    rope = {hf_key: keys[gguf_key] for hf_key, gguf_key in _ROPE_KEYS.items() if gguf_key in keys}
    rope["rope_type"] = keys.get("rope.scaling.type", "none").replace("none", "default")
    if rope["rope_type"] == "yarn":
        rope["original_max_position_embeddings"] = keys[_ORIGINAL_CONTEXT_KEY]
        if "mscale_all_dim" in rope:
            rope["mscale"] = 1.0
    if rope_divisors is not None:
        rope = _infer_llama3_rope(rope["rope_theta"], rope_divisors)
    if "ssm.inner_size" in keys:
        recurrent = keys.get(RECURRENT_LAYERS_KEY, [])[: config["num_hidden_layers"]]
        config["layer_types"] = [
            "linear_attention" if flag else "full_attention" for flag in recurrent
        ]
        config["full_attention_interval"] = keys.get("full_attention_interval", 4)
        config["linear_value_head_dim"] = keys["ssm.inner_size"] // keys["ssm.time_step_rank"]
        rope["partial_rotary_factor"] = keys["rope.dimension_count"] / config["head_dim"]
        rope |= {"mrope_section": keys["rope.dimension_sections"][:3], "mrope_interleaved": True}
    return config | {"rope_parameters": rope}


def compute_llama3_divisors(rope: Mapping[str, Any], head_size: int) -> Floats:
    """Return Llama 3.1's divisor for each rotary frequency, which GGUF stores as a tensor."""
    frequencies = rope["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    unscaled_weight = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
    return (1 / (unscaled_weight + (1 - unscaled_weight) / rope["factor"])).astype(np.float32)


def _infer_llama3_rope(theta: float, divisors: Floats) -> dict[str, Any]:
    """Search for the `rope_parameters` that give `divisors`, since GGUF does not store them."""
    rope = {"rope_type": "llama3", "rope_theta": theta, "factor": float(divisors.max())}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    for power in range(6, 18):
        rope["original_max_position_embeddings"] = 2**power
        if np.allclose(compute_llama3_divisors(rope, 2 * len(divisors)), divisors, rtol=1e-3):
            return rope
    return rope | {"rope_type": "custom"}
