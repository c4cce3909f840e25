from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from lifemem_local.config.settings import Settings
from lifemem_local.core.scoring_rules import compute_log_loss, compute_person_auc
from lifemem_local.core.types import Option, Question
from lifemem_local.methods.base import Reliability
from lifemem_local.methods.plus.adapter import predict_adapter_log_probabilities
from lifemem_local.methods.plus.assessment import fit_calibration
from lifemem_local.methods.plus.axes import build_target_axes
from lifemem_local.methods.plus.basis_data import build_target_question, build_training_questions
from lifemem_local.methods.plus.basis_training import SharedBasisTrainer
from lifemem_local.methods.plus.cost import estimate_wave_seconds
from lifemem_local.methods.plus.factors import (
    MAX_FACTOR_VARIABLES,
    STYLE_INDEX,
    fit_factor_projection,
)
from lifemem_local.methods.plus.held_out import (
    HeldOutQuestion,
    ValidationExample,
    list_held_out_questions,
)
from lifemem_local.methods.plus.model import PlusModel
from lifemem_local.methods.plus.predictor import PlusPredictor
from lifemem_local.methods.plus.predictors import PredictorSet
from lifemem_local.methods.plus.stacking import split_target
from lifemem_local.methods.plus.zero_shot import fit_offsets
from tests.methods.panels import make_panel, make_question, mask_last_wave

RESPONDENT_COUNT = 600
TRAIT = np.random.default_rng(1).normal(size=(RESPONDENT_COUNT, 1))
IS_EXTREME = np.arange(RESPONDENT_COUNT)[:, None] % 2


def make_trait_tables(count):
    noise = np.random.default_rng(2).normal(scale=0.7, size=(count, *TRAIT.shape))
    return {f"q{n}": np.digitize(TRAIT + noise[n], (-1, 0, 1)) for n in range(count)}


def make_style_tables(count):
    rng, shape = np.random.default_rng(3), (count, *TRAIT.shape)
    answers = np.where(IS_EXTREME, rng.choice([0, 4], shape), rng.choice([1, 2, 3], shape))
    return {f"q{n}": answers[n] for n in range(count)}


@pytest.fixture(scope="module")
def runtime(open_runtime):
    return open_runtime(steps=60, layers=2)


def make_predictors(tables, runtime):
    panel = make_panel(tables | {"target": tables["q0"]}, ["target"])
    return PredictorSet(mask_last_wave(panel, "unasked"), runtime.get_embeddings())


def test_newer_answers_weigh_more(runtime):
    predictors = make_predictors({"q0": np.array([[1, 0], [0, 1], [1, 1], [0, 0]] * 5)}, runtime)
    arguments = predictors.masked_panel, np.arange(4), ["q0"]
    falling, rising, high, low = predictors.compute_scores(*arguments, 1)[:, 0]
    assert low < falling < 0 < rising < high
    earlier = predictors.compute_scores(*arguments, 0)[:, 0]
    assert earlier[0] == earlier[2] > earlier[1] == earlier[3]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["1 Strongly disagree", "2", "3 Strongly agree"], ("strongly disagree", "strongly agree")),
        (["NONE", "5 OR MORE"], ("none", "5 or more")),
        (["10", "5", "0"], ("very high", "very low")),
    ],
)
def test_axis_ends_are_words(labels, expected):
    options = tuple(Option(label, label) for label in labels)
    [axis] = build_target_axes(Question("q", "Topic", "Topic", "ordinal", options))
    assert (*axis.low, axis.high) == expected


def test_offsets_preserve_the_shares():
    logits, shares = TRAIT * np.array([-1.0, 0.0, 1.0]), np.array([0.05, 0.15, 0.8])
    probabilities = softmax(logits + fit_offsets(logits, shares), axis=1)
    np.testing.assert_allclose(probabilities.mean(axis=0), shares, atol=1e-3)


def test_battery_is_hidden_whole_and_question_alone(runtime):
    panel = make_panel(make_trait_tables(4), ["q3"])
    stem = "How much of the time have you felt"
    questions = {name: replace(q, text=f"{stem} {name}?") for name, q in panel.questions.items()}
    masked_panel = mask_last_wave(replace(panel, questions=questions), "unasked")
    cases = list_held_out_questions(PredictorSet(masked_panel, runtime.get_embeddings()))
    assert [case.hidden_names for case in cases if case.question.name == "q1"] == [
        {"q1"},
        {"q0", "q1", "q2"},
    ]


def test_calibration_recovers_the_true_weights():
    rng, question = np.random.default_rng(0), make_question("q", 3)
    case = HeldOutQuestion(question, 0, ("question", "battery"), frozenset("q"), frozenset("q"), 0)

    def make_example():
        terms, log_shares = rng.normal(size=(2, 300, 3)), np.log(rng.dirichlet([2, 2, 2]))
        answers = (0.3 * terms[0] + 0.8 * terms[1] + rng.gumbel(size=(300, 3))).argmax(axis=1)
        reliability = Reliability(0.3, 0.1, 0.05)
        return ValidationExample(case, np.arange(300), answers, terms, log_shares, reliability)

    calibration = fit_calibration([make_example() for _ in range(60)])
    np.testing.assert_allclose(calibration.term_weights, [0.3, 0.8], atol=0.06)
    assert calibration.share_weight < 0.2  # The predicted shares are unrelated to the answers.
    assert calibration.share_std_scale > 2


def test_extreme_response_style_is_a_factor(runtime):
    predictors = make_predictors(make_style_tables(4), runtime)
    style = fit_factor_projection(predictors, 3).compute_sample_factors()[:, STYLE_INDEX]
    assert np.corrcoef(style, IS_EXTREME[predictors.sample, 0])[0, 1] > 0.95


def test_basis_learns_answers_and_is_served_as_trained(runtime):
    predictors = make_predictors(make_trait_tables(10), runtime)
    projection = fit_factor_projection(predictors, 4)
    factors = projection.compute_factors(predictors.masked_panel, np.arange(60), 0)
    example = next(build_training_questions(projection))
    trainer = SharedBasisTrainer(runtime, [example] * 30)
    basis = trainer.fit_basis(factors)
    [(served, _)] = predict_adapter_log_probabilities(runtime, basis, factors, [example.question])
    trained = trainer.predict_log_probabilities(basis, example.question, factors)
    np.testing.assert_allclose(served, trained, atol=0.08)
    answers = predictors.masked_panel.panel.answers["q0"][:60]
    assert compute_person_auc(softmax(served, axis=1), answers) > 0.75


def test_basis_labels_do_not_use_the_questions_own_answers(runtime):
    flips = np.random.default_rng(0).integers(2, size=(6, RESPONDENT_COUNT, 2))
    predictors = make_predictors({f"q{n}": flips[n, :, :1] for n in range(6)}, runtime)
    example = next(build_training_questions(fit_factor_projection(predictors, 3)))
    assert np.abs(example.model.slopes).max() < 0.25

    panel = make_panel({"mood": flips[0], "sleep": flips[1]}, ["mood"])
    model = PlusModel(mask_last_wave(panel, "forecast"), runtime)
    target = split_target("mood", model.predictors, model.readout)
    assert np.abs(build_target_question(target, model.projection).model.slopes).max() < 0.3


def test_no_basis_is_trained_where_style_explains_nothing(open_runtime):
    runtime, answers = open_runtime(), np.random.default_rng(0).integers(5, size=(12, 600, 1))
    panel = make_panel({f"q{n}": answers[n] for n in range(12)}, ["q0"])
    assert PlusModel(mask_last_wave(panel, "unasked"), runtime).adapter_term is None
    assert "backend" not in vars(runtime)


def test_adapter_term_carries_style_to_a_new_scale(runtime):
    tables = make_style_tables(12)
    panel = make_panel(tables, ["q0"])
    questions = {  # No two questions share a scale, so only the adapter can use the style.
        name: replace(
            question,
            text=f"{name}?",
            options=tuple(replace(o, label=f"{name} {o.label}") for o in question.options),
        )
        for name, question in panel.questions.items()
    }
    masked_panel = mask_last_wave(replace(panel, questions=questions), "unasked")
    [prediction] = PlusPredictor(masked_panel, runtime).predict_probabilities(
        masked_panel, np.arange(40), [questions["q0"]]
    )
    answers = tables["q0"][:40, 0]
    vote_loss = compute_log_loss(prediction.ablations["vote"], answers)
    assert compute_log_loss(prediction.probabilities, answers) < vote_loss - 0.05
    assert prediction.option_mass.shape == (40,)


def test_factors_of_a_wide_survey_use_a_capped_number_of_variables(runtime):
    predictors = make_predictors(make_trait_tables(MAX_FACTOR_VARIABLES + 20), runtime)
    assert len(fit_factor_projection(predictors, 3).names) == MAX_FACTOR_VARIABLES


def test_estimated_time_grows_with_the_model_and_the_study():
    def estimate_seconds(variable_count, parameter_count):
        masked_panel = mask_last_wave(
            make_panel(make_trait_tables(variable_count), ["q0"]), "unasked"
        )
        questions = [make_question("q0", 4)]
        return estimate_wave_seconds(masked_panel, questions, Settings(), parameter_count)

    assert 0 < estimate_seconds(3, 135e6) < estimate_seconds(40, 135e6) < estimate_seconds(40, 2e9)
