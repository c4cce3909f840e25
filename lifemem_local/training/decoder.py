"""The transformer layers of every supported model family, with LoRA, on either back end."""

from collections.abc import Mapping
from typing import Protocol

from lifemem_local.training.backend import Array, Backend


class TokenMixer(Protocol):
    """Combines tokens with earlier ones. Arrays are [tokens, heads, size] or [tokens, size]."""

    def attend(self, layer: int, queries: Array, keys: Array, values: Array) -> Array:
        """Apply the rotary embedding to `queries` and `keys`, then compute attention."""

    def gather_window(self, layer: int, inputs: Array, length: int) -> list[Array]:
        """Return the inputs at each token's last `length` positions, oldest first."""

    def apply_delta_rule(
        self, layer: int, queries: Array, keys: Array, values: Array, beta: Array, log_decay: Array
    ) -> Array:
        """Apply the gated delta rule. `beta` and `log_decay` are [tokens, heads]."""


class Decoder:
    """Adds `B diag(scale) A` to each projection in `factors`. `scale` may differ by token."""

    def __init__(
        self,
        backend: Backend,
        mixer: TokenMixer,
        factors: Mapping[str, tuple[Array, Array]],
        scale: Array = 1.0,
    ) -> None:
        self._backend, self._architecture = backend, backend.architecture
        self._mixer, self._factors, self._scale = mixer, factors, scale

    def run_layers(self, states: Array, layers: range, output_rows: Array | None = None) -> Array:
        """Return the [tokens, hidden_size] states after `layers`, at `output_rows` if given."""
        backend = self._backend
        for layer in layers:
            name = f"model.layers.{layer}"
            is_recurrent = self._architecture.is_recurrent(layer)
            mix_tokens = self._run_delta_net if is_recurrent else self._run_attention
            states = states + mix_tokens(layer, self._normalize(f"{name}.input_layernorm", states))
            if output_rows is not None and layer == layers[-1]:
                states = backend.take(states, output_rows)
            inputs = self._normalize(f"{name}.post_attention_layernorm", states)
            gate = self._project(f"{name}.mlp.gate_proj", inputs)
            hidden = backend.apply_swiglu(gate, self._project(f"{name}.mlp.up_proj", inputs))
            states = states + self._project(f"{name}.mlp.down_proj", hidden)
        return states

    def _project(self, name: str, inputs: Array) -> Array:
        outputs = self._backend.apply_linear(name, inputs)
        if name not in self._factors:
            return outputs
        a, b_transposed = self._factors[name]
        return self._backend.add_product(outputs, (inputs @ a.T) * self._scale, b_transposed)

    def _normalize(self, name: str, inputs: Array) -> Array:
        backend, weight = self._backend, self._backend.get_weight(f"{name}.weight")
        return inputs if weight is None else backend.apply_rms_norm(inputs, weight, backend.dtype)

    def _run_attention(self, layer: int, inputs: Array) -> Array:
        name, architecture = f"model.layers.{layer}.self_attn", self._architecture
        query_shape = len(inputs), architecture.head_count, -1
        kv_shape = len(inputs), architecture.kv_head_count, -1
        queries = self._project(f"{name}.q_proj", inputs).reshape(query_shape)
        keys = self._project(f"{name}.k_proj", inputs).reshape(kv_shape)
        values = self._project(f"{name}.v_proj", inputs).reshape(kv_shape)
        if architecture.is_hybrid:
            queries, gate = self._backend.split(queries, [architecture.head_size] * 2)
        queries = self._normalize(f"{name}.q_norm", queries)
        outputs = self._mixer.attend(
            layer, queries, self._normalize(f"{name}.k_norm", keys), values
        )
        if architecture.is_hybrid:
            outputs = outputs * self._backend.xp.sigmoid(gate)
        return self._project(f"{name}.o_proj", outputs.reshape(len(inputs), -1))

    def _run_delta_net(self, layer: int, inputs: Array) -> Array:
        backend, xp, config = self._backend, self._backend.xp, self._architecture.config
        name, token_count = f"model.layers.{layer}.linear_attn", len(inputs)
        heads, key_heads = config["linear_num_value_heads"], config["linear_num_key_heads"]
        size = config["linear_key_head_dim"]

        def project(part: str) -> Array:
            return backend.cast(backend.apply_linear(f"{name}.in_proj_{part}", inputs), xp.float32)

        def normalize_heads(flat: Array) -> Array:
            split = flat.reshape(token_count, key_heads, 1, size)
            unit = split * xp.rsqrt((split * split).sum(axis=-1, keepdims=True) + 1e-6)
            return xp.tile(unit, (1, 1, heads // key_heads, 1)).reshape(token_count, heads, size)

        qkv = project("qkv")
        kernel = xp.reshape(backend.get_weight(f"{name}.conv1d.weight"), (qkv.shape[1], -1)).T
        window = self._mixer.gather_window(layer, qkv, kernel.shape[0])
        convolved: Array = sum(shifted * kernel[tap] for tap, shifted in enumerate(window))
        sizes = key_heads * size, key_heads * size, heads * config["linear_value_head_dim"]
        queries, keys, values = backend.split(convolved * xp.sigmoid(convolved), sizes)
        time_step = project("a") + backend.get_weight(f"{name}.dt_bias")
        outputs = self._mixer.apply_delta_rule(
            layer,
            normalize_heads(queries) * size**-0.5,
            normalize_heads(keys),
            values.reshape(token_count, heads, -1),
            beta=xp.sigmoid(project("b")),
            log_decay=-xp.exp(backend.get_weight(f"{name}.A_log"))
            * xp.logaddexp(time_step, xp.zeros_like(time_step)),
        )
        outputs = self._normalize(f"{name}.norm", outputs).reshape(token_count, -1)
        gate = backend.apply_linear(f"{name}.in_proj_z", inputs)
        return backend.apply_linear(f"{name}.out_proj", backend.apply_swiglu(gate, outputs))
