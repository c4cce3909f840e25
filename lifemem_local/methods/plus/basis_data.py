"""The shared basis's training data: visible questions in several wordings, with soft labels."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from lifemem_local.core.hashing import Purpose, create_rng
from lifemem_local.core.types import NO_ANSWER, Ints, Option, Question
from lifemem_local.item_model.items import get_positions
from lifemem_local.methods.plus.discriminant import SoftmaxModel, fit_discriminant
from lifemem_local.methods.plus.factors import STYLE_INDEX, FactorProjection
from lifemem_local.methods.plus.predictors import PredictorVariable
from lifemem_local.methods.plus.stacking import AnsweredTarget
from lifemem_local.methods.statistical.datasets import is_single_wave_target
from lifemem_local.methods.statistical.features import is_ordered
from lifemem_local.text.statements import format_first_person_statement

MAX_OPTION_COUNT = 12
QUARTILE_LABELS = ("Very low", "Low", "High", "Very high")
QUARTILE_BOUNDS = (-0.67, 0, 0.67)
SCALES = (
    ("Strongly disagree", "Disagree", "Neither agree nor disagree", "Agree", "Strongly agree"),
    ("No", "Yes"),
    ("Never", "Sometimes", "Often", "Always"),
    ("False", "True"),
    ("Not at all", "A little", "Somewhat", "Very much"),
)
STYLE_SLOPE = 0.5  # What the style factor adds to the log-odds of a reworded scale's ends.


@dataclass(frozen=True, eq=False)
class BasisTrainingQuestion:
    """One wording of a visible question, and how its answers depend on the factors."""

    question: Question
    model: SoftmaxModel


def build_training_questions(
    projection: FactorProjection, excluded_names: Collection[str] = ()
) -> Iterator[BasisTrainingQuestion]:
    """A question's own answers are removed from the factors, as a new question's are absent."""
    predictors, masked_panel = projection.predictors, projection.predictors.masked_panel
    for name in projection.names:
        if name in masked_panel.panel.targets or name in excluded_names:
            continue
        variable = predictors.get_variable(name)
        question, option_map = _shorten_question(variable)
        answers = variable.get_answers(masked_panel, predictors.sample, variable.newest_wave)
        answers = np.append(option_map, NO_ANSWER)[answers]
        factors = projection.compute_sample_factors([name])
        model = fit_discriminant(factors, answers, len(question.options))
        if is_ordered(question):
            yield BasisTrainingQuestion(question, _linearize_slopes(model))
            yield from _reword_ends(question, model)
        else:
            yield BasisTrainingQuestion(question, model)


def build_target_question(
    target: AnsweredTarget, projection: FactorProjection
) -> BasisTrainingQuestion:
    predictors, masked_panel = projection.predictors, projection.predictors.masked_panel
    # In a forecast from one wave, the factors would contain the answer itself.
    hidden_names = [target.name] if is_single_wave_target(masked_panel, target.name) else []
    order = np.argsort(predictors.sample)
    rows = order[np.searchsorted(predictors.sample[order], target.training_indices)]
    factors = projection.compute_sample_factors(hidden_names, target.score_wave, rows)
    question = masked_panel.panel.questions[target.name]
    model = fit_discriminant(factors, target.training_answers, len(question.options))
    return BasisTrainingQuestion(question, model)


def _shorten_question(variable: PredictorVariable) -> tuple[Question, Ints]:
    """Return a question with few enough options for a prompt, and each old option's new index."""
    question, indices = variable.question, np.arange(len(variable.proportions))
    if question.kind != "numeric" and len(indices) <= MAX_OPTION_COUNT:
        return question, indices
    if question.kind == "nominal":
        common = variable.axis_options
        option_map = np.where(np.isin(indices, common), common.searchsorted(indices), NO_ANSWER)
        return replace(question, options=tuple(question.options[i] for i in common)), option_map
    quartiles = np.digitize(variable.values[:, 0], QUARTILE_BOUNDS)
    return _build_question(question.name, question.label, QUARTILE_LABELS), quartiles


def _linearize_slopes(model: SoftmaxModel) -> SoftmaxModel:
    """Only style may favor a scale's ends: other curvature does not carry over to new questions."""
    positions, weights = get_positions(len(model.bias)), np.sqrt(softmax(model.bias))
    shapes = np.column_stack([np.ones(len(positions)), positions, np.abs(positions)])
    slopes, curved_slopes = (
        (basis @ np.linalg.lstsq(basis * weights[:, None], (model.slopes * weights).T)[0]).T
        for basis in (shapes[:, :2], shapes)
    )
    slopes[STYLE_INDEX] = curved_slopes[STYLE_INDEX]
    return SoftmaxModel(slopes, model.bias)


def _reword_ends(question: Question, model: SoftmaxModel) -> Iterator[BasisTrainingQuestion]:
    """Yield each end as a statement to rate, so that the basis sees scales the survey lacks."""
    shares, old_positions = softmax(model.bias), get_positions(len(model.bias))
    mean_position = shares @ old_positions
    centered = old_positions - mean_position
    loadings = model.slopes @ (shares * centered) / np.sqrt(shares @ centered**2)
    rng = create_rng(Purpose.BASIS_SCALES, question.name)
    ends = {-1: question.options[0], 1: question.options[-1]}
    scale_indices = rng.choice(len(SCALES), 2, replace=False)
    for (sign, option), scale_index in zip(ends.items(), scale_indices, strict=True):
        labels, statement = SCALES[scale_index], format_first_person_statement(question, option)
        positions = get_positions(len(labels))
        slopes = np.outer(sign * loadings, positions / positions.std())
        slopes[STYLE_INDEX] += STYLE_SLOPE * (np.abs(positions) - np.abs(positions).mean())
        yield BasisTrainingQuestion(
            _build_question(question.name, statement, labels),
            SoftmaxModel(slopes, sign * mean_position * positions),
        )


def _build_question(name: str, text: str, labels: tuple[str, ...]) -> Question:
    return Question(name, text, text, "ordinal", tuple(Option(label, label) for label in labels))
