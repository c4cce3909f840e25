"""Log loss and person AUC of predicted probabilities for one question.

`probabilities` is [respondents, options]. `answers` holds each respondent's real option index, or
NO_ANSWER to leave the respondent out. `weights` are optional survey weights.
"""

from itertools import combinations

import numpy as np

from lifemem_local.core.types import NO_ANSWER, Floats, Ints

MIN_PROBABILITY = 1e-9


def compute_log_loss(probabilities: Floats, answers: Ints, weights: Floats | None = None) -> float:
    """Return the mean negative log-likelihood of `answers`, or NaN if there are none."""
    weights = np.where(answers == NO_ANSWER, 0.0, 1.0 if weights is None else weights)
    losses = compute_negative_log_likelihood(probabilities, answers)
    return float(weights @ losses / weights.sum()) if weights.any() else np.nan


def compute_person_auc(
    probabilities: Floats, answers: Ints, weights: Floats | None = None
) -> float:
    """Return the proportion of comparable pairs that are concordant, or NaN if there are none."""
    weights = np.where(answers == NO_ANSWER, 0.0, 1.0 if weights is None else weights)
    concordant, comparable = count_concordant_pairs(probabilities, answers, weights)
    total = weights @ comparable
    return float(weights @ concordant / total) if total else np.nan


def compute_negative_log_likelihood(probabilities: Floats, answers: Ints) -> Floats:
    return -_compute_clipped_log(probabilities[np.arange(len(answers)), answers])


def count_concordant_pairs(
    probabilities: Floats, answers: Ints, weights: Floats
) -> tuple[Floats, Floats]:
    """Return each respondent's total weight of concordant partners and of comparable partners.

    Two respondents are comparable if they gave different answers a and b. They are concordant if
    the one who gave a has the higher log p(a) - log p(b). A tie counts half.
    """
    log_probabilities = _compute_clipped_log(probabilities)
    options = np.flatnonzero(np.bincount(answers[answers != NO_ANSWER], minlength=1))
    rows_by_option = {option: np.flatnonzero(answers == option) for option in options}
    concordant, comparable = np.zeros((2, len(answers)))
    for (a, rows_a), (b, rows_b) in combinations(rows_by_option.items(), 2):
        rows = np.concatenate([rows_a, rows_b])
        # Rounding keeps equal odds tied, such as 0.2 : 0.1 and 0.6 : 0.3.
        log_odds = (log_probabilities[rows, a] - log_probabilities[rows, b]).round(12)
        levels, ranks = np.unique(log_odds, return_inverse=True)
        ranks_a, ranks_b = ranks[: len(rows_a)], ranks[len(rows_a) :]
        weights_a = np.bincount(ranks_a, weights[rows_a], len(levels))
        weights_b = np.bincount(ranks_b, weights[rows_b], len(levels))
        concordant[rows_a] += (weights_b.cumsum() - weights_b / 2)[ranks_a]
        concordant[rows_b] += (weights_a.sum() - weights_a.cumsum() + weights_a / 2)[ranks_b]
        comparable[rows_a] += weights_b.sum()
        comparable[rows_b] += weights_a.sum()
    return concordant, comparable


def _compute_clipped_log(probabilities: Floats) -> Floats:
    return np.log(np.maximum(probabilities, MIN_PROBABILITY, dtype=np.float64))
