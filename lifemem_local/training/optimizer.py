"""LoRA parameters as one flat vector, and the AdamW optimizer that updates it."""

from collections.abc import Mapping

import numpy as np

from lifemem_local.core.hashing import Purpose, create_rng
from lifemem_local.core.types import Floats
from lifemem_local.training.backend import Array, Backend

type Matrices = Mapping[str, Floats]

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


def initialize_matrices(
    shapes: Mapping[str, tuple[int, int]], rank: int, seed: int, init_std: float | None = None
) -> tuple[Matrices, Matrices]:
    """Return A and B. B is zero; A is normal with `init_std`, or else uniform as in PEFT."""
    a, b = {}, {}
    for name, (outputs, inputs) in shapes.items():
        rng, size = create_rng(Purpose.ADAPTER_INITIALIZATION, seed, name), (rank, inputs)
        if init_std:
            a[name] = rng.normal(0, init_std, size).astype(np.float32)
        else:
            a[name] = (rng.uniform(-1, 1, size) / np.sqrt(inputs)).astype(np.float32)
        b[name] = np.zeros((outputs, rank), dtype=np.float32)
    return a, b


class Parameters:
    """Flattens the matrices `a` and `b`, so that an optimizer step is a few array operations."""

    def __init__(self, backend: Backend, a: Matrices, b: Matrices) -> None:
        self._backend = backend
        self._names = sorted(a)
        matrices = [matrix for name in self._names for matrix in (a[name], b[name].T)]
        self._shapes = [matrix.shape for matrix in matrices]
        self._sizes = [matrix.size for matrix in matrices]
        self.start = backend.from_numpy(np.concatenate([matrix.ravel() for matrix in matrices]))

    def unflatten(self, flat_parameters: Array) -> dict[str, tuple[Array, Array]]:
        """Return A [rank, inputs] and B transposed [rank, outputs], by module name."""
        parts = self._backend.split(flat_parameters, self._sizes)
        shaped = [part.reshape(shape) for part, shape in zip(parts, self._shapes, strict=True)]
        return dict(zip(self._names, zip(shaped[::2], shaped[1::2], strict=True), strict=True))

    def to_matrices(self, flat_parameters: Array) -> tuple[Matrices, Matrices]:
        factors, to_numpy = self.unflatten(flat_parameters).items(), self._backend.to_numpy
        return (
            {name: to_numpy(a) for name, (a, _) in factors},
            {name: np.ascontiguousarray(to_numpy(b).T) for name, (_, b) in factors},
        )


def build_learning_rate_schedule(peak: float, steps: int, warmup: float = 0.05) -> list[float]:
    """Rise linearly to `peak` over the first `warmup` fraction of `steps`, then decay linearly."""
    warmup_steps = max(1, round(warmup * steps))
    return [
        peak * min((step + 1) / warmup_steps, (steps - step) / (steps - warmup_steps + 1))
        for step in range(steps)
    ]


class AdamW:
    """Equivalent to PyTorch's `clip_grad_norm_` followed by its AdamW."""

    def __init__(self, backend: Backend, start: Array, clip: float, weight_decay: float) -> None:
        self.flat_parameters = start
        self._backend, self._max_norm, self._weight_decay = backend, clip, weight_decay
        self._first_moment = backend.xp.zeros_like(start)
        self._second_moment = backend.xp.zeros_like(start)
        self._step_count = 0

    def step(self, gradient: Array, learning_rate: float) -> None:
        xp = self._backend.xp
        self._step_count += 1
        squared = gradient * gradient
        clip_factor = xp.clip(self._max_norm / (xp.sqrt(squared.sum()) + 1e-6), 0, 1)
        self._first_moment *= BETA1
        self._first_moment += gradient * (clip_factor * (1 - BETA1))
        squared *= clip_factor * clip_factor * (1 - BETA2)
        self._second_moment *= BETA2
        self._second_moment += squared
        bias_correction = (1 - BETA2**self._step_count) ** 0.5
        denominator = xp.sqrt(self._second_moment)
        denominator += EPSILON * bias_correction
        updated = self._first_moment / denominator
        updated *= -learning_rate * bias_correction / (1 - BETA1**self._step_count)
        updated += self.flat_parameters * (1 - learning_rate * self._weight_decay)
        self.flat_parameters = updated
        self._backend.synchronize(updated, self._first_moment, self._second_moment)
