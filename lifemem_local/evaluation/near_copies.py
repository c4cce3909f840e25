"""Detects leakage: events that determine a target, so that a hidden answer looks predictable.

A contingency `table` here is [event levels, options of all targets], and `offsets` holds the first
column of each target.
"""

import json
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from lifemem_local.core.hashing import hash_to_uniform
from lifemem_local.core.types import NO_ANSWER, Floats, Ints, Panel, Question
from lifemem_local.evaluation.bootstrap import safe_divide
from lifemem_local.evaluation.metrics import compute_sum_of_squares

MIN_ROWS, MAX_ROWS = 20, 12_000
MAX_LEVELS = 32  # An event with more distinct values is binned by quantile.
MIN_COPY_R2 = 0.75  # The proportion of a target's variance that one event must explain.
MIN_RECODING_R2 = 0.9  # The proportion of an event's variance that a target must explain.
MIN_ROUTED_OUT = 15  # Target answers expected among a follow-up's respondents, but absent.
MAX_ROUTING_ERROR_RATE = 0.02
MIN_COMPOSITE_R2 = 0.97  # The proportion of a composite score's variance that its items explain.
MAX_COMPOSITE_CANDIDATES, MAX_COMPOSITE_ITEMS, MAX_COMPOSITE_ROWS = 3, 20, 3000


class NearCopy(NamedTuple):
    target: str
    event: str
    reason: str

    @property
    def message(self) -> str:
        return f'The event "{self.event}" gives away the target "{self.target}": {self.reason}.'


class NearCopySearch(NamedTuple):
    near_copies: tuple[NearCopy, ...]
    exclude_line: str  # TOML for the study's [variables] section, or "" with no near-copies.
    has_enough_rows: bool  # If False, an empty result is inconclusive.


def find_near_copies(panel: Panel, excluded: Sequence[str] = ()) -> NearCopySearch:
    """`excluded` is the current `variables.exclude`, which `exclude_line` preserves."""
    rows = _sample_rows(panel)
    near_copies: dict[tuple[str, str], NearCopy] = {}
    if len(rows) and panel.events:
        searches = _find_renamed(panel), _find_dependent(panel, rows), _find_composites(panel, rows)
        for near_copy in chain(*searches):
            near_copies.setdefault((near_copy.target, near_copy.event), near_copy)
    names = list(dict.fromkeys([*excluded, *(event for _, event in near_copies)]))
    line = f"exclude = {json.dumps(names, ensure_ascii=False)}" if near_copies else ""
    return NearCopySearch(tuple(near_copies.values()), line, len(rows) >= 2 * MIN_ROWS)


def _sample_rows(panel: Panel) -> Ints:
    """Return up to MAX_ROWS rows that answer some target, in a random order of respondents."""
    rows = np.flatnonzero(np.any([panel.answers[t] != NO_ANSWER for t in panel.targets], axis=0))
    random_keys = hash_to_uniform(panel.respondent_hashes, "near copies")
    return rows[np.argsort(random_keys[panel.row_respondent[rows]], kind="stable")[:MAX_ROWS]]


def _find_renamed(panel: Panel) -> Iterator[NearCopy]:
    """Find events that have a target's wording and share no row with it."""
    for target in panel.targets:
        question, is_answered = panel.questions[target], panel.answers[target] != NO_ANSWER
        for event in panel.events:
            other = panel.questions[event]
            has_same_wording = (other.label, other.text) == (question.label, question.text)
            if has_same_wording and (panel.answers[event][is_answered] == NO_ANSWER).all():
                yield NearCopy(target, event, "it is the same question under another name")


def _find_dependent(panel: Panel, rows: Ints) -> Iterator[NearCopy]:
    """Cross-tabulate each event with all targets in the same wave."""
    one_hot_targets = [
        panel.answers[name][rows, None] == np.arange(len(panel.questions[name].options))
        for name in panel.targets
    ]
    offsets = np.cumsum([0, *(block.shape[1] for block in one_hot_targets[:-1])])
    targets, waves = np.hstack(one_hot_targets).astype(np.float32), panel.row_wave[rows]
    counts_by_wave = (waves == np.arange(len(panel.waves))[:, None]).astype(np.float32) @ targets
    for event in panel.events:
        answers = panel.answers[event][rows]
        if (answers != NO_ANSWER).sum() < MIN_ROWS:
            continue
        levels = _bin_answers(answers)
        one_hot_levels = levels == np.arange(levels.max() + 1, dtype=levels.dtype)[:, None]
        table = (one_hot_levels.astype(np.float32) @ targets).astype(np.float64)
        is_wave_asked = np.bincount(waves[answers != NO_ANSWER], minlength=len(panel.waves)) > 0
        explained = _compute_explained_variance(table, offsets)
        is_recoded = _detect_recoding(table, offsets)
        is_routed = _detect_routing(table, counts_by_wave[is_wave_asked].sum(axis=0), offsets)
        for index in np.flatnonzero((explained >= MIN_COPY_R2) | is_recoded | is_routed):
            if explained[index] >= MIN_COPY_R2:
                reason = f"it alone explains {explained[index]:.0%} of the variation in answers"
            elif is_recoded[index]:
                reason = "it is that answer in fewer categories"
            else:
                reason = "it was asked only of people who gave certain answers to it"
            yield NearCopy(panel.targets[index], event, reason)


def _bin_answers(answers: Ints) -> Ints:
    if answers.max() < MAX_LEVELS:
        return answers
    counts = np.bincount(answers[answers != NO_ANSWER])
    if np.count_nonzero(counts) <= MAX_LEVELS:
        levels = (counts > 0).cumsum() - 1
    else:
        levels = (counts.cumsum() - counts) * MAX_LEVELS // counts.sum()
    return np.where(answers == NO_ANSWER, NO_ANSWER, levels[answers]).astype(np.int8)


def _has_enough_variation(row_counts: Floats, modal_counts: Floats, levels: Ints) -> np.ndarray:
    """Test that a regression on `levels` categories has enough residual and non-modal rows."""
    has_variation = row_counts - modal_counts >= np.maximum(MIN_ROWS / 2, levels)
    return has_variation & (row_counts - levels >= MIN_ROWS)


def _compute_explained_variance(table: Floats, offsets: Ints) -> Floats:
    """Return each target's adjusted R² given the event, or 0 where there are too few rows.

    It is the larger of Goodman and Kruskal's tau (unordered) and the correlation ratio (ordered).
    """
    ranks = np.arange(table.shape[1])

    def sum_by_target(values: Floats) -> Floats:
        return np.add.reduceat(values, offsets, axis=-1)

    def compute_squares(counts: Floats) -> Floats:
        size, rank_sum = sum_by_target(counts), sum_by_target(counts * ranks)
        unordered = size - safe_divide(sum_by_target(counts**2), size, 0)
        ordered = sum_by_target(counts * ranks**2) - safe_divide(rank_sum**2, size, 0)
        return np.stack([unordered, ordered])

    level_sizes, marginal = sum_by_target(table), table.sum(axis=0)
    row_counts, level_counts = level_sizes.sum(axis=0), (level_sizes > 0).sum(axis=0)
    residual = safe_divide(compute_squares(table).sum(axis=1), row_counts - level_counts)
    total = safe_divide(compute_squares(marginal), row_counts - 1)
    modal_counts = np.maximum.reduceat(marginal, offsets)
    is_testable = _has_enough_variation(row_counts, modal_counts, level_counts)
    return np.where(is_testable, 1 - safe_divide(residual, total).min(axis=0), 0)


def _detect_recoding(table: Floats, offsets: Ints) -> np.ndarray:
    """Test whether each target determines the event, as a scale determines its top-two flag."""
    marginal = np.add.reduceat(table, offsets, axis=1)
    option_counts = np.add.reduceat(table.sum(axis=0) > 0, offsets)
    is_testable = _has_enough_variation(marginal.sum(axis=0), marginal.max(axis=0), option_counts)
    residual = np.add.reduceat(compute_sum_of_squares(table), offsets)
    return is_testable & (residual <= (1 - MIN_RECODING_R2) * compute_sum_of_squares(marginal))


def _detect_routing(table: Floats, overall_counts: Floats, offsets: Ints) -> np.ndarray:
    """Test whether some common answer to each target is absent among the event's respondents."""
    observed = table.sum(axis=0)
    row_counts = np.add.reduceat(observed, offsets)
    response_rates = safe_divide(row_counts, np.add.reduceat(overall_counts, offsets), 0)
    expected = overall_counts * np.repeat(response_rates, np.diff([*offsets, len(observed)]))
    absent = np.add.reduceat(expected * (observed <= MAX_ROUTING_ERROR_RATE * expected), offsets)
    return absent >= np.maximum(MIN_ROUTED_OUT, 0.05 * row_counts)


def _find_composites(panel: Panel, rows: Ints) -> Iterator[NearCopy]:
    """Find events that are a linear function of a target and other items, such as a sum score."""
    names, rows = panel.targets + panel.events, rows[:MAX_COMPOSITE_ROWS]
    values = np.stack([_get_numbers(panel.questions[n], panel.answers[n][rows]) for n in names])
    is_answered = np.isfinite(values)
    means = safe_divide(np.nansum(values, axis=1), is_answered.sum(axis=1), 0).astype(np.float32)
    values = np.where(is_answered, values - means[:, None], 0)
    values /= np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-30)
    option_counts = np.array([len(panel.questions[name].options) for name in names])
    is_event = np.arange(len(names)) >= len(panel.targets)
    for target, name in enumerate(panel.targets):
        is_candidate = is_event & (option_counts > option_counts[target])
        correlations = np.abs(values @ values[target]) * is_candidate
        for event in np.argsort(-correlations)[:MAX_COMPOSITE_CANDIDATES]:
            is_correlated = correlations[event] > 0.1
            if is_correlated and _is_item_of(target, event, values, is_answered, option_counts):
                reason = "it is a score computed from that answer and others"
                yield NearCopy(name, names[event], reason)


def _is_item_of(
    target: int, composite: int, values: Floats, is_answered: np.ndarray, option_counts: Ints
) -> bool:
    """Regress `composite` on its most correlated items, with and without `target`."""
    has_both = is_answered[composite] & is_answered[target]
    is_item = is_answered[:, has_both].sum(axis=1) >= 0.97 * has_both.sum()
    is_item &= option_counts < option_counts[composite]
    is_item[target] = False
    correlations = np.abs(values @ values[composite]) * is_item
    items = np.argsort(-correlations)[: min(MAX_COMPOSITE_ITEMS, is_item.sum())]
    is_complete = has_both & is_answered[items].all(axis=0)
    if is_complete.sum() < MIN_ROWS + 2 * len(items):
        return False
    response = values[composite, is_complete].astype(np.float64)

    def compute_residual_variance(predictors: Ints) -> float:
        design = np.column_stack([np.ones(len(response)), values[predictors][:, is_complete].T])
        return float(np.var(response - design @ np.linalg.lstsq(design, response)[0]))

    residual, total = compute_residual_variance(np.append(items, target)), response.var()
    needs_target = compute_residual_variance(items) > 2 * residual + 1e-6 * total
    return bool(needs_target and residual < (1 - MIN_COMPOSITE_R2) * total)


def _get_numbers(question: Question, answers: Ints) -> Floats:
    """Return each answer's number, or else its option index. NO_ANSWER (-1) selects the NaN."""
    numbers = [i if item.number is None else item.number for i, item in enumerate(question.options)]
    return np.array([*numbers, np.nan], dtype=np.float32)[answers]
