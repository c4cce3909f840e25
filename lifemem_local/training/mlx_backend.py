"""The MLX back end, for Apple Silicon, on mlx-lm's models."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from itertools import accumulate
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.models.activations import swiglu
from mlx_lm.utils import load_model

from lifemem_local.core.types import Floats, Ints
from lifemem_local.models.costs import MLX_CACHE_BYTES, choose_weight_bits
from lifemem_local.training.architecture import Architecture
from lifemem_local.training.backend import Array


class MlxBackend:
    xp: Any = mx

    def __init__(
        self,
        directory: Path,
        architecture: Architecture,
        dtype: Any = None,
        bits: int | None = None,
    ) -> None:
        """If `bits` is below 16, the frozen matrices are quantised one at a time on loading."""
        mx.set_cache_limit(MLX_CACHE_BYTES)  # By default it may take 95% of the GPU's memory.
        self.architecture = architecture
        self.dtype = dtype or (mx.bfloat16 if mx.metal.is_available() else mx.float32)
        config = deepcopy(dict(architecture.config))  # mlx-lm mutates its argument.
        config["model_type"] = config["model_type"].removesuffix("_text")
        model, _ = load_model(directory, lazy=True, model_config=config)
        model = getattr(model, "language_model", model)
        bits = bits or choose_weight_bits(
            sum(w.size for _, w in tree_flatten(model.parameters())), "mlx"
        )
        self._matrices: dict[str, nn.Module] = {}
        for name, module in model.named_modules():
            if hasattr(module, "to_quantized"):
                module.set_dtype(self.dtype)
                is_quantized = bits < 16 and module.weight.shape[-1] % 64 == 0
                self._matrices[name] = module.to_quantized(64, bits) if is_quantized else module
                mx.eval(self._matrices[name].parameters())
                if is_quantized:
                    del module["weight"]
        self._matrices.setdefault("lm_head", self._matrices["model.embed_tokens"])
        self._weights = {
            name: weight.astype(mx.float32)
            for name, weight in tree_flatten(model.parameters())
            if name.rpartition(".")[0] not in self._matrices
        }
        mx.eval(self._weights)

    def from_numpy(self, values: Any, dtype: Any = None) -> Array:
        values = np.asarray(values)
        array = mx.array(values.astype("f4" if values.dtype.kind == "f" else "i4"))
        return array.astype(dtype or array.dtype)

    def to_numpy(self, array: Array) -> Floats:
        return np.array(array.astype(mx.float32))

    def cast(self, array: Array, dtype: Any) -> Array:
        return array.astype(dtype)

    def split(self, array: Array, sizes: Sequence[int]) -> Sequence[Array]:
        return mx.split(array, list(accumulate(sizes[:-1])), axis=-1)

    def take(self, array: Array, rows: Array) -> Array:
        return _take(array, mx.stop_gradient(rows))

    def get_weight(self, name: str) -> Array | None:
        return self._weights.get(name)

    def get_token_rows(self, name: str, tokens: Ints) -> Array:
        matrix, index = self._matrices[name], self.from_numpy(tokens)
        rows = matrix.weight[index]
        if "scales" in matrix:
            parts = matrix.scales[index], matrix.biases[index], matrix.group_size, matrix.bits
            rows = mx.dequantize(rows, *parts)
        return rows.astype(mx.float32)

    def apply_linear(self, name: str, inputs: Array) -> Array:
        matrix = self._matrices[name]
        return getattr(matrix, "as_linear", matrix)(inputs)

    def add_product(self, base: Array, left: Array, right: Array) -> Array:
        return mx.addmm(base, left, right)

    def apply_rms_norm(self, inputs: Array, weight: Array, dtype: Any) -> Array:
        epsilon = self.architecture.config["rms_norm_eps"]
        return mx.fast.rms_norm(inputs.astype(mx.float32), weight, epsilon).astype(dtype)

    def rotate(self, heads: Array, cos: Array, sin: Array) -> Array:
        first, second = mx.split(heads, 2, axis=-1)
        return heads * cos + mx.concatenate([second, first], axis=-1) * sin

    def apply_swiglu(self, gate: Array, values: Array) -> Array:
        return swiglu(gate, values)

    def attend(self, queries: Array, keys: Array, values: Array, bias: Array) -> Array:
        scale = queries.shape[-1] ** -0.5
        return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=bias)

    def solve(self, lower: Array, values: Array) -> Array:
        """Use block substitution: MLX's own solver has no gradient and no GPU kernel."""
        half = lower.shape[-1] // 2
        if half <= 4:  # Here (1 + L)^-1 is (1 - L)(1 + L^2)(1 + L^4)(1 + L^8), and that is stable.
            power, values = lower, values - lower @ values
            for _ in range((lower.shape[-1] - 1).bit_length() - 1):
                power = power @ power
                values = values + power @ values
            return values
        upper_solution = self.solve(lower[:, :half, :half], values[:, :half])
        remainder = values[:, half:] - lower[:, half:, :half] @ upper_solution
        return mx.concatenate(
            [upper_solution, self.solve(lower[:, half:, half:], remainder)], axis=1
        )

    def compute_cross_entropy(self, states: Array, tokens: Array, weights: Array) -> Array:
        logits = self.apply_linear("lm_head", states).astype(mx.float32)
        return (nn.losses.cross_entropy(logits, tokens) * weights).sum()

    def differentiate(self, loss: Callable[[Array], Array], values: Array) -> tuple[Array, Array]:
        return mx.value_and_grad(loss)(values)

    def synchronize(self, *arrays: Array) -> None:
        mx.eval(*arrays)


@mx.custom_function
def _take(array: Array, rows: Array) -> Array:
    return array[rows]


@_take.vjp
def _differentiate_take(inputs: Sequence[Array], upstream: Array, _: Array) -> tuple[Array, Array]:
    """Use a matrix product, since a scatter-add on the GPU sums in any order."""
    array, rows = inputs
    one_hot = (mx.arange(array.shape[0])[:, None] == rows.reshape(-1)).astype(upstream.dtype)
    return (one_hot @ upstream.reshape(rows.size, -1)).reshape(array.shape), mx.zeros_like(rows)
