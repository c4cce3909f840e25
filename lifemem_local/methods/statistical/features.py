"""Encodes respondents' visible answers, up to a given wave, as a regression's design matrix."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
lazy from scipy.special import ndtri

from lifemem_local.core.types import NO_ANSWER, Floats, Ints, Question
from lifemem_local.masking import MaskedPanel

MAX_CATEGORIES = 12  # Rarer options of a nominal question share the reference level.
MAX_STEP_COLUMNS = 7
ANSWER_DECAY = 0.7  # Multiplies an answer's weight each time a newer answer is given.


@dataclass(frozen=True, eq=False)
class Snapshots:
    """Respondents, each with the last wave whose answers may be used."""

    respondent_indices: Ints
    waves: Ints


def get_current_snapshots(masked_panel: MaskedPanel, respondent_indices: Ints) -> Snapshots:
    return Snapshots(respondent_indices, np.full(len(respondent_indices), masked_panel.wave))


def get_asked_waves(masked_panel: MaskedPanel, name: str) -> Ints:
    panel = masked_panel.panel
    return np.flatnonzero(np.bincount(panel.row_wave[panel.answers[name] != NO_ANSWER]))


def get_last_answers(masked_panel: MaskedPanel, name: str, snapshots: Snapshots) -> Ints:
    """Return each snapshot's newest answer to the variable `name`, or NO_ANSWER."""
    table = masked_panel.panel.get_answers_by_wave(name)[snapshots.respondent_indices]
    waves = np.arange(table.shape[1])
    is_usable = (table != NO_ANSWER) & (waves <= snapshots.waves[:, None])
    last_waves = np.where(is_usable, waves, -1).max(axis=1)
    return np.where(last_waves >= 0, table[np.arange(len(table)), last_waves], NO_ANSWER)


def count_answers(answers: Ints, option_count: int) -> Floats:
    return np.bincount(answers[answers != NO_ANSWER], minlength=option_count).astype(float)


def estimate_proportions(answers: Ints, option_count: int) -> Floats:
    """Return option proportions, smoothed with a total pseudo-count of 1."""
    counts = count_answers(answers, option_count) + 1 / option_count
    return counts / counts.sum()


def compute_normal_scores(proportions: Floats) -> Floats:
    """Return standardised normal quantiles of ordered options. A floor on the std bounds them."""
    scores = ndtri(np.cumsum(proportions) - proportions / 2)
    scores -= proportions @ scores
    return scores / max(np.sqrt(proportions @ scores**2), 0.5)


def is_ordered(question: Question) -> bool:
    return question.kind != "nominal" or len(question.options) == 2


def build_coding_table(question: Question, answers: Ints) -> Floats:
    """Return centred codes as [option, column], with a last row of zeros for NO_ANSWER.

    A nominal question gets indicators. An ordered one gets its normal score and step functions,
    whose smaller scale makes an L2 penalty favour smooth effects.
    """
    proportions = estimate_proportions(answers, len(question.options))
    option_indices = np.arange(len(proportions))[:, None]
    if is_ordered(question):
        cumulative = np.cumsum(proportions)[:-1]
        steps = np.arange(len(cumulative) if len(cumulative) > 1 else 0)
        if len(steps) > MAX_STEP_COLUMNS:
            quantiles = np.arange(1, MAX_STEP_COLUMNS + 1) / (MAX_STEP_COLUMNS + 1)
            steps = np.unique(np.searchsorted(cumulative[:-1], quantiles))
        table = np.column_stack([compute_normal_scores(proportions), option_indices > steps])
    else:
        table = 2.0 * (option_indices == np.argsort(-proportions, kind="stable")[:MAX_CATEGORIES])
    table -= proportions @ table
    return np.vstack([table, np.zeros(table.shape[1])]).astype(np.float32)


class FeatureEncoder:
    """Encodes the profile, and each of `variables` as its last answer and a decayed mean."""

    def __init__(self, masked_panel: MaskedPanel, variables: Sequence[str]) -> None:
        panel = masked_panel.panel
        self.repeated_variables = {
            name for name in variables if len(get_asked_waves(masked_panel, name)) > 1
        }
        self._coding_tables: dict[str, Floats] = {}
        self.columns: dict[str, slice] = {}
        self.width = 0
        for name in (*panel.profile, *variables):
            table = build_coding_table(panel.questions[name], panel.answers[name])
            self._coding_tables[name], width = table, table.shape[1]
            if name not in masked_panel.profiles:
                width = (width + 1) * (2 if name in self.repeated_variables else 1)
            self.columns[name] = slice(self.width, self.width + width)
            self.width += width

    def get_response_columns(self, name: str) -> Ints:
        """Return the columns that say whether `name` was last answered, and how often."""
        columns, width = self.columns[name], self._coding_tables[name].shape[1]
        return np.arange(columns.start + width, columns.stop, width + 1)

    def encode(self, masked_panel: MaskedPanel, snapshots: Snapshots) -> Floats:
        indices = snapshots.respondent_indices
        matrix = np.empty((len(indices), self.width), dtype=np.float32)
        rows = masked_panel.panel.row_indices[indices].T  # [wave, snapshot]
        rows = np.where(np.arange(len(rows))[:, None] <= snapshots.waves, rows, -1)
        for name, columns in self.columns.items():
            if name in masked_panel.profiles:
                matrix[:, columns] = self._coding_tables[name][masked_panel.profiles[name][indices]]
            else:
                matrix[:, columns] = self._encode_variable(masked_panel, name, rows)
        return matrix

    def _encode_variable(self, masked_panel: MaskedPanel, name: str, rows: Ints) -> Floats:
        table, snapshot_count = self._coding_tables[name], rows.shape[1]
        column = np.append(masked_panel.panel.answers[name], [NO_ANSWER])
        last_answers = np.full(snapshot_count, NO_ANSWER)
        decayed_sum = np.zeros((snapshot_count, table.shape[1]), dtype=np.float32)
        weight_sum, answered_last, answer_count, wave_count = np.zeros(
            (4, snapshot_count), np.float32
        )
        for wave in get_asked_waves(masked_panel, name):
            answers = column[rows[wave]]
            is_answered, is_present = answers != NO_ANSWER, rows[wave] >= 0
            decay = np.where(is_answered, np.float32(ANSWER_DECAY), np.float32(1))
            last_answers = np.where(is_answered, answers, last_answers)
            decayed_sum = decayed_sum * decay[:, None] + table[answers]
            weight_sum = weight_sum * decay + is_answered
            # A skipped question is informative: only drinkers are asked how much they drink.
            answered_last = np.where(is_present, is_answered, answered_last)
            answer_count += is_answered
            wave_count += is_present
        blocks = [table[last_answers], answered_last]
        if name in self.repeated_variables:
            decayed_mean = decayed_sum / (weight_sum[:, None] + 0.5) * 1.5
            blocks += [decayed_mean, answer_count / np.maximum(wave_count, 1)]
        return np.column_stack(blocks)
