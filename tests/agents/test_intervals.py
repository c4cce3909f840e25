"""The estimators, on synthetic populations whose real answers are known."""

import numpy as np
import pytest
from scipy.special import expit

from lifemem_local.agents.error_models import describe_error_model
from lifemem_local.agents.intervals import ErrorModel, ShareEstimator, compute_required_size
from lifemem_local.agents.pilot_model import update_probabilities
from lifemem_local.agents.population import POOLED_GROUP, split_groups
from lifemem_local.core.scoring_rules import compute_person_auc
from lifemem_local.core.types import NO_ANSWER, Option, Question

QUESTION = Question("q", "q", "Do you sing?", "nominal", (Option("0", "No"), Option("1", "Yes")))
UNMEASURED = ErrorModel()


def to_probabilities(yes):
    return np.column_stack([1 - yes, yes])


def keep_answers(answers, rows):
    pilot_answers = np.full(len(answers), NO_ANSWER)
    pilot_answers[rows] = answers[rows]
    return pilot_answers


def make_estimator(yes, pilot_answers=None, weights=None, model=UNMEASURED, covariates=None):
    return ShareEstimator(
        to_probabilities(yes),
        np.ones(len(yes)) if weights is None else weights,
        np.full(len(yes), NO_ANSWER) if pilot_answers is None else pilot_answers,
        model,
        np.zeros((len(yes), 0)) if covariates is None else covariates,
    )


def make_population(size=2000):
    rng = np.random.default_rng(0)
    covariates = rng.normal(size=(size, 20))
    trait = covariates[:, :3].sum(axis=1)
    return covariates / np.sqrt(20), trait, (rng.random(size) < expit(1.5 * trait - 1)).astype(int)


# From ppi-python 0.2.3, which needs an older NumPy, on the same arrays:
# ppi_mean_pointestimate and ppi_mean_ci(y[:n], f[:n], f[n:], 0.05, w=w[:n], w_unlabeled=w[n:])
@pytest.mark.parametrize(
    ("size", "is_weighted", "expected"),
    [
        (200, False, (0.34076, 0.28939, 0.39214)),
        (200, True, (0.33998, 0.28430, 0.39566)),
        (1000, False, (0.33733, 0.31408, 0.36058)),
        (1000, True, (0.33812, 0.31379, 0.36246)),
    ],
)
def test_estimate_matches_ppi_python(size, is_weighted, expected):
    predictions, draws, weights = np.arange(100_000) * np.sqrt([[2], [3], [5]]) % 1
    answers = keep_answers((draws < predictions**2).astype(int), slice(size))
    estimator = make_estimator(predictions, answers, 0.5 + weights if is_weighted else None)
    share = estimator.estimate_total().share
    assert share.value[1] == pytest.approx(expected[0], abs=0.001)
    assert (share.low[1], share.high[1]) == pytest.approx(expected[1:], abs=0.006)


@pytest.mark.parametrize("slope", [1.5, 0, -1.5])
def test_pilot_intervals_cover_whatever_the_predictions(slope):
    _, trait, answers = make_population()
    weights, masks = np.exp(0.3 * trait), [trait + np.sin(np.arange(2000)) > 1]
    masks.append(~masks[0])
    real = [np.average(answers[mask], weights=weights[mask]) for mask in masks]
    rng, is_covered, gains = np.random.default_rng(1), [], []
    for _ in range(300):
        pilot_answers = keep_answers(answers, rng.choice(2000, 100, replace=False))
        estimator = make_estimator(expit(slope * trait + 1), pilot_answers, weights)
        total = estimator.estimate_total()
        gap = estimator.estimate_gap(*estimator.estimate_groups(masks))
        pairs = (total.share, np.average(answers, weights=weights)), (gap, real[0] - real[1])
        is_covered.append([bounds.low[1] <= value <= bounds.high[1] for bounds, value in pairs])
        gains.append(total.effective_size[1] / 100)
    assert np.mean(is_covered, axis=0) == pytest.approx(0.955, abs=0.035)
    assert min(gains) >= 1 and (np.mean(gains) > 1.25) == (slope > 0)


def test_census_gives_the_exact_share():
    _, trait, answers = make_population(50)
    share = make_estimator(expit(trait), answers).estimate_total().share
    assert [share.low[1], share.value[1], share.high[1]] == pytest.approx([answers.mean()] * 3)


def test_required_size_gives_the_requested_margin():
    _, trait, answers = make_population()

    def estimate(size):
        return make_estimator(expit(trait), keep_answers(answers, slice(size))).estimate_total()

    share = estimate(compute_required_size(estimate(150), 0.03)).share
    assert (share.high[1] - share.low[1]) / 2 == pytest.approx(0.03, abs=0.004)


def test_interval_width_follows_reliability():
    settled, unrelated = ErrorModel(0.1, 0.9, 0.05), ErrorModel(1.5, 0.1, 0.2)
    shares = [
        make_estimator(np.full(1000, 0.9), model=model).estimate_total().share
        for model in (settled, unrelated, UNMEASURED)
    ]
    widths = [share.high[1] - share.low[1] for share in shares]
    assert widths[0] < 0.06 and 0.5 < widths[1] < 0.9 < widths[2]


def test_gap_interval_is_wider_between_groups_that_differ_on_related_variables():
    covariates, trait, _ = make_population()
    model = ErrorModel(1.0, 0.3, 0.2)
    estimator = make_estimator(np.full(2000, 0.5), model=model, covariates=covariates)
    related, arbitrary = (
        estimator.estimate_gap(*estimator.estimate_groups([mask, ~mask])).high[1]
        for mask in (trait > 0, np.arange(2000) < 1000)
    )
    assert related > 4 * arbitrary > 0


def test_pilot_reverses_a_backwards_prediction():
    covariates, trait, answers = make_population()
    prior = to_probabilities(expit(-0.3 * trait))
    pilot_answers = keep_answers(answers, slice(30))
    updated = update_probabilities(
        QUESTION, prior, pilot_answers, covariates, ErrorModel(1, 0.3, 0.2)
    )
    assert compute_person_auc(prior, answers) < 0.2
    assert compute_person_auc(updated[30:], answers[30:]) > 0.8


def test_pilot_members_are_predicted_without_their_own_answers():
    rng = np.random.default_rng(0)
    covariates, prior = rng.normal(size=(300, 200)) / 14, np.full((300, 2), 0.5)
    aucs = []
    for answers in rng.integers(2, size=(8, 300)):
        pilot_answers = keep_answers(answers, slice(60))
        updated = update_probabilities(QUESTION, prior, pilot_answers, covariates, UNMEASURED)
        aucs.append(compute_person_auc(updated[:60], answers[:60]))
    assert np.mean(aucs) == pytest.approx(0.5, abs=0.1)


def test_small_groups_are_pooled_until_they_reach_five():
    labels = [*"a" * 9, *"b" * 6, "c", "d", None]
    sizes = {name: mask.sum() for name, mask in split_groups(labels).items()}
    assert sizes == {"a": 9, POOLED_GROUP: 8}


def test_caveats_name_guesses_and_other_languages():
    spanish = Question("q", "q", "¿Confía en sus vecinos?", "nominal", (Option("1", "Sí"),))
    assert "not in English" in describe_error_model(UNMEASURED, spanish)[0]
    assert describe_error_model(ErrorModel(0.1, 0.9, 0.05), QUESTION) == []
    assert len(describe_error_model(ErrorModel(2.5, 0.1, 0.2), QUESTION)) == 2
