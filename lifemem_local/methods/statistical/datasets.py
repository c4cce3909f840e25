"""Builds each target's regression dataset from the visible answers."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lifemem_local.core.types import NO_ANSWER, Floats, Ints, Question
from lifemem_local.masking import MaskedPanel
from lifemem_local.methods.statistical.features import (
    FeatureEncoder,
    Snapshots,
    build_coding_table,
    get_asked_waves,
    get_last_answers,
)

MAX_ROWS = 30_000
MAX_CELLS = 27_000_000  # A wide matrix gets fewer rows.
MAX_VARIABLES = 120
SCREENING_ROWS = 6_000
FOLD_COUNT = 5
OWN_COLUMN_SCALE = 4.0  # Weakens the penalty on earlier answers to the target itself.
ROW_DECAY = 0.7  # Multiplies a row's weight for each later wave that asked the target.


@dataclass(frozen=True, eq=False)
class RegressionDataset:
    """One target's visible answers, newest wave first, and the features of each."""

    question: Question
    panel_rows: Ints
    answers: Ints
    groups: Ints  # Each row's respondent, renumbered from 0 in random order.
    wave_ages: Ints
    matrix: Floats  # [rows, columns], with `column_means` subtracted.
    column_means: Floats
    column_variables: Ints  # The index of the variable that each column encodes.
    column_scales: Floats  # A larger scale weakens a column's penalty, and 0 excludes it.
    is_profile_column: NDArray[np.bool_]
    own_columns: Ints  # The columns of earlier answers to `question`.
    own_response_columns: Ints  # The `own_columns` that say whether there were any.
    is_stale_column: NDArray[np.bool_]  # Measured in the label's wave here, but older in use.

    @property
    def option_count(self) -> int:
        return len(self.question.options)

    @property
    def weights(self) -> Floats:
        return (ROW_DECAY**self.wave_ages).astype(np.float32)

    @property
    def folds(self) -> Ints:
        return self.groups % FOLD_COUNT


def get_visible_targets(masked_panel: MaskedPanel) -> list[str]:
    return [name for name in masked_panel.panel.targets if name in masked_panel.visible_variables]


def get_lag(masked_panel: MaskedPanel, name: str) -> int:
    """Return the number of waves between the features and the label of the target `name`.

    It is 1 in a forecast, except for a target asked only once, which has no pair of waves.
    """
    return int(masked_panel.task == "forecast" and len(get_asked_waves(masked_panel, name)) > 1)


def is_single_wave_target(masked_panel: MaskedPanel, name: str) -> bool:
    """Whether `name` is a forecast target that is visible in only one wave."""
    return masked_panel.task == "forecast" and not get_lag(masked_panel, name)


def get_labelled_rows(masked_panel: MaskedPanel, name: str, lag: int) -> Ints:
    """Return the panel rows with an answer to `name`: newest wave first, then in random order."""
    panel, waves = masked_panel.panel, get_asked_waves(masked_panel, name)[lag:]
    rows = np.flatnonzero((panel.answers[name] != NO_ANSWER) & np.isin(panel.row_wave, waves))
    random_keys = panel.respondent_hashes[panel.row_respondent[rows]]
    return rows[np.lexsort([random_keys, -panel.row_wave[rows]])]


def get_row_snapshots(masked_panel: MaskedPanel, rows: Ints, lag: int) -> Snapshots:
    panel = masked_panel.panel
    return Snapshots(panel.row_respondent[rows], panel.row_wave[rows].astype(int) - lag)


def get_wave_ages(masked_panel: MaskedPanel, rows: Ints) -> Ints:
    """Return 0 for the newest wave among `rows`, 1 for the one before, and so on."""
    return np.unique(-masked_panel.panel.row_wave[rows].astype(int), return_inverse=True)[1]


def select_variables(masked_panel: MaskedPanel) -> Ints:
    """Return the indices in `masked_panel.visible_variables` of the variables to encode."""
    variables, targets = masked_panel.visible_variables, get_visible_targets(masked_panel)
    selected = [name for name in variables if name not in targets]
    if len(selected) > MAX_VARIABLES:
        selected = _screen_variables(masked_panel, selected, targets) if targets else []
    if masked_panel.task == "forecast":  # An imputed respondent has no answer to any target.
        selected += targets
    return np.flatnonzero(np.isin(variables, selected))


def create_encoder(masked_panel: MaskedPanel, variable_indices: Ints) -> FeatureEncoder:
    variables = [masked_panel.visible_variables[index] for index in variable_indices]
    return FeatureEncoder(masked_panel, variables)


def build_datasets(
    masked_panel: MaskedPanel, encoder: FeatureEncoder
) -> Iterator[RegressionDataset]:
    """Yield a dataset for each visible target. Targets with the same lag share one matrix."""
    panel, variables = masked_panel.panel, list(encoder.columns)
    widths = [columns.stop - columns.start for columns in encoder.columns.values()]
    column_variables = np.repeat(np.arange(len(variables)), widths)

    def get_column_mask(names: Collection[str]) -> NDArray[np.bool_]:
        return np.array([name in names for name in variables], dtype=bool)[column_variables]

    is_single_wave_column = ~get_column_mask({*panel.profile, *encoder.repeated_variables})
    for lag in (0, 1):
        rows_by_target = {
            name: get_labelled_rows(masked_panel, name, lag)
            for name in get_visible_targets(masked_panel)
            if get_lag(masked_panel, name) == lag
        }
        if not rows_by_target:
            continue
        max_rows = min(MAX_ROWS, MAX_CELLS // max(encoder.width, 1))
        sampled_rows = _sample_rows(masked_panel, list(rows_by_target.values()), max_rows)
        matrix = encoder.encode(masked_panel, get_row_snapshots(masked_panel, sampled_rows, lag))
        column_means = matrix.mean(axis=0, dtype=float).astype(np.float32)
        matrix -= column_means
        for name, labelled_rows in rows_by_target.items():
            rows = labelled_rows[np.isin(labelled_rows, sampled_rows)]
            hashes = panel.respondent_hashes[panel.row_respondent[rows]]
            # At lag 0 the target's own columns hold the label, so their scale is 0.
            scales = np.where(get_column_mask([name]), OWN_COLUMN_SCALE * lag, 1).astype(np.float32)
            can_be_stale = is_single_wave_target(masked_panel, name) and encoder.repeated_variables
            yield RegressionDataset(
                question=panel.questions[name],
                panel_rows=rows,
                answers=panel.answers[name][rows].astype(int),
                groups=np.unique(hashes, return_inverse=True)[1],
                wave_ages=get_wave_ages(masked_panel, rows),
                matrix=matrix[np.searchsorted(sampled_rows, rows)],
                column_means=column_means,
                column_variables=column_variables,
                column_scales=scales,
                is_profile_column=get_column_mask(panel.profile),
                own_columns=np.flatnonzero(scales > 1),
                own_response_columns=encoder.get_response_columns(name) if lag else np.arange(0),
                is_stale_column=is_single_wave_column & bool(can_be_stale),
            )


def _screen_variables(
    masked_panel: MaskedPanel, candidates: list[str], targets: list[str]
) -> list[str]:
    """Let each target in turn pick the candidate whose last answer correlates most with it."""
    panel, lags = masked_panel.panel, {name: get_lag(masked_panel, name) for name in targets}
    labelled_rows = {name: get_labelled_rows(masked_panel, name, lags[name]) for name in targets}
    rows = _sample_rows(masked_panel, list(labelled_rows.values()), SCREENING_ROWS)

    def encode_answers(name: str, answers: Ints) -> Floats:
        return build_coding_table(panel.questions[name], panel.answers[name])[answers]

    blocks = [
        encode_answers(name, panel.answers[name][rows])
        * np.isin(rows, labelled_rows[name])[:, None]
        for name in targets
    ]
    block_starts = np.cumsum([0] + [block.shape[1] for block in blocks[:-1]])
    labels = _normalize_columns(np.hstack(blocks))
    snapshots = get_row_snapshots(masked_panel, rows, max(lags.values()))
    correlations = np.empty((len(candidates), len(targets)))
    for index, name in enumerate(candidates):
        answers = get_last_answers(masked_panel, name, snapshots)
        columns = np.column_stack([encode_answers(name, answers), answers == NO_ANSWER])
        products = np.abs(_normalize_columns(columns).T @ labels)
        correlations[index] = np.maximum.reduceat(products.max(axis=0), block_starts)
    best_ranks = (-correlations).argsort(axis=0).argsort(axis=0).min(axis=1)
    return [candidates[index] for index in best_ranks.argsort(kind="stable")[:MAX_VARIABLES]]


def _normalize_columns(columns: Floats) -> Floats:
    centred = columns - columns.mean(axis=0)
    return centred / (np.linalg.norm(centred, axis=0) + 1e-3)


def _sample_rows(masked_panel: MaskedPanel, row_lists: Sequence[Ints], max_rows: int) -> Ints:
    """Take rows from the front of each list in turn, so that every target keeps some."""
    ranks = np.full(len(masked_panel.panel.row_wave), np.inf)
    for rows in row_lists:
        ranks[rows] = np.minimum(ranks[rows], np.arange(len(rows)))
    return np.sort(ranks.argsort(kind="stable")[: min(max_rows, int(np.isfinite(ranks).sum()))])
