"""A model's dimensions and rotary position embedding, read from `LanguageModel.config`."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from lifemem_local.core.types import Floats, Ints


class Architecture:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config
        self.layer_count: int = config["num_hidden_layers"]
        self.hidden_size: int = config["hidden_size"]
        self.mlp_size: int = config["intermediate_size"]
        self.head_count: int = config["num_attention_heads"]
        self.kv_head_count: int = config["num_key_value_heads"]
        self.head_size: int = config["head_dim"]
        self.is_hybrid: bool = config["model_type"].startswith("qwen3_5")
        self._rope: Mapping[str, Any] = config["rope_parameters"]

    def is_recurrent(self, layer: int) -> bool:
        """Whether `layer` uses a gated delta rule instead of attention."""
        return self.is_hybrid and self.config["layer_types"][layer] == "linear_attention"

    def get_projection_shapes(
        self, kinds: Collection[str], first_layer: int = 0
    ) -> dict[str, tuple[int, int]]:
        """Return (outputs, inputs) by module name, for `kinds` such as "q_proj"."""
        query_size, kv_size = self.head_count * self.head_size, self.kv_head_count * self.head_size
        attention = {  # A hybrid model's q_proj also computes an output gate.
            "self_attn.q_proj": (query_size * (2 if self.is_hybrid else 1), self.hidden_size),
            "self_attn.k_proj": (kv_size, self.hidden_size),
            "self_attn.v_proj": (kv_size, self.hidden_size),
            "self_attn.o_proj": (self.hidden_size, query_size),
        }
        mlp = {
            "mlp.gate_proj": (self.mlp_size, self.hidden_size),
            "mlp.up_proj": (self.mlp_size, self.hidden_size),
            "mlp.down_proj": (self.hidden_size, self.mlp_size),
        }
        return {
            f"model.layers.{layer}.{name}": shape
            for layer in range(first_layer, self.layer_count)
            for name, shape in (mlp if self.is_recurrent(layer) else attention | mlp).items()
            if name.partition(".")[2] in kinds
        }

    def compute_rope_tables(self, positions: Ints) -> tuple[Floats, Floats]:
        """Return the `cos` and `sin` arguments of `Backend.rotate`."""
        frequencies, gain = self._compute_frequencies()
        angles = positions[..., None] * frequencies
        cos, sin = gain * np.cos(angles), gain * np.sin(angles)
        return np.concatenate([cos, cos], axis=-1), np.concatenate([-sin, sin], axis=-1)

    def compute_query_gain(self, positions: Ints) -> Floats:
        """Return Ministral's query scale, which exceeds 1 beyond its original context length."""
        context_length = self._rope.get("original_max_position_embeddings", math.inf)
        beta = self._rope.get("llama_4_scaling_beta") or 0
        return 1 + beta * np.log1p(positions // context_length)[..., None]

    def _compute_frequencies(self) -> tuple[Floats, float]:
        """Return the rotary frequencies and the attention gain, after Llama 3 or YaRN scaling."""
        rope, theta = self._rope, self._rope["rope_theta"]
        rotary_size = int(self.head_size * rope.get("partial_rotary_factor", 1))
        pairs = np.arange(rotary_size // 2)
        unscaled = theta ** (-2 * pairs / rotary_size)
        if rope["rope_type"] == "default":
            return unscaled, 1
        factor, gain = rope["factor"], 1.0
        length = rope.get(
            "original_max_position_embeddings", self.config["max_position_embeddings"]
        )
        if rope["rope_type"] == "llama3":
            bounds = rope["low_freq_factor"], rope["high_freq_factor"]
            ramp = np.interp(length * unscaled / math.tau, bounds, (1, 0))
        else:
            turns = np.array([rope.get("beta_fast") or 32, rope.get("beta_slow") or 1])
            low, high = rotary_size * np.log(length / (turns * math.tau)) / (2 * math.log(theta))
            low, high = max(math.floor(low), 0), min(math.ceil(high), rotary_size - 1)
            ramp = np.clip((pairs - low) / (high - low or 0.001), 0, 1)
            slope = 0.1 * math.log(max(factor, 1))
            mscales = rope.get("mscale", 0), rope.get("mscale_all_dim", 0)
            mscale, mscale_all = mscales if all(mscales) else (1, 0)
            gain = rope.get("attention_factor") or (1 + slope * mscale) / (1 + slope * mscale_all)
        return unscaled * (1 - ramp + ramp / factor), gain
