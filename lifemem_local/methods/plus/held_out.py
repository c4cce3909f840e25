"""Predicts each visible question as if it had never been asked, alone and with its battery."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, groupby
from typing import Literal

import numpy as np

from lifemem_local.core.hashing import compute_cache_key
from lifemem_local.core.types import MAX_OPTIONS, NO_ANSWER, Floats, Ints, Question
from lifemem_local.methods.base import Reliability
from lifemem_local.methods.plus.axes import get_labels
from lifemem_local.methods.plus.predictors import PredictorSet, PredictorVariable
from lifemem_local.methods.plus.zero_shot import ZeroShotEstimator, ZeroShotRequest
from lifemem_local.methods.statistical.features import estimate_proportions
from lifemem_local.text.statements import format_question

MAX_SCORED_RESPONDENTS = 500
MIN_ANSWER_COUNT = 30  # Or half of a smaller sample.
QUESTION_BATCH_SIZE = 16
STEM_WORD_COUNT = 5
# The cosine similarity from which two questions are one battery: any two, two with the same pair
# of options, and two on the same longer scale.
MIN_SIMILARITY, MIN_PAIR_SIMILARITY, MIN_SCALE_SIMILARITY = 0.7, 0.5, 0.3


@dataclass(frozen=True)
class HeldOutQuestion:
    question: Question
    wave: int
    modes: tuple[Literal["question", "battery"], ...]  # Both, if it has no battery.
    hidden_names: frozenset[str]
    battery: frozenset[str]
    nearest_similarity: float  # To a variable that stays visible.


@dataclass(frozen=True, eq=False)
class ValidationExample:
    """The prediction of a held-out question, with the real answers."""

    held_out: HeldOutQuestion
    rows: Ints  # Into `PredictorSet.sample`.
    answers: Ints
    terms: Floats  # [TERMS, respondents, options]
    log_shares: Floats
    reliability: Reliability

    @property
    def weight(self) -> float:
        """A battery is less evidence than as many unrelated questions."""
        return len(self.held_out.modes) / 2 / len(self.held_out.battery) ** 0.5

    @cached_property
    def real_shares(self) -> Floats:
        return estimate_proportions(self.answers, len(self.log_shares))


def list_held_out_questions(predictors: PredictorSet) -> list[HeldOutQuestion]:
    """Newest first, since a new question is asked of respondents as they are now."""
    names, questions = np.array(predictors.names), predictors.masked_panel.panel.questions
    stems = np.array([_get_stem(questions[name]) for name in names], object)
    scales = np.array(["|".join(get_labels(questions[name])) for name in names], object)
    held_out = []
    for index, name in enumerate(predictors.names):
        variable = predictors.get_variable(name)
        if not _is_scorable(predictors, variable):
            continue
        similarities = predictors.compute_similarities(variable.question)
        is_pair = len(variable.question.options) == 2
        threshold = MIN_PAIR_SIMILARITY if is_pair else MIN_SCALE_SIMILARITY
        in_battery = (similarities > MIN_SIMILARITY) | (stems == stems[index])
        in_battery |= (similarities > threshold) & (scales == scales[index])
        battery = frozenset(names[in_battery].tolist())
        cases: list = [(("question",), names == name), (("battery",), in_battery)]
        if len(battery) == 1:
            cases = [(("question", "battery"), in_battery)]
        for modes, is_hidden in cases:
            nearest = float(similarities[~is_hidden].max(initial=0))
            hidden_names = frozenset(names[is_hidden].tolist())
            held_out.append(
                HeldOutQuestion(
                    variable.question, variable.newest_wave, modes, hidden_names, battery, nearest
                )
            )
    return sorted(held_out, key=lambda case: (-case.wave, compute_cache_key(case.question.name)))


def predict_held_out_questions(
    held_out: list[HeldOutQuestion], predictors: PredictorSet, estimator: ZeroShotEstimator
) -> Iterator[ValidationExample]:
    for wave, group in groupby(held_out, lambda case: case.wave):
        for cases in batched(group, QUESTION_BATCH_SIZE, strict=False):
            requests = [ZeroShotRequest(case.question, case.hidden_names) for case in cases]
            for case, fit in zip(cases, estimator.fit_questions(requests, wave), strict=True):
                answers = _get_sample_answers(
                    predictors, predictors.get_variable(case.question.name)
                )
                rows = np.flatnonzero(answers != NO_ANSWER)[:MAX_SCORED_RESPONDENTS]
                terms = predictors.get_sample_scores(fit.names, wave, rows) @ fit.coefficients
                yield ValidationExample(
                    case, rows, answers[rows].astype(int), terms, fit.log_shares, fit.reliability
                )


def _get_sample_answers(predictors: PredictorSet, variable: PredictorVariable) -> Ints:
    return variable.get_answers(predictors.masked_panel, predictors.sample, variable.newest_wave)


def _is_scorable(predictors: PredictorSet, variable: PredictorVariable) -> bool:
    question = variable.question
    if question.name not in predictors.masked_panel.panel.events or question.kind == "numeric":
        return False
    answers = _get_sample_answers(predictors, variable)
    answers = answers[answers != NO_ANSWER]
    has_enough = len(answers) >= min(MIN_ANSWER_COUNT, len(predictors.sample) / 2)
    return has_enough and len(np.unique(answers)) > 1 and len(question.options) <= MAX_OPTIONS


def _get_stem(question: Question) -> str:
    return " ".join(format_question(question).casefold().split()[:STEM_WORD_COUNT])
