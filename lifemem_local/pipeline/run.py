"""`run`: masks, fits, predicts and stores each wave and method, then scores and reports."""

import platform
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache
from importlib import metadata
from pathlib import Path

from lifemem_local.config.settings import Settings
from lifemem_local.core.errors import UserError
from lifemem_local.core.hashing import compute_cache_key
from lifemem_local.core.progress import Progress
from lifemem_local.core.types import Panel
from lifemem_local.masking import drop_respondents
from lifemem_local.methods.base import LANGUAGE_MODEL, Method
from lifemem_local.methods.prompted.adapters import repair_adapters
from lifemem_local.methods.registry import METHODS, get_method
from lifemem_local.models.download import compute_model_hash, find_model_path, resolve_model
from lifemem_local.models.language_model import load_language_model
from lifemem_local.pipeline.check import check_methods_fit_memory, format_near_copy_warnings
from lifemem_local.pipeline.estimates import CostEstimator
from lifemem_local.pipeline.outputs import (
    RunSummary,
    remove_exported_results,
    write_answers,
    write_outputs,
)
from lifemem_local.pipeline.plan import Plan
from lifemem_local.pipeline.predict import predict_wave, run_trust_checks
from lifemem_local.runtime import ModelRuntime
from lifemem_local.storage.database import Store
from lifemem_local.storage.erasure import record_seen, select_forgotten
from lifemem_local.storage.output_files import RESULT_FILES, check_output_paths, delete_output_files
from lifemem_local.storage.panels import load_custom_events, load_custom_profiles
from lifemem_local.storage.run_directory import lock_run_directory
from lifemem_local.storage.runs import (
    UNFINISHED,
    Run,
    inherit_stored_settings,
    load_results,
    load_stored_settings,
    save_run,
)

DATA_HASH = "Data hash"
LIBRARIES = ("lifemem-local", "llama-cpp-python", "torch", "mlx", "sentence-transformers", "numpy")


def run_study(plan: Plan, run_directory: Path, progress: Progress) -> RunSummary:
    check_methods_fit_memory(plan.settings, plan.methods)
    with lock_run_directory(run_directory, create=True) as store:
        check_output_paths(store, RESULT_FILES)
        _check_directory_matches(plan, store, progress)
        previous = store.get_metadata("run") or {"keys": {}, "provenance": {}}
        store.set_metadata(UNFINISHED, True)
        run = predict_all_waves(plan, store, progress, keep_previous=True, write_early=True)
        is_same_data = run.provenance[DATA_HASH] == previous["provenance"].get(DATA_HASH)
        if run.keys != previous["keys"] or not is_same_data:
            remove_exported_results(store)
        summary = finish_run(store, run, progress)
        store.set_metadata(UNFINISHED, False)
        return summary


def finish_run(store: Store, run: Run, progress: Progress) -> RunSummary:
    delete_output_files(store, *RESULT_FILES)  # A kill must not leave old and new tables mixed.
    save_run(store, run)
    return write_outputs(store, run, progress)


def predict_all_waves(
    plan: Plan,
    store: Store,
    progress: Progress,
    *,
    keep_previous: bool = False,
    write_early: bool = False,
) -> Run:
    """Compute and commit each missing prediction of `plan`, without forgotten respondents.

    With `keep_previous`, the stored run's other methods are kept if their predictions are current.
    With `write_early`, the answer tables are written before the trust checks run.
    """
    start_time = time.monotonic()
    record_seen(store, plan.panel.respondent_ids)
    panel = drop_respondents(plan.panel, select_forgotten(store, plan.panel.respondent_ids))
    settings = inherit_stored_settings(plan.settings, store)
    plan = replace(plan, settings=settings, panel=panel, sample=plan.sample.restrict_to(panel))
    if plan.sample.respondents == ():
        raise UserError(
            "Every sampled respondent has been forgotten. "
            "Raise design.respondents, or change design.seed."
        )
    model_hashes = _get_previous_model_hashes(plan, store) if keep_previous else {}
    model_hashes |= {
        method: _resolve_models(method, plan.settings, progress) for method in plan.methods
    }
    with ModelRuntime(store, plan.settings, progress) as runtime:
        runtime.record_first_backend()
        keys = _compute_prediction_keys(plan, model_hashes, runtime.trainer_tag)
        for method in list(model_hashes):
            if method not in plan.methods and not all(map(store.has, keys[method.name])):
                del keys[method.name], model_hashes[method]
                progress.note(
                    f"The earlier answers of {method.name} came from other data or settings, so "
                    "they are left out of the tables. Add it to --methods to bring it up to date."
                )
        run = Run(plan.settings, panel, plan.sample, keys, {})
        _predict_missing(plan, run, runtime, write_early)
        if any(method.requires_training for method in plan.methods):
            repair_adapters(plan.mask_wave(plan.scored_waves[-1]), runtime)
    provenance = _build_provenance(panel, model_hashes, time.monotonic() - start_time)
    return replace(run, provenance=provenance)


def _compute_prediction_keys(
    plan: Plan, model_hashes: Mapping[Method, Mapping[str, str]], trainer_tag: Sequence[object]
) -> dict[str, list[str]]:
    """Return each method's store key for each scored wave."""
    keys: dict[str, list[str]] = {method.name: [] for method in model_hashes}
    for wave in plan.scored_waves:
        masked_panel, questions = plan.mask_wave(wave), plan.get_questions(wave)
        is_last_wave = wave == plan.scored_waves[-1]
        respondents = masked_panel.panel.respondent_hashes[masked_panel.evaluated_indices]
        inputs = masked_panel.task, masked_panel.digest, respondents, questions, is_last_wave
        for method, hashes in model_hashes.items():
            method_key = method.compute_cache_key(plan.settings, hashes, trainer_tag)
            keys[method.name].append(compute_cache_key("answers", method_key, inputs))
    return keys


def _predict_missing(plan: Plan, run: Run, runtime: ModelRuntime, write_early: bool) -> None:
    """Predict and store what `run.keys` lacks. All methods answer before any is checked."""
    store, progress, last_wave = runtime.store, runtime.progress, plan.scored_waves[-1]
    missing = [
        (wave, method, key)
        for index, wave in enumerate(plan.scored_waves)
        for method in map(get_method, run.keys)
        if not store.has(key := run.keys[method.name][index])
    ]
    if not missing:
        return
    checked = {key: m for wave, m, key in missing if wave == last_wave and m.uses_language_model}
    estimator = CostEstimator(plan)
    for sentence in format_near_copy_warnings(plan) + estimator.format_summary():
        progress.note(sentence)
    step_seconds = estimator.estimate_step_seconds([m for _, m, _ in missing] + [*checked.values()])
    mask_wave, predictors, unchecked = lru_cache(maxsize=1)(plan.mask_wave), {}, {}
    with progress.track_run(step_seconds) as finish_step:
        for wave, method, key in missing:
            with progress.working_on(f"{method.name}, wave {plan.panel.waves[wave]}"):
                questions = plan.get_questions(wave)
                predictor, arrays = predict_wave(method, mask_wave(wave), questions, runtime)
            if key in checked:
                predictors[key], unchecked[key] = predictor, arrays
            else:
                store.save(key, "answers", arrays, "everyone")
            finish_step()
        if checked and write_early:
            write_answers(store, load_results(store, run, unchecked))
            progress.note("answers.csv and probabilities.csv are ready. The trust checks follow.")
        inputs = mask_wave(last_wave), plan.get_questions(last_wave), plan.settings.design.seed
        for key, method in checked.items():
            with progress.working_on(f"{method.name}, trust checks"):
                arrays = unchecked[key] | run_trust_checks(method, predictors.pop(key), *inputs)
            store.save(key, "answers", arrays, "everyone")
            finish_step()


def _resolve_models(method: Method, settings: Settings, progress: Progress) -> dict[str, str]:
    """Download the missing models of `method`, and return each model's hash by role."""
    hashes = {}
    for role, name in method.get_model_names(settings).items():
        # `load_language_model` rejects an unsupported model before its weights are downloaded.
        resolve = load_language_model if role == LANGUAGE_MODEL else resolve_model
        hashes[role] = resolve(name, progress).content_hash
    return hashes


def _get_previous_model_hashes(plan: Plan, store: Store) -> dict[Method, dict[str, str]]:
    """Return the model hashes of the stored run's methods under `plan.settings`.

    Nothing is downloaded. A model that is not installed keeps its recorded hash if its name is
    unchanged, and otherwise gets a hash that matches no stored prediction.
    """
    previous = store.get_metadata("run") or {"keys": {}}
    previous_settings = load_stored_settings(store)
    model_hashes: dict[Method, dict[str, str]] = {}
    # A stored method that is no longer registered is dropped.
    for method in filter(None, map(METHODS.get, previous["keys"])):
        previous_names, hashes = method.get_model_names(previous_settings), {}
        for role, name in method.get_model_names(plan.settings).items():
            if path := find_model_path(name):
                hashes[role] = compute_model_hash(path)
            elif name == previous_names.get(role):
                hashes[role] = previous["provenance"].get(f"{role} hash", "")
            else:
                hashes[role] = ""
        model_hashes[method] = hashes
    return model_hashes


def _build_provenance(
    panel: Panel, model_hashes: Mapping[Method, Mapping[str, str]], seconds: float
) -> dict[str, str]:
    """Return what a reader needs, besides the settings, to repeat the run."""
    rows = panel.respondent_hashes, panel.row_wave, panel.row_weight
    provenance = {
        "Finished": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        "Time in the last run": f"{seconds:.0f} s",
        "Methods": ", ".join(method.name for method in model_hashes),
        DATA_HASH: compute_cache_key(rows, panel.questions, panel.answers, panel.groups),
    }
    for hashes in model_hashes.values():
        provenance |= {f"{role} hash": content_hash for role, content_hash in hashes.items()}
    provenance["Python"] = (
        f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    )
    for library in LIBRARIES:
        for distribution in metadata.distributions(name=library):
            provenance[library] = distribution.version
    return provenance


def _check_directory_matches(plan: Plan, store: Store, progress: Progress) -> None:
    """Raise if the stored task or a custom agent's name conflicts with `plan`."""
    run_directory, panel, task = store.path.parent, plan.panel, plan.settings.design.task
    if (
        store.get_metadata("run")
        and (stored_task := load_stored_settings(store).design.task) != task
    ):
        raise UserError(
            f'{run_directory} holds the task "{stored_task}", and a run directory holds one task. '
            f'Use another --out for "{task}".'
        )
    custom_names = load_custom_profiles(store)
    for name in custom_names:
        if name in panel.index_by_id:
            raise UserError(
                f'{run_directory} has a custom agent named "{name}", which is also an id in the '
                "survey. Use another --out."
            )
    if unused_count := sum(
        event.respondent_id not in panel.index_by_id or event.wave not in panel.waves
        for event in load_custom_events(store)
        if event.respondent_id not in custom_names
    ):
        progress.note(
            f"{unused_count} remembered events belong to people or waves that this study leaves "
            "out. They stay in the store, unused."
        )
