"""Stores a finished run, and loads its results without a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from lifemem_local.config.settings import Settings
from lifemem_local.config.study_file import MODEL_KEYS, parse_settings, serialize_settings
from lifemem_local.core.errors import UserError
from lifemem_local.core.types import Panel
from lifemem_local.results import (
    AdapterStates,
    Cell,
    HeldOutScore,
    MethodResults,
    Probe,
    Results,
    Sample,
    StoredPrediction,
)
from lifemem_local.storage.codec import Arrays, decode_json
from lifemem_local.storage.database import Store
from lifemem_local.storage.panels import load_panel, save_panel
lazy from lifemem_local.models.download import compute_model_hash

UNFINISHED = "unfinished"  # Metadata that is true from a run's start to its end.


@dataclass(frozen=True, eq=False)
class Run:
    settings: Settings
    panel: Panel
    sample: Sample
    keys: Mapping[str, Sequence[str]]  # By method, the cache key of each scored wave.
    provenance: Mapping[str, str]


def save_run(store: Store, run: Run) -> None:
    """Save in one transaction, so that one run's data is never stored with another's answers."""
    with store.connection:
        save_panel(store, run.panel)
        save_settings(store, run.settings)
        sample = {"waves": run.sample.waves, "respondents": run.sample.respondents}
        record = {"sample": sample, "keys": run.keys, "provenance": run.provenance}
        store.set_metadata("run", record)


def has_run(store: Store) -> bool:
    return store.get_metadata("run") is not None


def save_settings(store: Store, settings: Settings) -> None:
    store.set_metadata("settings", serialize_settings(settings))


def load_stored_settings(store: Store) -> Settings:
    table = store.get_metadata("settings")
    if table is None:
        return Settings()
    run_directory = store.path.parent.absolute()
    provenance = (store.get_metadata("run") or {}).get("provenance", {})
    for section, keys in MODEL_KEYS.items():
        for key in keys:
            if name := table[section].get(key):
                table[section][key] = _relocate_model(name, run_directory, provenance)
    table["model"].setdefault("scoring", "letters")  # The only scoring of release 0.1.0.
    return parse_settings(table, run_directory, str(store.path))


def inherit_stored_settings(settings: Settings, store: Store) -> Settings:
    """Fill in an unset `model.scoring`, so that the directory's adapters and answers stay valid."""
    scoring = settings.model.scoring or load_stored_settings(store).model.scoring or "words"
    return replace(settings, model=replace(settings.model, scoring=scoring))


def _relocate_model(name: str, run_directory: Path, provenance: Mapping[str, str]) -> str:
    """Find a local model that was moved together with `run_directory`.

    A candidate is a trailing part of the stored path, under the run directory or a parent of it.
    Where the run recorded content hashes, the candidate must have one of them.
    """
    path = Path(name)
    if not path.is_absolute() or path.exists():
        return name
    for start in range(1, len(path.parts)):
        for parent in (run_directory, *run_directory.parents):
            candidate = parent.joinpath(*path.parts[start:])
            if candidate.exists() and (
                "Model hash" not in provenance
                or compute_model_hash(candidate) in provenance.values()
            ):
                return str(candidate)
    return name


def check_run_finished(store: Store) -> None:
    if store.get_metadata(UNFINISHED):
        directory = store.path.parent
        raise UserError(
            f"The last run in {directory} has not finished. "
            f"Resume it first, with `lifemem run STUDY --out {directory}`."
        )


def load_run(store: Store) -> Run:
    with store.connection:
        record = store.get_metadata("run")
        if record is None:
            directory = store.path.parent
            raise UserError(
                f"{directory} holds no finished run of a survey. "
                f"Start or resume one with `lifemem run STUDY --out {directory}`."
            )
        waves, respondents = record["sample"]["waves"], record["sample"]["respondents"]
        sample = Sample(tuple(waves), None if respondents is None else tuple(respondents))
        settings, panel = load_stored_settings(store), load_panel(store)
    return Run(settings, panel, sample, record["keys"], record["provenance"])


def load_results(store: Store, run: Run, unsaved: Mapping[str, Arrays] | None = None) -> Results:
    """`unsaved` holds predictions, by key, that are not yet in `store`."""
    unsaved = unsaved or {}
    panel, sample = run.panel, run.sample
    waves = [panel.waves.index(wave) for wave in sample.waves]
    cells = [sample.build_cells(panel, wave) for wave in waves]
    methods = {}
    for method, keys in run.keys.items():
        stored = [
            arrays for key in keys if (arrays := unsaved.get(key, store.load(key))) is not None
        ]
        if len(stored) < len(waves):
            directory = store.path.parent
            raise UserError(
                f"The answers of {method} in {directory} were discarded and not yet made again. "
                f"Finish with `lifemem run STUDY --out {directory}`."
            )
        methods[method] = _decode_method_results(stored, cells)
        if "states/rows" in (arrays := stored[-1]):
            indices = sample.get_respondent_indices(panel, waves[-1])[arrays["states/rows"]]
            states = AdapterStates(indices, arrays["states/waves"], arrays["states/vectors"])
            methods[method] = replace(methods[method], states=states)
    return Results(run.settings, panel, tuple(chain(*cells)), methods, run.provenance)


def decode_assessment(arrays: Arrays) -> tuple[HeldOutScore, ...]:
    rows = decode_json(arrays["assessment"]) if "assessment" in arrays else []
    return tuple(HeldOutScore(*row) for row in rows)


def _decode_method_results(stored: list[Arrays], cells: list[list[Cell]]) -> MethodResults:
    """`stored` and `cells` have an item per wave. Array names hold a cell's index in its wave."""
    locations = [
        (arrays, index)
        for arrays, wave_cells in zip(stored, cells, strict=True)
        for index in range(len(wave_cells))
    ]
    predictions = tuple(
        StoredPrediction(
            arrays[f"probabilities/{i}"], arrays[f"sampled/{i}"], arrays.get(f"in_options/{i}")
        )
        for arrays, i in locations
    )
    names = sorted({key.split("/", 2)[2] for key in stored[-1] if key.startswith("ablation/")})
    ablations = {
        name: tuple(
            StoredPrediction(arrays[f"ablation/{i}/{name}"], arrays[f"ablation sampled/{i}/{name}"])
            for arrays, i in locations
        )
        for name in names
        if all(f"ablation/{i}/{name}" in arrays for arrays, i in locations)
    }
    swapped, reordered = (
        tuple(
            Probe(cell, np.sort(arrays["probed"]), arrays[key][arrays["probed"].argsort()])
            for cell, (arrays, i) in enumerate(locations)
            if (key := f"{kind}/{i}") in arrays
        )
        for kind in ("swapped", "reordered")
    )
    assessment = decode_assessment(stored[-1])
    return MethodResults(predictions, ablations, swapped, reordered, assessment=assessment)
