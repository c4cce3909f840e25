"""Caches prompts' frozen activations, so that each training answer costs a single token."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from lifemem_local.core.types import Ints
from lifemem_local.training.backend import Array, Backend
from lifemem_local.training.decoder import Decoder
from lifemem_local.training.packing import pack_sequences
from lifemem_local.training.tree_attention import (
    MASK_VALUE,
    RotaryEmbedding,
    TreeMixer,
    choose_pack_size,
    group_by_kv_head,
    ungroup_heads,
)


class PromptCache:
    """Each prompt's last hidden state on entering `layers`, and its KV cache within them."""

    def __init__(self, backend: Backend, prompts: Sequence[Sequence[int]], layers: range) -> None:
        self.backend = backend
        self.lengths = np.array([len(prompt) - 1 for prompt in prompts])
        self.rows = np.zeros((len(prompts), self.lengths.max()), dtype=np.int64)  # Left-padded.
        chunks: dict[tuple[int, str], list[Array]] = defaultdict(list)
        states, order, offset = [], [], 0
        for pack in pack_sequences(prompts, choose_pack_size(backend)):
            mixer = TreeMixer(backend, pack, cached_layers=layers)
            decoder = Decoder(backend, mixer, {})
            embeddings = backend.get_token_rows("model.embed_tokens", pack.tokens)
            lower_states = decoder.run_layers(embeddings, range(layers[0]))
            decoder.run_layers(lower_states, layers)
            last_two = backend.from_numpy([path[-2:] for path in pack.paths.values()])
            states.append(lower_states[last_two[:, 1]])
            for (layer, name), array in mixer.cache.items():
                chunks[layer, name].append(array[last_two[:, 0]] if name == "window" else array)
            for index, path in pack.paths.items():
                self.rows[index, 1 - len(path) :] = offset + path[:-1]
                order.append(index)
            offset += len(pack.tokens)
            backend.synchronize(states[-1], *(arrays[-1] for arrays in chunks.values()))
        self.state_rows = np.argsort(order)  # Each prompt's row in `states` and the windows.
        self.states = backend.xp.concatenate(states)
        self.tables = {key: backend.xp.concatenate(chunks.pop(key)) for key in list(chunks)}
        backend.synchronize(self.states, *self.tables.values())


class LastTokenMixer:
    """The `TokenMixer` of the last tokens of cached `prompts`, each repeated `copies` times."""

    def __init__(self, cache: PromptCache, prompts: Ints, copies: int) -> None:
        backend = self._backend = cache.backend
        lengths = cache.lengths[prompts]
        padded_length = min(-(-lengths.max() // 16) * 16, cache.rows.shape[1])  # Fewer shapes.
        mask = np.arange(padded_length) >= padded_length - lengths[:, None]
        self._tables = cache.tables
        self._rows = backend.from_numpy(cache.rows[prompts, -padded_length:])
        self._bias = backend.from_numpy(np.where(mask, 0, MASK_VALUE)[:, None, None])
        self._state_rows = backend.from_numpy(cache.state_rows[prompts].repeat(copies))
        self._rotary = RotaryEmbedding(backend, lengths.repeat(copies))
        self.states = cache.states[self._state_rows]

    def attend(self, layer: int, queries: Array, keys: Array, values: Array) -> Array:
        """Attend to the cached prompt, which the copies share, and to the current token."""
        backend, xp = self._backend, self._backend.xp
        token_count, _, size = shape = queries.shape
        groups, kv_heads = len(self._rows), keys.shape[1]
        queries, keys = self._rotary(queries, keys)
        current = (queries.reshape(token_count, kv_heads, -1, size) * keys[:, :, None]).sum(axis=-1)
        current = group_by_kv_head(current.reshape(token_count, -1, 1), groups, kv_heads)
        past_keys = self._get_past(layer, "keys").swapaxes(2, 3)
        past = group_by_kv_head(queries, groups, kv_heads) @ past_keys
        scores = xp.concatenate([past + backend.cast(self._bias, past.dtype), current], axis=-1)
        weights = xp.softmax(backend.cast(scores, xp.float32) * size**-0.5, -1)
        past, current = backend.split(backend.cast(weights, backend.dtype), [past.shape[-1], 1])
        current = ungroup_heads(current, (token_count, kv_heads, -1, 1)) * values[:, :, None]
        return ungroup_heads(past @ self._get_past(layer, "values"), shape) + current.reshape(shape)

    def gather_window(self, layer: int, inputs: Array, length: int) -> list[Array]:
        past = self._tables[layer, "window"][self._state_rows]
        return [*(past[:, tap] for tap in range(length - 1)), inputs]

    def apply_delta_rule(
        self, layer: int, queries: Array, keys: Array, values: Array, beta: Array, log_decay: Array
    ) -> Array:
        xp, groups, heads = self._backend.xp, len(self._rows), keys.shape[1]
        total_decay = self._get_past(layer, "total_decay")[:, :, None]
        decay_factor = xp.exp(total_decay[..., -1:] - total_decay + self._bias)
        past_keys = self._get_past(layer, "keys").swapaxes(2, 3)
        state = (past_keys * decay_factor) @ self._get_past(layer, "values")

        def read_state(vectors: Array) -> Array:
            outputs = ungroup_heads(group_by_kv_head(vectors, groups, heads) @ state, values.shape)
            return outputs * xp.exp(log_decay)[:, :, None]

        update = (values - read_state(keys)) * beta[:, :, None]
        return read_state(queries) + (queries * keys).sum(axis=-1, keepdims=True) * update

    def _get_past(self, layer: int, name: str) -> Array:
        """Return a cached table as [prompts, heads, tokens, ...]."""
        return self._tables[layer, name][self._rows].swapaxes(1, 2)
