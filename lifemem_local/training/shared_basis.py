"""The low-rank basis that all `lifemem-plus` adapters share, and its trainer."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from lifemem_local.core.types import Floats, Ints, Lora
from lifemem_local.training.backend import Array, Backend
from lifemem_local.training.decoder import Decoder
from lifemem_local.training.optimizer import AdamW, Matrices, Parameters, initialize_matrices
from lifemem_local.training.prompt_cache import LastTokenMixer, PromptCache
from lifemem_local.training.tree_attention import MASK_VALUE

PROJECTIONS = "q_proj", "o_proj", "down_proj"
PREDICTION_BATCH_SIZE = 512


@dataclass(frozen=True, eq=False)
class Basis:
    """A respondent with coefficients z adds `b @ diag(z) @ a` to each named weight."""

    a: Matrices  # [rank, inputs]
    b: Matrices  # [outputs, rank]

    @property
    def rank(self) -> int:
        return len(next(iter(self.a.values())))

    def lora(self, coefficients: Floats) -> Lora:
        column = np.asarray(coefficients, dtype=np.float32)[:, None]
        scaled = {name: column * matrix for name, matrix in self.a.items()}
        return Lora(scaled, self.b, scale=1.0, answer_only=True)

    def arrays(self) -> dict[str, Floats]:
        factors = {"a": self.a, "b": self.b}
        return {f"{name}.{key}": factors[key][name] for name in self.a for key in factors}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Floats]) -> Self:
        """Ignores other arrays that were stored with the basis."""
        names = [key[:-2] for key in arrays if key.startswith("model.") and key.endswith(".a")]
        return cls(*({name: arrays[f"{name}.{factor}"] for name in names} for factor in "ab"))


@dataclass(frozen=True, eq=False)
class Batch:
    """Equally many answers to each of some prompts. Padding has zero weights and targets."""

    prompts: Ints  # [prompts], as indices.
    codes: Floats  # [prompts, answers, rank]
    targets: Floats  # [prompts, answers, options], as probabilities.
    weights: Floats  # [prompts, answers]
    offsets: Floats | None = None  # Added to the logits, so that the basis learns the residual.


class BasisTrainer:
    """Trains on the top `layers`. Each of `prompts`, (tokens, option count), is cached once."""

    def __init__(
        self,
        backend: Backend,
        prompts: Sequence[tuple[Sequence[int], int]],
        letters: Sequence[int],
        layers: int = 6,
    ) -> None:
        self._backend = backend
        self._layers = range(backend.architecture.layer_count)[-layers:]
        self._cache = PromptCache(backend, [tokens for tokens, _ in prompts], self._layers)
        self._option_counts = np.array([option_count for _, option_count in prompts])
        self._letter_rows = backend.get_token_rows("lm_head", np.array(letters))

    def initial(self, rank: int, seed: int, projections: Collection[str] = PROJECTIONS) -> Basis:
        shapes = self._backend.architecture.get_projection_shapes(projections, self._layers[0])
        return Basis(*initialize_matrices(shapes, rank, seed))

    def fit(
        self,
        batches: Iterable[Batch],
        start: Basis,
        rates: Iterable[float],
        clip: float = 1.0,
        weight_decay: float = 0.0,
        on_step: Callable[[float], object] = lambda loss: None,
    ) -> Basis:
        """Take one step for each learning rate in `rates`, each on the next of `batches`."""
        parameters = Parameters(self._backend, start.a, start.b)
        optimizer = AdamW(self._backend, parameters.start, clip, weight_decay)
        for learning_rate, batch in zip(rates, batches, strict=False):
            objective = partial(self.compute_loss, parameters, batch)
            loss, gradient = self._backend.differentiate(objective, optimizer.flat_parameters)
            optimizer.step(gradient, learning_rate)
            on_step(loss.item())
        return Basis(*parameters.to_matrices(optimizer.flat_parameters))

    def compute_loss(self, parameters: Parameters, batch: Batch, flat_parameters: Array) -> Array:
        """Return the weighted mean cross-entropy over option letters."""
        factors = parameters.unflatten(self._backend.cast(flat_parameters, self._backend.dtype))
        logits = self._compute_logits(factors, batch.prompts, batch.codes, batch.targets.shape[-1])
        if batch.offsets is not None:
            logits = logits + self._backend.from_numpy(batch.offsets)
        loss_weights = batch.targets * batch.weights[..., None] / (batch.weights.sum() or 1.0)
        return -(self._log_softmax(logits) * self._backend.from_numpy(loss_weights)).sum()

    def predict(self, basis: Basis, prompt: int, coefficients: Floats) -> Floats:
        """Return log-probabilities [respondents, options] for the prompt at index `prompt`."""
        backend, option_count = self._backend, int(self._option_counts[prompt])
        parameters = Parameters(backend, basis.a, basis.b)
        factors = parameters.unflatten(backend.cast(parameters.start, backend.dtype))
        log_probabilities = np.empty((len(coefficients), option_count), dtype=np.float32)
        for start in range(0, len(coefficients), PREDICTION_BATCH_SIZE):
            rows = slice(start, start + PREDICTION_BATCH_SIZE)
            batch = coefficients[None, rows]
            logits = self._compute_logits(factors, np.array([prompt]), batch, option_count)
            log_probabilities[rows] = backend.to_numpy(self._log_softmax(logits[0]))
        return log_probabilities

    def _compute_logits(
        self,
        factors: Mapping[str, tuple[Array, Array]],
        prompts: Ints,
        coefficients: Floats,
        option_count: int,
    ) -> Array:
        backend, (_, copies, rank) = self._backend, coefficients.shape
        mixer = LastTokenMixer(self._cache, prompts, copies)
        scale = backend.from_numpy(coefficients.reshape(-1, rank), backend.dtype)
        states = Decoder(backend, mixer, factors, scale).run_layers(mixer.states, self._layers)
        # In float32: bfloat16 would round a logit near 20 to the nearest eighth.
        norm_weight = backend.get_weight("model.norm.weight")
        states = backend.apply_rms_norm(states, norm_weight, backend.xp.float32)
        logits = (states @ self._letter_rows[:option_count].T).reshape(-1, copies, option_count)
        is_option = np.arange(option_count) < self._option_counts[prompts, None, None]
        return logits + backend.from_numpy(np.where(is_option, 0, MASK_VALUE))

    def _log_softmax(self, logits: Array) -> Array:
        return logits - self._backend.xp.logsumexp(logits, -1)[..., None]
