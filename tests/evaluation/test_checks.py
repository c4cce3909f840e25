"""Each synthetic fault fails its own trust check, and the real answers fail none."""

import re
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from lifemem_local.config.settings import DesignSettings, Settings
from lifemem_local.evaluation.checks import (
    DATA_SUBJECT,
    check_attrition,
    check_option_mass,
    check_option_order,
    run_trust_checks,
)
from lifemem_local.evaluation.scores import Scores
from lifemem_local.report.summary import build_summary
from lifemem_local.results import MethodResults, Probe, StoredPrediction
from tests.evaluation import synthetic
from tests.evaluation.synthetic import (
    generate_panel,
    make_panel,
    make_results,
)

pytestmark = pytest.mark.filterwarnings("error")
AGENTS = {
    "real": synthetic.predict_real_answers,
    "informed": synthetic.predict_from_events,
    "stereotype": synthetic.predict_group_mode,
    "first": synthetic.predict_first_option,
    "anyone": synthetic.predict_marginal,
    "profile only": synthetic.predict_from_profile,
    "chatty": synthetic.predict_off_options,
    "uniform": synthetic.predict_uniform,
    "marginal": synthetic.predict_marginal,
}


def predict_from_both_groups(panel, cell, people):
    groups = panel.get_first_answers("sex") * 3 + panel.get_first_answers("region")
    return synthetic.estimate_conditional(panel, cell, groups)[people]


def run_checks(panel, agents=None, **kwargs):
    scores = Scores(
        make_results(panel, agents or {"real": synthetic.predict_real_answers}, **kwargs)
    )
    return scores, run_trust_checks(scores)


@pytest.fixture(scope="module")
def checked_run():
    return run_checks(generate_panel(1200, waves=1), AGENTS, people=range(500))


@pytest.mark.parametrize(
    ("agents", "check", "expected"),
    [
        ("stereotype", "groups", "Sex: exaggerated"),
        ("stereotype", "calibration", "Too sure"),
        ("stereotype", "floor", "within-group gap"),
        ("first", "order", "moves 100% of the probability"),
        ("first", "floor", "total variation"),
        ("anyone", "swap", "ignoring their person"),
        ("anyone", "groups", "Sex: flattened"),
        ("anyone", "baselines", "not clearly apart from"),
        ("profile only", "swap", "ignoring their person"),
        ("chatty", "outside", "80%"),
    ],
)
def test_synthetic_fault_fails_its_check(checked_run, agents, check, expected):
    verdict = checked_run[1][check].verdicts[agents]
    assert not verdict.passed
    assert expected in verdict.message


@pytest.mark.parametrize(
    ("agents", "checks"),
    [
        ("informed", "baselines swap floor calibration order outside"),
        ("stereotype", "order outside"),
        ("anyone", "floor calibration order outside"),
    ],
)
def test_synthetic_fault_passes_unrelated_checks(checked_run, agents, checks):
    assert [
        name for name in checks.split() if not checked_run[1][name].verdicts[agents].passed
    ] == []


@pytest.mark.parametrize(("seed", "people", "weighted"), [(1, 20, 0), (2, 100, 1), (3, 300, 0)])
def test_real_answers_pass_every_check(seed, people, weighted):
    panel = generate_panel(400, seed=seed)
    if weighted:
        panel = replace(panel, row_weight=np.random.default_rng(seed).uniform(1, 5, 800))
    agents = {"real": synthetic.predict_real_answers, "uniform": synthetic.predict_uniform}
    _, checks = run_checks(panel, agents, people=range(people))
    assert len(checks) == 9
    if people < 50:  # Too few to measure the real gaps.
        assert not checks.pop("groups").has_failed("real")
    for check in checks.values():
        assert (check.verdicts.get("real") or check.verdicts[DATA_SUBJECT]).passed, check.title


def test_group_check_false_positive_rate_and_power():
    panel = generate_panel(800, waves=1, targets=6)
    agents = {"honest": predict_from_both_groups, "stereotype": synthetic.predict_group_mode}
    checks = [run_checks(panel, agents, people=range(n, 800, 16))[1]["groups"] for n in range(16)]
    assert sum("Sex: " in check.verdicts["honest"].message for check in checks) <= 1
    assert all(check.has_failed("stereotype") for check in checks)


def test_duplicated_target_fails_with_an_exclude_line():
    panel = generate_panel(200)
    panel.answers["event_1"] = panel.answers["target_2"]
    scores, checks = run_checks(panel)
    assert checks["near-copies"].has_failed(DATA_SUBJECT)
    assert checks["near-copies"].exclude_line == 'exclude = ["event_1"]'
    assert any("Near-copies" in sentence for sentence in build_summary(scores, checks))
    forecast = Settings(design=DesignSettings(task="forecast"))
    assert not run_checks(panel, settings=forecast)[1]["near-copies"].verdicts


def test_attrition_is_detected_unless_weights_correct_it():
    sex = np.arange(1000) % 2
    panel = make_panel({"q": sex * 0, "sex": sex}, targets=("q",), profile=("sex",))
    retained = np.flatnonzero((np.arange(1000) < 200) | (sex == 1) & (np.arange(1000) < 600))
    message = run_checks(panel, people=retained)[1]["attrition"].verdicts[DATA_SUBJECT].message
    assert "25% of the evaluated, against 50% of everyone" in message
    weights = np.ones(1000)
    weights[retained] = np.where(sex[retained], 1, 3)
    weights[np.setdiff1d(np.flatnonzero(sex), retained)] = 2
    weighted = replace(panel, row_weight=weights)
    assert not run_checks(weighted, people=retained)[1]["attrition"].has_failed(DATA_SUBJECT)


def test_attrition_uses_the_last_wave():
    sex = np.repeat(np.arange(400) % 2, 2)
    panel = make_panel({"q": sex * 0, "sex": sex}, 2, targets=("q",), profile=("sex",))
    retained = np.flatnonzero((np.arange(400) % 2 == 0) | (np.arange(400) < 100))
    cells = make_results(panel, {}, waves=[0]).cells + make_results(panel, {}, retained, [1]).cells
    scores = Scores(replace(make_results(panel, {}), cells=cells))
    assert check_attrition(scores).has_failed(DATA_SUBJECT)


@pytest.mark.parametrize(("dropouts", "weight"), [(0, 1), (4, 1), (50, 0)])
def test_attrition_is_skipped_without_five_dropouts(dropouts, weight):
    weights = np.where(np.arange(200) < dropouts, weight, 1.0)
    panel = replace(generate_panel(200, waves=1), row_weight=weights)
    assert not run_checks(panel, people=range(dropouts, 200))[1]["attrition"].verdicts


@pytest.mark.parametrize(
    ("retained", "dropouts", "expected"),
    [
        ([20, 20], [5, 35], ("50%", "31%")),
        ([20, 20], [2, 38], ("50%", "withheld")),
        ([3, 37], [30, 10], ("withheld", "41%")),
        ([28, 10, 2], [5, 20, 15], ("withheld", "41%")),
    ],
    ids=["many", "few who left", "few who stayed", "a rare answer beside it"],
)
def test_attrition_withholds_small_counts(retained, dropouts, expected):
    answers = np.concatenate(
        [np.repeat(range(len(counts)), counts) for counts in (retained, dropouts)]
    )
    check = run_checks(make_panel({"q": answers}, targets=("q",)), people=range(40))[1]["attrition"]
    ((_, _, *shares, p_value),) = check.table.rows
    assert tuple(shares) == expected
    assert (
        ("withheld" in expected)
        == (p_value == "withheld")
        != ("%" in check.verdicts[DATA_SUBJECT].message)
    )


def test_near_copy_check_is_skipped_with_few_rows():
    assert not run_checks(generate_panel(15))[1]["near-copies"].verdicts


def test_small_order_bias_fails_if_it_changes_greedy_answers():
    results = make_results(generate_panel(40, 1, 1), {})
    probabilities = np.tile([0.31, 0.23, 0.23, 0.23], (40, 1))
    run = MethodResults(
        (StoredPrediction(probabilities, np.zeros(40, dtype=int)),),
        reordered=(Probe(0, np.arange(40), probabilities[:, ::-1]),),
    )
    results.methods.update({"leaning": run, "lifemem-plus": run})
    check = run_trust_checks(Scores(results))["order"]
    assert check.has_failed("leaning") and "moves 8%" in check.verdicts["leaning"].message
    assert "lifemem-plus" not in check.verdicts


def test_group_check_reports_greedy_exaggeration():
    agents = {"honest": predict_from_both_groups}
    checks = run_checks(generate_panel(800, waves=1, targets=6), agents)[1]
    assert "greedy answers exaggerate gaps by Sex" in checks["groups"].verdicts["honest"].message


@pytest.mark.parametrize("baselines", [("uniform",), ("marginal",)])
def test_log_loss_above_uniform_fails_even_within_the_interval(baselines):
    def predict_overconfidently(panel, cell, people):
        sharpened = synthetic.predict_from_events(panel, cell, people) ** 3.1
        return sharpened / sharpened.sum(axis=1, keepdims=True)

    agents = {"agent": predict_overconfidently} | {name: AGENTS[name] for name in baselines}
    checks = run_checks(generate_panel(1200, waves=1), agents, people=range(60))[1]
    verdict = checks["baselines"].verdicts["agent"]
    assert "AUC is better" in verdict.message and "Log loss is not clearly" in verdict.message
    assert verdict.is_failure and "worse than the 1.386 of equal chances" in verdict.message


def test_summary_corrects_for_selecting_the_best_method():
    rng = np.random.default_rng(0)

    def predict_randomly(panel, cell, people):
        return rng.dirichlet(np.ones(4), len(people))

    panel, agents = (
        generate_panel(60, 1, 2, groups=()),
        dict.fromkeys("abcdefghijkl", predict_randomly),
    )
    sentences = [build_summary(*run_checks(panel, agents))[2] for _ in range(15)]
    assert sum("is best at" in sentence for sentence in sentences) <= 2
    assert any("by luck" in sentence for sentence in sentences)


def test_summary_names_the_best_method_its_lead_and_failures(checked_run):
    shares, gaps, best, log_loss, failures = build_summary(*checked_run)
    assert shares.startswith("The answer shares of real are off by 0.0 points on average.")
    assert gaps.startswith("Its agents show 100% of the real gaps between groups")
    assert best.startswith("real is best at telling people apart, with a person AUC of 1.00")
    assert "It leads informed by 0.2" in best
    assert "0.000, against 1.386 for uniform" in log_loss
    assert failures.startswith("real failed none of its 7 trust checks.")


def test_summary_claims_no_skill_for_uninformed_agents():
    agents = {"first": synthetic.predict_first_option, "uniform": synthetic.predict_uniform}
    shares, gaps, best, log_loss, failures = build_summary(*run_checks(generate_panel(100), agents))
    assert re.match(r"The answer shares of first are off by 40\.5 points .* for “Target", shares)
    assert gaps.startswith("Its agents show 0% of the real gaps")
    assert best.startswith("No method clearly tells people apart.")
    assert log_loss.startswith("No method puts more probability")
    assert "“Option order”" in failures


def test_human_floor_matches_the_sampling_variance():
    panel = make_panel({"q": np.arange(2000) % 2}, targets=("q",))
    for people in (25, 400):
        floor = Scores(make_results(panel, {}, range(people))).human_floor
        # The difference of two shares has a variance of 2 × 0.25 / people.
        assert np.mean(floor.metrics["total_variation"] ** 2) == approx(0.5 / people, rel=0.25)


def test_weighted_probes_and_calibration_match_hand_computed_values():
    panel = make_panel({"q": [0, 1]}, weights=[3, 1], targets=("q",))
    scores, probabilities = Scores(make_results(panel, {})), np.array([[0.75, 0.25]] * 2)
    run = MethodResults(
        (StoredPrediction(probabilities, np.zeros(2, dtype=int), option_mass=np.array([1, 0.2])),),
        reordered=(Probe(0, np.arange(2), np.array([[0.75, 0.25], [0.35, 0.65]])),),
    )
    scores.results.methods["agent"] = run
    message = check_option_order(scores).verdicts["agent"].message
    assert "moves 10% of the probability, and changes 25%" in message  # 0.4 / 4 and 1 / 4
    assert check_option_mass(scores).verdicts["agent"].message.startswith("20% ")  # 0.8 / 4
    assert scores.calibrations["agent"].error == approx(0)
    unweighted = Scores(replace(scores.results, panel=replace(panel, row_weight=None)))
    assert unweighted.calibrations["agent"].error == approx(0.25)
