"""Paired tests between methods, and the table of ablations."""

from dataclasses import replace
from math import isnan

import numpy as np
import pytest
from pytest import approx
from scipy.stats import ttest_rel

from lifemem_local.evaluation.comparisons import (
    apply_holm_correction,
    build_ablations_table,
    build_comparisons_table,
    build_metrics_table,
    compare_methods,
    run_paired_t_test,
)
from lifemem_local.evaluation.scores import Scores
from tests.evaluation import synthetic
from tests.evaluation.synthetic import (
    generate_panel,
    make_results,
)

pytestmark = pytest.mark.filterwarnings("error")


def test_ablations_are_scored_like_methods():
    results = make_results(
        generate_panel(50), {"a": synthetic.predict_from_events, "b": synthetic.predict_marginal}
    )
    ablations = {"vote": results.methods["b"].answers}
    results.methods["a"] = replace(results.methods["a"], ablations=ablations)
    scores = Scores(results)
    table = build_ablations_table(scores)
    assert set(zip(table.method, table.part, strict=True)) == {("a", "vote")}
    alone = build_metrics_table(scores).query("method == 'b' and metric != 'human_silhouette'")
    assert table.value.tolist() == alone.value.tolist()


def test_comparisons_are_paired():
    agents = {
        "a": synthetic.predict_from_events,
        "twin": synthetic.predict_from_events,
        "uniform": synthetic.predict_uniform,
    }
    table = build_comparisons_table(Scores(make_results(generate_panel(200), agents)))
    twin, uniform, _ = table[table.metric == "person_auc"].itertuples()
    assert (twin.difference, twin.low, twin.high, twin.p_holm) == (0, 0, 0, 1)
    assert 0.1 < uniform.low < uniform.difference < uniform.high
    assert (uniform.cells, uniform.questions) == (8, 4)
    assert uniform.p_holm == approx(3 * uniform.p_value)


def test_paired_t_test_matches_scipy():
    first, second = np.array([1.0, 2, 4, 7, np.nan]), np.array([0.5, 2.5, 2, 3, 1])
    assert run_paired_t_test(first - second) == (4, approx(ttest_rel(first[:4], second[:4]).pvalue))
    assert isnan(run_paired_t_test((first - second)[:1])[1])


def test_equal_nonzero_differences_have_no_p_value():
    for cell_count in (2, 3):
        assert isnan(run_paired_t_test(np.full(cell_count, 0.1))[1])


def test_holm_correction_matches_hand_computed_values():
    assert apply_holm_correction([0.04, np.nan, 0.01, 0.03]) == approx(
        [0.06, np.nan, 0.03, 0.06], nan_ok=True
    )


def test_repeating_a_wave_does_not_lower_the_p_value():
    agents = {"a": synthetic.predict_from_events, "b": synthetic.predict_marginal}
    once = make_results(generate_panel(100, waves=1), agents)
    methods = {name: replace(run, answers=run.answers * 5) for name, run in once.methods.items()}
    repeated = replace(once, cells=once.cells * 5, methods=methods)
    first, second = (compare_methods(Scores(r), "log_loss")[0] for r in (once, repeated))
    assert (second.cells, second.questions) == (20, 4)
    assert 0 < first.p_value == approx(second.p_value)
