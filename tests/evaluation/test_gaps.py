"""Group gaps of agents whose probabilities are a known function of the true probabilities."""

from dataclasses import replace

import numpy as np
import pytest
from pytest import approx
from scipy.special import expit

from lifemem_local.core.types import Option, Question
from lifemem_local.evaluation.checks import check_group_differences, run_trust_checks
from lifemem_local.evaluation.scores import Scores
from lifemem_local.report.summary import build_summary
from tests.evaluation.synthetic import make_panel, make_results, predict_real_answers

pytestmark = pytest.mark.filterwarnings("error")


def make_scores(respondent_count, seed=0, population=2000, effect=1.0, noise_event_count=10):
    """Five yes-or-no targets depend on birth year (73 values) and on one event, but not on sex."""
    rng = np.random.default_rng(seed)
    year, faith, sex = (rng.integers(0, count, population) for count in (73, 2, 2))
    by_year, by_faith = effect * (year - 36) / 30, effect * 1.5 * (faith - 0.5)
    truth = expit(by_year + by_faith)
    targets = {f"target_{n}": rng.random(population) < truth for n in range(5)}
    events = {f"noise_{n}": rng.integers(0, 4, population) for n in range(noise_event_count)}
    events["faith"] = faith
    roles = {"profile": ("year", "sex"), "groups": ("year",), "events": tuple(events)}
    columns = {"year": year, "sex": sex} | targets | events
    panel = make_panel(columns, targets=tuple(targets), **roles)
    options = tuple(Option(str(1930 + n), str(1930 + n), 1930 + n) for n in range(73))
    panel.questions["year"] = Question("year", "Birth year", "", "numeric", options, False)
    probabilities = {
        "calibrated": truth,
        "flat": 0.5 + 0.3 * (truth - 0.5),
        "profile only": expit(0.9 * by_year),
        "reversed": 1 - truth,
        "sexist": (truth + 0.4 * (sex - 0.5)).clip(0, 1),
        "uniform": np.full(population, 0.5),
    }
    agents = {
        name: lambda panel, cell, rows, p=p: np.column_stack([1 - p, p])[rows]
        for name, p in probabilities.items()
    }
    agents["real"] = predict_real_answers
    return Scores(make_results(panel, agents, range(respondent_count)))


@pytest.fixture(scope="module")
def scores():
    return make_scores(600)


@pytest.mark.parametrize(
    ("method", "expected"),
    [("real", 1), ("calibrated", 1), ("flat", 0.3), ("uniform", 0), ("reversed", -1)],
)
def test_slope_recovers_the_planted_proportion(scores, method, expected):
    slope = scores.group_gaps[method].overall.estimate_slope()
    assert slope.value == approx(expected, rel=0.15, abs=1e-9)
    assert slope.low <= expected <= slope.high


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("flat", "Birth year: flattened"),
        ("uniform", "Birth year: flattened (0%)"),
        ("profile only", "The most predictive events: flattened"),
        ("reversed", "Birth year: reversed"),
        ("sexist", "Sex: exaggerated."),
    ],
)
def test_distorted_gaps_fail(scores, method, expected):
    check = check_group_differences(scores)
    assert check.has_failed(method) and expected in check.verdicts[method].message
    assert check.verdicts["calibrated"].passed and check.verdicts["real"].passed


def test_no_method_passes_without_measurable_real_gaps():
    # Everyone is evaluated, so the best of 200 noise events must be selected out of fold.
    scores = make_scores(200, population=200, effect=0, noise_event_count=200)
    verdicts = check_group_differences(scores).verdicts
    assert (verdicts["uniform"].passed, verdicts["real"].passed) == (None, None)
    assert "no measurable gap" in build_summary(scores, run_trust_checks(scores))[1]


def test_zero_weight_equals_exclusion():
    results = make_scores(300).results
    panel = replace(results.panel, row_weight=5.0 * (np.arange(2000) < 200))
    weighted, reduced = Scores(replace(results, panel=panel)), make_scores(200)
    actual, expected = (s.group_gaps["flat"].profile for s in (weighted, reduced))
    assert actual.cross == approx(expected.cross)
