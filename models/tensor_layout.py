"""Maps weight names and layouts between Hugging Face and llama.cpp."""

import re
from functools import cache

import numpy as np

from lifemem_local.core.types import Floats, Ints
from lifemem_local.models.language_model import LanguageModel

_TOP_LEVEL_NAMES = {
    "model.embed_tokens.weight": "token_embd.weight",
    "model.norm.weight": "output_norm.weight",
    "lm_head.weight": "output.weight",
}
_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_HYBRID_LAYER_NAMES = _LAYER_NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}


def parse_layer_index(name: str) -> int | None:
    """Return the layer in a Hugging Face or GGUF weight name, if it has one."""
    match = re.match(r"(?:model\.layers|blk)\.(\d+)\.", name)
    return int(match[1]) if match else None


def renumber_layer(name: str, first_layer: int) -> str:
    """Return the weight's name in a model whose layer 0 is `first_layer`."""
    layer = parse_layer_index(name) or 0
    return name.replace(f".{layer}.", f".{layer - first_layer}.", 1)


@cache
def get_gguf_names(model: LanguageModel) -> dict[str, str]:
    """Map each Hugging Face weight name that `model` may have to its GGUF name."""
    parts = {
        f"{hf_name}.{suffix}": f"{gguf_name}.{suffix}"
        for hf_name, gguf_name in (_HYBRID_LAYER_NAMES if model.is_hybrid else _LAYER_NAMES).items()
        for suffix in ("weight", "bias")
    } | {"linear_attn.A_log": "ssm_a", "linear_attn.dt_bias": "ssm_dt.bias"}
    return _TOP_LEVEL_NAMES | {
        f"model.layers.{layer}.{hf_name}": f"blk.{layer}.{gguf_name}"
        for layer in range(model.config["num_hidden_layers"])
        for hf_name, gguf_name in parts.items()
    }


def to_gguf_layout(name: str, weight: Floats, model: LanguageModel) -> Floats:
    """Rearrange the weight with Hugging Face name `name`, or the B matrix of a LoRA on it."""
    if (permutation := _get_permutation(name, model)) is not None:
        weight = weight.take(permutation, axis=_get_permuted_axis(name))
    if name.endswith("A_log"):
        return -np.exp(weight)
    if name.endswith("conv1d.weight"):
        return weight[:, 0]
    return weight + 1 if has_unit_offset(name, model) else weight


def from_gguf_layout(name: str, weight: Floats, model: LanguageModel) -> Floats:
    if (permutation := _get_permutation(name, model)) is not None:
        weight = weight.take(np.argsort(permutation), axis=_get_permuted_axis(name))
    if name.endswith("A_log"):
        return np.log(-weight)
    if name.endswith("conv1d.weight"):
        return weight[:, None]
    return weight - 1 if has_unit_offset(name, model) else weight


def has_unit_offset(name: str, model: LanguageModel) -> bool:
    """Whether Hugging Face stores this norm's weight as its difference from 1."""
    return model.is_hybrid and name.endswith("norm.weight") and "linear_attn" not in name


def _get_permuted_axis(name: str) -> int:
    return int("out_proj" in name)


@cache
def _get_permutation(name: str, model: LanguageModel) -> Ints | None:
    config = model.config
    if model.architecture in ("llama", "mistral3") and re.search(r"\.[qk]_proj\.", name):
        # Rotary pairs are adjacent in llama.cpp, and half a head apart in Hugging Face.
        heads = config["num_attention_heads" if ".q_proj." in name else "num_key_value_heads"]
        return _build_transpose_permutation(heads, 2, config["head_dim"] // 2, 1)
    if "linear_attn" not in name or name.endswith("norm.weight"):
        return None
    # Value heads cycle through the key heads in llama.cpp, and are grouped by them in Hugging Face.
    key_heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    is_per_head = re.search(r"in_proj_[ab]\.|A_log|dt_bias", name)
    permutation = _build_transpose_permutation(
        1,
        key_heads,
        value_heads // key_heads,
        1 if is_per_head else config["linear_value_head_dim"],
    )
    offset = 2 * key_heads * config["linear_key_head_dim"] if re.search("qkv|conv1d", name) else 0
    return np.concatenate([np.arange(offset), offset + permutation])


def _build_transpose_permutation(*shape: int) -> Ints:
    return np.arange(np.prod(shape)).reshape(shape).swapaxes(1, 2).ravel()
