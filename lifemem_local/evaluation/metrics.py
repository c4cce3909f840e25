"""The catalogue of metrics, and their formulas. The last axis of every result is the draws."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import numpy as np
from scipy.special import entr, rel_entr

from lifemem_local.core.scoring_rules import compute_negative_log_likelihood, count_concordant_pairs
from lifemem_local.core.types import NO_ANSWER, Floats, Ints
from lifemem_local.evaluation.bootstrap import average_finite, safe_divide
from lifemem_local.evaluation.cohort import Cohort, encode_transitions, sum_by_bin
from lifemem_local.results import Cell

DECODINGS = ("greedy", "sampled")
PRIMARY_METRICS = ("person_auc", "log_loss")
DISTANCE_METRICS = ("total_variation", "kl", "entropy_gap", "within_group_gap", "transition_js")
KL_PSEUDO_COUNT = 1e-9
_TOLERANCE = 1e-12


class Metric(NamedTuple):
    title: str
    description: str
    interpretation: str = "lower is better"
    minimum: float = 0.0
    maximum: float = 1.0
    decodings: tuple[str, ...] = DECODINGS  # "" means the probabilities, with no decoding.


METRICS = {
    "person_auc": Metric(
        "Person AUC",
        "Of two people who gave different answers, how often the agents say which gave which.",
        "higher is better; 0.5 is chance",
        decodings=("",),
    ),
    "log_loss": Metric(
        "Log loss",
        "How surprised an agent is by its person's real answer.",
        maximum=inf,
        decodings=("",),
    ),
    "share_error": Metric(
        "Share error",
        "How far the agents' mean probability of an answer is from its real share, in points.",
        "in points; lower is better",
        maximum=100.0,
        decodings=("",),
    ),
    "accuracy": Metric(
        "Accuracy", "How often an agent gives its person's answer.", "higher is better"
    ),
    "total_variation": Metric(
        "Total variation",
        "The share of agents that would have to change answer to match the people's shares.",
    ),
    "kl": Metric(
        "KL divergence",
        "How far the shares diverge. It leaps when no agent gives an answer that people do.",
        maximum=inf,
    ),
    "entropy_gap": Metric(
        "Entropy gap", "How far the variety of the agents' answers is from the people's."
    ),
    "within_group_gap": Metric(
        "Within-group gap", "The error in how often two members of one group disagree."
    ),
    "transition_js": Metric(
        "Transition divergence",
        "How differently agents and people move between answers from one wave to the next.",
    ),
    "between_group_ratio": Metric(
        "Between-group ratio",
        "How much more of the answers the groups explain among agents than among people.",
        "1 is right; above is stereotyped",
        maximum=inf,
    ),
    "silhouette": Metric(
        "Silhouette",
        "How cleanly the groups fall apart when each person is a point made of their answers.",
        "the dashed line is the people's",
        minimum=-1.0,
    ),
}


def compute_primary_metrics(
    probabilities: Floats, answers: Ints, weights: Floats
) -> dict[str, Floats]:
    """Return PRIMARY_METRICS for one cell. `weights` must be zero where `answers` is NO_ANSWER.

    `person_auc` is exact in draw 0. The other draws use DeLong's first-order approximation, which
    avoids a pass over all pairs in every draw.
    """
    pair_counts = count_concordant_pairs(probabilities, answers, weights[:, 0])
    losses = compute_negative_log_likelihood(probabilities, answers)
    terms = np.stack([*pair_counts, losses, np.ones(len(answers))])
    concordant, comparable, total_loss, total_weight = terms @ weights
    auc = safe_divide(concordant, comparable)
    # `auc` reweights one member of each pair. Reweighting both doubles its deviation.
    return {"person_auc": 2 * auc - auc[0], "log_loss": safe_divide(total_loss, total_weight)}


def compute_share_error(probabilities: Floats, answers: Ints, weights: Floats) -> Floats:
    """Return the mean absolute error of an option's share in one cell, in percentage points."""
    residuals = probabilities - (answers[:, None] == np.arange(probabilities.shape[1]))
    return safe_divide(100 * np.abs(residuals.T @ weights).mean(axis=0), weights.sum(axis=0))


class AnswerStatistics(NamedTuple):
    """Sufficient statistics of one cell's answers for the distribution metrics."""

    counts: Floats  # By option.
    disagreement: Floats  # By group: the probability that two distinct members disagree.
    explained_variance: Floats  # By group variable: between-group over total sum of squares.
    transition_counts: Floats | None  # By pair of previous and current answers.


class AnswerCounter:
    """Computes `AnswerStatistics` for one cell, under `weights` of [respondents, draws]."""

    def __init__(self, cohort: Cohort, option_count: int, weights: Floats) -> None:
        self.cohort, self.option_count, self.weights = cohort, option_count, weights
        # Pairs of a respondent with themselves are excluded, whatever their weight in a draw.
        constant_answers = np.zeros(cohort.size, dtype=np.int32)
        self.self_pairs = cohort.count_by_group(constant_answers, 1, weights**2)[:, 0]

    def count_answers(self, answers: Ints, previous_answers: Ints | None) -> AnswerStatistics:
        counts = self.cohort.count_by_group(answers, self.option_count, self.weights)
        sizes = counts.sum(axis=1)
        pairs = sizes**2 - self.self_pairs
        disagreeing = sizes**2 - np.einsum("gkd,gkd->gd", counts, counts)
        disagreement = safe_divide(disagreeing, np.where(pairs > _TOLERANCE * sizes**2, pairs, 0))
        within_squares = safe_divide(disagreeing, sizes, 0)
        explained = np.zeros((len(self.cohort.groupings), counts.shape[-1]))
        for index, groups in enumerate(self.cohort.group_slices):
            size = counts[groups].sum(axis=0).sum(axis=0)
            total_squares = compute_sum_of_squares(counts[groups].sum(axis=0))
            between_squares = total_squares - within_squares[groups].sum(axis=0)
            total_squares[total_squares <= _TOLERANCE * size] = 0  # All answers are equal.
            explained[index] = safe_divide(between_squares, total_squares, 0)
        explained[explained <= _TOLERANCE] = 0
        transition_counts = None
        if previous_answers is not None and (previous_answers != NO_ANSWER).any():
            transitions = encode_transitions(previous_answers, answers, self.option_count)
            transition_counts = sum_by_bin(transitions[:, None], self.option_count**2, self.weights)
        return AnswerStatistics(counts[0], disagreement[1:], explained, transition_counts)


def compute_sum_of_squares(counts: Floats) -> Floats:
    """Return the sum of squared deviations of one-hot answers. Options are axis 0 of `counts`."""
    return counts.sum(axis=0) - safe_divide((counts**2).sum(axis=0), counts.sum(axis=0), 0)


def compute_distances(humans: AnswerStatistics, agents: AnswerStatistics) -> dict[str, Floats]:
    """Return DISTANCE_METRICS for one cell, with NaN where a metric is undefined."""
    p, q = _normalize(humans.counts), _normalize(agents.counts)
    total_variation = np.abs(p - q).sum(axis=0) / 2
    entropy_gap = np.abs(entr(p).sum(axis=0) - entr(q).sum(axis=0))
    kl = rel_entr(*(_normalize(side.counts + KL_PSEUDO_COUNT) for side in (humans, agents)))
    transition_js = np.full_like(total_variation, np.nan)
    if humans.transition_counts is not None and agents.transition_counts is not None:
        p, q = _normalize(humans.transition_counts), _normalize(agents.transition_counts)
        mixture = (p + q) / 2
        transition_js = (rel_entr(p, mixture) + rel_entr(q, mixture)).sum(axis=0) / (2 * np.log(2))
    return {
        "total_variation": total_variation,
        "kl": np.where(np.isnan(total_variation), np.nan, kl.sum(axis=0)),
        "entropy_gap": safe_divide(entropy_gap, np.log(len(humans.counts))),
        "within_group_gap": average_finite(np.abs(humans.disagreement - agents.disagreement)),
        "transition_js": transition_js,
    }


def _normalize(counts: Floats) -> Floats:
    return safe_divide(counts, counts.sum(axis=0))


def build_answer_vectors(cohort: Cohort, cells: Sequence[Cell], answers: Sequence[Ints]) -> Floats:
    """Return [respondents, features]. Each cell has unit variance, and a missing answer is 0."""
    columns = [np.zeros((cohort.size, 0))]
    for cell, cell_answers in zip(cells, answers, strict=True):
        aligned = cohort.align_answers(cell, cell_answers)
        weights = cohort.get_weights(cell.wave, aligned)
        options = np.unique(aligned[weights > 0])
        if len(options) < 2:
            continue
        values: np.ndarray = aligned[:, None]
        if cell.question.kind == "nominal":  # Unordered options are one-hot encoded.
            values = values == options
        centred = (values - np.average(values, axis=0, weights=weights)) * (weights > 0)[:, None]
        columns.append(centred / np.sqrt(np.average(centred**2, axis=0, weights=weights).sum()))
    return np.hstack(columns)


def compute_silhouettes(vectors: Floats, groupings: Sequence[Ints], weights: Floats) -> Floats:
    """Return the mean silhouette as [groupings, draws]. A group's only member scores zero."""
    norms = (vectors**2).sum(axis=1)
    squared = (norms[:, None] + norms - 2 * vectors @ vectors.T).astype(np.float32)
    distances = np.sqrt(squared, out=np.zeros_like(squared), where=squared > 1e-9)
    silhouettes = np.full((len(groupings), weights.shape[1]), np.nan)
    for index, group_indices in enumerate(groupings):
        labels = np.where(weights[:, 0] > 0, group_indices, NO_ANSWER)
        groups = [np.flatnonzero(labels == label) for label in np.setdiff1d(labels, NO_ANSWER)]
        if len(groups) < 2:
            continue
        # Mean distances to a respondent's own group, and to the nearest other group.
        within, nearest = np.zeros(weights.shape), np.full(weights.shape, np.inf, dtype=np.float32)
        for members in groups:
            size = weights[members].sum(axis=0)
            mean_distances = distances[members].T @ (weights[members] / size).astype(np.float32)
            within[members] = safe_divide(mean_distances[members] * size, size - weights[members])
            mean_distances[members] = np.inf
            np.minimum(nearest, mean_distances, out=nearest)
        rows = np.concatenate(groups)
        widths = safe_divide(nearest[rows] - within[rows], np.maximum(nearest, within)[rows], 0)
        silhouettes[index] = np.average(widths, axis=0, weights=weights[rows])
    return silhouettes
