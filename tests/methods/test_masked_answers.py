"""No method's probabilities may depend on what its task hides."""

from dataclasses import replace

import numpy as np
import pytest

from lifemem_local import Study
from lifemem_local.core.progress import Progress
from lifemem_local.masking import mask_panel
from lifemem_local.pipeline.plan import plan_study
from lifemem_local.runtime import ModelRuntime
from lifemem_local.storage.run_directory import lock_run_directory
from tests.studies import generate_panel_frame

WAVE = 2002
TARGETS, EVENTS = ["health", "happy"], ["sleep", "walks", "tired", "income"]
DATA_INDEPENDENT_METHODS = {"direct", "multilingual", "uniform"}


def predict_with_all_methods(study, task, frame, run_directory):
    """Each call has a new store, so that nothing can be answered from an earlier one."""
    changes = {"design.task": task, "design.methods": "all", "design.respondents": 3}
    settings = Study(study, changes=changes).settings
    plan = plan_study(
        replace(settings, data=replace(settings.data, files=(), check_ids=False)), frame
    )
    wave = plan.panel.waves.index(str(WAVE))
    masked_panel, questions = plan.mask_wave(wave), plan.get_questions(wave)
    probabilities = {}
    with (
        lock_run_directory(run_directory, create=True) as store,
        ModelRuntime(store, settings, Progress()) as runtime,
    ):
        for method in plan.methods:
            predictor = method.fit(masked_panel, masked_panel.evaluated_indices, runtime)
            predictions = predictor.predict_probabilities(
                masked_panel, masked_panel.evaluated_indices, questions
            )
            probabilities[method.name] = np.hstack(
                [prediction.probabilities for prediction in predictions]
            )
    return probabilities, plan.sample.respondents


def perturb_cells(frame, rows, columns):
    """Each cell takes another of its column's values."""
    frame, rng = frame.copy(), np.random.default_rng(1)
    for column in columns:
        values = np.unique(frame[column])
        steps = rng.integers(1, len(values), rows.sum())
        indices = np.searchsorted(values, frame.loc[rows, column])
        frame.loc[rows, column] = values[(indices + steps) % len(values)]
    return frame


@pytest.mark.parametrize("task", ["unasked", "impute", "forecast"])
def test_predictions_depend_only_on_visible_answers(study, task, tmp_path):
    frame = generate_panel_frame()
    original, evaluated = predict_with_all_methods(study, task, frame, tmp_path / "original")
    later = frame["year"] >= WAVE if task == "forecast" else frame["year"] > WAVE
    hidden = {
        "unasked": frame["year"] > 0,
        "impute": frame["id"].isin(evaluated),
        "forecast": later,
    }
    unseen = perturb_cells(
        perturb_cells(frame, later, ["sex", *EVENTS]), hidden[task] | later, TARGETS
    )
    after_hidden, _ = predict_with_all_methods(study, task, unseen, tmp_path / "hidden")
    seen = perturb_cells(
        perturb_cells(frame, ~later, ["sex", *EVENTS]), ~hidden[task] & ~later, TARGETS
    )
    after_visible, _ = predict_with_all_methods(study, task, seen, tmp_path / "visible")
    for method, before in original.items():
        assert np.array_equal(before, after_hidden[method]), method
        assert np.array_equal(before, after_visible[method]) == (
            method in DATA_INDEPENDENT_METHODS
        ), method


def test_repeated_profile_does_not_reveal_participation(study):
    def compute_digest(frame):
        plan = plan_study(Study(study).settings, frame)
        return mask_panel(plan.panel, plan.settings.design, np.arange(3), 2).digest

    frame = generate_panel_frame().astype(object)
    frame.loc[1, EVENTS] = None
    assert compute_digest(frame) == compute_digest(frame.drop(index=1))
