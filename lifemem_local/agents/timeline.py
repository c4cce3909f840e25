"""`show`: one agent's profile and events, and a search of those events."""

from dataclasses import asdict, dataclass, fields
from html import escape
from typing import Any, Literal

import numpy as np
lazy import pandas as pd

from lifemem_local.agents.ask import Memory
from lifemem_local.agents.questions import validate_text
from lifemem_local.agents.session import AgentSession
from lifemem_local.masking import MaskedPanel
from lifemem_local.memory.retrieval import retrieve_top_events

type EventStatus = Literal["changed", "new", "unchanged"]

STATUS_ORDER = ("changed", "new", "unchanged")


@dataclass(frozen=True)
class TimelineEvent:
    """One event. A custom event has no `variable` or `answer`, and is always new."""

    wave: str
    status: EventStatus  # Relative to the respondent's previous answer to `variable`.
    statement: str
    variable: str | None = None
    answer: str | None = None
    previous_answer: str | None = None
    previous_wave: str | None = None


@dataclass(frozen=True)
class Timeline:
    """What an agent knows as of `wave`. `events` is sorted by wave, then by STATUS_ORDER."""

    respondent: str
    wave: str
    profile: str
    events: list[TimelineEvent]
    search: str | None
    matches: list[Memory]  # The events that `search` retrieves, highest score first.

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.events, columns=[field.name for field in fields(TimelineEvent)])

    def _repr_html_(self) -> str:
        table = pd.DataFrame(self.matches).round(3) if self.search else self.to_frame()
        title = f"<p><b>{escape(self.respondent)}</b>: {escape(self.profile)}</p>"
        return title + table.to_html(index=False, na_rep="")


def build_timeline(
    session: AgentSession, respondent: str, wave: str | None, search: str | None
) -> Timeline:
    """Describe `respondent` as of `wave`. Only `search` loads a model, the encoder."""
    masked_panel, index = session.get_agent_panel(respondent, wave)
    waves, matches = masked_panel.panel.waves, []
    if search is not None:
        search, settings = validate_text(search, "search topic"), session.runtime.settings.memory
        embeddings = session.runtime.get_embeddings()
        top_events = retrieve_top_events(
            masked_panel, np.array([index]), [search], embeddings, settings.top_k, settings.decay
        )
        matches = [
            Memory(waves[event.wave], event.statement, score)
            for event, score in top_events.get_events(0, 0)
        ]
    profile, events = masked_panel.get_profile_text(index), _list_events(masked_panel, index)
    return Timeline(respondent, waves[-1], profile, events, search, matches)


def _list_events(masked_panel: MaskedPanel, respondent_index: int) -> list[TimelineEvent]:
    waves, events = masked_panel.panel.waves, []
    latest_by_variable: dict[str, tuple[int, str]] = {}  # An option index and its wave.
    for event in masked_panel.get_events(respondent_index):
        wave, question = waves[event.wave], event.question
        if question is None:
            events.append(TimelineEvent(wave, "new", event.statement))
            continue
        status: EventStatus = "new"
        previous: tuple[str, ...] = ()
        if question.name in latest_by_variable:
            option_index, previous_wave = latest_by_variable[question.name]
            status = "unchanged" if option_index == event.answer else "changed"
            previous = question.options[option_index].label, previous_wave
        label = question.options[event.answer].label
        events.append(TimelineEvent(wave, status, event.statement, question.name, label, *previous))
        latest_by_variable[question.name] = event.answer, wave
    return sorted(
        events, key=lambda item: (waves.index(item.wave), STATUS_ORDER.index(item.status))
    )
