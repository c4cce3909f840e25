"""Compares the gaps between groups in agents' probabilities with those in the real answers.

A gap is a group's answer shares minus the overall shares. Sums of products of gaps are corrected
for what random groups of the same sizes would give, so that noise does not count as a real gap.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lifemem_local.core.hashing import hash_to_uniform
from lifemem_local.core.types import NO_ANSWER, Floats, Ints, Panel
from lifemem_local.evaluation.bootstrap import MIN_DRAWS, Estimate, safe_divide, summarize_draws
from lifemem_local.evaluation.cohort import Cohort
from lifemem_local.evaluation.metrics import compute_sum_of_squares
from lifemem_local.results import Results

MAX_RESPONDENTS = 2000  # For measuring gaps, and again for selecting events.
MAX_UNBANDED_LEVELS = 7  # An ordered variable with more values is banded into quartiles.
PREDICTIVE_EVENT_COUNT = 3


class GapProducts(NamedTuple):
    """Sums over groups and options of products of gaps, in every draw."""

    real: Floats  # Real gap × real gap.
    cross: Floats  # Agents' gap × real gap.
    agents: Floats  # Agents' gap × agents' gap.

    def estimate_slope(self) -> Estimate:
        """Return the proportion of the real gaps that the agents show, or NaN if there are none."""
        if not compute_z_score(self.real) > 1.96:
            return Estimate(np.nan, np.nan, np.nan)
        # Clipping keeps a draw with no real gap in the interval, as an extreme value.
        return summarize_draws(self.cross / self.real.clip(min=self.real[0] / 100))


class GroupGaps(NamedTuple):
    """One method's gaps."""

    by_variable: dict[str, GapProducts]  # For each profile and group variable.
    profile: GapProducts  # The sum of `by_variable`.
    events: GapProducts  # For the events that best predict each target.
    overall: GapProducts


def compute_z_score(draws: Floats) -> float:
    """Return the estimate over its bootstrap standard error, or 0 if both are zero."""
    return float(draws[0].round(9) / max(draws[1:].std(), 1e-9))


def compute_group_gaps(
    results: Results, cohort: Cohort, bootstrap_weights: Floats
) -> dict[str, GroupGaps]:
    panel, seed = results.panel, results.settings.design.seed
    random_keys = hash_to_uniform(panel.respondent_hashes, "group gaps", seed)
    sample = cohort.respondents[np.argsort(random_keys[cohort.respondents])[:MAX_RESPONDENTS]]
    profile_groups = {
        name: band_answers(panel, name, panel.get_first_answers(name))
        for name in dict.fromkeys(panel.groups + panel.profile)
    }
    # Events are selected without the fold that measures them: selection inflates the real gaps.
    order = np.argsort(random_keys)
    folds = [sample] if len(order) >= 2 * len(sample) else [sample[::2], sample[1::2]]
    shape = len(results.methods), len(GapProducts._fields), MIN_DRAWS + 1
    totals: dict[str | None, Floats] = defaultdict(lambda: np.zeros(shape))  # None: the events.
    selections: dict[tuple[int, int], dict[str, list[str]]] = {}
    for index, cell in enumerate(results.cells):
        weights = cohort.get_cell_weights(cell)
        rows = np.flatnonzero(np.isin(cell.respondent_indices, sample) & (weights > 0))
        respondents, cohort_rows = cell.respondent_indices[rows], cohort.get_rows(cell)[rows]
        draws = bootstrap_weights[cohort_rows, : MIN_DRAWS + 1] * weights[rows, None]
        one_hot = np.eye(len(cell.question.options))[cell.human[rows]]
        predicted = [run.answers[index].probabilities[rows] for run in results.methods.values()]
        values = np.stack([one_hot, *predicted], axis=1)
        for name, groups in profile_groups.items():
            totals[name] += _sum_gap_products(values, groups[respondents], draws)
        # A forecast's agents know only earlier waves.
        event_wave = cell.wave - 1 if results.settings.design.task == "forecast" else cell.wave
        for fold_index, fold in enumerate(folds if event_wave >= 0 else ()):
            if (key := (cell.wave, fold_index)) not in selections:
                others = order[~np.isin(order, fold)]
                selections[key] = dict(_select_events(results, cell.wave, event_wave, others))
            is_in_fold = np.isin(respondents, fold)
            for name in selections[key][cell.question.name]:
                groups = _get_event_groups(panel, name, respondents, event_wave)
                groups = np.where(is_in_fold, groups, NO_ANSWER)
                totals[None] += _sum_gap_products(values, groups, draws)
    profile = sum((totals[name] for name in profile_groups), np.zeros(shape))
    pooled = profile, totals[None], profile + totals[None]
    return {
        method: GroupGaps(
            {name: GapProducts(*totals[name][index]) for name in profile_groups},
            *(GapProducts(*total[index]) for total in pooled),
        )
        for index, method in enumerate(results.methods)
    }


def band_answers(panel: Panel, variable: str, answers: Ints) -> Ints:
    """Replace the answers to an ordered variable that has many values with their quartiles."""
    question, observed = panel.questions[variable], answers[answers != NO_ANSWER]
    has_few_levels = len(question.options) <= MAX_UNBANDED_LEVELS
    if question.kind == "nominal" or has_few_levels or not len(observed):
        return answers
    quartiles = np.sort(observed)[np.arange(1, 4) * len(observed) // 4]
    # The highest value starts a band even if over a quarter of the answers have it.
    cuts = np.minimum(quartiles, observed.max() - 1)
    return np.where(answers == NO_ANSWER, NO_ANSWER, np.searchsorted(cuts, answers))


def _get_wave_answers(panel: Panel, variable: str, respondents: Ints, wave: int) -> Ints:
    rows = panel.row_indices[respondents, wave]
    return np.where(rows >= 0, panel.answers[variable][rows], NO_ANSWER).astype(np.intp)


def _get_event_groups(panel: Panel, event: str, respondents: Ints, wave: int) -> Ints:
    return band_answers(panel, event, _get_wave_answers(panel, event, respondents, wave))


def _select_events(
    results: Results, wave: int, event_wave: int, respondents: Ints
) -> Iterator[tuple[str, list[str]]]:
    """Yield each target of `wave` with the events that explain most of it among `respondents`."""
    panel = results.panel
    respondents = respondents[panel.row_indices[respondents, wave] >= 0][:MAX_RESPONDENTS]
    cells = [cell for cell in results.cells if cell.wave == wave]
    targets = np.stack(
        [_get_wave_answers(panel, c.question.name, respondents, wave) for c in cells]
    )
    option_count = max(len(cell.question.options) for cell in cells)
    one_hot = (targets[:, None] == np.arange(option_count)[:, None]).astype(np.float32)
    explained = np.zeros((len(panel.events), len(cells)))
    for index, event in enumerate(panel.events):
        groups = _get_event_groups(panel, event, respondents, event_wave)
        levels = np.unique(groups[groups != NO_ANSWER])
        if len(levels) < 2:
            continue
        indicators = (groups[:, None] == levels).astype(np.float32)
        table = (one_hot @ indicators).astype(np.float64).swapaxes(0, 1)  # [option, target, level]
        within = compute_sum_of_squares(table).sum(axis=1)
        between = compute_sum_of_squares(table.sum(axis=2)) - within
        level_counts = table.any(axis=0).sum(axis=1)
        residual = safe_divide(within, table.sum(axis=(0, 2)) - level_counts)
        explained[index] = np.nan_to_num(between - (level_counts - 1) * residual)
    for cell, column in zip(cells, explained.T.round(6), strict=True):
        best = np.argsort(-column, kind="stable")[:PREDICTIVE_EVENT_COUNT]
        yield cell.question.name, [panel.events[index] for index in best if column[index] > 0]


def _sum_gap_products(values: Floats, groups: Ints, weights: Floats) -> Floats | float:
    """Return `GapProducts` as [methods, 3, draws] for one cell and one partition.

    `values` is [respondents, 1 + methods, options], with the one-hot real answers first.
    """
    is_grouped = groups != NO_ANSWER
    values, groups, weights = values[is_grouped], groups[is_grouped], weights[is_grouped]
    masks = groups == np.unique(groups)[:, None]
    if not 1 < len(masks) < len(groups):
        return 0.0

    def multiply(x: Floats) -> Floats:
        """Map [..., 1 + methods, options, n] to the three products, [..., methods, 3, n]."""
        real, agents = x[..., :1, :, :], x[..., 1:, :, :]
        products = np.broadcast_arrays(real * real, agents * real, agents * agents)
        return np.stack(products, axis=-3).sum(axis=-2)

    values = values.transpose(1, 2, 0)
    sums = np.stack([values[..., mask] @ weights[mask] for mask in masks])
    sizes, squares = masks @ weights, masks @ weights**2
    size, mean_weight = sizes.sum(axis=0), squares.sum(axis=0) / sizes.sum(axis=0)
    mean_term = multiply(sums.sum(axis=0)) / size
    between = (multiply(sums) / sizes[:, None, None]).sum(axis=0) - mean_term
    total = multiply(values) @ weights - mean_term
    # The part of `total` that falls between random groups: (groups - 1) / (n - 1) if unweighted.
    chance = ((squares / sizes).sum(axis=0) - mean_weight) / (size - mean_weight)
    return safe_divide(between - chance * total, 1 - chance, 0)
