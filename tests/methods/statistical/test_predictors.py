"""Properties shared by the baselines and the read-out."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from lifemem_local.core.errors import UserError
from lifemem_local.core.scoring_rules import compute_log_loss, compute_person_auc
from lifemem_local.methods.statistical import datasets
from tests.methods.panels import (
    fit_last_answer,
    fit_logistic,
    fit_marginal,
    fit_readout,
    fit_uniform,
    get_true_answers,
    keep_waves,
    make_autocorrelated_answers,
    make_panel,
    make_question,
    mask_last_wave,
    open_runtime,
    predict_target,
    reverse_options,
)

REGRESSION_FITS = [fit_logistic, fit_readout]
PERSONAL_FITS = [fit_last_answer, *REGRESSION_FITS]
TARGET_FITS = [fit_marginal, *PERSONAL_FITS]
TASKS = ["impute", "forecast"]


def compute_scores(fit, runtime, panel, task, name="mood"):
    masked_panel = mask_last_wave(panel, task)
    probabilities, human = (
        predict_target(fit(masked_panel, runtime), masked_panel, name),
        get_true_answers(panel, masked_panel, name),
    )
    return compute_person_auc(probabilities, human), compute_log_loss(probabilities, human)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("fit", REGRESSION_FITS)
def test_regressions_beat_the_marginal(fit, task, runtime):
    panel = make_panel(make_autocorrelated_answers(), ["mood"], ["group"])
    auc, loss = compute_scores(fit, runtime, panel, task)
    assert auc > 0.8
    assert loss < compute_scores(fit_marginal, runtime, panel, task)[1] - 0.25


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("fit", REGRESSION_FITS)
def test_noise_gives_chance_log_loss(fit, task, runtime):
    rng = np.random.default_rng(1)
    tables = {f"v{number}": rng.integers(4, size=(150, 3)) for number in range(20)}
    assert (
        compute_scores(fit, runtime, make_panel(tables, ["v0"]), task, "v0")[1] < np.log(4) + 0.05
    )


@pytest.mark.parametrize("fit", PERSONAL_FITS)
def test_forecasts_from_a_single_visible_wave(fit, runtime):
    panel = make_panel({"mood": make_autocorrelated_answers(waves=2)["mood"]}, ["mood"])
    auc, loss = compute_scores(fit, runtime, panel, "forecast")
    assert auc > 0.75
    assert loss < np.log(4) - 0.15


@pytest.mark.parametrize("fit", REGRESSION_FITS)
def test_later_events_update_a_target_that_was_asked_once(fit, runtime):
    tables = make_autocorrelated_answers(respondent_count=800, waves=5)
    panel = make_panel(tables | {"mood": keep_waves(tables["mood"], 0, 4)}, ["mood"], ["group"])
    alone = compute_scores(fit_last_answer, runtime, panel, "forecast")[0]
    assert compute_scores(fit, runtime, panel, "forecast")[0] > alone + 0.05


@pytest.mark.parametrize("fit", PERSONAL_FITS)
def test_forecasts_across_waves_that_skipped_the_target(fit, runtime):
    mood = keep_waves(make_autocorrelated_answers(waves=5)["mood"], 0, 2, 4)
    panel = make_panel(
        {"mood": mood, "noise": make_autocorrelated_answers(waves=5)["noise"]}, ["mood"]
    )
    assert compute_scores(fit, runtime, panel, "forecast")[0] > 0.75


@pytest.mark.parametrize("fit", TARGET_FITS)
def test_target_without_visible_answers_is_uniform(fit, runtime):
    tables = make_autocorrelated_answers(respondent_count=30)
    masked_panel = mask_last_wave(
        make_panel(tables | {"mood": keep_waves(tables["mood"], 3)}, ["mood"]), "forecast"
    )
    assert (predict_target(fit(masked_panel, runtime), masked_panel, "mood") == 0.25).all()


@pytest.mark.parametrize("fit", TARGET_FITS)
def test_an_option_that_nobody_chose_is_unlikely_but_possible(fit, runtime):
    masked_panel = mask_last_wave(
        make_panel(make_autocorrelated_answers(), ["mood"], options={"mood": 5}), "forecast"
    )
    unseen = predict_target(fit(masked_panel, runtime), masked_panel, "mood")[:, 4]
    assert 1e-7 < unseen.min() <= unseen.max() < 0.01


@pytest.mark.parametrize("fit", TARGET_FITS)
def test_options_are_matched_by_code(fit, runtime):
    masked_panel = mask_last_wave(
        make_panel(make_autocorrelated_answers(respondent_count=60), ["mood"]), "forecast"
    )
    mood = masked_panel.panel.questions["mood"]
    questions = [mood, reverse_options(mood)]
    forwards, backwards = fit(masked_panel, runtime).predict_probabilities(
        masked_panel, masked_panel.evaluated_indices, questions
    )
    assert not np.allclose(forwards.probabilities, backwards.probabilities)
    np.testing.assert_array_equal(forwards.probabilities, backwards.probabilities[:, ::-1])


@pytest.mark.parametrize(
    "new", [make_question("pets", 4), make_question("mood", 2), make_question("sleep", 4)]
)
def test_only_uniform_answers_a_new_question(new, runtime):
    masked_panel = mask_last_wave(
        make_panel(make_autocorrelated_answers(respondent_count=30), ["mood"]), "impute"
    )
    [prediction] = fit_uniform(masked_panel, runtime).predict_probabilities(
        masked_panel, masked_panel.evaluated_indices, [new]
    )
    assert (prediction.probabilities == 1 / len(new.options)).all()
    with pytest.raises(UserError, match=f'"marginal".*new question "{new.name}.*lifemem-plus'):
        fit_marginal(masked_panel, runtime).predict_probabilities(
            masked_panel, masked_panel.evaluated_indices, [new]
        )


@pytest.mark.parametrize("fit", REGRESSION_FITS)
def test_swapped_profile_changes_predictions(fit, runtime):
    tables = make_autocorrelated_answers()
    panel = make_panel({name: tables[name] for name in ("group", "mood")}, ["mood"], ["group"])
    masked_panel = mask_last_wave(panel, "impute")
    predictor, group = fit(masked_panel, runtime), masked_panel.profiles["group"]
    swapped = replace(masked_panel, profiles={"group": 1 - group})
    change = (
        predict_target(predictor, swapped, "mood") - predict_target(predictor, masked_panel, "mood")
    )[:, 3]
    assert (np.sign(change) == 1 - 2 * group[masked_panel.evaluated_indices]).all()


@pytest.mark.parametrize("fit", REGRESSION_FITS)
def test_imputation_ignores_other_targets(fit, runtime):
    tables = make_autocorrelated_answers()
    twins = make_panel(tables | {"twin": tables["mood"]}, ["mood", "twin"])
    alone = make_panel(tables, ["mood"])
    assert compute_scores(fit, runtime, twins, "impute") == compute_scores(
        fit, runtime, alone, "impute"
    )


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("fit", REGRESSION_FITS)
def test_screening_keeps_the_predictive_variable(fit, task, runtime, monkeypatch):
    monkeypatch.setattr(datasets, "MAX_VARIABLES", 3)
    rng, tables = np.random.default_rng(2), make_autocorrelated_answers()
    noise = {f"v{number}": rng.integers(4, size=(400, 4)) for number in range(60)}
    panel = make_panel(noise | tables, ["mood"])
    masked_panel = mask_last_wave(panel, task)
    assert "sleep" in fit(masked_panel, runtime).encoder.columns
    assert len(fit(masked_panel, runtime).encoder.columns) <= 4


def test_capping_rows_keeps_a_target_that_was_asked_long_ago(runtime, monkeypatch):
    monkeypatch.setattr(datasets, "MAX_ROWS", 300)
    tables = make_autocorrelated_answers()
    panel = make_panel(tables | {"old": keep_waves(tables["mood"], 0)}, ["mood", "old"])
    masked_panel = mask_last_wave(panel, "impute")
    old = predict_target(fit_logistic(masked_panel, runtime), masked_panel, "old")
    assert compute_person_auc(old, tables["mood"][: len(old), 0]) > 0.75


@pytest.mark.parametrize("fit", PERSONAL_FITS)
def test_predictions_do_not_depend_on_the_batch(fit, runtime, monkeypatch):
    masked_panel = mask_last_wave(
        make_panel(make_autocorrelated_answers(respondent_count=60), ["mood"]), "forecast"
    )
    predictor = fit(masked_panel, runtime)
    together = predict_target(predictor, masked_panel, "mood")
    monkeypatch.setattr("lifemem_local.methods.statistical.predictor.RESPONDENT_BATCH_SIZE", 2)
    subset = np.array([41, 3, 17])
    [prediction] = predictor.predict_probabilities(
        masked_panel, subset, [masked_panel.panel.questions["mood"]]
    )
    np.testing.assert_allclose(prediction.probabilities, together[subset], atol=1e-5)


SECOND_FIT = """
import sys
from pathlib import Path
import numpy as np
from tests.methods import panels

run_directory = Path(sys.argv[1])
panel = panels.make_panel(panels.make_autocorrelated_answers(600), ["mood"])
masked_panel = panels.mask_last_wave(panel, "forecast")
with panels.open_runtime(run_directory / "study.db") as runtime:
    predictors = [fit(masked_panel, runtime) for fit in (panels.fit_logistic, panels.fit_readout)]
results = [panels.predict_target(predictor, masked_panel, "mood") for predictor in predictors]
np.save(run_directory / "again.npy", results)
sys.exit("sklearn" in sys.modules)
"""


def test_a_second_fit_comes_from_the_store_without_scikit_learn(runtime):
    masked_panel = mask_last_wave(
        make_panel(make_autocorrelated_answers(respondent_count=600), ["mood"]), "forecast"
    )
    first = [
        predict_target(fit(masked_panel, runtime), masked_panel, "mood") for fit in REGRESSION_FITS
    ]
    command = [sys.executable, "-c", SECOND_FIT, str(runtime.run_directory)]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[3])
    np.testing.assert_allclose(np.load(runtime.run_directory / "again.npy"), first, atol=1e-6)


@st.composite
def draw_tiny_panel(draw):
    shape = draw(st.integers(3, 7)), draw(st.integers(2, 4))
    names = ["a", "b", "c"][: draw(st.integers(1, 3))]
    options = {name: draw(st.integers(1, 4)) for name in names}
    tables = {
        name: draw(arrays(np.int8, shape, elements=st.integers(-1, options[name] - 1)))
        for name in names
    }
    kinds = {name: draw(st.sampled_from(["nominal", "ordinal"])) for name in names}
    count = draw(st.integers(1, len(names)))
    return make_panel(
        tables, names[:count], names[count:][: draw(st.integers(0, 1))], options, kinds
    )


@settings(
    derandomize=True,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(draw_tiny_panel(), st.sampled_from(TASKS))
@pytest.mark.filterwarnings("error")
def test_probabilities_are_positive_and_sum_to_one(runtime, panel, task):
    masked_panel = mask_last_wave(panel, task)
    for fit in TARGET_FITS:
        predictor = fit(masked_panel, runtime)
        for name in panel.targets:
            probabilities = predict_target(predictor, masked_panel, name)
            assert probabilities.shape == (
                len(masked_panel.evaluated_indices),
                len(panel.questions[name].options),
            )
            assert (probabilities > 0).all()
            np.testing.assert_allclose(probabilities.sum(axis=1), 1)


@pytest.mark.parametrize("fit", REGRESSION_FITS)
def test_a_same_wave_copy_does_not_make_a_forecast_certain(fit, runtime):
    drank = (make_autocorrelated_answers(respondent_count=600, waves=3)["mood"] > 1).astype(int)
    panel = make_panel({"drank": keep_waves(drank, 0, 2), "drinks": drank}, ["drank"])
    assert compute_scores(fit, runtime, panel, "forecast", "drank")[1] < 0.5


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("fit", TARGET_FITS)
def test_hidden_answers_change_nothing(fit, task, tmp_path):
    tables, rng = make_autocorrelated_answers(respondent_count=90), np.random.default_rng(3)
    results = []
    for attempt in ("real", "scrambled"):
        masked_panel = mask_last_wave(make_panel(tables, ["mood"], ["group"]), task)
        with open_runtime(tmp_path / f"{attempt}.db") as runtime:
            results.append(predict_target(fit(masked_panel, runtime), masked_panel, "mood"))
        if task == "impute":
            tables["mood"][:30] = rng.integers(-1, 4, size=(30, 4))
        else:
            for name in ("mood", "sleep"):
                tables[name][:, -1] = rng.integers(-1, 4, size=90)
    np.testing.assert_array_equal(*results)


def test_a_wide_matrix_gets_fewer_rows(monkeypatch):
    masked_panel = mask_last_wave(make_panel(make_autocorrelated_answers(), ["mood"]), "forecast")
    features = datasets.create_encoder(masked_panel, datasets.select_variables(masked_panel))
    monkeypatch.setattr(datasets, "MAX_CELLS", 450 * features.width)
    [dataset] = datasets.build_datasets(masked_panel, features)
    assert np.bincount(dataset.wave_ages).tolist() == [400, 50]
