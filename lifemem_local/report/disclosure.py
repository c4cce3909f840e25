"""Disclosure control: suppresses counts below MIN_CELL_SIZE, and removes directories from paths."""

import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import PurePath, PureWindowsPath

import numpy as np

from lifemem_local.core.types import NO_ANSWER, Floats, Ints, Numbers, Panel, Question
from lifemem_local.evaluation.bootstrap import safe_divide
from lifemem_local.evaluation.cohort import MIN_CELL_SIZE, Cohort, Grouping, encode_transitions
from lifemem_local.results import Cell

Group = tuple[str, np.ndarray]  # A label, and a mask of its members over the cohort's rows.
RARE_LABEL = "(a rare answer)"
_DIRECTORY = re.compile(r"""(?<![^\s"'(=\[])(?:file:|~|\.\.?|[A-Za-z]:)?[\\/](?=\S)(?:.*[\\/])?""")


def suppress_rare_shares(
    probabilities: Floats, weights: Floats, is_real: np.ndarray
) -> tuple[Floats, int | None]:
    """Return each option's share followed by the suppressed share, and any understated option.

    `probabilities` and the one-hot real answers `is_real` are [respondents, options]. Rare options
    are pooled if `probabilities` puts over half of its mass on the real answers, and so discloses
    them. A pool below MIN_CELL_SIZE also takes part of the modal option, which is then understated,
    so that subtraction cannot recover the pool's size.
    """
    counts, real_counts = probabilities[weights > 0].sum(axis=0), is_real[weights > 0].sum(axis=0)
    is_disclosive = (probabilities * is_real)[weights > 0].sum() > real_counts.sum() / 2
    is_rare = is_disclosive & (np.maximum(counts, real_counts) < MIN_CELL_SIZE)
    if is_rare.all() or real_counts.sum() < MIN_CELL_SIZE:
        return np.append(np.zeros(len(counts)), 1.0), None
    shares = np.average(probabilities, axis=0, weights=weights)
    pooled = shares[is_rare].sum()
    shares[is_rare] = 0
    if not is_rare.any() or counts[is_rare].sum() >= MIN_CELL_SIZE:
        return np.append(shares, pooled), None
    # The pool is rounded up to whole steps, since an exact survey weight could identify someone.
    mode, step = int(shares.argmax()), (MIN_CELL_SIZE - 1) / counts.sum()
    suppressed = min(step * max(1, np.ceil(pooled / step - 1e-9)), pooled + shares[mode])
    shares[mode] += pooled - suppressed
    return np.append(shares, suppressed), mode


def suppress_rare_transitions(
    cohort: Cohort, cells: Sequence[Cell], answers: Sequence[Ints]
) -> tuple[Floats, float]:
    """Return the share of each transition, and the share that is unchanged or NaN if suppressed.

    `cells` are one question's waves. Counts are rounded down to a multiple of MIN_CELL_SIZE, so
    that the answer shares cannot disclose a suppressed transition by subtraction.
    """
    option_count = len(cells[0].question.options)
    aligned = map(cohort.align_answers, cells, answers, strict=True)
    totals = np.zeros(option_count**2)
    counts = np.zeros((cohort.size, option_count**2), dtype=np.int16)
    for cell, (previous, current) in zip(cells[1:], pairwise(aligned), strict=True):
        transitions = encode_transitions(previous, current, option_count)
        weights = cohort.get_weights(cell.wave, transitions)
        rows = np.flatnonzero(weights)
        totals += np.bincount(transitions[rows], weights[rows], option_count**2)
        counts[rows, transitions[rows]] += 1

    def round_down(total: Numbers, counts_by_respondent: Ints) -> Floats:
        count = counts_by_respondent.sum(axis=0)
        is_large = np.count_nonzero(counts_by_respondent, axis=0) >= MIN_CELL_SIZE
        return safe_divide(total * (count - count % MIN_CELL_SIZE), count * is_large, 0)

    is_diagonal = np.eye(option_count, dtype=bool).ravel()
    unchanged, changed = (
        float(round_down(totals[mask].sum(), counts[:, mask].sum(axis=1)))
        for mask in (is_diagonal, ~is_diagonal)
    )
    rounded = round_down(totals, counts)
    shares = safe_divide(rounded, np.maximum(unchanged + changed, rounded.sum()), 0)
    return shares, unchanged / (unchanged + changed) if unchanged and changed else np.nan


def suppress_small_cells(counts: np.ndarray, forced: np.ndarray | bool = False) -> np.ndarray:
    """Return which cells of a table to withhold, given that its row and column totals are known.

    These are the `forced` cells, those below MIN_CELL_SIZE, and the smallest other cells of each
    row and column until it hides at least two cells and MIN_CELL_SIZE respondents.
    """
    is_hidden, hidden_count = (counts < MIN_CELL_SIZE) | forced, -1
    while hidden_count != (hidden_count := is_hidden.sum()):
        for line, mask in zip([*counts, *counts.T], [*is_hidden, *is_hidden.T], strict=True):
            is_recoverable = mask.sum() == 1 or line[mask].sum() < MIN_CELL_SIZE
            if is_recoverable and mask.any() and not mask.all():
                mask[np.where(mask, np.inf, line).argmin()] = True  # `mask` is a view.
    return is_hidden


def select_large_groups(
    panel: Panel, grouping: Grouping, is_included: np.ndarray, limit: int
) -> list[Group]:
    """Return the `limit` largest groups that reach MIN_CELL_SIZE, in the order of the options."""
    group_indices = np.where(is_included, grouping.group_indices, NO_ANSWER)
    sizes = np.bincount(group_indices[group_indices != NO_ANSWER])
    options = panel.questions[grouping.variable].options
    return [
        (options[grouping.options[index]].label, group_indices == index)
        for index in sorted(np.argsort(-sizes, kind="stable")[:limit])
        if sizes[index] >= MIN_CELL_SIZE
    ]


def suppress_rare_labels(panel: Panel, question: Question) -> list[str]:
    """Return option labels. A rare label that comes from the data may identify its respondent."""
    answers = panel.get_answers_by_wave(question.name)
    return [
        option.label
        if question.declared or (answers == index).any(axis=1).sum() >= MIN_CELL_SIZE
        else RARE_LABEL
        for index, option in enumerate(question.options)
    ]


def format_without_directories(value: object) -> str:
    """Format a setting or a provenance value, reducing each path to its last component."""
    if isinstance(value, PurePath):
        return PureWindowsPath(value).name
    if isinstance(value, dict):
        return ", ".join(f"{key}: {format_without_directories(value[key])}" for key in value)
    if isinstance(value, tuple | list):
        return ", ".join(map(format_without_directories, value))
    if isinstance(value, bool):
        return str(value).lower()
    return _DIRECTORY.sub("", str(value).rstrip("/\\"))
