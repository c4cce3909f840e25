"""The paper's parametric memory: one LoRA per respondent, updated after each wave."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from lifemem_local.config.settings import AdapterSettings
from lifemem_local.core.types import Lora
from lifemem_local.training.architecture import Architecture
from lifemem_local.training.backend import Array, Backend
from lifemem_local.training.decoder import Decoder
from lifemem_local.training.examples import Example, WaveTrainingSet
from lifemem_local.training.optimizer import AdamW, Parameters, initialize_matrices
from lifemem_local.training.packing import Pack, pack_sequences
from lifemem_local.training.tree_attention import TreeMixer, choose_pack_size

PROJECTIONS = "q_proj", "v_proj", "o_proj", "down_proj"
WEIGHT_DECAY = 0.01
# Of A: PEFT's "gaussian" initialisation at rank 8. With PEFT's default, which is at least five
# times smaller, a wave's few steps barely change the answers.
INIT_STD = 0.125


def create_initial_adapter(
    architecture: Architecture, settings: AdapterSettings, seed: int
) -> Lora:
    """Create the untrained adapter that every respondent starts from."""
    shapes = architecture.get_projection_shapes(PROJECTIONS)
    a, b = initialize_matrices(shapes, settings.rank, seed, INIT_STD)
    return Lora(a, b, settings.alpha / settings.rank)


class PersonalTrainer:
    """Holds no state between updates, so an adapter is independent of the training order."""

    def __init__(self, backend: Backend, settings: AdapterSettings, seed: int) -> None:
        self._backend, self._settings = backend, settings
        self.initial = create_initial_adapter(backend.architecture, settings, seed)

    def update(self, previous: Lora | None, training_set: WaveTrainingSet) -> Lora:
        """Train the `previous` wave's adapter, or the initial one if None, on one wave."""
        settings, previous = self._settings, previous or self.initial
        parameters = Parameters(self._backend, previous.a, previous.b)
        optimizer = AdamW(self._backend, parameters.start, settings.clip, WEIGHT_DECAY)
        for batch in training_set.iterate_batches(settings):
            _, gradient = self.compute_gradient(parameters, optimizer.flat_parameters, batch)
            optimizer.step(gradient, settings.learning_rate)
        return Lora(*parameters.to_matrices(optimizer.flat_parameters), self.initial.scale)

    def compute_gradient(
        self, parameters: Parameters, flat_parameters: Array, batch: Sequence[Example]
    ) -> tuple[Array, Array]:
        """Return the loss and its gradient.

        The loss is the replies' cross-entropy, plus `stability` times the squared distance from
        the previous wave's parameters.
        """
        backend, stability = self._backend, self._settings.stability
        delta = flat_parameters - parameters.start
        loss, gradient = stability * (delta * delta).sum(), delta * (2 * stability)
        for pack in pack_sequences(
            [example.input_tokens for example in batch], choose_pack_size(backend)
        ):
            objective = partial(self._compute_pack_loss, parameters, batch, pack)
            pack_loss, pack_gradient = backend.differentiate(objective, flat_parameters)
            loss += pack_loss
            gradient += pack_gradient
            backend.synchronize(loss, gradient)
        return loss, gradient

    def _compute_pack_loss(
        self, parameters: Parameters, batch: Sequence[Example], pack: Pack, flat_parameters: Array
    ) -> Array:
        backend = self._backend
        # Averaged within each reply, or long statements would outweigh one-letter answers.
        loss_weights = [example.weight / len(example.reply) / len(batch) for example in batch]
        targets = [
            (row, token, loss_weights[index])
            for index, path in pack.paths.items()
            for row, token in zip(path[::-1], batch[index].reply[::-1], strict=False)
        ]
        targets += [(0, 0, 0.0)] * (-len(targets) % 16)  # Fewer distinct shapes.
        rows, tokens, weights = map(backend.from_numpy, map(np.array, zip(*targets, strict=True)))
        factors = parameters.unflatten(backend.cast(flat_parameters, backend.dtype))
        decoder = Decoder(backend, TreeMixer(backend, pack), factors, self.initial.scale)
        states = backend.get_token_rows("model.embed_tokens", pack.tokens)
        states = decoder.run_layers(states, range(backend.architecture.layer_count), rows)
        states = backend.apply_rms_norm(
            states, backend.get_weight("model.norm.weight"), backend.dtype
        )
        return backend.compute_cross_entropy(states, tokens, weights)
