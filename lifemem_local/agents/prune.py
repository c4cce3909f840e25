"""`prune`: deletes adapters that neither the last run nor a custom agent or event uses."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lifemem_local.agents.session import AgentSession
from lifemem_local.core.types import Ints
from lifemem_local.masking import MaskedPanel
from lifemem_local.methods.prompted.adapters import PersonalAdapters
from lifemem_local.storage.output_files import delete_adapter_files, list_adapter_files
from lifemem_local.storage.run_directory import lock_run_directory
from lifemem_local.storage.runs import check_run_finished


def prune_adapters(session: AgentSession) -> list[Path]:
    with lock_run_directory(session.run_directory) as store:
        paths = list_unused_adapters(session)
        delete_adapter_files(store, paths)
    return paths


def list_unused_adapters(session: AgentSession) -> list[Path]:
    """Return the adapter files that were trained under other settings or on other data."""
    check_run_finished(session.store)
    paths = list_adapter_files(session.store)
    if not paths:
        return []
    used_paths = {
        update.path
        for masked_panel, indices in _iterate_training_inputs(session)
        for update in PersonalAdapters(masked_panel, indices, session.runtime).updates
    }
    return [path for path in paths if path not in used_paths]


def _iterate_training_inputs(session: AgentSession) -> Iterator[tuple[MaskedPanel, Ints]]:
    for name in session.custom_profiles:
        masked_panel, _ = session.get_agent_panel(name, None)
        yield masked_panel, masked_panel.evaluated_indices
    if session.custom_profiles and not session.has_survey:
        return
    masked_panel = session.get_survey_panel(None)
    panel, sample_ids = masked_panel.panel, session.run.sample.respondents
    ids_with_events = {event.respondent_id for event in panel.custom_events}
    ids = ids_with_events.union(panel.respondent_ids if sample_ids is None else sample_ids)
    ids |= session.store.list_sources("adapter")  # `train` accepts respondents outside the sample.
    # A run's scores use adapters without custom events, and `ask` uses those with them.
    yield (
        masked_panel.with_custom_events(()),
        np.sort(panel.get_indices(ids & panel.index_by_id.keys())),
    )
    yield masked_panel, np.sort(panel.get_indices(ids_with_events))
