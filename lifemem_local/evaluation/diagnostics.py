"""The measurements that the trust checks test: human floor, calibration and attrition."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr

from lifemem_local.core.hashing import create_rng, hash_to_uniform
from lifemem_local.core.types import Floats, Ints, Panel, Question
from lifemem_local.evaluation.bootstrap import CellMean, safe_divide
from lifemem_local.evaluation.cohort import Cohort, iterate_with_previous
from lifemem_local.evaluation.metrics import AnswerCounter, compute_distances
from lifemem_local.results import Cell, StoredPrediction

FLOOR_PAIR_COUNT = 200
MAX_FLOOR_POPULATION = 3000  # Sampling is with replacement, so a larger population adds little.
CALIBRATION_BIN_COUNT = 10
MAX_NUMERIC_LEVELS = 12  # A numeric variable with more values is compared by quartile.
QUARTILE_LABELS = ("lowest quarter", "second quarter", "third quarter", "highest quarter")


class HumanFloor(NamedTuple):
    """Metrics between two random samples of real respondents: one finite value for each pair."""

    metrics: dict[str, Floats]  # Omits metrics that are undefined in every pair.
    group_ratios: list[Floats]  # `between_group_ratio` for each group variable.


def compute_human_floor(cohort: Cohort, cells: Sequence[Cell], seed: int) -> HumanFloor:
    """Compare FLOOR_PAIR_COUNT pairs of samples, each of the size of `cohort`."""
    population = _select_floor_population(cohort, cells, seed)
    rng = create_rng("human floor", seed)
    # Assigning counts in hash order makes the samples independent of the file's row order.
    ranks = np.argsort(np.argsort(population.hashes))
    uniform = np.full(population.size, 1 / population.size)
    samples = [rng.multinomial(cohort.size, uniform, FLOOR_PAIR_COUNT).T[ranks] for _ in range(2)]
    means: dict[str, CellMean] = defaultdict(CellMean)
    explained = np.zeros((2, len(population.groupings), FLOOR_PAIR_COUNT))
    for index, previous_index in iterate_with_previous(cells):
        question, wave = cells[index].question, cells[index].wave
        answers = cohort.panel.get_answers_by_wave(question.name)[population.respondents]
        previous = None if previous_index is None else answers[:, cells[previous_index].wave]
        weights = population.get_weights(wave, answers[:, wave])[:, None]
        counters = (AnswerCounter(population, len(question.options), weights * s) for s in samples)
        first, second = (counter.count_answers(answers[:, wave], previous) for counter in counters)
        explained += [first.explained_variance, second.explained_variance]
        for metric, draws in compute_distances(first, second).items():
            means[metric].add(draws)
    values = {metric: mean.draws for metric, mean in means.items()}
    values["between_group_ratio"] = safe_divide(explained[1].sum(axis=0), explained[0].sum(axis=0))
    return HumanFloor(
        {name: row[~np.isnan(row)] for name, row in values.items() if np.isfinite(row).any()},
        [row[~np.isnan(row)] for row in safe_divide(explained[1], explained[0])],
    )


def _select_floor_population(cohort: Cohort, cells: Sequence[Cell], seed: int) -> Cohort:
    """Select those present in every wave or, if `cohort` has others, in any scored wave."""
    is_present = cohort.panel.row_indices >= 0
    respondents = np.flatnonzero(is_present.all(axis=1))
    if not np.isin(cohort.respondents, respondents).all():
        respondents = np.flatnonzero(is_present[:, list({cell.wave for cell in cells})].any(axis=1))
    random_keys = hash_to_uniform(cohort.panel.respondent_hashes[respondents], "human floor", seed)
    selected = np.argsort(random_keys)[: max(MAX_FLOOR_POPULATION, cohort.size)]
    return Cohort(cohort.panel, np.sort(respondents[selected]))


class Calibration(NamedTuple):
    """A reliability curve. Options are binned by their probability, and weighted by it."""

    predicted: Floats  # The mean probability in each bin.
    observed: Floats  # The proportion of each bin that is the real answer.
    respondent_counts: Ints
    error: float  # The weighted mean of |predicted - observed|.
    sampling_error: float  # The expected `error` of a calibrated method at this sample size.
    is_overconfident: bool


def compute_calibration(
    cohort: Cohort, cells: Sequence[Cell], predictions: Sequence[StoredPrediction]
) -> Calibration:
    sums = np.zeros((4, CALIBRATION_BIN_COUNT))
    is_in_bin = np.zeros((cohort.size, CALIBRATION_BIN_COUNT), dtype=bool)
    for cell, prediction in zip(cells, predictions, strict=True):
        weights, p = cohort.get_cell_weights(cell), prediction.probabilities
        mass = p * safe_divide(weights, weights.sum(), 0)[:, None]
        is_real = cell.human[:, None] == np.arange(p.shape[1])
        bins = np.minimum(p * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(np.intp)
        terms = mass, mass * p, mass * is_real, mass**2 * p * (1 - p)
        sums += [np.bincount(bins.ravel(), term.ravel(), CALIBRATION_BIN_COUNT) for term in terms]
        rows, options = np.nonzero(mass)
        is_in_bin[cohort.get_rows(cell)[rows], bins[rows, options]] = True
    total, predicted, observed, variance = sums
    return Calibration(
        predicted=safe_divide(predicted, total),
        observed=safe_divide(observed, total),
        respondent_counts=is_in_bin.sum(axis=0),
        error=float(safe_divide(np.abs(predicted - observed).sum(), total.sum())),
        sampling_error=float(safe_divide(np.sqrt(2 / np.pi * variance.clip(0)).sum(), total.sum())),
        is_overconfident=bool(predicted.sum() > observed.sum()),
    )


class AttritionContrast(NamedTuple):
    """One option's first-wave share among the retained respondents and among all respondents."""

    question: Question
    option: int
    label: str
    retained_share: float
    overall_share: float
    p_value: float  # Under the hypothesis that the retained are a random sample.
    retained_counts: Ints  # Unweighted, by option.
    dropout_counts: Ints

    @property
    def gap(self) -> float:
        """Rounded, so that floating-point error does not break ties."""
        return round(abs(self.retained_share - self.overall_share), 9)


def compute_attrition_contrasts(panel: Panel, retained: Ints) -> Iterator[AttritionContrast]:
    """Yield a contrast for each observed option of the profile, group and target variables."""
    population = Cohort(panel, np.arange(len(panel.respondent_ids)))
    for name in dict.fromkeys(panel.profile + panel.groups + panel.targets):
        question, answers = panel.questions[name], panel.get_answers_by_wave(name)[:, 0]
        weights = population.get_weights(0, answers)
        respondents = np.flatnonzero(weights)
        if (is_retained := np.isin(respondents, retained)).any():
            yield from _contrast_options(
                question, answers[respondents], weights[respondents], is_retained
            )


def _contrast_options(
    question: Question, answers: Ints, weights: Floats, is_retained: np.ndarray
) -> Iterator[AttritionContrast]:
    labels = [option.label for option in question.options]
    if question.kind == "numeric" and len(labels) > MAX_NUMERIC_LEVELS:
        quartiles = np.quantile(answers, [0.25, 0.5, 0.75])
        answers, labels = np.searchsorted(quartiles, answers), list(QUARTILE_LABELS)
    retained_answers, retained_weights = answers[is_retained], weights[is_retained]
    retained_counts = np.bincount(retained_answers, minlength=len(labels))
    dropout_counts = np.bincount(answers[~is_retained], minlength=len(labels))
    overall = (np.bincount(answers, weights, len(labels)) / weights.sum()).clip(max=1)
    shares = np.bincount(retained_answers, retained_weights, len(labels)) / retained_weights.sum()
    shares = shares.clip(max=1)
    # A two-sided binomial test, on Kish's effective size with a finite-population correction.
    effective_size = retained_weights.sum() ** 2 / (retained_weights**2).sum()
    trial_count = max(1, round(effective_size / max(1 - is_retained.mean(), 1 / len(answers))))
    lower_tail = bdtr(np.round(shares * trial_count), trial_count, overall)
    upper_tail = bdtr(np.round((1 - shares) * trial_count), trial_count, 1 - overall)
    p_values = (2 * np.minimum(lower_tail, upper_tail)).clip(max=1)
    for option in np.unique(answers).tolist():
        statistics = shares[option], overall[option], p_values[option]
        yield AttritionContrast(
            question, option, labels[option], *statistics, retained_counts, dropout_counts
        )
