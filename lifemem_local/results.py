"""The immutable results of a run, which are the only input to metrics and reports."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from lifemem_local.config.settings import Settings
from lifemem_local.core.types import NO_ANSWER, Floats, Ints, Panel, Question


@dataclass(frozen=True, eq=False)
class Cell:
    """One target at one wave, with the evaluated respondents."""

    wave: int
    question: Question
    respondent_indices: Ints  # Ascending.
    human: Ints  # Their real answers, or NO_ANSWER.


@dataclass(frozen=True, eq=False)
class StoredPrediction:
    """One method's prediction for one cell, with a row for each of the cell's respondents."""

    probabilities: Floats  # [respondents, options]
    sampled: Ints
    option_mass: Floats | None = None  # The language model's total probability on the options.

    @property
    def greedy(self) -> Ints:
        return self.probabilities.argmax(axis=1)


@dataclass(frozen=True, eq=False)
class Probe:
    """A repeated prediction for a subset of a cell's respondents, with one input changed."""

    cell: int
    rows: Ints  # Indices into the cell's respondents.
    probabilities: Floats  # [rows, options], in the question's own option order.


@dataclass(frozen=True, eq=False)
class AdapterStates:
    """Low-dimensional projections of adapters, with a row for each respondent and wave."""

    respondent_indices: Ints
    waves: Ints
    vectors: Floats


@dataclass(frozen=True)
class HeldOutScore:
    """A method's scores on a visible question that was held out from its fit."""

    question: str
    held_out: Literal["question", "battery"]  # Alone, or with all its siblings.
    part: str  # "lifemem-plus" for the whole method, else the name of an ablation.
    closeness: float  # The cosine to the nearest question that stayed visible.
    person_auc: float
    log_loss: float
    uniform_log_loss: float
    share_error: float  # The mean absolute error of an option's share, in points.
    uniform_share_error: float


@dataclass(frozen=True, eq=False)
class MethodResults:
    answers: tuple[StoredPrediction, ...]  # One for each cell.
    ablations: Mapping[str, tuple[StoredPrediction, ...]] = field(default_factory=dict)
    swapped: tuple[Probe, ...] = ()  # With another respondent's events and adapter.
    reordered: tuple[Probe, ...] = ()  # The options in reverse.
    states: AdapterStates | None = None
    assessment: tuple[HeldOutScore, ...] = ()


@dataclass(frozen=True, eq=False)
class Results:
    settings: Settings
    panel: Panel
    cells: tuple[Cell, ...]  # By wave, then in the order of the targets.
    methods: Mapping[str, MethodResults]
    provenance: Mapping[str, str]  # Versions, hashes and times, by readable name.


@dataclass(frozen=True)
class Sample:
    """The waves and respondents that a run evaluates."""

    waves: tuple[str, ...]  # Only the last wave where the study has no targets.
    respondents: tuple[str, ...] | None  # None for everyone present at each wave.

    def get_respondent_indices(self, panel: Panel, wave: int) -> Ints:
        if self.respondents is None:
            return panel.row_respondent[panel.row_wave == min(wave, panel.row_wave.max())]
        return panel.get_indices(self.respondents)

    def restrict_to(self, panel: Panel) -> Sample:
        """Drop the respondents that are not in `panel`, without drawing replacements."""
        if self.respondents is None:
            return self
        return Sample(self.waves, tuple(filter(panel.index_by_id.__contains__, self.respondents)))

    def build_cells(self, panel: Panel, wave: int) -> list[Cell]:
        indices = self.get_respondent_indices(panel, wave)
        rows = panel.row_indices[indices, wave]
        return [
            Cell(wave, panel.questions[name], indices, panel.answers[name][rows].astype(np.int64))
            for name in panel.targets
            if wave in get_answered_waves(panel, name)
        ]


def get_answered_waves(panel: Panel, name: str) -> set[int]:
    return set(np.unique(panel.row_wave[panel.answers[name] != NO_ANSWER]).tolist())
