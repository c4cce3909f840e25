from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from lifemem_local.config.settings import DesignSettings
from lifemem_local.core.errors import UserError
from lifemem_local.core.progress import Progress
from lifemem_local.core.scoring_rules import compute_log_loss, compute_person_auc
from lifemem_local.core.types import NO_ANSWER
from lifemem_local.masking import mask_panel
from lifemem_local.methods.plus.predictor import PlusPredictor
from tests.methods.panels import (
    get_true_answers,
    make_autocorrelated_answers,
    make_panel,
    make_question,
    mask_last_wave,
    predict_target,
    reverse_options,
)

TASKS = ("unasked", "impute", "forecast")
NOMINAL_QUESTION = make_question("job", 3, "nominal")


@pytest.fixture(scope="module")
def fitted(open_runtime):
    tables = make_autocorrelated_answers(150, 3)
    tables["rest"] = np.minimum(tables["sleep"], 1)
    panel, runtime = (
        make_panel(tables, ["mood"], ["group"], kinds={"noise": "nominal"}),
        open_runtime(),
    )
    masked_panels = {task: mask_last_wave(panel, task, 40) for task in TASKS}
    return {
        task: (panel, masked_panel, PlusPredictor(masked_panel, runtime))
        for task, masked_panel in masked_panels.items()
    }


@pytest.mark.parametrize("task", TASKS)
def test_every_question_kind_gets_probabilities_and_ablations(fitted, task):
    panel, masked_panel, predictor = fitted[task]
    indices = masked_panel.evaluated_indices
    questions = [panel.questions["mood"], NOMINAL_QUESTION, make_question("pay", 5)]
    questions.append(make_question("only", 1))
    predictions = predictor.predict_probabilities(masked_panel, indices, questions)
    target_parts = {"vote"} if task == "unasked" else {"vote", "read-out"}
    assert [set(p.ablations) for p in predictions] == [target_parts, {"vote"}, {"vote"}, {"vote"}]
    for prediction, question in zip(predictions, questions, strict=True):
        for probabilities in (prediction.probabilities, *prediction.ablations.values()):
            assert probabilities.shape == (40, len(question.options))
            np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert predictor.predict_probabilities(masked_panel, indices, []) == []
    assert (predictor.get_reliability(questions[0]) is None) == (task != "unasked")


@pytest.mark.parametrize("task", TASKS)
def test_prediction_ignores_option_order_and_other_respondents(fitted, task):
    panel, masked_panel, predictor = fitted[task]

    def predict(indices, question):
        return predictor.predict_probabilities(masked_panel, indices, [question])[0].probabilities

    for question in (panel.questions["mood"], NOMINAL_QUESTION):
        expected = predict(np.arange(12), question)
        np.testing.assert_allclose(predict(np.array([7]), question)[0], expected[7], atol=1e-6)
        reversed_probabilities = predict(np.arange(12), reverse_options(question))
        np.testing.assert_allclose(reversed_probabilities[:, ::-1], expected, atol=1e-4)


@pytest.mark.parametrize("task", ["impute", "forecast"])
def test_visible_answers_are_learned_without_a_language_model(fitted, open_runtime, task):
    (panel, masked_panel, _), runtime = fitted[task], open_runtime()
    predictor, indices = PlusPredictor(masked_panel, runtime), masked_panel.evaluated_indices
    [prediction] = predictor.predict_probabilities(masked_panel, indices, [panel.questions["mood"]])
    answers = get_true_answers(panel, masked_panel, "mood")
    assert compute_person_auc(prediction.probabilities, answers) > 0.75
    assert compute_person_auc(prediction.ablations["vote"], answers) > 0.75
    readout_loss = compute_log_loss(prediction.ablations["read-out"], answers)
    assert compute_log_loss(prediction.probabilities, answers) < readout_loss + 0.02
    assert predictor.get_assessment()
    assert not {"backend", "server"} & vars(runtime).keys()


@pytest.mark.parametrize("task", TASKS)
def test_hidden_answers_change_nothing(fitted, open_runtime, task):
    panel, masked_panel, predictor = fitted[task]
    is_hidden = {
        "unasked": panel.row_wave >= 0,
        "impute": panel.row_respondent < 40,
        "forecast": panel.row_wave == 2,
    }[task]
    mood = np.where(is_hidden, 3 - panel.answers["mood"], panel.answers["mood"])
    perturbed = mask_last_wave(replace(panel, answers={**panel.answers, "mood": mood}), task, 40)
    np.testing.assert_allclose(
        predict_target(PlusPredictor(perturbed, open_runtime()), perturbed, "mood"),
        predict_target(predictor, masked_panel, "mood"),
        atol=1e-5,
    )


def test_swapped_profile_changes_prediction_and_adapter(fitted):
    _, masked_panel, predictor = fitted["unasked"]
    swapped = replace(masked_panel, profiles={"group": 1 - masked_panel.profiles["group"]})
    panels = masked_panel, swapped
    assert not np.allclose(*(predict_target(predictor, panel, "mood") for panel in panels))
    assert not np.allclose(*(next(iter(predictor.get_adapter(p, 0).a.values())) for p in panels))


def test_supporting_events_are_own_events_by_descending_score(fitted):
    panel, masked_panel, predictor = fitted["impute"]
    index = int(np.flatnonzero((panel.get_answers_by_wave("sleep")[:40] == 3).all(axis=1))[0])
    for question in (NOMINAL_QUESTION, panel.questions["mood"]):
        events = predictor.get_supporting_events(masked_panel, index, question)
        assert {retrieved.event for retrieved in events} <= set(masked_panel.get_events(index))
        scores = [retrieved.score for retrieved in events]
        assert len(scores) == 5
        assert scores == sorted(scores, reverse=True)
    assert (events[0].event.question.name, events[0].event.wave) == ("sleep", 2)


def test_last_adapter_state_scales_the_exported_adapter(fitted):
    _, masked_panel, predictor = fitted["unasked"]
    indices, waves, vectors = vars(
        predictor.compute_adapter_states(masked_panel, np.array([5, 2]))
    ).values()
    assert (indices.tolist(), waves.tolist()) == ([5, 5, 5, 2, 2, 2], [0, 1, 2] * 2)
    first, second = (next(iter(predictor.get_adapter(masked_panel, i).a.values())) for i in (5, 2))
    np.testing.assert_allclose(first[:4, 0] * vectors[5], second[:4, 0] * vectors[2], atol=1e-6)


def test_assessment_covers_every_visible_question_in_both_modes(open_runtime):
    rng = np.random.default_rng(0)
    tables = {f"q{n}": rng.integers(3, size=(300, 1)) for n in range(70)}
    masked_panel = mask_last_wave(make_panel(tables, ["q0"]), "unasked")
    scores = PlusPredictor(masked_panel, open_runtime(held_out=5)).get_assessment()
    assert sorted((score.question, score.held_out, score.part) for score in scores) == sorted(
        (f"q{n}", mode, part)
        for n in range(1, 70)
        for mode in ("question", "battery")
        for part in ("lifemem-plus", "vote")
    )
    # The answers are independent, so any skill would mean that a question predicted itself.
    assert np.mean([score.person_auc for score in scores]) == pytest.approx(0.5, abs=0.015)


class InterruptingProgress(Progress):
    @contextmanager
    def stage(self, title, total):
        raise KeyboardInterrupt
        yield


def test_second_fit_reads_everything_from_the_store(fitted, open_runtime, tmp_path):
    masked_panel = fitted["unasked"][1]
    first = PlusPredictor(masked_panel, open_runtime(tmp_path))
    expected, assessment = predict_target(first, masked_panel, "mood"), first.get_assessment()
    second = PlusPredictor(masked_panel, open_runtime(tmp_path, InterruptingProgress()))
    np.testing.assert_array_equal(predict_target(second, masked_panel, "mood"), expected)
    assert second.get_assessment() == assessment


def test_respondent_without_answers_does_not_affect_the_others(open_runtime):
    tables = make_autocorrelated_answers(20, 1)
    sleep = np.where(np.arange(20)[:, None] == 0, NO_ANSWER, tables["sleep"])
    panel, runtime = make_panel({"mood": tables["mood"], "sleep": sleep}, ["mood"]), open_runtime()
    panels = [mask_panel(panel, DesignSettings(), np.array(i), 0) for i in ([5], [0, 5])]
    np.testing.assert_allclose(
        *(predict_target(PlusPredictor(p, runtime), p, "mood")[-1] for p in panels), atol=1e-6
    )


def make_degenerate_panels():
    tables = make_autocorrelated_answers(10, 2)
    pair = {name: tables[name] for name in ("mood", "sleep")}
    yield make_panel({name: table[:, :1] for name, table in pair.items()}, ["mood"]), "unasked"
    yield make_panel(pair, ["mood"]), "forecast"
    yield make_panel({"mood": tables["mood"]}, ["mood"]), "unasked"
    yield make_panel({"mood": tables["mood"]}, ["mood"]), "impute"
    yield make_panel({"mood": 0 * tables["mood"]}, []), "unasked"
    constant = {"sleep": 0 * tables["sleep"], "noise": 0 * tables["noise"] + NO_ANSWER}
    yield make_panel(tables | constant, ["mood"], ["group"], {"sleep": 3}), "impute"


def test_degenerate_panels_get_valid_probabilities(open_runtime):
    runtime = open_runtime()
    for panel, task in make_degenerate_panels():
        masked_panel = mask_last_wave(panel, task)
        predictor, indices = PlusPredictor(masked_panel, runtime), masked_panel.evaluated_indices
        for question in (panel.questions["mood"], NOMINAL_QUESTION):
            [prediction] = predictor.predict_probabilities(masked_panel, indices, [question])
            np.testing.assert_allclose(prediction.probabilities.sum(axis=1), 1)
            predictor.get_supporting_events(masked_panel, 0, question)
        predictor.get_assessment()
        assert predictor.get_adapter(masked_panel, 0).a


@pytest.mark.parametrize("content", [None, b"", b"not a weights file"])
def test_invalid_item_model_names_the_setting(fitted, open_runtime, tmp_path, content):
    path, masked_panel = tmp_path / "weights.safetensors", fitted["unasked"][1]
    if content is not None:
        path.write_bytes(content)
    runtime = open_runtime(item_model=str(path))
    with pytest.raises(UserError, match=r"plus\.item_model"):
        predict_target(PlusPredictor(masked_panel, runtime), masked_panel, "mood")
