"""The probes of a real run, on stub predictors with known faults."""

import numpy as np
import pytest

from lifemem_local import Study
from lifemem_local.evaluation.checks import run_trust_checks
from lifemem_local.methods.base import Prediction, Predictor
from lifemem_local.pipeline.outputs import score_run
from lifemem_local.storage.run_directory import lock_run_directory
from lifemem_local.storage.runs import load_run
from tests.studies import generate_panel_frame, write_study


def choose_by_events(masked_panel, indices, question):
    sleeps = masked_panel.panel.get_answers_by_wave("sleep")[indices, -1]
    return copy_answers(question, masked_panel.panel.questions["sleep"], sleeps, "Yes")


def choose_by_profile(masked_panel, indices, question):
    sexes = masked_panel.profiles["sex"][indices]
    return copy_answers(question, masked_panel.panel.questions["sex"], sexes, "Female")


def choose_first_option(masked_panel, indices, question):
    return np.zeros(len(indices), dtype=int)


def copy_answers(question, source_question, answers, positive_label):
    labels = [option.label for option in question.options]
    return [
        labels.index("Yes" if source_question.options[a].label == positive_label else "No")
        for a in answers
    ]


class StubPredictor(Predictor):
    def __init__(self, choose):
        self.choose = choose

    def predict_probabilities(self, masked_panel, indices, questions):
        return [Prediction(np.eye(2)[self.choose(masked_panel, indices, q)]) for q in questions]


@pytest.mark.parametrize(
    ("choose", "failed"),
    [
        (choose_by_events, []),
        (choose_by_profile, ["swap"]),
        (choose_first_option, ["swap", "order"]),
    ],
)
def test_probes_detect_profile_only_and_position_only_predictors(
    models, tmp_path, monkeypatch, choose, failed
):
    frame = generate_panel_frame(60)
    frame["happy"] = frame["happy"].groupby(frame["id"]).transform("last")
    frame["sleep"], frame["sex"] = frame["happy"], frame["happy"] + 1
    design = {"respondents": 40, "methods": ["full-history"]}
    study = write_study(tmp_path, models, frame, variables={"targets": ["happy"]}, design=design)
    monkeypatch.setattr(
        "lifemem_local.methods.prompted.method.PromptedMethod.fit", lambda *_: StubPredictor(choose)
    )
    Study(study).run(tmp_path / "run")
    with lock_run_directory(tmp_path / "run") as store:
        checks = run_trust_checks(score_run(store, load_run(store)))
    verdicts = {name: checks[name].verdicts["full-history"] for name in ("swap", "order")}
    assert [name for name, verdict in verdicts.items() if not verdict.passed] == failed
