"""Person AUC and log loss against hand-computed values and a brute-force definition."""

from itertools import permutations
from math import isnan, log

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from lifemem_local.core.scoring_rules import compute_log_loss, compute_person_auc

YES = np.array([0.9, 0.4, 0.4, 0.2, 0.99])
PROBABILITIES = np.column_stack([YES, 1 - YES])
ANSWERS = np.array([0, 0, 1, 1, -1])


def test_person_auc_counts_a_tie_as_half():
    assert compute_person_auc(PROBABILITIES, ANSWERS) == approx(3.5 / 4)


def test_pair_weight_is_the_product_of_respondent_weights():
    assert compute_person_auc(PROBABILITIES, ANSWERS, np.array([1.0, 3, 2, 1, 9])) == approx(9 / 12)


def test_equal_odds_tie_despite_floating_point_error():
    assert compute_person_auc(np.array([[0.2, 0.1, 0.7], [0.6, 0.3, 0.1]]), np.array([0, 1])) == 0.5


def test_log_loss_matches_hand_computed_values():
    assert compute_log_loss(PROBABILITIES, ANSWERS) == approx(-log(0.9 * 0.4 * 0.6 * 0.8) / 4)
    assert compute_log_loss(PROBABILITIES, ANSWERS, np.array([2.0, 0, 0, 1, 9])) == approx(
        -log(0.9 * 0.9 * 0.8) / 3
    )
    assert compute_log_loss(np.array([[1.0, 0.0]]), np.array([1])) == approx(-log(1e-9))


def test_undefined_scores_are_nan():
    assert isnan(compute_person_auc(PROBABILITIES, np.array([0, 0, 0, -1, 0])))
    assert isnan(compute_person_auc(PROBABILITIES, np.full(5, -1)))
    assert isnan(compute_log_loss(PROBABILITIES, np.full(5, -1)))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 10**6), st.integers(2, 5))
def test_person_auc_matches_brute_force(seed, option_count):
    rng = np.random.default_rng(seed)
    odds = rng.integers(1, 4, (14, option_count))
    answers = np.append([0, 1], rng.integers(-1, option_count, 12))
    weights = rng.uniform(0.1, 3, 14)
    concordant = comparable = 0
    for i, j in permutations(np.flatnonzero(answers >= 0), 2):
        a, b = answers[i], answers[j]
        if a != b:
            cross_difference = odds[i, a] * odds[j, b] - odds[j, a] * odds[i, b]
            concordant += weights[i] * weights[j] * (np.sign(cross_difference) + 1) / 2
            comparable += weights[i] * weights[j]
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    assert compute_person_auc(probabilities, answers, weights) == approx(concordant / comparable)
