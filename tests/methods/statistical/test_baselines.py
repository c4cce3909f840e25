"""Baselines and features, against values that can be computed by hand."""

import numpy as np
import pytest

from lifemem_local.methods.statistical.features import FeatureEncoder, Snapshots
from lifemem_local.methods.statistical.transitions import (
    estimate_stability,
    estimate_transition_prior,
)
from tests.methods.panels import (
    fit_last_answer,
    fit_marginal,
    keep_waves,
    make_autocorrelated_answers,
    make_panel,
    mask_last_wave,
    predict_target,
)


def test_marginal_follows_the_newest_visible_wave(runtime):
    online = np.arange(1000)[:, None] < [200, 700, 1000]
    masked_panel = mask_last_wave(
        make_panel({"online": online.astype(int)}, ["online"]), "forecast"
    )
    shares = predict_target(fit_marginal(masked_panel, runtime), masked_panel, "online")
    np.testing.assert_allclose(shares, np.tile([0.3, 0.7], (1000, 1)), atol=0.005)


def test_last_answer_learns_off_diagonal_transitions(runtime):
    rota = (np.arange(900)[:, None] + np.arange(4)) % 3
    masked_panel = mask_last_wave(make_panel({"shift": rota}, ["shift"]), "forecast")
    probabilities = predict_target(fit_last_answer(masked_panel, runtime), masked_panel, "shift")
    assert (probabilities[np.arange(900), rota[:, 3]] > 0.95).all()


def test_stability_is_estimated_from_repeated_questions():
    rng = np.random.default_rng(0)
    once = {"mood": keep_waves(make_autocorrelated_answers()["mood"], 0)}
    stable = {name: np.repeat(rng.integers(4, size=(400, 1)), 4, axis=1) for name in "abc"}
    unstable = {name: rng.integers(4, size=(400, 4)) for name in "abc"}
    stabilities = [
        estimate_stability(
            mask_last_wave(make_panel(once | variables, ["mood"]), "forecast"), "mood"
        )
        for variables in (unstable, {}, stable)
    ]
    assert stabilities == pytest.approx([0.1, 0.5, 0.9])


@pytest.mark.parametrize("kind", ["nominal", "ordinal"])
def test_transition_prior_preserves_the_marginal(kind):
    panel = make_panel(
        {"mood": make_autocorrelated_answers(waves=2)["mood"] ** 2 // 3},
        ["mood"],
        kinds={"mood": kind},
    )
    table = estimate_transition_prior(mask_last_wave(panel, "forecast"), "mood")
    np.testing.assert_allclose(table[-1] @ table[:-1], table[-1], atol=1e-6)
    assert (table[:-1].diagonal() > table[-1]).all()


def test_features_ignore_later_waves():
    masked_panel = mask_last_wave(
        make_panel(make_autocorrelated_answers(), ["mood"], ["group"]), "impute"
    )
    features = FeatureEncoder(masked_panel, ["sleep", "noise"])
    cases = Snapshots(np.arange(400), np.full(400, 1))
    before = features.encode(masked_panel, cases)
    masked_panel.panel.answers["sleep"][masked_panel.panel.row_wave > 1] = 0
    np.testing.assert_array_equal(features.encode(masked_panel, cases), before)
    masked_panel.panel.answers["sleep"][masked_panel.panel.row_wave == 1] = 0
    assert (features.encode(masked_panel, cases) != before).any()
