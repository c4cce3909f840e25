"""What the read-out adds to a regression, and that its held-out answers are really held out."""

import numpy as np
import pytest
from scipy.special import log_softmax

from lifemem_local.core.scoring_rules import compute_person_auc
from lifemem_local.methods.statistical import ridge
from lifemem_local.methods.statistical.readout import fit_stacking_weights
from tests.methods.panels import (
    fit_logistic,
    fit_readout,
    get_true_answers,
    keep_waves,
    make_autocorrelated_answers,
    make_panel,
    mask_last_wave,
    predict_target,
)


def test_learns_an_interaction_that_logistic_cannot(runtime):
    rng = np.random.default_rng(0)
    group, job = rng.integers(2, size=(2, 1500, 1))
    mood = group ^ job ^ (rng.random(job.shape) < 0.1)
    panel = make_panel({"group": group, "job": job, "mood": mood}, ["mood"], ["group"])
    masked_panel = mask_last_wave(panel, "impute")
    linear, readout = (
        compute_person_auc(
            predict_target(fit(masked_panel, runtime), masked_panel, "mood"),
            get_true_answers(panel, masked_panel, "mood"),
        )
        for fit in (fit_logistic, fit_readout)
    )
    assert linear < 0.75
    assert readout > 0.85


def test_held_out_answers_are_not_memorised(runtime):
    """Each person repeats a random answer, and their other answers identify them."""
    rng = np.random.default_rng(0)
    tables = {f"v{n}": np.repeat(rng.integers(4, size=(1200, 1)), 4, axis=1) for n in range(12)}
    masked_panel = mask_last_wave(make_panel(tables, ["v0"]), "impute", respondents=10)
    held_out = fit_readout(masked_panel, runtime).get_held_out(masked_panel, "v0")
    assert compute_person_auc(np.exp(held_out.log_probabilities), held_out.answers) < 0.56


@pytest.mark.parametrize(("task", "wave"), [("impute", 3), ("forecast", 2)])
def test_held_out_answers_are_the_newest_visible_ones(task, wave, runtime):
    tables = make_autocorrelated_answers()
    masked_panel = mask_last_wave(make_panel(tables, ["mood"]), task)
    held_out = fit_readout(masked_panel, runtime).get_held_out(masked_panel, "mood")
    assert held_out.wave == wave
    np.testing.assert_array_equal(
        held_out.answers, tables["mood"][held_out.respondent_indices, wave]
    )
    assert compute_person_auc(np.exp(held_out.log_probabilities), held_out.answers) > 0.8


def test_nothing_is_held_out_where_no_forecast_was_ever_seen(runtime):
    tables = make_autocorrelated_answers(respondent_count=60)
    tables |= {"mood": keep_waves(tables["mood"], 0), "sleep": keep_waves(tables["sleep"], 3)}
    masked_panel = mask_last_wave(make_panel(tables, ["mood", "sleep"]), "forecast")
    readout, questions = fit_readout(masked_panel, runtime), masked_panel.panel.questions
    assert readout.has_model(questions["mood"])
    assert not readout.has_model(questions["sleep"])
    assert readout.get_held_out(masked_panel, "mood") is None
    assert readout.get_held_out(masked_panel, "sleep") is None


def test_stacking_recovers_the_weights_given_enough_answers():
    rng = np.random.default_rng(0)

    def case(rows, options):
        terms = log_softmax(rng.normal(size=(3, rows, options)), axis=2)
        logits = np.tensordot([0.6, 0.9, 0], terms, 1)
        return terms, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)

    assert fit_stacking_weights([case(3000, 2), case(3000, 5)]) == pytest.approx(
        [0.6, 0.9, 0], abs=0.06
    )
    assert fit_stacking_weights([case(2, 3)]) == pytest.approx([1, 0, 0], abs=0.3)


def test_an_earlier_answer_favours_its_own_option_on_a_long_scale(runtime):
    rng = np.random.default_rng(0)
    rating = np.repeat(rng.integers(10, size=(350, 1)), 4, axis=1)
    rating = np.where(rng.random(rating.shape) < 0.2, rng.integers(10, size=(350, 4)), rating)
    panel = make_panel({"rating": rating}, ["rating"])
    masked_panel = mask_last_wave(panel, "forecast")
    probabilities = predict_target(fit_readout(masked_panel, runtime), masked_panel, "rating")
    assert (
        probabilities.argmax(axis=1) == get_true_answers(panel, masked_panel, "rating")
    ).mean() > 0.68


def test_ridge_column_cap_keeps_predictive_columns(runtime, monkeypatch):
    monkeypatch.setattr(ridge, "MAX_COLUMNS", 4)
    masked_panel = mask_last_wave(make_panel(make_autocorrelated_answers(), ["mood"]), "impute")
    readout = fit_readout(masked_panel, runtime)
    weights, columns = readout.models["mood"]["ridge"], readout.encoder.columns
    assert np.count_nonzero(weights[:, 0]) < len(weights) / 2
    assert abs(weights[columns["sleep"], 0].sum()) > 0.5
