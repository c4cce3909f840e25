"""Each metric against hand-computed values, and the properties of its bootstrap interval."""

from dataclasses import replace
from math import log, log2

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from sklearn.metrics import silhouette_score

from lifemem_local.core.scoring_rules import compute_person_auc
from lifemem_local.evaluation.cohort import Cohort
from lifemem_local.evaluation.comparisons import (
    build_metrics_table,
)
from lifemem_local.evaluation.metrics import AnswerCounter
from lifemem_local.evaluation.scores import Scores
from tests.evaluation import synthetic
from tests.evaluation.synthetic import (
    generate_panel,
    make_fixed_agent,
    make_panel,
    make_results,
)

pytestmark = pytest.mark.filterwarnings("error")
ROLES = {"targets": ("q",), "groups": ("g",)}


def score_answers(human, agents, groups, **kwargs):
    panel = make_panel({"q": human, "g": groups}, **ROLES, **kwargs)
    return Scores(make_results(panel, {"agents": make_fixed_agent(*agents)}))


def get_value(scores, metric, decoding="greedy"):
    return scores.methods["agents"].estimate(metric, decoding).value


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("accuracy", 4 / 6),
        ("total_variation", 1 / 3),  # Humans are split 3 : 3 and agents 5 : 1.
        ("kl", log(3 / 5) / 2 + log(3) / 2),
        ("entropy_gap", 1 + 5 / 6 * log2(5 / 6) + 1 / 6 * log2(1 / 6)),
        ("within_group_gap", (2 / 3 + 0) / 2),  # Humans 2/3 and 2/3; agents 0 and 2/3.
        ("between_group_ratio", (1 / 5) / (1 / 9)),
    ],
)
def test_metrics_match_hand_computed_values(metric, expected):
    # The seventh person gave no answer, so their agent's is left out too.
    scores = score_answers([0, 0, 1, 0, 1, 1, -1], [[0, 0, 0, 0, 0, 1, 1]], [0, 0, 0, 1, 1, 1, 1])
    assert get_value(scores, metric) == approx(expected)


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("accuracy", 7 / 8),
        ("total_variation", 1 / 8),  # Humans are split 5 : 3 and agents 6 : 2.
        ("kl", 5 / 8 * log(5 / 6) + 3 / 8 * log(3 / 2)),
        ("within_group_gap", (3 / 5 + 0) / 2),  # Of pairs weighing 2, 2 and 1, the last two differ.
        ("between_group_ratio", (1 / 3) / (1 / 15)),
    ],
)
def test_weighted_metrics_match_hand_computed_values(metric, expected):
    human, agents, groups = [0, 0, 1, 0, 1], [[0, 0, 0, 0, 1]], [0, 0, 0, 1, 1]
    scores = score_answers(human, agents, groups, weights=[200, 100, 100, 200, 200])
    assert get_value(scores, metric) == approx(expected)


def test_groups_are_averaged_equally_and_singletons_are_skipped():
    columns = {"q": [0, 1, 1, 1], "g": [0, 0, 1, 1], "h": [0, 0, 0, 1]}
    panel = make_panel(columns, targets=("q",), groups=("g", "h"))
    scores = Scores(make_results(panel, {"agents": make_fixed_agent([0, 0, 1, 1])}))
    # People disagree 1, 0 and 2/3 of the time in the three groups, and agents 0, 0 and 2/3.
    assert get_value(scores, "within_group_gap") == approx(1 / 3)
    assert get_value(scores, "between_group_ratio") == approx((1 + 1 / 3) / (1 / 3 + 1 / 9))


def test_entropy_is_normalized_by_the_option_count():
    assert get_value(score_answers([0, 3], [[0, 0]], [0, 0]), "entropy_gap") == approx(
        log(2) / log(4)
    )


def test_share_error_is_the_weighted_mean_over_options_in_points():
    scores = score_answers([0, 1, 2, -1], [[0, 0, 0, 2]], [0] * 4, weights=[2, 1, 1, 9])
    assert get_value(scores, "share_error", "") == approx((50 + 25 + 25) / 3)


def test_kl_smooths_each_count():
    scores = score_answers([0, 1], [[0, 0]], [0, 0])
    assert get_value(scores, "kl") == approx(log(0.5) / 2 + log(0.5 / (1e-9 / 2)) / 2)


def test_transition_js_matches_hand_computed_value():
    # Two people stay and one is missing once. Of their agents, one stays and one moves.
    scores = score_answers([0, 0, 1, 1, -1, 0], [[0, 1, 1], [0, 0, 1]], [0] * 6, waves=2)
    assert get_value(scores, "transition_js") == approx(0.5)


def test_silhouette_matches_hand_computed_value():
    scores = score_answers([0, 1, 3, 4], [[0, 0, 4, 4]], [0, 0, 1, 1])
    table = build_metrics_table(scores).query("decoding == 'greedy'").set_index("metric").value
    assert table["human_silhouette"] == approx((2.5 / 3.5 + 1.5 / 2.5) / 2)
    assert table["silhouette"] == approx(1)


def test_weighted_silhouette_matches_hand_computed_value():
    scores = score_answers([0, 1, 3, 4], [[0] * 4], [0, 0, 1, 1], weights=[3, 1, 1, 1])
    widths = [2.5 / 3.5, 1.5 / 2.5, 1.75 / 2.75, 2.75 / 3.75]
    assert scores.humans.estimate("silhouette").value == approx(np.dot(widths, [3, 1, 1, 1]) / 6)


def test_silhouette_matches_scikit_learn_and_ignores_nominal_order():
    rng = np.random.default_rng(0)
    answers, groups = rng.integers(0, 4, (40, 3)), np.append(rng.integers(0, 3, 39), 3)

    def compute_silhouette(answers, kind):
        scores = score_answers(answers.ravel(), answers.T, groups.repeat(3), waves=3, kind=kind)
        return get_value(scores, "silhouette")

    standardized = (answers - answers.mean(axis=0)) / answers.std(axis=0)
    assert compute_silhouette(answers, "ordinal") == approx(
        silhouette_score(standardized, groups), abs=1e-6
    )
    shuffled = np.array([2, 0, 3, 1])[answers]
    assert compute_silhouette(answers, "nominal") == approx(
        compute_silhouette(shuffled, "nominal"), abs=1e-6
    )


def test_metric_is_the_unweighted_mean_of_defined_cells():
    human = [0, 0, -1, 1, -1, -1, 1, -1, -1, 1, -1, -1]
    scores = score_answers(human, [[0] * 4] * 3, [0] * 12, waves=3)
    assert get_value(scores, "accuracy") == approx((1 / 4 + 1) / 2)
    assert get_value(scores, "person_auc", "") == 0.5


def test_undefined_metrics_are_nan():
    panel = generate_panel(8, waves=1, groups=())
    table = build_metrics_table(Scores(make_results(panel, {"uniform": synthetic.predict_uniform})))
    assert list(table) == ["method", "decoding", "metric", "value", "low", "high"]
    grouped = {"silhouette", "human_silhouette", "between_group_ratio", "within_group_gap"}
    assert set(table[table.value.isna()].metric) == grouped | {"transition_js"}
    assert set(table[table.decoding == ""].metric) == {"person_auc", "log_loss", "share_error"}


def test_disagreement_excludes_self_pairs():
    cohort = Cohort(make_panel({"q": [0, 1, 0], "g": [0, 0, 1]}, **ROLES), np.arange(3))
    weights = np.array([[1.0, 5], [1, 1], [1, 2]])
    statistics = AnswerCounter(cohort, 2, weights).count_answers(np.array([0, 1, 0]), None)
    assert statistics.disagreement[0] == approx([1, 1])
    assert np.isnan(statistics.disagreement[1]).all()


@settings(derandomize=True, deadline=None, max_examples=12)
@given(st.integers(0, 999), st.integers(1, 40), st.integers(1, 3))
def test_intervals_contain_the_estimate_and_weight_scale_is_irrelevant(seed, people, waves):
    panel = generate_panel(people, waves, targets=2, seed=seed)
    weights = np.random.default_rng(seed).integers(0, 5, people * waves).astype(float)
    agents = {
        "a": synthetic.predict_from_events,
        "b": synthetic.predict_first_option,
        "c": synthetic.predict_real_answers,
    }
    table, scaled = (
        build_metrics_table(Scores(make_results(replace(panel, row_weight=weights * unit), agents)))
        for unit in (1, 1000)
    )
    defined = table.dropna()
    assert ((defined.low <= defined.value) & (defined.value <= defined.high)).all()
    assert len(defined) == table.value.notna().sum()
    if weights.any() and (defined.metric == "accuracy").any():
        assert defined.query("method == 'c' and metric == 'accuracy'").value.tolist() == [1, 1]
    assert scaled.value.to_numpy() == approx(table.value.to_numpy(), abs=1e-6, nan_ok=True)


def test_zero_weight_equals_exclusion():
    panel = generate_panel(60)
    weighted = replace(panel, row_weight=(panel.row_respondent < 40).astype(float))
    agents = {"a": synthetic.predict_from_events}
    tables = [
        build_metrics_table(Scores(results)).query("decoding != 'sampled'").select_dtypes("number")
        for results in (make_results(weighted, agents), make_results(panel, agents, range(40)))
    ]
    assert tables[0].to_numpy() == approx(tables[1].to_numpy(), abs=1e-6)


def test_auc_approximation_matches_the_exact_bootstrap():
    scores = Scores(make_results(generate_panel(200, 1, 1), {"a": synthetic.predict_from_events}))
    (answers,), (cell,) = scores.results.methods["a"].answers, scores.results.cells
    exact = [
        compute_person_auc(answers.probabilities, cell.human, w)
        for w in scores.bootstrap_weights.T[:300]
    ]
    approximate = scores.methods["a"].draws["person_auc", ""][:300]
    assert approximate[0] == approx(exact[0])
    assert approximate.std() == approx(np.std(exact), rel=0.03)


def test_bootstrap_resamples_respondents_not_answers():
    predictions = np.arange(400) % 2
    scores = score_answers(np.zeros(1200), [predictions] * 3, np.zeros(1200), waves=3)
    accuracy = scores.methods["agents"].estimate("accuracy", "greedy")
    assert accuracy.high - accuracy.low == approx(2 * 1.96 * 0.5 / 400**0.5, rel=0.1)


def test_scores_are_independent_of_other_methods():
    panel = generate_panel(50)
    alone = Scores(make_results(panel, {"a": synthetic.predict_from_events}))
    combined = Scores(
        make_results(panel, {"b": synthetic.predict_uniform, "a": synthetic.predict_from_events})
    )
    selected = build_metrics_table(combined).query("method == 'a'").reset_index(drop=True)
    assert build_metrics_table(alone).equals(selected)
