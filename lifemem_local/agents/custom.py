"""`new`, `remember` and `train`: agents and events that the user writes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from lifemem_local.agents.prune import list_unused_adapters
from lifemem_local.agents.questions import validate_text
from lifemem_local.agents.session import AgentSession
from lifemem_local.core.errors import UserError
from lifemem_local.core.types import CustomEvent
from lifemem_local.methods.prompted.adapters import PersonalAdapters
from lifemem_local.models.costs import check_memory_requirements, recommend_model
from lifemem_local.storage.erasure import (
    delete_cached_predictions,
    delete_embedded_texts,
    purge_deleted_pages,
)
from lifemem_local.storage.output_files import delete_adapter_files, get_adapter_key
from lifemem_local.storage.panels import (
    add_custom_profile,
    delete_custom_events,
    load_custom_events,
    load_custom_profiles,
    load_panel,
    save_custom_events,
)
from lifemem_local.storage.run_directory import lock_run_directory
from lifemem_local.storage.runs import has_run, load_stored_settings, save_settings


def create_agent(run_directory: Path, name: str, profile: str, model: str | None) -> None:
    name, profile = validate_text(name, "name"), validate_text(profile, "profile")
    if model is not None and Path(model).exists():
        model = str(Path(model).resolve())
    with lock_run_directory(run_directory, create=True) as store:
        survey_ids = load_panel(store).respondent_ids if has_run(store) else ()
        agents, settings = {*load_custom_profiles(store), *survey_ids}, load_stored_settings(store)
        if name in agents:
            raise UserError(f'{run_directory} already has an agent "{name}". Choose another name.')
        if model is None and not agents and not has_run(store):
            model = recommend_model(trains=False).name
        if model is not None and model != settings.model.name:
            if agents or has_run(store):
                raise UserError(
                    f"The agents in {run_directory} use {settings.model.name}, and a directory has "
                    "one model. Leave out --model, or use another directory."
                )
            settings = replace(settings, model=replace(settings.model, name=model))
        with store.transaction():
            save_settings(store, settings)
            add_custom_profile(store, name, profile)


def update_events(
    session: AgentSession, respondent: str, entries: Sequence[tuple[str, str | None]], remove: bool
) -> int:
    """Add or remove (text, wave) `entries` atomically, and return how many events changed.

    To remove events, acquire `session` exclusively.
    """
    waves = {wave: session.resolve_event_wave(respondent, wave) for wave in {w for _, w in entries}}
    events = [
        CustomEvent(respondent, waves[wave], validate_text(text, "event")) for text, wave in entries
    ]
    if remove:
        return _erase_events(session, respondent, events)
    with session.store.transaction():
        previous_count = len(session.list_custom_events(respondent))
        save_custom_events(session.store, events)
        return len(session.list_custom_events(respondent)) - previous_count


def _erase_events(session: AgentSession, respondent: str, events: list[CustomEvent]) -> int:
    """Delete `events`, and the embeddings, cached predictions and adapters derived from them."""
    store = session.store
    with lock_run_directory(session.run_directory):
        with store.transaction():
            removed = set(load_custom_events(store))
            delete_custom_events(store, events)
            removed -= set(load_custom_events(store))
            delete_embedded_texts(store)
            delete_cached_predictions(store, respondent)
            # Not `event.trained`, which an interrupted `train` leaves false.
            if removed and session.has_adapter(respondent):
                keys, paths = store.list_keys(respondent), list_unused_adapters(session)
                delete_adapter_files(store, [p for p in paths if get_adapter_key(p) in keys])
        purge_deleted_pages(store)
    return len(removed)


def train_agents(session: AgentSession, names: Sequence[str]) -> list[str]:
    """Train the adapters of `names`, or of every agent with custom events. Return their ids."""
    for name in names:
        session.require_agent(name)
    agents = set(session.list_agents())
    with_events = [
        e.respondent_id for e in load_custom_events(session.store) if e.respondent_id in agents
    ]
    names = list(dict.fromkeys(names or with_events))
    empty = [name for name in names if name in session.custom_profiles and name not in with_events]
    if empty or not names:
        raise UserError(
            f"There is nothing to learn for {', '.join(empty) or 'any agent'} in "
            f"{session.run_directory}. Add events with `lifemem remember` first."
        )
    check_memory_requirements(session.runtime.settings.model, trains=True)
    with lock_run_directory(session.run_directory):
        for name in names:
            masked_panel, index = session.get_agent_panel(name, None)
            events = [
                replace(event, trained=True)
                for event in masked_panel.panel.custom_events
                if event.respondent_id == name
            ]
            masked_panel = masked_panel.with_custom_events(events)
            PersonalAdapters(masked_panel, np.array([index]), session.runtime).train()
            save_custom_events(session.store, events)
    return names
