"""Attention and the gated delta rule over the tokens of a prefix tree."""

from collections.abc import Container
from functools import cached_property

import numpy as np

from lifemem_local.core.types import Ints
from lifemem_local.models.costs import MAX_ACTIVATION_BYTES
from lifemem_local.training.backend import Array, Backend
from lifemem_local.training.packing import BLOCK_SIZE, Pack

MASK_VALUE = -1e9  # A logit whose exponential is zero.


def choose_pack_size(backend: Backend) -> int:
    """Return the most tokens whose activations fit, up to the size where speed stops rising."""
    architecture = backend.architecture
    layer_values = 10 * architecture.hidden_size + 3 * architecture.mlp_size
    token_values = architecture.layer_count * layer_values + 3 * architecture.config["vocab_size"]
    token_count = MAX_ACTIVATION_BYTES // (2 * token_values) // BLOCK_SIZE * BLOCK_SIZE
    maximum = 256 if architecture.is_hybrid else 1024  # The delta rule is quadratic in pack size.
    return int(np.clip(token_count, 128, maximum))


class RotaryEmbedding:
    """Rotates queries and keys by their tokens' `positions`."""

    def __init__(self, backend: Backend, positions: Ints) -> None:
        self._backend = backend
        tables = backend.architecture.compute_rope_tables(positions)
        gain = backend.architecture.compute_query_gain(positions)
        self._key_tables = [backend.from_numpy(t[:, None], backend.dtype) for t in tables]
        self._query_tables = [
            backend.from_numpy((t * gain)[:, None], backend.dtype) for t in tables
        ]

    def __call__(self, queries: Array, keys: Array) -> tuple[Array, Array]:
        return self._rotate(queries, *self._query_tables), self._rotate(keys, *self._key_tables)

    def _rotate(self, heads: Array, cos: Array, sin: Array) -> Array:
        backend, head_size, rotary_size = self._backend, heads.shape[-1], cos.shape[-1]
        if rotary_size == head_size:
            return backend.rotate(heads, cos, sin)
        rotated, unrotated = backend.split(heads, [rotary_size, head_size - rotary_size])
        return backend.xp.concatenate([backend.rotate(rotated, cos, sin), unrotated], axis=-1)


class TreeMixer:
    """The `TokenMixer` of a `Pack`. It keeps the KV cache of `cached_layers` in `cache`."""

    def __init__(self, backend: Backend, pack: Pack, cached_layers: Container[int] = ()) -> None:
        self.cache: dict[tuple[int, str], Array] = {}
        self._backend, self._pack, self._cached_layers = backend, pack, cached_layers
        self._rotary = RotaryEmbedding(backend, pack.positions)
        group_size = backend.architecture.head_count // backend.architecture.kv_head_count
        buckets = list(pack.bucket_blocks())
        self._buckets = []
        for bucket in buckets:
            bias = np.where(bucket.attention_mask, 0, MASK_VALUE).repeat(group_size, axis=1)
            indices = map(backend.from_numpy, (bucket.blocks, bucket.keys))
            self._buckets.append((*indices, backend.from_numpy(bias[:, None], backend.dtype)))
        self._block_order = backend.from_numpy(np.argsort(np.hstack([b.blocks for b in buckets])))
        self._ancestors: list[Array] = []

    def attend(self, layer: int, queries: Array, keys: Array, values: Array) -> Array:
        backend = self._backend
        queries, keys = self._rotary(queries, keys)
        self._store(layer, keys=keys, values=values)
        grouped = group_by_kv_head(queries, len(self._block_order), keys.shape[1])
        outputs = [
            backend.attend(
                backend.take(grouped, blocks),
                backend.take(keys, key_rows).swapaxes(1, 2),
                backend.take(values, key_rows).swapaxes(1, 2),
                bias,
            )
            for blocks, key_rows, bias in self._buckets
        ]
        ordered = backend.take(backend.xp.concatenate(outputs), self._block_order)
        return ungroup_heads(ordered, queries.shape)

    def gather_window(self, layer: int, inputs: Array, length: int) -> list[Array]:
        backend, xp = self._backend, self._backend.xp
        if not self._ancestors:
            rows = map(self._pack.find_ancestors, range(length - 1, 0, -1))
            self._ancestors = list(map(backend.from_numpy, rows))
        padded = xp.concatenate([inputs, xp.zeros_like(inputs[:1])])
        window = [*(backend.take(padded, rows) for rows in self._ancestors), inputs]
        if layer in self._cached_layers:
            self._store(layer, window=xp.stack(window[1:], axis=1))
        return window

    def apply_delta_rule(
        self, layer: int, queries: Array, keys: Array, values: Array, beta: Array, log_decay: Array
    ) -> Array:
        """Use the rule's parallel form, which holds on a tree as it does on a sequence."""
        xp, (mask, ancestor_mask) = self._backend.xp, self._float_masks
        total_decay = log_decay.T @ mask.T  # Summed along each token's path.
        decay_factor = xp.exp((total_decay[:, :, None] - total_decay[:, None]) * mask) * mask
        queries, head_keys, beta = queries.swapaxes(0, 1), keys.swapaxes(0, 1), beta.T[:, :, None]
        overlap = (head_keys * beta) @ head_keys.swapaxes(1, 2) * decay_factor * ancestor_mask
        updates = self._backend.solve(overlap, values.swapaxes(0, 1) * beta)
        self._store(layer, keys=keys, values=updates.swapaxes(0, 1), total_decay=total_decay.T)
        return ((queries @ head_keys.swapaxes(1, 2) * decay_factor) @ updates).swapaxes(0, 1)

    @cached_property
    def _float_masks(self) -> tuple[Array, Array]:
        mask = self._pack.attention_mask.astype(np.float32)
        return self._backend.from_numpy(mask), self._backend.from_numpy(np.tril(mask, -1))

    def _store(self, layer: int, **arrays: Array) -> None:
        if layer in self._cached_layers:
            self.cache.update({(layer, name): array for name, array in arrays.items()})


def group_by_kv_head(heads: Array, groups: int, kv_heads: int) -> Array:
    """Reshape to [groups, kv_heads, queries, size]: heads that share keys become extra queries."""
    token_count, _, size = heads.shape
    grouped = heads.reshape(groups, token_count // groups, kv_heads, -1).swapaxes(1, 2)
    return grouped.reshape(groups, kv_heads, -1, size)


def ungroup_heads(grouped: Array, shape: tuple[int, ...]) -> Array:
    """Invert `group_by_kv_head`."""
    groups, kv_heads = grouped.shape[:2]
    return grouped.reshape(groups, kv_heads, shape[0] // groups, -1).swapaxes(1, 2).reshape(shape)
