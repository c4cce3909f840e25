"""The paper's recipe for each person and wave, against PEFT and, on a Mac, mlx-lm's trainer."""

from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Literal

import numpy as np

from benchmarks.harness import Comparison, Side
from benchmarks.studies import load_study_settings, mask_scored_waves
from lifemem_local.config.settings import Settings
from lifemem_local.core.progress import Progress
from lifemem_local.core.types import Lora
from lifemem_local.models.hardware import choose_backend
from lifemem_local.models.language_model import LanguageModel, load_language_model
from lifemem_local.models.weights import get_training_directory
from lifemem_local.prompts import ChatTokenizer
from lifemem_local.training.architecture import Architecture
from lifemem_local.training.backend import load_backend
from lifemem_local.training.examples import WaveTrainingSet, build_wave_training_set
from lifemem_local.training.packing import pack_sequences
from lifemem_local.training.personal_adapter import (
    PROJECTIONS,
    WEIGHT_DECAY,
    PersonalTrainer,
    create_initial_adapter,
)

Update = Callable[[Lora, WaveTrainingSet], Lora]
Trainer = Callable[[LanguageModel, Settings, Path], Update]

COUNTED_PEOPLE = 30  # Whose lessons give the length of an average life.
FROZEN = (*PROJECTIONS, "k_proj", "gate_proj", "up_proj")


def list_comparisons(study: Path | None) -> list[Comparison]:
    on_mlx = choose_backend("auto") == "mlx"
    ours, *peers = (
        Side(name, partial(time_training, trainer, study, "lesson"), goal, available)
        for name, trainer, goal, available in [
            ("lifemem", create_product_trainer, None, True),
            ("transformers + PEFT", create_peft_trainer, 4, True),
            ("transformers + PEFT, tuned", tuned_peft, 2, True),
            ("mlx-lm's trainer", create_mlx_lm_trainer, None, on_mlx),
            (
                "The limit: our frozen matrix products alone",
                create_matrix_product_trainer,
                None,
                not on_mlx,
            ),
        ]
    )
    return [Comparison("The paper's recipe", "a person and wave", ours, tuple(peers))]


def time_training(
    trainer: Trainer,
    study: Path | None,
    unit: Literal["lesson", "person"],
    directory: Path,
    quick: bool,
) -> Iterator[float]:
    """Times one person's first wave and another's last, and scales by tokens to an average unit."""
    settings = load_study_settings(study, directory)
    model = load_language_model(settings.model.name, Progress())
    training_sets, people = _build_training_sets(model, settings)
    timed = training_sets[-1:] if quick else [training_sets[0], training_sets[-1]]
    start = create_initial_adapter(
        Architecture(model.config), settings.adapter, settings.design.seed
    )
    update = trainer(model, settings, directory)
    update(
        start, replace(training_sets[0], examples=training_sets[0].examples[: 1 if quick else 4])
    )
    yield 0
    for training_set in timed:
        update(start, training_set)
    share = sum(training_set.token_count for training_set in timed) / sum(
        training_set.token_count for training_set in training_sets
    )
    yield share * (people if unit == "person" else len(training_sets))


def create_product_trainer(model: LanguageModel, settings: Settings, directory: Path) -> Update:
    backend = load_backend(model, settings.model.backend, gpu=settings.model.gpu)
    return PersonalTrainer(backend, settings.adapter, settings.design.seed).update


def create_peft_trainer(
    model: LanguageModel, settings: Settings, directory: Path, tuned: bool = False
) -> Update:
    from benchmarks.peft_peer import PeftTrainer
    from lifemem_local.training.torch_backend import choose_dtype

    weights = get_training_directory(model, Progress())
    return PeftTrainer(weights, settings.adapter, choose_dtype(), tuned).update


tuned_peft = partial(create_peft_trainer, tuned=True)


def create_mlx_lm_trainer(model: LanguageModel, settings: Settings, directory: Path) -> Update:
    """It drops short batches and has no weights, stability or clipping, so it does less work."""
    import mlx.core as mx
    from mlx.optimizers import AdamW
    from mlx.utils import tree_flatten
    from mlx_lm.tuner.trainer import TrainingArgs, train
    from mlx_lm.tuner.utils import linear_to_lora_layers
    from mlx_lm.utils import load_model

    adapter = settings.adapter
    network, _ = load_model(get_training_directory(model, Progress()))
    network.freeze()
    keys = [f"{'mlp' if kind == 'down_proj' else 'self_attn'}.{kind}" for kind in PROJECTIONS]
    config = {"rank": adapter.rank, "scale": adapter.alpha / adapter.rank, "dropout": 0.0}
    linear_to_lora_layers(network, len(network.layers), config | {"keys": keys})

    def update(start: Lora, training_set: WaveTrainingSet) -> Lora:
        halves = {"lora_a": start.a, "lora_b": start.b}
        weights = [(f"{n}.{h}", mx.array(halves[h][n].T)) for h in halves for n in start.a]
        network.load_weights(weights, strict=False)
        size = min(adapter.batch, len(training_set.examples))
        steps = adapter.epochs * (len(training_set.examples) // size)
        arguments = TrainingArgs(size, steps, adapter_file=str(directory / "mlx-lm.safetensors"))
        optimiser = AdamW(adapter.learning_rate, weight_decay=WEIGHT_DECAY, bias_correction=True)
        examples = [(list(e.prompt + e.reply), len(e.prompt)) for e in training_set.examples]
        with redirect_stdout(StringIO()):
            train(network, optimiser, examples, args=arguments)
        trained = dict(tree_flatten(network.trainable_parameters()))
        a, b = ({n: np.array(trained[f"{n}.{h}"]).T for n in start.a} for h in halves)
        return Lora(a, b, start.scale)

    return update


def create_matrix_product_trainer(
    model: LanguageModel, settings: Settings, directory: Path
) -> Update:
    """Forward and back, for each distinct prefix of a batch, with the weights in the cache."""
    import torch

    from lifemem_local.training.torch_backend import choose_dtype

    shape, ones = Architecture(model.config), partial(torch.ones, dtype=choose_dtype())
    layers, head = (
        list(shape.get_projection_shapes(FROZEN).values()),
        (shape.config["vocab_size"], shape.hidden_size),
    )
    weights = {size: ones(size) for size in {*layers, head}}

    def update(start: Lora, training_set: WaveTrainingSet) -> Lora:
        for batch in training_set.iterate_batches(settings.adapter):
            (pack,) = pack_sequences(
                [example.input_tokens for example in batch], training_set.token_count
            )
            tokens = max(path[-1] for path in pack.paths.values()) + 1
            inputs = {size: ones(tokens, size[1]) for size in set(layers)}
            inputs[head] = ones(sum(len(example.reply) for example in batch), shape.hidden_size)
            for size in [*layers, head]:
                inputs[size] @ weights[size].T @ weights[size]
        return start

    return update


def _build_training_sets(
    model: LanguageModel, settings: Settings
) -> tuple[list[WaveTrainingSet], int]:
    """Some people's lessons in order, and how many people that is."""
    chat, (masked_panel, _) = ChatTokenizer(model), mask_scored_waves(settings)[-1]
    people, seed = masked_panel.evaluated_indices[:COUNTED_PEOPLE], settings.design.seed
    results = (
        build_wave_training_set(
            chat, events, wave, settings.adapter, seed, masked_panel.panel.respondent_ids[person]
        )
        for person in people
        for events in [masked_panel.get_events(person)]
        for wave in range(masked_panel.wave + 1)
    )
    return [training_set for training_set in results if training_set], len(people)
