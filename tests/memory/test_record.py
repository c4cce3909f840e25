"""The reader with the real default encoder and entailment model, on cases not used to fit it."""

from contextlib import closing

import numpy as np
import pytest

from benchmarks.record_reader import build_question
from lifemem_local.config.settings import DesignSettings, Settings
from lifemem_local.core.progress import Progress
from lifemem_local.core.types import NO_ANSWER, CustomEvent, Panel
from lifemem_local.masking import mask_panel
from lifemem_local.memory.record import fit_mixture_weight
from lifemem_local.methods.base import Prediction, Predictor
from lifemem_local.methods.record import add_record_reader
from lifemem_local.runtime import ModelRuntime
from lifemem_local.storage.database import Store

pytestmark = pytest.mark.download

# Kind, options, and the answers of respondents a and b in waves 1 and 2.
VARIABLES = {
    "SEX": ("nominal", ["MALE", "FEMALE"], [0, 0, 1, 1]),
    "MARITAL STATUS": ("nominal", ["MARRIED", "DIVORCED"], [0, 1, 0, NO_ANSWER]),
    "AGE OF RESPONDENT": ("numeric", ["34", "35", "57", "58"], [0, 1, 2, 3]),
    "Do you have a dog?": ("nominal", ["Yes", "No"], [0, 0, 1, 1]),
    "MOTHERS OCCUPATION": ("nominal", ["TEACHER", "FARMER"], [0, 0, 1, 1]),
    "How often do you swim?": ("ordinal", ["Never", "Sometimes", "Every day"], [0, 0, 2, 2]),
}
BOTH = np.arange(2)


class UniformPredictor(Predictor):
    def predict_probabilities(self, masked_panel, respondent_indices, questions):
        shapes = [(len(respondent_indices), len(question.options)) for question in questions]
        return [Prediction(np.full(shape, 1 / shape[1])) for shape in shapes]


@pytest.fixture(scope="module")
def masked_panel():
    panel = Panel(
        ("a", "b"),
        ("1", "2"),
        np.array([0, 0, 1, 1]),
        np.array([0, 1, 0, 1]),
        {name: build_question(name, "", *row[:2]) for name, row in VARIABLES.items()},
        {name: np.array(row[2]) for name, row in VARIABLES.items()},
        profile=("SEX",),
        events=tuple(VARIABLES)[1:],
    )
    return mask_panel(panel, DesignSettings(), BOTH, 1)


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with closing(Store(tmp_path_factory.mktemp("record") / "study.db")) as store:
        yield ModelRuntime(store, Settings(), Progress())


@pytest.fixture(scope="module")
def predictor(masked_panel, runtime):
    return add_record_reader(UniformPredictor(), masked_panel, runtime)


def predict(predictor, masked_panel, text, labels=("Yes", "No"), event=None):
    events = [CustomEvent("b", "2", event, is_hypothetical=True)] if event else []
    question = build_question(text, "", "nominal", labels)
    return predictor.predict_probabilities(
        masked_panel.with_custom_events(events), BOTH, [question]
    )[0]


@pytest.mark.parametrize(
    ("text", "labels", "expected"),
    [
        ("Are you a woman?", ("Yes", "No"), [1, 0]),
        ("Are you older than 50?", ("No", "Yes"), [0, 1]),
        ("Are you a dog owner?", ("Yes", "No"), [0, 1]),
        ("I never go swimming.", ("Agree", "Disagree"), [0, 1]),
        ("Which age group are you in?", ("Under 30", "30-49", "50 or older"), [1, 2]),
    ],
)
def test_recorded_answer_is_nearly_certain(predictor, masked_panel, text, labels, expected):
    prediction = predict(predictor, masked_panel, text, labels)
    assert prediction.probabilities[BOTH, expected].min() > 0.9
    assert prediction.record_weights.min() > 0.85
    assert prediction.probabilities.sum(axis=1) == pytest.approx(1)


def test_newest_answer_decides_and_decays(predictor, masked_panel):
    prediction = predict(predictor, masked_panel, "Are you married?")
    assert prediction.probabilities[0, 1] > 0.95
    assert prediction.record_weights[1] == pytest.approx(np.exp(-0.105), abs=0.02)
    question = build_question("Are you married?", "", "nominal", ["Yes", "No"])
    event = predictor.get_supporting_events(masked_panel, 0, question)[0].event
    assert (event.wave, "DIVORCED" in event.statement) == (1, True)


def test_hypothetical_event_overrides_survey_and_is_not_stored(predictor, masked_panel, runtime):
    prediction = predict(predictor, masked_panel, "Are you married?", event="You got divorced.")
    assert prediction.probabilities[1, 1] > 0.85
    stored = runtime.store.connection.execute("SELECT text FROM texts").fetchall()
    assert stored and not any("got divorced" in text for (text,) in stored)


@pytest.mark.parametrize("text", ["Are you a teacher?", "Do you like opera?"])
def test_unrelated_record_abstains(predictor, masked_panel, text):
    assert not predict(predictor, masked_panel, text).record_weights.any()


@pytest.mark.parametrize("event", ["You bought a blue stapler.", "Your brother got divorced."])
@pytest.mark.parametrize("text", ["Are you very happy?", "Are you married?"])
def test_irrelevant_event_changes_nothing(predictor, masked_panel, text, event):
    expected = predict(predictor, masked_panel, text).probabilities
    assert (predict(predictor, masked_panel, text, event=event).probabilities == expected).all()


def test_irrelevant_event_does_not_move_a_long_rating_question(predictor, masked_panel):
    text = "How comfortable would you be seeing someone of another faith pray aloud before meals?"
    labels = [f"{degree} comfortable" for degree in ("Not at all", "Not so", "Somewhat", "Very")]
    prediction = predict(predictor, masked_panel, text, labels, "You bought a blue stapler.")
    assert not prediction.record_weights.any()


def test_mixture_weight_follows_the_agreement_with_real_answers():
    mass = 0.99 * np.eye(2)[np.arange(100) % 2]
    agreeing = np.arange(100) % 2
    assert fit_mixture_weight(mass, agreeing) == 1
    assert fit_mixture_weight(
        mass, np.where(np.arange(100) < 20, 1 - agreeing, agreeing)
    ) == pytest.approx(0.6)
    assert fit_mixture_weight(mass, np.arange(100) // 50) == 0
