"""Removes hidden answers from a panel. A method receives only the resulting `MaskedPanel`."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lifemem_local.config.settings import DesignSettings, Task
from lifemem_local.core.errors import UserError, format_suggestion
from lifemem_local.core.hashing import Purpose, compute_cache_key, hash_texts, mix_hashes
from lifemem_local.core.types import NO_ANSWER, CustomEvent, Event, Ints, Panel, Question
from lifemem_local.text.statements import build_custom_event, build_event, format_profile


@dataclass(frozen=True, eq=False)
class MaskedPanel:
    """The data that is visible for one task and wave.

    Respondents, waves and options that occur only in hidden data are removed too, so indices refer
    to this `panel` and not to the original. `panel.waves` ends at the wave to predict, which has no
    rows in a forecast.
    """

    panel: Panel
    task: Task
    evaluated_indices: Ints  # All other respondents form the reference population.
    profiles: Mapping[str, Ints]  # For each profile variable, an option index per respondent.

    @property
    def wave(self) -> int:
        return len(self.panel.waves) - 1

    @cached_property
    def visible_variables(self) -> tuple[str, ...]:
        """The event and target variables that have at least one visible answer."""
        panel = self.panel
        names = panel.events + panel.targets
        return tuple(name for name in names if (panel.answers[name] != NO_ANSWER).any())

    @cached_property
    def digest(self) -> str:
        """A hash of the visible survey data, excluding custom events and `evaluated_indices`."""
        panel = self.panel
        columns = [
            (panel.questions[name], panel.answers[name].astype(np.int32))
            for name in panel.profile + self.visible_variables
        ]
        rows = panel.respondent_hashes[panel.row_respondent], panel.row_wave.astype(np.int32)
        return compute_cache_key(panel.waves, rows, panel.profile, columns)

    def truncate(self, wave: int) -> MaskedPanel:
        """Return the data that was visible at the end of the earlier wave index `wave`."""
        ids_with_events = [event.respondent_id for event in self.panel.custom_events]
        required_indices = np.union1d(
            self.evaluated_indices, self.panel.get_indices(ids_with_events)
        )
        return _drop_hidden_rows(self.panel, self.task, required_indices, wave, wave)

    def with_custom_events(self, custom_events: Iterable[CustomEvent]) -> MaskedPanel:
        return replace(self, panel=replace(self.panel, custom_events=tuple(custom_events)))

    def get_profile_text(self, respondent_index: int) -> str:
        panel = self.panel
        if custom_profile := panel.custom_profiles.get(panel.respondent_ids[respondent_index]):
            return custom_profile
        return format_profile(
            (panel.questions[name], panel.questions[name].options[answers[respondent_index]])
            for name, answers in self.profiles.items()
            if answers[respondent_index] != NO_ANSWER
        )

    def get_events(self, respondent_index: int) -> list[Event]:
        """Return one respondent's visible survey events and custom events, oldest first."""
        panel = self.panel
        events = [
            build_event(panel.questions[name], int(answer), wave)
            for wave, row in enumerate(panel.row_indices[respondent_index])
            if row >= 0
            for name in self.visible_variables
            if (answer := panel.answers[name][row]) != NO_ANSWER
        ]
        events += self.get_custom_events(respondent_index)
        return sorted(events, key=lambda event: event.wave)

    def get_custom_events(self, respondent_index: int) -> list[Event]:
        panel = self.panel
        return [
            build_custom_event(event.text, panel.waves.index(event.wave))
            for event in panel.custom_events
            if event.respondent_id == panel.respondent_ids[respondent_index]
        ]


def mask_panel(
    panel: Panel, design: DesignSettings, evaluated_indices: Ints, wave: int
) -> MaskedPanel:
    """Hide what `design.task` requires for a prediction at the wave index `wave`."""
    answers = {name: panel.answers[name] for name in panel.profile}
    answers |= cap_events(panel, design)
    is_target_hidden = {
        "unasked": np.array(True),
        "impute": np.isin(panel.row_respondent, evaluated_indices),
        "forecast": np.array(False),
    }[design.task]
    for name in panel.targets:
        answers[name] = np.where(is_target_hidden, NO_ANSWER, panel.answers[name])
    panel = replace(panel, answers=answers, groups=(), row_weight=None)
    last_visible_wave = wave - 1 if design.task == "forecast" else wave
    return _drop_hidden_rows(panel, design.task, evaluated_indices, wave, last_visible_wave)


def _drop_hidden_rows(
    panel: Panel, task: Task, evaluated_indices: Ints, wave: int, last_visible_wave: int
) -> MaskedPanel:
    # A row with no visible answer would still reveal that a hidden answer was given.
    has_visible_answer = np.zeros(len(panel.row_wave), dtype=bool)
    for name, column in panel.answers.items():
        rows = np.flatnonzero(column != NO_ANSWER)
        if name in panel.profile:  # Only the first answer is used, and wide files repeat it.
            rows = rows[np.unique(panel.row_respondent[rows], return_index=True)[1]]
        has_visible_answer[rows] = True
    rows = np.flatnonzero(has_visible_answer & (panel.row_wave <= last_visible_wave))
    waves = panel.waves[: wave + 1]
    visible = replace(
        select_rows(panel, rows, evaluated_indices, keep_options=panel.targets),
        waves=waves,
        profile=tuple(n for n in panel.profile if (panel.answers[n][rows] != NO_ANSWER).any()),
        custom_events=tuple(event for event in panel.custom_events if event.wave in waves),
    )
    evaluated_ids = (panel.respondent_ids[index] for index in evaluated_indices)
    profiles = {name: visible.get_first_answers(name) for name in visible.profile}
    return MaskedPanel(visible, task, visible.get_indices(evaluated_ids), profiles)


def cap_events(panel: Panel, design: DesignSettings) -> dict[str, Ints]:
    """Return the event columns with a random `design.events_per_wave` answers left in each row."""
    columns = {name: panel.answers[name] for name in panel.events}
    limit = design.events_per_wave
    if limit is None or limit >= len(columns):
        return columns
    wave_hashes = hash_texts(panel.waves)[panel.row_wave]
    row_hashes = panel.respondent_hashes[panel.row_respondent] + wave_hashes
    max_key = np.iinfo(np.uint64).max

    def draw_random_keys(name: str) -> np.ndarray:
        random_keys = mix_hashes(row_hashes, Purpose.EVENT_CAP, design.seed, name)
        return np.where(columns[name] == NO_ANSWER, max_key, random_keys)

    # Keeping only the lowest keys so far bounds memory on files with thousands of columns.
    lowest_keys = np.full((len(row_hashes), limit + 1), max_key, dtype=np.uint64)
    for name in columns:
        lowest_keys[:, limit] = draw_random_keys(name)
        lowest_keys.partition(limit, axis=1)
    threshold = lowest_keys[:, :limit].max(axis=1)
    return {
        name: np.where(draw_random_keys(name) <= threshold, column, NO_ANSWER)
        for name, column in columns.items()
    }


def select_rows(
    panel: Panel,
    rows: Ints,
    required_indices: Ints | None = None,
    keep_options: Collection[str] = (),
) -> Panel:
    """Return a panel of `rows` that holds no trace of the other rows.

    Respondents with no remaining row are dropped unless they are in `required_indices`. Undeclared
    options that no remaining row uses are dropped unless their variable is in `keep_options`.
    """
    respondent_indices: Ints = np.unique(panel.row_respondent[rows])
    if required_indices is not None:
        respondent_indices = np.union1d(respondent_indices, required_indices)
    questions, answers = {}, {}
    for name, column in panel.answers.items():
        questions[name], answers[name] = panel.questions[name], column[rows]
        if not questions[name].declared and name not in keep_options:
            questions[name], answers[name] = _drop_unused_options(questions[name], answers[name])
    return replace(
        panel,
        respondent_ids=tuple(panel.respondent_ids[index] for index in respondent_indices),
        row_respondent=np.searchsorted(respondent_indices, panel.row_respondent[rows]),
        row_wave=panel.row_wave[rows],
        row_weight=None if panel.row_weight is None else panel.row_weight[rows],
        questions=questions,
        answers=answers,
    )


def select_respondents(panel: Panel, respondent_ids: Iterable[str]) -> Panel:
    """Return a panel of only `respondent_ids`. Raise `UserError` for an id that it lacks."""
    respondent_ids = list(respondent_ids)
    if errors := [
        f'The study has no respondent "{name}".{format_suggestion(name, panel.respondent_ids)}'
        for name in respondent_ids
        if name not in panel.index_by_id
    ]:
        raise UserError(*errors)
    is_selected = np.isin(panel.row_respondent, panel.get_indices(respondent_ids))
    return select_rows(panel, np.flatnonzero(is_selected), keep_options=panel.questions)


def drop_respondents(panel: Panel, respondent_ids: Collection[str]) -> Panel:
    if not respondent_ids:
        return panel
    is_dropped = np.isin(panel.row_respondent, panel.get_indices(respondent_ids))
    return select_rows(panel, np.flatnonzero(~is_dropped))


def _drop_unused_options(question: Question, column: Ints) -> tuple[Question, Ints]:
    used_indices = np.flatnonzero(np.bincount(column[column != NO_ANSWER], minlength=1))
    new_indices = np.full(len(question.options) + 1, NO_ANSWER, dtype=column.dtype)
    new_indices[used_indices] = np.arange(len(used_indices))
    options = tuple(question.options[index] for index in used_indices)
    return replace(question, options=options), new_indices[column]
