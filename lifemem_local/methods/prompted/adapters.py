"""The paper's parametric memory: one LoRA file for each respondent and wave.

This module names, trains and loads the files. `training.personal_adapter` has the update rule.
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from lifemem_local.core.hashing import Purpose, compute_cache_key, create_rng
from lifemem_local.core.types import Floats, Ints, Lora
from lifemem_local.inference.adapter_file import is_adapter_intact, read_adapter, write_adapter
from lifemem_local.masking import MaskedPanel
from lifemem_local.results import AdapterStates
from lifemem_local.runtime import ModelRuntime
from lifemem_local.storage.codec import encode_json
from lifemem_local.training.examples import WaveTrainingSet, build_wave_training_set
lazy from lifemem_local.training.personal_adapter import PersonalTrainer

ADAPTER_DIRECTORY = "adapters"


@dataclass(frozen=True)
class AdapterUpdate:
    """One wave of one respondent's training, from `previous_path` to `path`."""

    respondent_id: str
    wave: int
    training_set: WaveTrainingSet
    previous_path: Path | None
    path: Path


class PersonalAdapters:
    """The chain of adapter updates of each of `respondent_indices`. Only `train` writes files.

    Each file's name hashes the one before it, so a change retrains that wave and later ones.
    """

    def __init__(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, runtime: ModelRuntime
    ) -> None:
        self._runtime, self._waves = runtime, masked_panel.panel.waves
        self._chains: dict[int, list[AdapterUpdate]] = {index: [] for index in respondent_indices}
        settings, seed = runtime.settings.adapter, runtime.settings.design.seed
        root = runtime.model.content_hash, seed, *runtime.trainer_tag
        trained_events = [event for event in masked_panel.panel.custom_events if event.trained]
        masked_panel = masked_panel.with_custom_events(trained_events)
        for wave in range(masked_panel.wave + 1):
            # Truncated, so that an option first seen in a later wave cannot change this update.
            truncated = masked_panel.truncate(wave)
            for index, chain in self._chains.items():
                respondent_id = masked_panel.panel.respondent_ids[index]
                if respondent_id not in truncated.panel.index_by_id:
                    continue
                events = truncated.get_events(truncated.panel.index_by_id[respondent_id])
                training_set = build_wave_training_set(
                    runtime.chat,
                    events,
                    wave,
                    settings,
                    seed,
                    respondent_id,
                    scores_words=runtime.settings.model.scores_words,
                )
                if training_set is None:
                    continue
                previous = chain[-1].path if chain else None
                parent = previous.stem if previous else root
                key = compute_cache_key("adapter", respondent_id, parent, training_set, settings)
                path = runtime.run_directory / ADAPTER_DIRECTORY / f"{key}.gguf"
                chain.append(AdapterUpdate(respondent_id, wave, training_set, previous, path))

    @property
    def updates(self) -> list[AdapterUpdate]:
        return [update for chain in self._chains.values() for update in chain]

    @property
    def is_trained(self) -> bool:
        return bool(self.updates) and all(update.path.exists() for update in self.updates)

    def train(self) -> None:
        """Run the updates whose files are missing or damaged."""
        pending = [update for update in self.updates if not is_adapter_intact(update.path)]
        if not pending:
            return
        runtime, settings, model = self._runtime, self._runtime.settings, self._runtime.model
        (runtime.run_directory / ADAPTER_DIRECTORY).mkdir(mode=0o700, exist_ok=True)
        with runtime.progress.stage("Training adapters", len(pending)) as advance:
            trainer = PersonalTrainer(runtime.backend, settings.adapter, settings.design.seed)
            for update in pending:
                previous = update.previous_path
                # Always from the file, so that a resumed run starts from the same rounded weights.
                initial_lora = read_adapter(previous, model) if previous else None
                lora = trainer.update(initial_lora, update.training_set)
                origin = {
                    "wave": self._waves[update.wave],
                    "previous": previous.stem if previous else None,
                    "lesson": compute_cache_key(update.training_set),
                    "model": model.content_hash,
                    "settings": settings.adapter.to_record(),
                }
                # The record is saved before the file, so that `forget` finds every file.
                record = {"origin": encode_json(origin)}
                runtime.store.save(update.path.stem, "adapter", record, [update.respondent_id])
                with runtime.store.transaction():  # Two processes may train the same adapter.
                    write_adapter(lora, model, update.path)
                advance(1)

    def get_latest_path(self, respondent_index: int) -> Path | None:
        """Return the newest adapter's path, or None for a respondent with no events."""
        chain = self._chains[respondent_index]
        return chain[-1].path if chain else None

    def load_latest(self, respondent_index: int) -> Lora | None:
        path = self.get_latest_path(respondent_index)
        return read_adapter(path, self._runtime.model) if path else None

    def compute_states(self, respondent_indices: Ints) -> AdapterStates | None:
        rows = [
            (index, update.wave, _project_adapter(read_adapter(update.path, self._runtime.model)))
            for index in respondent_indices
            for update in self._chains[index]
        ]
        if not rows:
            return None
        indices, waves, vectors = map(np.array, zip(*rows, strict=True))
        return AdapterStates(indices, waves, vectors.astype(np.float32))


def repair_adapters(masked_panel: MaskedPanel, runtime: ModelRuntime) -> None:
    """Retrain the evaluated respondents' damaged adapters, which cached answers would hide."""
    paths = (runtime.run_directory / ADAPTER_DIRECTORY).glob("*.gguf")
    damaged_paths = {path for path in paths if not is_adapter_intact(path)}
    if damaged_paths:
        adapters = PersonalAdapters(masked_panel, masked_panel.evaluated_indices, runtime)
        if any(update.path in damaged_paths for update in adapters.updates):
            adapters.train()


def _project_adapter(lora: Lora) -> Floats:
    """Return random projections of each update B·A, which preserve distances between adapters."""
    blocks = []
    for name, b in sorted(lora.b.items()):
        a = lora.a[name]
        blocks.append((_create_projection(len(b)).T @ b) @ (a @ _create_projection(a.shape[1])))
    return np.ravel(blocks)


@cache
def _create_projection(width: int) -> Floats:
    return create_rng(Purpose.ADAPTER_SKETCH, width).standard_normal((width, 2))
