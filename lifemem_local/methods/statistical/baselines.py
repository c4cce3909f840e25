"""The baselines, which use no language model: uniform, marginal, last-answer and logistic."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lifemem_local.config.settings import Task
from lifemem_local.core.types import Floats, Ints, Question
from lifemem_local.masking import MaskedPanel
from lifemem_local.methods.base import Cost, Method, Prediction, Predictor, Workload
from lifemem_local.methods.statistical import datasets, features
from lifemem_local.methods.statistical.predictor import (
    RegressionPredictor,
    TargetPredictor,
    predict_uniform,
)
from lifemem_local.methods.statistical.transitions import estimate_transition_prior
lazy from lifemem_local.methods.statistical.logistic import fit_logistic_regression
lazy from lifemem_local.runtime import ModelRuntime
lazy from lifemem_local.storage.codec import Arrays

PRIOR_PSEUDO_COUNT = 10
REGRESSION_SECONDS = 6e-7  # For each pair of an event and a target.


class UniformPredictor(Predictor):
    def predict_probabilities(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, questions: Sequence[Question]
    ) -> list[Prediction]:
        return [predict_uniform(len(respondent_indices), question) for question in questions]


class MarginalPredictor(TargetPredictor):
    """The answer proportions of the newest wave, shrunk towards those of all waves."""

    name = "marginal"

    def predict_logits(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, names: Sequence[str]
    ) -> list[Floats]:
        logits = []
        for name in names:
            answers = masked_panel.panel.get_answers_by_wave(name)
            newest_answers = answers[:, features.get_asked_waves(masked_panel, name)[-1]]
            option_count = len(self.targets[name].options)
            counts = features.count_answers(newest_answers, option_count)
            counts += PRIOR_PSEUDO_COUNT * features.estimate_proportions(answers, option_count)
            logits.append(np.tile(np.log(counts), (len(respondent_indices), 1)))
        return logits


class LastAnswerPredictor(TargetPredictor):
    """Recency-weighted counts of transitions from each last answer to each next answer."""

    name = "last-answer"

    def predict_logits(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, names: Sequence[str]
    ) -> list[Floats]:
        logits, current = [], features.get_current_snapshots(masked_panel, respondent_indices)
        for name in names:
            rows = datasets.get_labelled_rows(masked_panel, name, lag=1)
            previous = datasets.get_row_snapshots(masked_panel, rows, lag=1)
            previous_answers = features.get_last_answers(masked_panel, name, previous)
            weights = datasets.ROW_DECAY ** datasets.get_wave_ages(masked_panel, rows)
            counts = PRIOR_PSEUDO_COUNT * estimate_transition_prior(masked_panel, name)
            np.add.at(counts, (previous_answers, masked_panel.panel.answers[name][rows]), weights)
            logits.append(np.log(counts)[features.get_last_answers(masked_panel, name, current)])
        return logits


class LogisticPredictor(RegressionPredictor):
    """A multinomial regression for each target on the profile and each variable's answers."""

    name = "logistic"

    @staticmethod
    def fit_target(dataset: datasets.RegressionDataset) -> Arrays:
        scales = dataset.column_scales
        weights, intercepts = fit_logistic_regression(dataset.matrix * scales, dataset)
        return {"weights": weights * scales[:, None], "bias": intercepts[0]}

    @staticmethod
    def predict_target(model: Arrays, matrix: Floats) -> Floats:
        return matrix @ model["weights"] + model["bias"]


class UniformMethod(Method):
    def fit(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, runtime: ModelRuntime
    ) -> Predictor:
        return UniformPredictor()


@dataclass(frozen=True, kw_only=True)
class TargetMethod(Method):
    predictor_class: type[TargetPredictor]

    def fit(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, runtime: ModelRuntime
    ) -> Predictor:
        return self.predictor_class.fit(masked_panel, runtime.store, runtime.progress)

    def estimate_cost(self, workload: Workload) -> Cost:
        is_regression = issubclass(self.predictor_class, RegressionPredictor)
        return Cost(estimate_regression_seconds(workload) if is_regression else 0.0)


def estimate_regression_seconds(workload: Workload) -> float:
    if workload.settings.design.task == "unasked":  # No target has a visible answer.
        return 0.0
    return REGRESSION_SECONDS * workload.question_count * workload.total_event_count


def _declare_method(predictor_class: type[TargetPredictor], *tasks: Task) -> Method:
    name, version = predictor_class.name, predictor_class.version
    return TargetMethod(name=name, version=version, tasks=tasks, predictor_class=predictor_class)


UNIFORM_METHOD = UniformMethod(name="uniform")
BASELINE_METHODS = (
    UNIFORM_METHOD,
    _declare_method(MarginalPredictor, "impute", "forecast"),
    _declare_method(LastAnswerPredictor, "forecast"),
    _declare_method(LogisticPredictor, "impute", "forecast"),
)
