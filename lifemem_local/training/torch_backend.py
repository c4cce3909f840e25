"""The PyTorch back end, which runs on the CPU."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from lifemem_local.core.types import Floats, Ints
from lifemem_local.models.download import list_weight_files
from lifemem_local.models.hardware import has_bfloat16
from lifemem_local.training.architecture import Architecture


def choose_dtype() -> torch.dtype:
    return torch.bfloat16 if has_bfloat16() else torch.float32


class TorchBackend:
    xp: Any = torch

    def __init__(self, directory: Path, architecture: Architecture, dtype: Any = None) -> None:
        self.architecture = architecture
        self.dtype = dtype or choose_dtype()
        self._weights: dict[str, Tensor] = {}
        for file in list_weight_files(directory):
            for name, weight in load_file(file).items():
                is_linear = weight.ndim == 2 or name.endswith(".bias")
                weight = weight.to(self.dtype if is_linear else torch.float32)
                has_unit_offset = name.endswith("norm.weight") and "linear_attn" not in name
                self._weights[name] = (
                    weight + 1 if has_unit_offset and architecture.is_hybrid else weight
                )
        if architecture.config["tie_word_embeddings"]:
            self._weights["lm_head.weight"] = self._weights["model.embed_tokens.weight"]

    def from_numpy(self, values: Any, dtype: Any = None) -> Tensor:
        """Copy, since NumPy's alignment varies between runs and MKL's rounding depends on it."""
        values = np.asarray(values)
        return torch.tensor(values.astype("f4" if values.dtype.kind == "f" else "i8"), dtype=dtype)

    def to_numpy(self, array: Tensor) -> Floats:
        return array.float().numpy()

    def cast(self, array: Tensor, dtype: Any) -> Tensor:
        return array.to(dtype)

    def split(self, array: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        return array.split(list(sizes), dim=-1)

    def take(self, array: Tensor, rows: Tensor) -> Tensor:
        return functional.embedding(rows, array.flatten(1)).unflatten(-1, array.shape[1:])

    def get_weight(self, name: str) -> Tensor | None:
        return self._weights.get(name)

    def get_token_rows(self, name: str, tokens: Ints) -> Tensor:
        return self._weights[f"{name}.weight"][self.from_numpy(tokens)].float()

    def apply_linear(self, name: str, inputs: Tensor) -> Tensor:
        weights = self._weights
        return functional.linear(inputs, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def add_product(self, base: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return base.addmm_(left, right)

    def apply_rms_norm(self, inputs: Tensor, weight: Tensor, dtype: Any) -> Tensor:
        return _RmsNorm.apply(
            inputs.float(), weight, self.architecture.config["rms_norm_eps"], dtype
        )

    def rotate(self, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, -1), sin)

    def apply_swiglu(self, gate: Tensor, values: Tensor) -> Tensor:
        return functional.silu(gate) * values

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
        """On short keys, this is several times faster than PyTorch's flash attention."""
        scores = (queries * queries.shape[-1] ** -0.5) @ keys.contiguous().mT
        return scores.add_(bias).softmax(dim=-1) @ values

    def solve(self, lower: Tensor, values: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(lower, values, upper=False, unitriangular=True)

    def compute_cross_entropy(self, states: Tensor, tokens: Tensor, weights: Tensor) -> Tensor:
        return _CrossEntropy.apply(states, self._weights["lm_head.weight"], tokens) @ weights

    def differentiate(
        self, loss: Callable[[Tensor], Tensor], values: Tensor
    ) -> tuple[Tensor, Tensor]:
        values = values.detach().requires_grad_()
        value = loss(values)
        return value.detach(), torch.autograd.grad(value, values)[0]

    def synchronize(self, *arrays: Tensor) -> None:
        """PyTorch evaluates eagerly on the CPU."""


class _CrossEntropy(torch.autograd.Function):
    """Overwrites the logits with their gradient, where autograd would make five copies."""

    @staticmethod
    def forward(context: Any, states: Tensor, head: Tensor, tokens: Tensor) -> Tensor:
        probabilities, targets = (
            functional.linear(states, head),
            (torch.arange(len(tokens)), tokens),
        )
        torch.softmax(probabilities, dim=-1, out=probabilities)
        losses = -probabilities[targets].float().log().clamp(min=-100)
        probabilities[targets] -= 1
        context.save_for_backward(probabilities @ head)
        return losses

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return context.saved_tensors[0] * upstream[:, None], None, None


class _RmsNorm(torch.autograd.Function):
    """On a CPU, PyTorch's own RMS norm makes three times as many passes over memory."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, epsilon: float, dtype: Any) -> Tensor:
        l2_norm = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
        gain = (l2_norm * l2_norm / inputs.shape[-1] + epsilon).rsqrt()
        context.save_for_backward(inputs, weight, gain)
        return (inputs * gain).mul_(weight).to(dtype)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        inputs, weight, gain = context.saved_tensors
        scaled = upstream.to(torch.float32, copy=True).mul_(weight)
        projection = torch.linalg.vecdot(scaled, inputs)[..., None] * gain * gain / inputs.shape[-1]
        return scaled.addcmul_(inputs, projection, value=-1).mul_(gain), None, None, None
