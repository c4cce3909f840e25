"""A set of respondents with their groups and survey weights, and weighted counts over them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from scipy.sparse import csc_array

from lifemem_local.core.types import NO_ANSWER, Floats, Ints, Panel
from lifemem_local.results import Cell

MIN_CELL_SIZE = 5  # Disclosure control: no published figure describes fewer respondents.


@dataclass(frozen=True, eq=False)
class Grouping:
    """A partition of a cohort by one variable."""

    variable: str
    options: Ints  # The option index of each group.
    group_indices: Ints  # The group of each respondent, or NO_ANSWER.


class Cohort:
    """`respondents` are ascending indices into the panel. Arrays have one row for each."""

    def __init__(self, panel: Panel, respondents: Ints) -> None:
        self.panel, self.respondents, self.size = panel, respondents, len(respondents)
        self.hashes = panel.respondent_hashes[respondents]
        self.groupings = [self._build_grouping(variable) for variable in panel.groups]
        # All groupings share one group axis, on which index 0 is the whole cohort.
        offsets = list(accumulate((len(item.options) for item in self.groupings), initial=1))
        self.group_count = offsets[-1]
        self.group_slices = [slice(*bounds) for bounds in pairwise(offsets)]
        columns = [
            np.where(grouping.group_indices == NO_ANSWER, NO_ANSWER, grouping.group_indices + start)
            for grouping, start in zip(self.groupings, offsets, strict=False)
        ]
        self._memberships = np.column_stack([np.zeros(self.size, dtype=int), *columns])

    def get_rows(self, cell: Cell) -> Ints:
        """Return the cohort row of each of the cell's respondents."""
        return np.searchsorted(self.respondents, cell.respondent_indices)

    def align_answers(self, cell: Cell, answers: Ints) -> Ints:
        """Scatter `answers` to cohort rows, with NO_ANSWER wherever the real answer is missing."""
        aligned = np.full(self.size, NO_ANSWER, dtype=np.int32)
        aligned[self.get_rows(cell)] = np.where(cell.human == NO_ANSWER, NO_ANSWER, answers)
        return aligned

    def get_weights(self, wave: int, answers: Ints) -> Floats:
        """Return survey weights scaled to a mean of 1, and 0 where `answers` is NO_ANSWER."""
        weights = np.where(answers == NO_ANSWER, 0.0, 1.0)
        if self.panel.row_weight is not None:
            weights *= self.panel.row_weight[self.panel.row_indices[self.respondents, wave]]
        return weights / weights[weights > 0].mean() if weights.any() else weights

    def get_cell_weights(self, cell: Cell) -> Floats:
        """Return `get_weights` for the cell's respondents only."""
        weights = self.get_weights(cell.wave, self.align_answers(cell, cell.human))
        return weights[self.get_rows(cell)]

    def compute_mean_weights(self, cells: Sequence[Cell]) -> Floats:
        """Return each respondent's mean weight over the cells that they answered."""
        total, count = np.zeros((2, self.size))
        for cell in cells:
            total[self.get_rows(cell)] += self.get_cell_weights(cell)
            count[self.get_rows(cell)] += cell.human != NO_ANSWER
        return total / np.maximum(count, 1)

    def count_by_group(self, answers: Ints, option_count: int, weights: Floats) -> Floats:
        """Sum `weights` [respondents, draws] into [groups, options, draws]."""
        is_valid = (self._memberships != NO_ANSWER) & (answers[:, None] != NO_ANSWER)
        bins = np.where(is_valid, self._memberships * option_count + answers[:, None], NO_ANSWER)
        counts = sum_by_bin(bins, self.group_count * option_count, weights)
        return counts.reshape(self.group_count, option_count, -1)

    def _build_grouping(self, variable: str) -> Grouping:
        answers = self.panel.get_first_answers(variable)[self.respondents]
        options = np.unique(answers[answers != NO_ANSWER])
        group_indices = np.where(answers == NO_ANSWER, NO_ANSWER, np.searchsorted(options, answers))
        return Grouping(variable, options, group_indices)


def sum_by_bin(bins: Ints, bin_count: int, weights: Floats) -> Floats:
    """Sum `weights` into [bins, draws]. Row i of `bins` lists respondent i's bins, or NO_ANSWER."""
    is_valid = bins != NO_ANSWER
    offsets = np.append([0], is_valid.sum(axis=1).cumsum())
    indicators = np.ones(offsets[-1]), bins[is_valid], offsets
    return csc_array(indicators, shape=(bin_count, len(bins))) @ weights


def encode_transitions(previous: Ints, current: Ints, option_count: int) -> Ints:
    """Encode each pair of answers as one index, or NO_ANSWER if either is missing."""
    has_both = (previous != NO_ANSWER) & (current != NO_ANSWER)
    return np.where(has_both, previous * option_count + current, NO_ANSWER)


def iterate_with_previous(cells: Sequence[Cell]) -> Iterator[tuple[int, int | None]]:
    """Yield each cell's index with the index of the same question's previous cell, if any."""
    latest_indices: dict[str, int] = {}
    for index, cell in enumerate(cells):
        yield index, latest_indices.get(cell.question.name)
        latest_indices[cell.question.name] = index
