"""`forget`: erases one respondent from every file that lifemem wrote in a run directory."""

from dataclasses import replace
from pathlib import Path

from lifemem_local.agents.interview import TRANSCRIPT_DIRECTORY, get_transcript_directory
from lifemem_local.agents.poll_storage import restore_poll_files
from lifemem_local.core.errors import UserError, format_suggestion
from lifemem_local.core.progress import Progress
from lifemem_local.masking import drop_respondents
from lifemem_local.methods.registry import get_method
from lifemem_local.pipeline.plan import Plan
from lifemem_local.pipeline.run import finish_run, predict_all_waves
from lifemem_local.storage.database import Store
from lifemem_local.storage.erasure import erase_respondent, purge_deleted_pages, was_seen
from lifemem_local.storage.output_files import (
    delete_adapter_files,
    delete_output_files,
    get_adapter_key,
    list_adapter_files,
)
from lifemem_local.storage.panels import load_custom_profiles
from lifemem_local.storage.run_directory import lock_respondent_data, lock_run_directory
from lifemem_local.storage.runs import Run, has_run, load_run, save_run


def forget_respondent(run_directory: Path, respondent: str, progress: Progress) -> None:
    """Erase `respondent`, then refit everything that was fitted to all respondents."""
    with lock_run_directory(run_directory) as store:
        with lock_respondent_data(run_directory, progress, exclusive=True):
            run = _erase(store, respondent)
        if remaining := sorted(run_directory.glob("export/*")):
            progress.note(
                "lifemem did not write these files or their contents, and has not checked them "
                f"for {respondent}: {', '.join(map(str, remaining))}"
            )
        if run is not None and _has_evaluated_respondents(run):
            progress.note("Erased. Refitting the shared parameters without this respondent.")
            plan = Plan(run.settings, run.panel, run.sample, tuple(map(get_method, run.keys)))
            finish_run(store, predict_all_waves(plan, store, progress), progress)


def _erase(store: Store, respondent: str) -> Run | None:
    """Return the stored run without `respondent`, or None if no run depended on them."""
    custom_profiles = load_custom_profiles(store)
    in_survey = respondent not in custom_profiles
    if in_survey and not was_seen(store, respondent):
        purge_deleted_pages(store)  # An earlier `forget` of a custom agent may have stopped here.
        raise UserError(
            f'{store.path.parent} has no respondent "{respondent}".'
            f"{format_suggestion(respondent, custom_profiles)} "
            "Give the id as it is in answers.csv or in your data."
        )
    run = load_run(store) if in_survey and has_run(store) else None
    # Files go before rows, so that an interrupted call can be repeated.
    _delete_files(store, respondent, in_survey)
    with store.transaction():
        erase_respondent(store, respondent, in_survey)
        if run is not None:
            panel = drop_respondents(run.panel, list(run.panel.index_by_id.keys() & {respondent}))
            run = replace(run, panel=panel, sample=run.sample.restrict_to(panel))
            save_run(store, run)
    purge_deleted_pages(store)
    restore_poll_files(store)
    return run


def _delete_files(store: Store, respondent: str, in_survey: bool) -> None:
    patterns = ["**"] if in_survey else ["export/**", "polls/*"]
    delete_output_files(store, *patterns, exclude=f"{TRANSCRIPT_DIRECTORY}/**")
    delete_output_files(store, f"{get_transcript_directory(respondent).as_posix()}/*")
    keys = store.list_keys(respondent)
    # An adapter with no row has no known owner, so it may be this respondent's.
    delete_adapter_files(
        store,
        [
            path
            for path in list_adapter_files(store)
            if (key := get_adapter_key(path)) in keys or not store.has(key)
        ],
    )
    # Outside POSIX, a killed command leaves its `AdapterBuffer` file.
    for path in store.path.parent.glob("serving-????????.partial"):
        path.unlink()


def _has_evaluated_respondents(run: Run) -> bool:
    return bool(run.panel.respondent_ids) and any(
        len(run.sample.get_respondent_indices(run.panel, run.panel.waves.index(wave)))
        for wave in run.sample.waves
    )
