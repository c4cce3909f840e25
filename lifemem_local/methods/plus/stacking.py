"""Targets with visible answers: the read-out leads, and a measured vote joins it if it helps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax

from lifemem_local.core.types import Floats, Ints
from lifemem_local.masking import MaskedPanel
from lifemem_local.methods.plus.discriminant import SoftmaxModel, fit_discriminant
from lifemem_local.methods.plus.predictors import PredictorSet
from lifemem_local.methods.statistical.datasets import get_lag
from lifemem_local.methods.statistical.readout import Readout, fit_stacking_weights
from lifemem_local.methods.statistical.transitions import apply_transition_prior

VOTE_VARIABLE_COUNT = 48
MAX_VALIDATION_COUNT = 400
VALIDATION_PROPORTION = 0.25
MIN_LOG_LIKELIHOOD_GAIN = 4.6  # Two useless weights reach it once in a hundred fits.


@dataclass(frozen=True, eq=False)
class AnsweredTarget:
    """A target's newest visible answers, split into training and validation respondents."""

    name: str
    score_wave: int  # The answers are predicted from the scores at this wave.
    training_indices: Ints
    training_answers: Ints
    validation_indices: Ints
    validation_answers: Ints
    validation_readout: Floats  # Log-probabilities, as [respondents, options].


def split_target(name: str, predictors: PredictorSet, readout: Readout) -> AnsweredTarget:
    masked_panel, variable = predictors.masked_panel, predictors.get_variable(name)
    wave = variable.newest_wave
    validation: tuple = np.arange(0), np.arange(0), np.zeros((0, len(variable.proportions)))
    if held_out := readout.get_held_out(masked_panel, name):
        wave = held_out.wave
        count = min(MAX_VALIDATION_COUNT, int(VALIDATION_PROPORTION * len(held_out.answers)))
        columns = held_out.respondent_indices, held_out.answers, held_out.log_probabilities
        validation = tuple(column[:count] for column in columns)
    indices = np.setdiff1d(predictors.sample, validation[0])
    answers = variable.get_answers(masked_panel, indices, wave)
    return AnsweredTarget(name, wave - get_lag(masked_panel, name), indices, answers, *validation)


def select_vote_variables(name: str, predictors: PredictorSet) -> list[str]:
    """Return the variables nearest in wording. The target's own earlier answers count too."""
    masked_panel = predictors.masked_panel
    similarities = predictors.compute_similarities(masked_panel.panel.questions[name])
    names = [predictors.names[i] for i in np.argsort(-similarities.round(5), kind="stable")]
    if not get_lag(masked_panel, name):
        names = [other for other in names if other != name]
    return names[:VOTE_VARIABLE_COUNT]


def fit_vote(target: AnsweredTarget, predictors: PredictorSet) -> SoftmaxModel:
    names = select_vote_variables(target.name, predictors)
    scores = predictors.compute_scores(
        predictors.masked_panel, target.training_indices, names, target.score_wave
    )
    return fit_discriminant(scores, target.training_answers, target.validation_readout.shape[1])


def predict_vote(
    name: str,
    vote: SoftmaxModel,
    predictors: PredictorSet,
    masked_panel: MaskedPanel,
    respondent_indices: Ints,
    wave: int,
) -> Floats:
    """Return log-probabilities, with the options in the panel's order."""
    names = select_vote_variables(name, predictors)
    scores = predictors.compute_scores(masked_panel, respondent_indices, names, wave)
    logits = apply_transition_prior(
        masked_panel, respondent_indices, name, vote.compute_logits(scores)
    )
    return log_softmax(logits, axis=1)


def fit_stack(
    targets: Sequence[AnsweredTarget], votes: Sequence[SoftmaxModel], predictors: PredictorSet
) -> Floats:
    """Return the weights of the read-out and the vote: (1, 0) unless the gain is significant."""
    cases = []
    for target, vote in zip(targets, votes, strict=True):
        if len(indices := target.validation_indices):
            log_probabilities = predict_vote(
                target.name, vote, predictors, predictors.masked_panel, indices, target.score_wave
            )
            terms = np.array([target.validation_readout, log_probabilities])
            cases.append((terms, target.validation_answers))

    def compute_log_likelihood(weights: Floats) -> float:
        return sum(
            np.take_along_axis(
                log_softmax(np.tensordot(weights, terms, 1), axis=1), answers[:, None], axis=1
            ).sum()
            for terms, answers in cases
        )

    readout_only = np.array([1.0, 0.0])
    weights = fit_stacking_weights(cases) if cases else readout_only
    gain = compute_log_likelihood(weights) - compute_log_likelihood(readout_only)
    return weights if gain > MIN_LOG_LIKELIHOOD_GAIN else readout_only
